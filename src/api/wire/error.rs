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
    /// Holds the field's name, its text, and a description of what was expected.
    #[error("{} {:?} is not {}", .0, shorten(.1, 64), .2)]
    BadValue(&'static str, String, &'static str),
}
