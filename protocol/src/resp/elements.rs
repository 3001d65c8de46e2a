//! Taking an aggregate reply apart, without decoding its elements.

use super::{ReplyScanner, parse_integer};

/// The elements of a whole array, set, push or map, each as its encoded bytes. A map gives its keys
/// and values in turn.
#[derive(Clone, Debug)]
pub struct Elements<'a> {
    remaining: usize,
    rest: &'a [u8],
}

impl<'a> Elements<'a> {
    /// Returns `None` for a nil, and for a reply of any other type.
    pub fn of(reply: &'a [u8]) -> Option<Self> {
        let (line, rest) = reply.split_at(memchr::memchr(b'\n', reply)? + 1);
        let per_entry = match line[0] {
            b'*' | b'~' | b'>' => 1,
            b'%' => 2,
            _ => return None,
        };
        let count = usize::try_from(parse_integer(line[1..].trim_ascii_end())?).ok()?;
        let remaining = count.checked_mul(per_entry)?;
        Some(Self { remaining, rest })
    }

    /// How many the aggregate still declares.
    pub fn remaining(&self) -> usize {
        self.remaining
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.remaining = self.remaining.checked_sub(1)?;
        let element;
        let length = ReplyScanner::new(0).scan(self.rest).ok()??;
        (element, self.rest) = self.rest.split_at(length);
        Some(element)
    }
}
