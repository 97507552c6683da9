//! Reads DER, in which each element is a tag, a length and a content. `None` means malformed.

pub const BOOLEAN: u8 = 0x01;
pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const UTC_TIME: u8 = 0x17;
pub const GENERALIZED_TIME: u8 = 0x18;
pub const SEQUENCE: u8 = 0x30;

/// The tag `[number]` of a simple value.
pub const fn field(number: u8) -> u8 {
    0x80 | number
}

/// The tag `[number]` of a value that holds other elements.
pub const fn nested_field(number: u8) -> u8 {
    0xa0 | number
}

#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub tag: u8,
    pub content: &'a [u8],
    /// With the tag and the length.
    pub whole: &'a [u8],
}

/// The elements that are yet to be read.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Reads inside the sequence that `bytes` hold, with nothing after it.
    pub fn sequence(bytes: &'a [u8]) -> Option<Reader<'a>> {
        let mut outer = Reader(bytes);
        outer.take(SEQUENCE).filter(|_| outer.is_empty()).map(Reader)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any(&mut self) -> Option<Element<'a>> {
        // A length must be written in the shortest way.
        let (tag, header, length) = match *self.0 {
            [tag, short @ 0..=0x7f, ..] => (tag, 2, short.into()),
            [tag, 0x81, low @ 0x80..=0xff, ..] => (tag, 3, low.into()),
            [tag, 0x82, high @ 1..=0xff, low, ..] => (tag, 4, u16::from_be_bytes([high, low])),
            _ => return None,
        };
        let whole = self.0.split_off(..header + usize::from(length))?;
        let is_tag_of_one_byte = tag & 0x1f != 0x1f;
        is_tag_of_one_byte.then(|| Element { tag, content: &whole[header..], whole })
    }

    pub fn element(&mut self, tag: u8) -> Option<Element<'a>> {
        self.any().filter(|element| element.tag == tag)
    }

    /// The content of the next element, which must have this tag.
    pub fn take(&mut self, tag: u8) -> Option<&'a [u8]> {
        Some(self.element(tag)?.content)
    }

    /// The same for an element that may be absent.
    pub fn optional(&mut self, tag: u8) -> Option<Option<&'a [u8]>> {
        if self.0.first() == Some(&tag) { self.take(tag).map(Some) } else { Some(None) }
    }

    /// A boolean that is false if it is absent.
    pub fn flag(&mut self) -> Option<bool> {
        match self.optional(BOOLEAN)? {
            None | Some([0]) => Some(false),
            Some([0xff]) => Some(true),
            Some(_) => None,
        }
    }

    /// An integer that may be absent, and may not be negative.
    pub fn count(&mut self, tag: u8) -> Option<Option<usize>> {
        let append = |sum: usize, byte: &u8| sum.saturating_mul(256).saturating_add((*byte).into());
        match self.optional(tag)? {
            None => Some(None),
            Some(bytes @ [0..=0x7f, ..]) => Some(Some(bytes.iter().fold(0, append))),
            Some(_) => None,
        }
    }

    /// A bit string of whole bytes.
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        self.take(BIT_STRING)?.strip_prefix(&[0])
    }

    /// All remaining elements.
    pub fn list(mut self) -> Option<Vec<Element<'a>>> {
        let mut elements = Vec::new();
        while !self.is_empty() {
            elements.push(self.any()?);
        }
        Some(elements)
    }

    /// The first element of each remaining sequence.
    pub fn heads(mut self) -> Option<Vec<Element<'a>>> {
        let mut heads = Vec::new();
        while !self.is_empty() {
            heads.push(Reader(self.take(SEQUENCE)?).any()?);
        }
        Some(heads)
    }
}
