//! Why a switch refused a request.

use std::fmt::{self, Display};
use std::io;

use vuswitch_core::{Fault, SwitchError};
use vuswitch_keys::KeyError;

/// Why a switch refused a request. Its text names the port, the cause and the remedy.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    port: Option<String>,
    cause: Fault,
}

/// The causes of an [`Error`] that a program can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A spec, a key or an option is not valid.
    Invalid,
    /// There is no such port or worker.
    NotFound,
    /// The request disagrees with another port, or with what the port or worker is doing.
    Conflict,
    /// The switch has as many ports or workers as it can.
    Limit,
    /// The host refused a socket, a device or a thread.
    Host,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, cause: impl Into<Fault>) -> Self {
        Self { kind, port: None, cause: cause.into() }
    }

    pub(super) fn host(cause: impl Into<Fault>) -> Self {
        Self::new(ErrorKind::Host, cause)
    }

    pub(super) fn in_port(self, name: &str) -> Self {
        Self { port: Some(name.to_owned()), ..self }
    }

    pub(crate) fn cause(&self) -> &(dyn std::error::Error + 'static) {
        &*self.cause
    }

    /// The kind of cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The port that could not start or change, if that is what failed.
    pub fn port(&self) -> Option<&str> {
        self.port.as_deref()
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.port {
            Some(port) => write!(out, "port {port}: {}", self.cause()),
            None => self.cause.fmt(out),
        }
    }
}

impl std::error::Error for Error {}

pub(super) fn invalid(error: KeyError) -> Error {
    Error::new(ErrorKind::Invalid, error)
}

pub(super) fn refused_by_core(error: SwitchError) -> Error {
    let kind = match error {
        SwitchError::TooManyPorts | SwitchError::TooManyWorkers | SwitchError::TooManyNetworks => ErrorKind::Limit,
        SwitchError::NoSuchWorker(_) => ErrorKind::NotFound,
        SwitchError::LastWorker(_) | SwitchError::Pinned { .. } => ErrorKind::Conflict,
        SwitchError::ForeignCpu(_) | SwitchError::Worker(_) => ErrorKind::Host,
    };
    Error::new(kind, error)
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
