//! Finds where a JSON value ends, by its strings and brackets alone.

/// The value may arrive in any number of chunks.
#[derive(Default)]
pub struct Scanner {
    depth: usize,
    pub deepest: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    pub fn find_end(&mut self, chunk: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = chunk.get(at) {
            if std::mem::take(&mut self.escaped) {
                at += 1;
            } else if self.in_string {
                at += find_quote_or_escape(&chunk[at..])? + 1;
                self.escaped = chunk[at - 1] == b'\\';
                self.in_string = self.escaped;
                if !self.in_string && self.depth == 0 {
                    return Some(at);
                }
            } else {
                match byte {
                    b'"' => self.in_string = true,
                    b'{' | b'[' => {
                        self.depth += 1;
                        self.deepest = self.deepest.max(self.depth);
                    }
                    b'}' | b']' | b',' | b' ' | b'\n' | b'\r' | b'\t' if self.depth == 0 => {
                        return Some(at);
                    }
                    b'}' | b']' if self.depth == 1 => return Some(at + 1),
                    b'}' | b']' => self.depth -= 1,
                    _ => {}
                }
                at += 1;
            }
        }
        None
    }
}

/// Most of a list's bytes are in strings, so this looks at eight of them at a time.
fn find_quote_or_escape(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let mut at = 0;
    while let Some(bytes) = text[at..].first_chunk() {
        let word = u64::from_le_bytes(*bytes);
        let (quotes, escapes) = (word ^ (ONES * b'"' as u64), word ^ (ONES * b'\\' as u64));
        // The lowest bit that is left is in the first byte that is zero.
        let zeros = (quotes.wrapping_sub(ONES) & !quotes) | (escapes.wrapping_sub(ONES) & !escapes);
        match zeros & (ONES << 7) {
            0 => at += 8,
            found => return Some(at + found.trailing_zeros() as usize / 8),
        }
    }
    Some(at + text[at..].iter().position(|byte| matches!(byte, b'"' | b'\\'))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_quote_or_escape_is_found_among_any_other_bytes() {
        for filler in (0..=255).filter(|byte| !b"\"\\".contains(byte)) {
            assert_eq!(find_quote_or_escape(&[filler; 20]), None);
            for (at, wanted) in (0..19).flat_map(|at| [(at, b'"'), (at, b'\\')]) {
                let mut text = [filler; 20];
                (text[at], text[19]) = (wanted, b'"');
                assert_eq!(find_quote_or_escape(&text), Some(at), "{text:?}");
            }
        }
    }
}
