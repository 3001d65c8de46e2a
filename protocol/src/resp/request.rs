//! Requests: arrays of bulk strings, and inline commands.
//!
//! Whatever this scanner accepts as an array, Redis and Valkey frame in the same way.

use super::parse_integer;

/// The longest inline command, as in Redis.
const MAX_INLINE: usize = 64 << 10;

/// The longest header line that can be valid, without its ending.
const MAX_HEADER: usize = "*-9223372036854775808".len();

/// What one request may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most arguments, the command's name included.
    pub arguments: u32,
    /// The most bytes in one argument.
    pub value_size: usize,
}

impl Limits {
    /// What a server allows before a login.
    pub const UNAUTHENTICATED: Self = Self {
        arguments: 10,
        value_size: 16 << 10,
    };

    /// For requests whose size is for the server to judge.
    pub const NONE: Self = Self {
        arguments: i32::MAX as u32,
        value_size: isize::MAX as usize,
    };
}

impl Default for Limits {
    /// A server's own defaults.
    fn default() -> Self {
        Self {
            arguments: i32::MAX as u32,
            value_size: 512 << 20,
        }
    }
}

/// A whole request, and its length in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// An array of at least one bulk string. [`Arguments`] reads it.
    Array(usize),
    /// A line of text. [`encode_inline`](super::encode_inline) makes an array of it.
    Inline(usize),
    /// An empty or null array, to which a server gives no reply.
    Empty(usize),
}

/// Why a request is malformed. Each message is the server's for the same fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    /// The array's length is not a number.
    #[error("invalid multibulk length")]
    ArrayLength,
    /// The array is longer than [`Limits::arguments`].
    #[error("invalid multibulk length")]
    TooManyArguments,
    /// An argument's length is negative or not a number.
    #[error("invalid bulk length")]
    BulkLength,
    /// An argument is longer than [`Limits::value_size`].
    #[error("invalid bulk length")]
    ValueTooLarge,
    /// An argument starts with this byte.
    #[error("expected '$', got '{}'", char::from(*.0))]
    ExpectedBulk(u8),
    /// A line or a value does not end in CRLF.
    #[error("invalid CRLF in request")]
    LineEnding,
    /// An inline command passes 64 KiB, or has a zero byte, beyond which a server never looks.
    #[error("too big inline request")]
    InlineTooLong,
}

/// Finds the end of a request in a buffer that grows.
#[derive(Clone, Debug, Default)]
pub struct RequestScanner {
    /// How much of the buffer has been accepted.
    position: usize,
    /// Arguments that have not ended.
    missing: u32,
    state: State,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Start,
    Inline,
    BulkHeader,
    /// This many bytes of a value are still to come, and then its CRLF.
    Value(usize),
    Complete(fn(usize) -> Request),
}

impl RequestScanner {
    /// Looks at what is new in `buffer`, which starts where the request does.
    ///
    /// Once it has found the end or an error, it gives the same answer at no cost until it is
    /// [`reset`](Self::reset). An error about a limit goes away if the limit is raised.
    #[inline]
    pub fn scan(
        &mut self,
        buffer: &[u8],
        limits: &Limits,
    ) -> Result<Option<Request>, RequestError> {
        if let State::Start = self.state
            && let Some(length) = whole_array(buffer, limits)
        {
            (self.position, self.state) = (length, State::Complete(Request::Array));
            return Ok(Some(Request::Array(length)));
        }
        self.scan_by_steps(buffer, limits)
    }

    fn scan_by_steps(
        &mut self,
        buffer: &[u8],
        limits: &Limits,
    ) -> Result<Option<Request>, RequestError> {
        loop {
            let rest = &buffer[self.position..];
            let (length, state) = match (self.state, rest.first()) {
                (State::Complete(request), _) => return Ok(Some(request(self.position))),
                (_, None) => return Ok(None),
                (State::Start, Some(b'*')) => match header(rest, RequestError::ArrayLength)? {
                    None => return Ok(None),
                    Some((..=0, length)) => (length, State::Complete(Request::Empty)),
                    Some((count, _)) if count > limits.arguments.into() => {
                        return Err(RequestError::TooManyArguments);
                    }
                    Some((count, length)) => {
                        self.missing = count as u32;
                        (length, State::BulkHeader)
                    }
                },
                (State::Start | State::Inline, _) => self.scan_inline(rest)?,
                (State::BulkHeader, Some(b'$')) => match header(rest, RequestError::BulkLength)? {
                    None => return Ok(None),
                    Some((..0, _)) => return Err(RequestError::BulkLength),
                    Some((size, _)) if size as u64 > limits.value_size as u64 => {
                        return Err(RequestError::ValueTooLarge);
                    }
                    Some((size, length)) => (length, State::Value(size as usize)),
                },
                (State::BulkHeader, Some(&byte)) => return Err(RequestError::ExpectedBulk(byte)),
                (State::Value(size), _) => match rest.get(size..size + 2) {
                    Some(b"\r\n") => {
                        self.missing -= 1;
                        match self.missing {
                            0 => (size + 2, State::Complete(Request::Array)),
                            _ => (size + 2, State::BulkHeader),
                        }
                    }
                    Some(_) => return Err(RequestError::LineEnding),
                    None if size == 0 => return Ok(None),
                    None => (
                        size.min(rest.len()),
                        State::Value(size.saturating_sub(rest.len())),
                    ),
                },
            };
            self.position += length;
            self.state = state;
        }
    }

    fn scan_inline(&self, rest: &[u8]) -> Result<(usize, State), RequestError> {
        let rest = &rest[..rest.len().min(MAX_INLINE + 1 - self.position)];
        match memchr::memchr2(b'\n', 0, rest) {
            Some(end) if rest[end] == b'\n' => Ok((end + 1, State::Complete(Request::Inline))),
            None if self.position + rest.len() <= MAX_INLINE => Ok((rest.len(), State::Inline)),
            _ => Err(RequestError::InlineTooLong),
        }
    }

    /// For passing a large array on in pieces: returns how many bytes have been accepted, and takes
    /// the buffer to start after them from now on.
    pub fn release(&mut self) -> usize {
        std::mem::take(&mut self.position)
    }

    /// How many bytes of the current argument are still to come, without its CRLF.
    #[inline]
    pub fn rest_of_value(&self) -> usize {
        match self.state {
            State::Value(size) => size,
            _ => 0,
        }
    }

    /// Takes `count` bytes that are never in the buffer, or [`rest_of_value`](Self::rest_of_value) if that is less.
    pub fn skip(&mut self, count: usize) {
        if let State::Value(size) = &mut self.state {
            *size = size.saturating_sub(count);
        }
    }

    /// Starts on the next request.
    #[inline]
    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

/// The length of the usual request: a valid array of one or more values, which has all arrived.
#[inline]
fn whole_array(bytes: &[u8], limits: &Limits) -> Option<usize> {
    let (count, mut rest) = length_line(b'*', bytes)?;
    if count == 0 || count > limits.arguments as usize {
        return None;
    }
    for _ in 0..count {
        let (size, value) = length_line(b'$', rest).filter(|it| it.0 <= limits.value_size)?;
        rest = value.get(size..)?.strip_prefix(b"\r\n")?;
    }
    Some(bytes.len() - rest.len())
}

/// The length on a valid line of this kind, and what follows the line.
#[inline]
pub(super) fn length_line(kind: u8, bytes: &[u8]) -> Option<(usize, &[u8])> {
    match *bytes {
        [first, ..] if first != kind => None,
        [_, ones @ b'0'..=b'9', b'\r', b'\n', ref rest @ ..] => Some(((ones - b'0').into(), rest)),
        [
            _,
            tens @ b'1'..=b'9',
            ones @ b'0'..=b'9',
            b'\r',
            b'\n',
            ref rest @ ..,
        ] => Some((((tens - b'0') * 10 + (ones - b'0')).into(), rest)),
        _ => long_length_line(bytes),
    }
}

fn long_length_line(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (number, length) = header(bytes, RequestError::BulkLength).ok()??;
    Some((number.try_into().ok()?, &bytes[length..]))
}

/// The number in a line such as `$5\r\n`, and the line's length.
fn header(bytes: &[u8], invalid: RequestError) -> Result<Option<(i64, usize)>, RequestError> {
    // Nearly every length has one or two digits.
    let Some(end) = bytes
        .iter()
        .take(MAX_HEADER + 1)
        .position(|&byte| byte == b'\r')
    else {
        return if bytes.len() > MAX_HEADER {
            Err(invalid)
        } else {
            Ok(None)
        };
    };
    let number = parse_integer(&bytes[1..end]).ok_or(invalid)?;
    match bytes.get(end + 1) {
        None => Ok(None),
        Some(b'\n') => Ok(Some((number, end + 2))),
        Some(_) => Err(RequestError::LineEnding),
    }
}

/// The arguments of an array, its name first. Of part of an array, it gives those that are whole.
#[derive(Clone, Debug)]
pub struct Arguments<'a> {
    rest: &'a [u8],
    remaining: usize,
}

impl<'a> Arguments<'a> {
    /// Reads bytes that a [`RequestScanner`] has accepted, or the bulk strings that start a push.
    #[inline]
    pub fn new(request: &'a [u8]) -> Self {
        let kind = if request.starts_with(b">") {
            b'>'
        } else {
            b'*'
        };
        let (remaining, rest) = length_line(kind, request).unwrap_or_default();
        Self { rest, remaining }
    }

    /// How many the array still declares.
    pub fn remaining(&self) -> usize {
        self.remaining
    }
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let remaining = std::mem::take(&mut self.remaining).checked_sub(1)?;
        let (size, rest) = length_line(b'$', self.rest)?;
        let (value, rest) = rest.split_at_checked(size)?;
        self.rest = rest.get(2..)?;
        self.remaining = remaining;
        Some(value)
    }
}
