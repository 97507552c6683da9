//! Reads the files that people write, YAML or JSON in any common encoding, as plain JSON.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub const MIB: u64 = 1 << 20;
pub const MAX_NESTING: usize = 64;

/// Reads a whole file, refusing one larger than `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    let size = file.metadata()?.len();
    let mut bytes = Vec::new();
    // A device or pipe claims no size, so the read has its own limit.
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
    read_bytes(path, limit).map(decode)
}

/// Decodes UTF-8 or, after its byte order mark, UTF-16, as PowerShell's `>` writes it.
/// Other bytes, such as Latin-1 in a comment, are replaced.
pub fn decode(bytes: Vec<u8>) -> String {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().map(|u| unit(*u)).collect::<Vec<_>>())
    };
    let mut text = match bytes.as_slice() {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    };
    // Files joined with `cat` carry a mark in the middle too.
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    text
}

/// Each non-empty document of `text` as JSON, without its null fields.
pub fn to_json(text: &str) -> Result<Vec<Vec<u8>>, String> {
    // A repeated key here is most often a forgotten `---`, which would hide a whole object.
    transcode(text, DuplicateKeyPolicy::Error)
}

/// The one mapping that a config or kubeconfig holds. As in Go, a repeated key's last value wins.
pub fn to_mapping(text: &str) -> Result<Value, String> {
    let mut mappings = to_mappings(text)?;
    match (mappings.pop(), mappings.len()) {
        (Some(mapping), 0) => Ok(mapping),
        (_, more) => Err(format!("holds {} documents; expected one", more + 1)),
    }
}

/// The mappings of a file that has at least one.
pub fn to_mappings(text: &str) -> Result<Vec<Value>, String> {
    let documents = transcode(text, DuplicateKeyPolicy::LastWins)?;
    if documents.is_empty() {
        return Err("the file is empty".into());
    }
    let mapping = |json: &Vec<u8>| match serde_json::from_slice(json) {
        Ok(value @ Value::Object(_)) => Ok(value),
        _ => Err("expected a YAML or JSON mapping of `key: value` lines".to_owned()),
    };
    documents.iter().map(mapping).collect()
}

fn transcode(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Vec<u8>>, String> {
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        match serde_json::Deserializer::from_str(text).into_iter().collect() {
            Ok(documents) => return Ok(non_empty(documents)),
            // It may be YAML's flow style, or JSON with comments or trailing commas.
            Err(error) => json_error = Some(format!("not valid JSON: {error}")),
        }
    }
    // Aliases may add a million nodes to what the text spells out, and no more.
    let nodes = text.len() + 1_000_000;
    let options = serde_saphyr::options! {
        // A snippet would print the neighbouring lines, tokens included.
        with_snippet: false,
        duplicate_keys: duplicate_keys,
        leading_zero_numbers_as_strings: true,
        budget: serde_saphyr::budget! {
            max_depth: MAX_NESTING,
            max_documents: nodes,
            max_events: 2 * nodes,
            max_nodes: nodes,
            max_total_scalar_bytes: text.len() + 16 * MIB as usize,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map(non_empty)
        .map_err(|error| json_error.unwrap_or_else(|| describe_yaml_error(&error)))
}

fn describe_yaml_error(error: &serde_saphyr::Error) -> String {
    let message = error.to_string();
    if message.contains("Depth") || message.contains("recursion") {
        return format!("nested deeper than {MAX_NESTING} levels");
    }
    // The parser appends advice for programmers to this one.
    match (message.split_once(", set DuplicateKeyPolicy"), error.location()) {
        (Some((cause, _)), Some(at)) => {
            format!("{cause} at line {}; is a `---` missing between two objects?", at.line())
        }
        _ => format!("not valid YAML: {message}"),
    }
}

fn non_empty(documents: Vec<Json>) -> Vec<Vec<u8>> {
    documents.into_iter().map(|json| json.0).filter(|json| json != b"null").collect()
}

/// A document written straight out as JSON text, which is far smaller than a tree of values.
struct Json(Vec<u8>);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut out = Vec::new();
        Writer { out: &mut out, depth: 0 }.deserialize(from)?;
        Ok(Json(out))
    }
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    depth: usize,
}

impl Writer<'_> {
    fn scalar<E: de::Error>(&mut self, value: impl serde::Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.out, &value).map_err(E::custom)
    }

    fn nested<E: de::Error>(&mut self) -> Result<Writer<'_>, E> {
        if self.depth == MAX_NESTING {
            return Err(E::custom(format_args!("nested deeper than {MAX_NESTING} levels")));
        }
        Ok(Writer { out: self.out, depth: self.depth + 1 })
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Writer<'_> {
    type Value = ();
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Writer<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML or JSON value")
    }
    fn visit_bool<E: de::Error>(mut self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }
    fn visit_i64<E: de::Error>(mut self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }
    fn visit_u64<E: de::Error>(mut self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }
    fn visit_f64<E: de::Error>(mut self, value: f64) -> Result<(), E> {
        // Tools that hold every number as a float write 80 as `80.0`.
        let whole = value.fract() == 0.0 && value.abs() < 1e15;
        if whole { self.scalar(value as i64) } else { self.scalar(value) }
    }
    fn visit_str<E: de::Error>(mut self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }
    fn visit_unit<E: de::Error>(mut self) -> Result<(), E> {
        self.scalar(())
    }
    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.out.push(b'[');
        while items.next_element_seed(self.nested()?)?.is_some() {
            self.out.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        self.out.push(b'{');
        loop {
            let field_start = self.out.len();
            if fields.next_key_seed(self.nested()?)?.is_none() {
                break;
            }
            // YAML keys may be numbers or booleans; JSON's may not.
            if self.out[field_start] != b'"' {
                let key = self.out.split_off(field_start);
                self.scalar(String::from_utf8_lossy(&key))?;
            }
            self.out.push(b':');
            let value_start = self.out.len();
            fields.next_value_seed(self.nested()?)?;
            if &self.out[value_start..] == b"null" {
                self.out.truncate(field_start);
            } else {
                self.out.push(b',');
            }
        }
        self.close(b'}');
        Ok(())
    }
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
        for bytes in [
            clean.as_bytes(),
            &utf16,
            b"\xef\xbb\xbfa: 1\r\nb:\r\n- x\r\n- yes\r\n",
            b"# caf\xe9\n---\na: 1.0\nb: [x, true]\nc: null\n---\n",
            b"{\n\t\"a\": 1, \"b\": [\"x\", true], \"c\": null\n}",
            b"a: 0\na: 1\nb: [x, true]",
        ] {
            let read = to_mapping(&decode(bytes.to_vec()));
            assert_eq!(read, Ok(json!({"a": 1, "b": ["x", true]})), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn hostile_documents_are_refused_by_cause() {
        let deep_json = "[".repeat(65) + &"]".repeat(65);
        assert!(to_json(&deep_json).unwrap_err().contains("deeper than 64"));
        assert!(to_json(&"- ".repeat(1000)).unwrap_err().contains("deeper than 64"));
        assert!(to_json("kind: A\nkind: B\n").unwrap_err().contains("`---`"));
        let mut bomb = "a0: &a0 [x]\n".to_owned();
        for level in 1..12 {
            bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
        }
        assert!(to_json(&bomb).is_err());
    }

    #[test]
    fn an_error_shows_no_neighbouring_line() {
        assert!(!to_mapping("token: s3cret\n  bad: [\n").unwrap_err().contains("s3cret"));
    }
}
