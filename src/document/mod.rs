//! Reads YAML and JSON files, in UTF-8 or UTF-16, and converts them to JSON.

mod scanner;
mod yaml;

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;

pub use scanner::Scanner;
use scanner::without_deep_values;
use yaml::RepeatedKey;

pub const MIB: u64 = 1 << 20;
/// No field that the proxy reads is nested this deep, so whatever is deeper can be left out.
const DEEPEST_READ: usize = 64;
/// The most text in files of objects. Reading it takes up to five times as much memory.
pub const MAX_OBJECTS_BYTES: u64 = 48 * MIB;
/// The most text in any other document, once its YAML aliases are expanded.
const MAX_MAPPING_BYTES: u64 = 4 * MIB;
const MAX_DOCUMENTS: usize = 100_000;

/// One document, as JSON.
pub type Document<'a> = Cow<'a, [u8]>;

/// Why a file cannot be parsed. No message quotes a value, because the value might be a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the file is empty")]
    Empty,
    #[error("holds {0} documents; expected one")]
    ManyDocuments(usize),
    #[error("expected a YAML or JSON mapping of `key: value` lines")]
    NotAMapping,
    #[error("not valid JSON: {0}; to allow trailing commas or YAML, start the file with `---`")]
    Json(String),
    #[error("not valid YAML: {0}")]
    Yaml(String),
    #[error("it expands to more than the limit of {} MiB", .0 / MIB)]
    ExpandsTooFar(u64),
    #[error("it has more than the limit of {MAX_DOCUMENTS} documents")]
    TooManyDocuments,
    #[error("the key {key} is repeated at line {line}; is a `---` missing between two objects?")]
    RepeatedKey { key: String, line: usize },
    #[error("line {0} has a no-break space (U+00A0); replace it with a plain space")]
    NoBreakSpace(usize),
    #[error("line {0} has a key that is not valid UTF-8; save the file as UTF-8")]
    NotUtf8(usize),
}

/// Reads a whole file, refusing one larger than `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    let size = file.metadata()?.len();
    let mut bytes = Vec::new();
    // A device or a pipe reports a size of 0, so the read itself is limited too.
    if size <= limit {
        bytes.reserve_exact(size as usize);
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    if size.max(bytes.len() as u64) > limit {
        return Err(io::Error::other(format!("larger than the limit of {} MiB", limit / MIB)));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let bytes = read_bytes(path, limit)?;
    // Decoding makes three bytes of each invalid one.
    let invalid = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum::<usize>();
    if (bytes.len() + 2 * invalid) as u64 > limit {
        return Err(io::Error::other(Error::ExpandsTooFar(limit)));
    }
    Ok(decode(&bytes))
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
/// An invalid byte, such as Latin-1 in a comment, becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _) = encoding::decode(bytes, encoding::DecoderTrap::Replace, encoding::all::UTF_8);
    // Files that were joined with `cat` have byte order marks in the middle too.
    let mut text = text.unwrap_or_default();
    text.retain(|letter| letter != '\u{feff}');
    text
}

/// Parses a boolean in any spelling that Go's flags or YAML 1.1 accept.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "y" | "on" => Some(true),
        "false" | "f" | "0" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}

/// Parses an integer. `80.0` counts too, because some tools write every number as a float.
pub fn parse_integer(text: &str) -> Option<i64> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).replace('_', "").parse().ok()
}

/// Converts each non-empty document of `text` to JSON. That may be nested to any depth.
pub fn to_json(text: &str) -> Result<Vec<Document<'_>>, Error> {
    // In a file of objects, a repeated key most often means a forgotten `---`. Accepting it would
    // silently drop a whole object.
    documents(text, RepeatedKey::Refuse, MAX_OBJECTS_BYTES)
}

/// Parses a file that must hold exactly one mapping, such as a kubeconfig.
pub fn to_mapping(text: &str) -> Result<Value, Error> {
    let mut mappings = to_mappings(text)?;
    match (mappings.pop(), mappings.len()) {
        (Some(mapping), 0) => Ok(mapping),
        (_, more) => Err(Error::ManyDocuments(more + 1)),
    }
}

/// Parses a file of one or more mappings, and drops their null fields. If a key is repeated, its
/// last value wins, as it does in Kubernetes' own programs.
pub fn to_mappings(text: &str) -> Result<Vec<Value>, Error> {
    let documents = documents(text, RepeatedKey::LastWins, MAX_MAPPING_BYTES)?;
    if documents.is_empty() {
        return Err(Error::Empty);
    }
    let mapping = |json: &Document| match serde_json::from_slice(&without_deep_values(json)) {
        Ok(value @ Value::Object(_)) => Ok(without_nulls(value)),
        _ => Err(Error::NotAMapping),
    };
    documents.iter().map(mapping).collect()
}

fn without_nulls(mut value: Value) -> Value {
    let clean = |inner: &mut Value| *inner = without_nulls(inner.take());
    match &mut value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(clean);
        }
        Value::Array(items) => items.iter_mut().for_each(clean),
        _ => {}
    }
    value
}

/// As in Kubernetes' own decoder, a text that opens with a bracket is JSON, and any other is YAML.
fn documents(
    text: &str,
    repeated_key: RepeatedKey,
    limit: u64,
) -> Result<Vec<Document<'_>>, Error> {
    let mut documents = Vec::new();
    let mut add = |json| {
        documents.extend(Some(json).filter(|json: &Document| **json != *b"null"));
        if documents.len() > MAX_DOCUMENTS { Err(Error::TooManyDocuments) } else { Ok(()) }
    };
    match text.trim_start().starts_with(['{', '[']) {
        true => split_json(text, &mut |json| add(json.as_bytes().into()))?,
        false => yaml::to_json(text, repeated_key, limit, &mut |json| add(json.into()))?,
    }
    Ok(documents)
}

fn split_json<'a>(
    text: &'a str,
    each: &mut dyn FnMut(&'a str) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut start = 0;
    while values.next().transpose().map_err(|error| Error::Json(error.to_string()))?.is_some() {
        each(text[start..values.byte_offset()].trim())?;
        start = values.byte_offset();
    }
    Ok(())
}
