//! A request's failure, with a code that other programs rely on.

use std::{fmt, io};

use serde::{Deserialize, Serialize};
use vuswitch_keys::KeyError;

use crate::api::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalCode {
    BadRequest,
    Invalid,
    NotFound,
    Conflict,
    Limit,
    Host,
    #[default]
    #[serde(other)]
    Failed,
}

impl RefusalCode {
    pub fn because(self, cause: impl fmt::Display) -> anyhow::Error {
        RequestRefusal { error: format!("{cause:#}"), code: self }.into()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RequestRefusal {
    pub error: String,
    /// The first release did not send it.
    #[serde(default)]
    pub code: RefusalCode,
}

impl RequestRefusal {
    pub fn of(error: &anyhow::Error) -> Self {
        Self { error: format!("{error:#}"), code: error.chain().find_map(code_of).unwrap_or_default() }
    }
}

fn code_of(cause: &(dyn std::error::Error + 'static)) -> Option<RefusalCode> {
    let of_switch = |error: &Error| match error.kind() {
        ErrorKind::Invalid => RefusalCode::Invalid,
        ErrorKind::NotFound => RefusalCode::NotFound,
        ErrorKind::Conflict => RefusalCode::Conflict,
        ErrorKind::Limit => RefusalCode::Limit,
        ErrorKind::Host => RefusalCode::Host,
    };
    let given = cause.downcast_ref::<RequestRefusal>().map(|refusal| refusal.code);
    given
        .or(cause.downcast_ref().map(of_switch))
        .or(cause.is::<KeyError>().then_some(RefusalCode::Invalid))
        .or(cause.is::<io::Error>().then_some(RefusalCode::Host))
}

impl fmt::Display for RequestRefusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(out)
    }
}

impl std::error::Error for RequestRefusal {}
