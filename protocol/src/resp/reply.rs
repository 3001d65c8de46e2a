//! Replies in RESP2 and RESP3.

use super::request::length_line;

/// How deep the scanner can go before it first allocates.
const USUAL_DEPTH: usize = 16;

/// Why a stream of replies cannot be followed any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    /// An element starts with this byte.
    #[error("a reply has the unknown type {0:#04x}")]
    UnknownType(u8),
    /// A length is not a number, or is out of range.
    #[error("a reply has an invalid length")]
    Length,
    /// A line or a value does not end in CRLF.
    #[error("a reply lacks a CRLF")]
    LineEnding,
}

/// Finds the ends of replies in a stream. It keeps none of the bytes.
///
/// An attribute counts as part of the value that follows it.
#[derive(Clone, Debug)]
pub struct ReplyScanner {
    state: State,
    /// Elements of this reply that have yet to start, at any depth.
    missing: u64,
    /// For each open aggregate, the value that `missing` has when it ends.
    open: Vec<u64>,
    max_depth: usize,
    is_too_deep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Between,
    Element,
    Line {
        after_return: bool,
    },
    Length {
        kind: u8,
        number: Number,
    },
    Blob(u64),
    /// This much of the ending of a blob, or of a null's `-1`, is still to come.
    Literal(&'static [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Number {
    Unstarted,
    Digits(u64),
    Ending(u64),
}

impl ReplyScanner {
    /// Makes a scanner that notes when aggregates nest deeper than `max_depth`.
    pub fn new(max_depth: usize) -> Self {
        Self {
            state: State::Between,
            missing: 0,
            open: Vec::with_capacity(USUAL_DEPTH.min(max_depth)),
            max_depth,
            is_too_deep: false,
        }
    }

    /// Takes the next bytes of the stream. If a reply ends among them, it returns how many belong to
    /// that reply, and has not looked at the others. Otherwise it has taken them all.
    #[inline]
    pub fn scan(&mut self, bytes: &[u8]) -> Result<Option<usize>, ReplyError> {
        if self.is_between_replies()
            && let Some(rest) = after_usual_reply(bytes)
        {
            self.is_too_deep = false;
            return Ok(Some(bytes.len() - rest.len()));
        }
        self.scan_by_steps(bytes)
    }

    fn scan_by_steps(&mut self, bytes: &[u8]) -> Result<Option<usize>, ReplyError> {
        let mut rest = bytes;
        while let [byte, after @ ..] = rest {
            let has_ended = match self.state {
                State::Line { after_return } => self.scan_line(&mut rest, after_return),
                State::Blob(size) => {
                    let count = size.min(rest.len() as u64);
                    rest = &rest[count as usize..];
                    self.state = State::blob(size - count);
                    false
                }
                _ => {
                    rest = after;
                    self.step(*byte)?
                }
            };
            if has_ended && self.end_element() {
                return Ok(Some(bytes.len() - rest.len()));
            }
        }
        Ok(None)
    }

    /// Whether the next byte starts a reply.
    #[inline]
    pub fn is_between_replies(&self) -> bool {
        self.state == State::Between
    }

    /// How many bytes of the current string are still to come, without its CRLF.
    #[inline]
    pub fn rest_of_value(&self) -> u64 {
        match self.state {
            State::Blob(size) => size,
            _ => 0,
        }
    }

    /// Takes `count` bytes unseen, or [`rest_of_value`](Self::rest_of_value) if that is less.
    pub fn skip(&mut self, count: u64) {
        if let State::Blob(size) = self.state {
            self.state = State::blob(size.saturating_sub(count));
        }
    }

    /// Whether the current reply, or the one just ended, nests too deeply. Its end is still found.
    #[inline]
    pub fn is_too_deep(&self) -> bool {
        self.is_too_deep
    }

    #[inline]
    fn scan_line(&mut self, rest: &mut &[u8], mut after_return: bool) -> bool {
        while let [byte, after @ ..] = *rest {
            *rest = after;
            if after_return && *byte == b'\n' {
                return true;
            }
            after_return = *byte == b'\r';
        }
        self.state = State::Line { after_return };
        false
    }

    /// Takes one byte of a type, a length or an ending. Returns whether it ends an element.
    #[inline]
    fn step(&mut self, byte: u8) -> Result<bool, ReplyError> {
        self.state = match self.state {
            State::Length { kind, number } => {
                let number = match (number, byte) {
                    (Number::Unstarted, b'-') if matches!(kind, b'$' | b'*') => {
                        self.state = State::Literal(b"1\r\n");
                        return Ok(false);
                    }
                    (Number::Unstarted, b'0'..=b'9') => Number::Digits((byte - b'0').into()),
                    (Number::Digits(value @ ..0x0100_0000_0000_0000), b'0'..=b'9') => {
                        Number::Digits(value * 10 + u64::from(byte - b'0'))
                    }
                    (Number::Digits(value), b'\r') => Number::Ending(value),
                    (Number::Ending(value), b'\n') => return self.begin_body(kind, value),
                    (Number::Ending(_), _) => return Err(ReplyError::LineEnding),
                    _ => return Err(ReplyError::Length),
                };
                State::Length { kind, number }
            }
            State::Literal([last]) if byte == *last => return Ok(true),
            State::Literal([next, rest @ ..]) if byte == *next => State::Literal(rest),
            State::Literal([b'1', ..]) => return Err(ReplyError::Length),
            State::Literal(_) => return Err(ReplyError::LineEnding),
            state => {
                match state {
                    State::Between => self.is_too_deep = false,
                    _ => self.missing -= 1,
                }
                match byte {
                    b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => State::Line {
                        after_return: false,
                    },
                    b'$' | b'=' | b'!' | b'*' | b'~' | b'>' | b'%' | b'|' => State::Length {
                        kind: byte,
                        number: Number::Unstarted,
                    },
                    _ => return Err(ReplyError::UnknownType(byte)),
                }
            }
        };
        Ok(false)
    }

    #[inline]
    fn begin_body(&mut self, kind: u8, length: u64) -> Result<bool, ReplyError> {
        let elements = match kind {
            b'$' | b'=' | b'!' => {
                self.state = State::blob(length);
                return Ok(false);
            }
            b'%' => 2 * length,
            b'|' => 2 * length + 1,
            _ => length,
        };
        if elements > 0 {
            match self.open.len() < self.max_depth {
                true => self.open.push(self.missing),
                false => self.is_too_deep = true,
            }
            self.missing = (self.missing.checked_add(elements)).ok_or(ReplyError::Length)?;
            self.state = State::Element;
        }
        Ok(elements == 0)
    }

    /// Returns whether the reply ends with the element.
    #[inline]
    fn end_element(&mut self) -> bool {
        while self.open.last() == Some(&self.missing) {
            self.open.pop();
        }
        self.state = match self.missing {
            0 => State::Between,
            _ => State::Element,
        };
        self.missing == 0
    }
}

/// What follows an `OK` or a string, if the bytes start with a whole one.
#[inline]
fn after_usual_reply(bytes: &[u8]) -> Option<&[u8]> {
    bytes.strip_prefix(b"+OK\r\n").or_else(|| {
        let (size, value) = length_line(b'$', bytes)?;
        value.get(size..)?.strip_prefix(b"\r\n")
    })
}

impl State {
    #[inline]
    fn blob(size: u64) -> Self {
        match size {
            0 => Self::Literal(b"\r\n"),
            _ => Self::Blob(size),
        }
    }
}
