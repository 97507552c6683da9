//! Splits a stream of JSON into single objects, so that a whole reply is never held in memory.
//!
//! Only strings and brackets are tracked here. `serde_json` validates each object afterwards.

use std::io::{self, BufRead};

use serde::Deserialize;

use crate::document::{MIB, Scanner};

pub const MAX_OBJECT_BYTES: usize = 16 * MIB as usize;
/// An oversized object is skipped. If it has not ended after this many bytes, the whole reply is
/// refused.
const MAX_SKIPPED_BYTES: usize = 4 * MAX_OBJECT_BYTES;
/// This much of an oversized object is kept, to find its name. The buffer also shrinks to this size
/// between two events.
const KEPT_BYTES: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the reply is cut short")]
    Truncated,
    #[error("{0}")]
    Malformed(String),
}

/// One JSON value. If it is too large, `exceeded_limit` says so, and `json` may hold
/// only its start.
pub struct RawJson<'a> {
    pub json: &'a [u8],
    pub exceeded_limit: Option<&'static str>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: Option<String>,
    pub r#continue: Option<String>,
}

pub struct Splitter<R> {
    input: R,
    buffer: Vec<u8>,
}

impl<R: BufRead> Splitter<R> {
    pub fn new(input: R) -> Self {
        Splitter { input, buffer: Vec::new() }
    }

    /// The next top-level object of a watch, or `None` at its clean end.
    pub fn next_object(&mut self) -> Result<Option<RawJson<'_>>, Error> {
        // Free the memory of a large event now, because the next one may be hours away.
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BYTES);
        match self.peek() {
            Ok(b'{') => self.value().map(Some),
            Ok(other) => Err(unexpected(other, "a JSON object")),
            Err(Error::Truncated) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Hands each element of a list's `items` to `each`.
    pub fn list(
        &mut self,
        each: &mut dyn FnMut(RawJson) -> Result<(), Error>,
    ) -> Result<ListMetadata, Error> {
        let (mut metadata, mut has_items) = (ListMetadata::default(), false);
        self.expect(b'{', "a JSON list object")?;
        let mut more = !self.accept(b'}')?;
        while more {
            let key = self.value()?.json;
            let (is_items, is_metadata) = (key == b"\"items\"", key == b"\"metadata\"");
            self.expect(b':', "`:`")?;
            if is_items && self.accept(b'[')? {
                let mut more_items = !self.accept(b']')?;
                while more_items {
                    each(self.value()?)?;
                    more_items = self.separator(b']')?;
                }
            } else {
                let json = self.value()?.json;
                if is_items && json != b"null" {
                    return Err(Error::Malformed("`items` is not a list".into()));
                }
                if is_metadata {
                    metadata = serde_json::from_slice(json).map_err(|error| {
                        Error::Malformed(format!("the list's metadata: {error}"))
                    })?;
                }
            }
            has_items |= is_items;
            more = self.separator(b'}')?;
        }
        // Insist on `items`. If any JSON object passed for an empty list, it would remove every
        // rule.
        if !has_items {
            return Err(Error::Malformed("not a list: it has no `items`".into()));
        }
        Ok(metadata)
    }

    fn peek(&mut self) -> Result<u8, Error> {
        let mut blank = 0;
        while blank < MAX_OBJECT_BYTES {
            let chunk = self.input.fill_buf()?;
            if chunk.is_empty() {
                return Err(Error::Truncated);
            }
            let rest = chunk.trim_ascii_start();
            let (skipped, next) = (chunk.len() - rest.len(), rest.first().copied());
            self.input.consume(skipped);
            if let Some(byte) = next {
                return Ok(byte);
            }
            blank += skipped;
        }
        Err(Error::Malformed("endless white space".into()))
    }

    fn accept(&mut self, wanted: u8) -> Result<bool, Error> {
        let found = self.peek()? == wanted;
        self.input.consume(usize::from(found));
        Ok(found)
    }

    fn expect(&mut self, wanted: u8, what: &str) -> Result<(), Error> {
        if self.accept(wanted)? { Ok(()) } else { Err(unexpected(self.peek()?, what)) }
    }

    /// Reads a comma and returns true, or reads `close` and returns false.
    fn separator(&mut self, close: u8) -> Result<bool, Error> {
        if self.accept(close)? { Ok(false) } else { self.expect(b',', "`,`").map(|()| true) }
    }

    fn value(&mut self) -> Result<RawJson<'_>, Error> {
        let first = self.peek()?;
        let (mut scanner, mut size) = (Scanner::default(), 0);
        self.buffer.clear();
        loop {
            let chunk = self.input.fill_buf()?;
            if chunk.is_empty() {
                return Err(Error::Truncated);
            }
            let end = scanner.find_end(chunk);
            let taken = end.unwrap_or(chunk.len());
            size += taken;
            if size <= MAX_OBJECT_BYTES {
                self.buffer.extend_from_slice(&chunk[..taken]);
            } else {
                self.buffer.truncate(KEPT_BYTES);
                self.buffer.shrink_to_fit();
            }
            self.input.consume(taken);
            if end.is_some() {
                break;
            }
            if size > MAX_SKIPPED_BYTES {
                let cause = "an object does not end within the limit of 16 MiB";
                return Err(Error::Malformed(cause.into()));
            }
        }
        if size == 0 {
            return Err(unexpected(first, "a JSON value"));
        }
        Ok(RawJson { json: &self.buffer, exceeded_limit: exceeded_limit(size) })
    }
}

pub fn exceeded_limit(bytes: usize) -> Option<&'static str> {
    (bytes > MAX_OBJECT_BYTES).then_some("larger than the limit of 16 MiB")
}

fn unexpected(byte: u8, expected: &str) -> Error {
    Error::Malformed(format!("expected {expected}, found `{}`", byte.escape_ascii()))
}

/// The first value of `text`, and what follows it.
fn split(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    let (value, rest) = text.split_at(Scanner::default().find_end(text).unwrap_or(text.len()));
    (value, rest.trim_ascii_start())
}

/// The text of each element of a valid JSON array, or `None` if `array` is another kind of value.
pub fn elements(array: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let mut rest = Some(array.strip_prefix(b"[")?);
    Some(std::iter::from_fn(move || {
        let (element, after) = split(rest?);
        rest = after.strip_prefix(b",");
        Some(element).filter(|element| !element.is_empty())
    }))
}

/// The text of one field's value. `json` may be truncated, and then the result may be too.
pub fn field<'a>(json: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut rest = json.trim_ascii_start().strip_prefix(b"{")?;
    loop {
        let (key, after_key) = split(rest);
        let (value, after_value) = split(after_key.strip_prefix(b":")?);
        if key.strip_prefix(b"\"")?.strip_suffix(b"\"")? == name.as_bytes() {
            return Some(value);
        }
        rest = after_value.strip_prefix(b",")?;
    }
}
