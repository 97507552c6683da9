//! Finds where a JSON value ends, by its strings and brackets alone. Nothing here recurses.

use super::DEEPEST_READ;

/// Scans one JSON value, which may arrive in any number of chunks. It does not validate the value.
#[derive(Default)]
pub struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// How many commas have been passed outside strings.
    pub commas: usize,
}

impl Scanner {
    pub fn find_end(&mut self, chunk: &[u8]) -> Option<usize> {
        for (at, byte) in chunk.iter().enumerate() {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' if self.in_string && self.depth == 0 => return Some(at + 1),
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' | b',' | b' ' | b'\n' | b'\r' | b'\t' if self.depth == 0 => {
                    return Some(at);
                }
                b'}' | b']' if self.depth == 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                b',' => self.commas += 1,
                _ => {}
            }
        }
        None
    }
}

/// Replaces each list and mapping below [`DEEPEST_READ`] with null. Code that recurses, such as that
/// of `serde_json::Value`, can then take any valid JSON.
pub(super) fn without_deep_values(mut json: &[u8]) -> Vec<u8> {
    let (mut kept, mut depth) = (Vec::new(), 0);
    while let Some(first) = json.first() {
        let is_cut = matches!(first, b'{' | b'[') && depth == DEEPEST_READ;
        let length = match first {
            _ if is_cut || *first == b'"' => Scanner::default().find_end(json),
            _ => Some(1),
        };
        let (part, rest) = json.split_at(length.unwrap_or(json.len()));
        match part {
            b"{" | b"[" => depth += 1,
            b"}" | b"]" => depth = depth.saturating_sub(1),
            _ => {}
        }
        kept.extend_from_slice(if is_cut { b"null" } else { part });
        json = rest;
    }
    kept
}
