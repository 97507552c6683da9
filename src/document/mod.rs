//! Reads YAML and JSON files, in UTF-8 or UTF-16, and converts them to JSON.

mod scanner;
mod yaml;

use std::io::{self, Read};
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;

pub use scanner::Scanner;
use yaml::RepeatedKey;

pub const MIB: u64 = 1 << 20;
pub const MAX_NESTING: usize = 64;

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
    #[error("nested deeper than {MAX_NESTING} levels")]
    TooDeep,
    #[error("its YAML aliases expand to more than 16 MiB")]
    AliasesTooLarge,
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
    read_bytes(path, limit).map(|bytes| decode(&bytes))
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
/// An invalid byte, such as Latin-1 in a comment, becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    // Files that were joined with `cat` have byte order marks in the middle too.
    encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "")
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

/// Converts each non-empty document of `text` to JSON. The caller must check each object against
/// [`MAX_NESTING`].
pub fn to_json(text: &str) -> Result<Vec<Vec<u8>>, Error> {
    // In a file of objects, a repeated key most often means a forgotten `---`. Accepting it would
    // silently drop a whole object.
    documents(text, RepeatedKey::Refuse)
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
    let documents = documents(text, RepeatedKey::LastWins)?;
    if documents.is_empty() {
        return Err(Error::Empty);
    }
    if documents.iter().any(|json| nesting(json) > MAX_NESTING) {
        return Err(Error::TooDeep);
    }
    let mapping = |json: &Vec<u8>| match serde_json::from_slice(json) {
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
fn documents(text: &str, repeated_key: RepeatedKey) -> Result<Vec<Vec<u8>>, Error> {
    let mut documents = match text.trim_start().starts_with(['{', '[']) {
        true => split_json(text).map_err(|error| Error::Json(error.to_string()))?,
        false => yaml::to_json(text, repeated_key)?,
    };
    documents.retain(|json| json != b"null");
    Ok(documents)
}

fn split_json(text: &str) -> serde_json::Result<Vec<Vec<u8>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut documents, mut start) = (Vec::new(), 0);
    while values.next().transpose()?.is_some() {
        documents.push(text[start..values.byte_offset()].trim().into());
        start = values.byte_offset();
    }
    Ok(documents)
}

pub fn nesting(json: &[u8]) -> usize {
    let mut scanner = Scanner::default();
    scanner.find_end(json);
    scanner.deepest
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn files_as_people_save_them_read_alike() {
        let clean = "a: 1\nb: [x, true]\n";
        let utf16: Vec<u8> = "\u{feff}"
            .encode_utf16()
            .chain(clean.encode_utf16())
            .flat_map(u16::to_le_bytes)
            .collect();
        let utf16_big_endian: Vec<u8> = utf16.chunks(2).flat_map(|it| [it[1], it[0]]).collect();
        for bytes in [
            clean.as_bytes(),
            &utf16,
            &utf16_big_endian,
            b"---\n{a: 1, b: [x, true],}",
            b"\xef\xbb\xbfa: 1\r\nb:\r\n- x\r\n- True\r\n",
            b"# caf\xe9\n---\n<<: {a: 5, b: &b [x]}\na: 1\nb: [x, true]\nc: null\n---\n",
            b"{\n\t\"a\": 1, \"b\": [\"x\", true], \"c\": null\n}",
            b"a: 0\na: 1\nb: [x, true]",
        ] {
            let read = to_mapping(&decode(bytes));
            assert_eq!(read, Ok(json!({"a": 1, "b": ["x", true]})), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn files_joined_with_cat_may_each_have_a_byte_order_mark() {
        for joined in
            ["\u{feff}a: 1\n---\n\u{feff}b: 2\n", "\u{feff}---\na: 1\n\u{feff}---\nb: 2\n"]
        {
            let read = to_mappings(&decode(joined.as_bytes()));
            assert_eq!(read, Ok(vec![json!({"a": 1}), json!({"b": 2})]), "{joined:?}");
        }
    }

    #[test]
    fn broken_json_is_refused_with_its_line() {
        for text in ["{\n// a note\n\"a\": 1}", "{\"a\": 1,\n}", "{\na: 1}"] {
            let error = to_mapping(text).unwrap_err().to_string();
            assert!(error.starts_with("not valid JSON") && error.contains("line 2"), "{error}");
        }
    }

    #[test]
    fn a_no_break_space_is_refused_where_it_would_hide_a_field() {
        for text in
            ["spec:\n\u{a0}\u{a0}a: 1\n", "b: 1\nspec: {a:\u{a0}1}", "b: 1\na:\u{a0}1\nc: 2"]
        {
            let error = to_json(text).unwrap_err().to_string();
            assert!(error.contains("line 2 has a no-break space"), "{text:?}: {error}");
        }
        assert_eq!(to_mapping("# a\u{a0}b\na: 1\u{a0}m"), Ok(json!({"a": "1\u{a0}m"})));
    }

    #[test]
    fn an_invalid_byte_is_refused_where_it_would_hide_a_field() {
        assert_eq!(to_json(&decode(b"spec:\n\xa0\xa0a: 1\n")), Err(Error::NotUtf8(2)));
    }

    #[test]
    fn hostile_documents_are_refused_by_cause() {
        let deep_json = "[".repeat(65) + &"]".repeat(65);
        assert_eq!(to_mapping(&deep_json), Err(Error::TooDeep));
        assert_eq!(to_mapping(&"- ".repeat(200)), Err(Error::TooDeep));
        assert!(to_mapping(&"- ".repeat(100_000)).is_err());
        assert!(matches!(to_json("kind: A\nkind: B\n"), Err(Error::RepeatedKey { line: 2, .. })));
        let mut bomb = "a0: &a0 [x]\n".to_owned();
        for level in 1..12 {
            bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
        }
        assert!(to_json(&bomb).is_err());
    }

    #[test]
    fn an_error_names_the_cause_and_shows_no_neighbouring_line() {
        let error = to_mapping("token: s3cret\nuser:\n\tname: x\n").unwrap_err().to_string();
        assert!(
            error.contains("tab") && error.contains("line 3") && !error.contains("s3cret"),
            "{error}"
        );
    }
}
