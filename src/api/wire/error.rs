//! What can be wrong with one object, or with one of its ports.

use super::{MAX_NAME_BYTES, shorten};

#[derive(Debug, thiserror::Error)]
pub enum ValidationError {
    #[error("metadata.name is missing")]
    NoName,
    #[error("a name may not contain `/` or `:`, or be longer than {MAX_NAME_BYTES} bytes")]
    AmbiguousName,
    #[error("it has no port number")]
    NoPortNumber,
    #[error("another port has the same name and protocol")]
    RepeatedPort,
    #[error("protocol {:?} is unknown", shorten(.0, 64))]
    UnknownProtocol(String),
    #[error("{field} {:?} is not {expected}", shorten(text, 64))]
    BadValue { field: &'static str, text: String, expected: &'static str },
}

impl ValidationError {
    pub(super) fn value(
        field: &'static str,
        text: &str,
        expected: &'static str,
    ) -> ValidationError {
        ValidationError::BadValue { field, text: text.into(), expected }
    }
}
