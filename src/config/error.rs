//! Bad usage or configuration. Each error names the flag or the file, and the cause.

use super::file::{API_VERSION, KIND};
use crate::document;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An error, with the name of the flag, file or field that caused it.
    #[error("{0}: {1}")]
    In(String, Box<Error>),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Document(#[from] document::Error),
    #[error(transparent)]
    Arguments(#[from] lexopt::Error),

    /// Holds the flag as the user wrote it, and a hint.
    #[error("unknown flag {0}; {1}")]
    UnknownFlag(String, String),
    #[error("unknown command {0:?}; {1}")]
    UnknownCommand(String, String),
    #[error("explain takes one target: a Service's name, IP:PORT, :NODEPORT or a chain's name")]
    NoTarget,
    #[error("{0} takes no argument, but got {1:?}")]
    ExtraArgument(String, String),
    #[error("unexpected {0:?}; write --flag={0}")]
    DetachedValue(String),
    #[error("--{0} applies only to: {1}")]
    WrongCommand(&'static str, String),

    #[error("works only with --config; give the field's own flag instead")]
    NeedsConfig,
    #[error("this is a ConfigMap; save its `config.conf` entry alone")]
    ConfigMap,
    #[error("kind is {0:?}; expected {KIND}")]
    WrongKind(String),
    #[error("`kind: {KIND}` is missing")]
    NoKind,
    #[error("apiVersion is {0:?}; expected {API_VERSION}")]
    WrongVersion(String),
    #[error("`apiVersion: {API_VERSION}` is missing")]
    NoVersion,

    #[error("expected {0}")]
    Expected(&'static str),
    /// Holds the invalid text, and a description of what was expected.
    #[error("{0:?} is not {1}")]
    Not(String, String),
    #[error("{0} is not between {1} and {2}")]
    OutOfRange(String, i32, i32),
    #[error("{0:?} is too long")]
    TooLong(String),
    #[error("{0:?} is negative")]
    Negative(String),
    #[error("must be greater than 0")]
    Zero,
    #[error("takes at most one range for each family")]
    TwoRanges,
    #[error("must be set, because the host name is empty")]
    NoHostName,
    #[error("must be set when --detect-local-mode is {0}")]
    NeededToDetect(String),
}

impl Error {
    pub fn within(self, place: impl ToString) -> Error {
        Error::In(place.to_string(), self.into())
    }

    pub(super) fn not(text: &str, expected: &str) -> Error {
        Error::Not(text.into(), expected.into())
    }
}
