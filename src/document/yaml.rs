//! Converts a YAML parser's events to JSON text, which takes far less memory than a tree of values.
//!
//! Only null, `true`, `false` and plain integers get a type. Every other scalar becomes a string,
//! so a name such as `no` or `1e3` is kept as it was written.

use std::collections::BTreeMap;

use granit_parser::{Event, Parser, ScalarStyle, StrInput};

use super::{DEEPEST_READ, Error, without_deep_values};

/// About what it takes to keep an anchor or a mapping's field, beyond its text.
const ENTRY_BYTES: usize = 128;
/// A merge parses its value into a tree, which takes up to this many times the text's size.
const TREE_FACTOR: usize = 32;
/// This bounds the parser's memory. Kubernetes' own parsers stop at 10,000 levels.
const MAX_NESTING: usize = 200_000;
const NO_BREAK_SPACE: char = '\u{a0}';

#[derive(Clone, Copy, PartialEq)]
pub enum RepeatedKey {
    Refuse,
    LastWins,
}

type Json = Vec<u8>;

/// A mapping's keys and values.
type Fields = BTreeMap<Json, Json>;

struct Converter<'a> {
    events: Parser<'a, StrInput<'a>>,
    text: &'a str,
    line: usize,
    repeated_key: RepeatedKey,
    anchors: BTreeMap<usize, Json>,
    /// The memory that the converted text takes, and the most that it may. Without a limit, a few
    /// lines of aliases could expand to gigabytes.
    used: u64,
    limit: u64,
}

pub fn to_json(
    text: &str,
    repeated_key: RepeatedKey,
    limit: u64,
    each: &mut dyn FnMut(Json) -> Result<(), Error>,
) -> Result<(), Error> {
    let options = granit_parser::options! {
        flow_nesting_limit: MAX_NESTING,
        block_nesting_limit: MAX_NESTING,
        emit_comments: false,
    };
    let events = Parser::new_from_str_with_options(text, options);
    let mut reader =
        Converter { events, text, line: 0, repeated_key, anchors: BTreeMap::new(), used: 0, limit };
    loop {
        match reader.next()? {
            Event::StreamEnd { .. } => return Ok(()),
            Event::DocumentStart { .. } => reader.node(0)?.map_or(Ok(()), &mut *each)?,
            _ => {}
        }
    }
}

impl<'a> Converter<'a> {
    fn next(&mut self) -> Result<Event<'a>, Error> {
        let event = self.events.next().ok_or_else(|| Error::Yaml("it ends too soon".into()))?;
        let (event, span) = event.map_err(|error| self.syntax_error(&error))?;
        self.line = span.start.line();
        Ok(event)
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        self.used += bytes as u64;
        if self.used > self.limit { Err(Error::ExpandsTooFar(self.limit)) } else { Ok(()) }
    }

    /// Text from a web page often has no-break spaces. Nobody can see them, so the error names one.
    fn syntax_error(&self, error: &dyn std::error::Error) -> Error {
        Error::Yaml(match self.text.lines().position(|line| line.contains(NO_BREAK_SPACE)) {
            Some(index) => format!("{error}; {}", Error::NoBreakSpace(index + 1)),
            None => error.to_string(),
        })
    }

    /// The next value, or `None` at the end of the sequence or mapping that holds it.
    fn node(&mut self, depth: usize) -> Result<Option<Json>, Error> {
        let (json, anchor) = match self.next()? {
            // Skip the deeper levels, to bound the recursion.
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. }
                if depth == DEEPEST_READ =>
            {
                (self.skip_to_end().map(|()| plain(""))?, anchor_id)
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let is_text = !matches!(style, ScalarStyle::Plain { .. })
                    || tag.is_some_and(|tag| tag.to_string().ends_with("str"));
                // JSON takes six bytes for a control character.
                self.reserve(value.len() + 5 * value.bytes().filter(|it| *it < b' ').count() + 3)?;
                (if is_text { quoted(&value) } else { plain(&value) }, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => (self.sequence(depth + 1)?, anchor_id),
            Event::MappingStart { anchor_id, .. } => (self.mapping(depth + 1)?, anchor_id),
            Event::Alias { anchor_id, .. } => {
                let unknown = || Error::Yaml("an alias refers to itself".into());
                self.reserve(self.anchors.get(&anchor_id).ok_or_else(unknown)?.len())?;
                (self.anchors[&anchor_id].clone(), 0)
            }
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.reserve(json.len() + ENTRY_BYTES)?;
            self.anchors.insert(anchor, json.clone());
        }
        Ok(Some(json))
    }

    /// A stray character in the indentation becomes part of the key. The field would then count as
    /// unknown, and be ignored silently.
    fn check_key(&self, key: &str) -> Result<(), Error> {
        if key.contains(NO_BREAK_SPACE) {
            return Err(Error::NoBreakSpace(self.line));
        }
        if key.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error::NotUtf8(self.line));
        }
        Ok(())
    }

    fn skip_to_end(&mut self) -> Result<(), Error> {
        let mut open = 1;
        while open > 0 {
            // The parser keeps the anchors of this part too.
            self.reserve(16)?;
            match self.next()? {
                Event::SequenceStart { .. } | Event::MappingStart { .. } => open += 1,
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => open -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    fn sequence(&mut self, depth: usize) -> Result<Json, Error> {
        let mut json = vec![b'['];
        while let Some(item) = self.node(depth)? {
            append(&mut json, &[&item, b","]);
        }
        Ok(closed(json, b']'))
    }

    fn mapping(&mut self, depth: usize) -> Result<Json, Error> {
        let (mut own, mut merged, mut overhead) = (Fields::new(), Fields::new(), 0);
        while let Some(key) = self.node(depth)? {
            // A YAML key may be of any type, but a JSON key must be a string.
            let key =
                if key.starts_with(b"\"") { key } else { quoted(&String::from_utf8_lossy(&key)) };
            self.check_key(&String::from_utf8_lossy(&key))?;
            if self.repeated_key == RepeatedKey::Refuse && own.contains_key(&key) {
                let key = String::from_utf8_lossy(&key[..key.len().min(64)]).into();
                return Err(Error::RepeatedKey { key, line: self.line });
            }
            let value = self.node(depth)?.unwrap_or_else(|| plain(""));
            let is_merge = key == b"\"<<\"";
            let bytes =
                if is_merge { value.len().saturating_mul(TREE_FACTOR) } else { ENTRY_BYTES };
            self.reserve(bytes)?;
            overhead += bytes as u64;
            if is_merge {
                merge(&mut merged, &value);
            } else {
                own.insert(key, value);
            }
        }
        self.used -= overhead;
        merged.append(&mut own);
        let mut json = vec![b'{'];
        for (key, value) in merged {
            append(&mut json, &[&key, b":", &value, b","]);
        }
        Ok(closed(json, b'}'))
    }
}

/// Applies a YAML merge key (`<<`). Its value is one mapping, or a list of mappings in which the
/// earliest wins.
fn merge(into: &mut Fields, sources: &[u8]) {
    let sources = without_deep_values(sources);
    let sources = serde_json::from_slice::<serde_json::Value>(&sources).unwrap_or_default();
    let sources = sources.as_array().map_or(std::slice::from_ref(&sources), Vec::as_slice);
    for (key, value) in sources.iter().filter_map(serde_json::Value::as_object).flatten() {
        into.entry(quoted(key)).or_insert_with(|| value.to_string().into());
    }
}

/// Grows by a quarter where `Vec` would double, since the text may be most of our memory.
fn append(json: &mut Json, parts: &[&[u8]]) {
    let length = parts.iter().map(|part| part.len()).sum::<usize>();
    if json.capacity() - json.len() < length {
        json.reserve_exact(length + json.len() / 4);
    }
    parts.iter().for_each(|part| json.extend_from_slice(part));
}

fn closed(mut json: Json, bracket: u8) -> Json {
    json.pop_if(|last| *last == b',');
    json.push(bracket);
    json
}

fn quoted(text: &str) -> Json {
    serde_json::to_vec(text).unwrap_or_default()
}

fn plain(text: &str) -> Json {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => "null".into(),
        "true" | "True" | "TRUE" => "true".into(),
        "false" | "False" | "FALSE" => "false".into(),
        _ if text.parse::<i64>().is_ok_and(|number| number.to_string() == text) => text.into(),
        _ => quoted(text),
    }
}
