//! What is wrong with a port's keys.

use std::fmt::Display;
use std::io;

/// A mistake in a port's keys. Its text names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

impl KeyError {
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }

    /// Says where the mistake is, such as in which port.
    pub fn within(self, place: impl Display) -> Self {
        Self(format!("{place}: {self}"))
    }
}

impl From<KeyError> for io::Error {
    fn from(error: KeyError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

/// Returns a [`KeyError`] with the formatted message, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::KeyError::new(format_args!($($message)+)));
        }
    };
}

/// A user's text for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
