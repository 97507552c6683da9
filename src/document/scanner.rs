//! Finds where a JSON value ends, by its strings and brackets alone.

/// Scans one JSON value, which may arrive in any number of chunks. It does not validate the value.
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
                at += chunk[at..].iter().position(|byte| matches!(byte, b'"' | b'\\'))? + 1;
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
