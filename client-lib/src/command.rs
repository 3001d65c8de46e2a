//! Requests.

use std::fmt;

use rdmux_protocol::resp::{Limits, Request, RequestScanner, encode_bulk, encode_header};

use crate::{Error, Result, recycle};

/// Room at the front for the longest array header, so that adding an argument moves nothing.
const HEADROOM: usize = 24;

/// A command and its arguments. An array of strings, or of byte strings, converts into one.
///
/// ```
/// use rdmux_client::Command;
///
/// let set = Command::new("SET").arg("key").arg([0, 159, 146]).arg("EX").number(60);
/// let get = Command::from(["GET", "key"]);
/// ```
#[derive(Clone)]
pub struct Command {
    bytes: Vec<u8>,
    start: usize,
    count: usize,
}

impl Command {
    /// Starts a command. A subcommand, as in `CLIENT SETNAME`, is its first argument.
    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self::from([name])
    }

    /// Adds an argument.
    #[must_use]
    pub fn arg(mut self, argument: impl AsRef<[u8]>) -> Self {
        encode_bulk(argument.as_ref(), &mut self.bytes);
        self.count += 1;
        self.write_header()
    }

    /// Adds a number, or anything else, as it is displayed.
    #[must_use]
    pub fn number(self, number: impl fmt::Display) -> Self {
        self.arg(number.to_string())
    }

    /// Encodes the array's header at the buffer's end, and moves it into the room at the front.
    fn write_header(mut self) -> Self {
        let end = self.bytes.len();
        encode_header(b'*', self.count, &mut self.bytes);
        self.start = HEADROOM - (self.bytes.len() - end);
        self.bytes.copy_within(end.., self.start);
        self.bytes.truncate(end);
        self
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn into_bytes(self) -> bytes::Bytes {
        recycle::into_bytes(self.bytes).split_off(self.start)
    }
}

impl<T: AsRef<[u8]>> From<&[T]> for Command {
    fn from(words: &[T]) -> Self {
        let size: usize = words.iter().map(|word| word.as_ref().len() + 16).sum();
        let mut bytes = recycle::take(2 * HEADROOM + size);
        bytes.resize(HEADROOM, 0);
        words
            .iter()
            .for_each(|word| encode_bulk(word.as_ref(), &mut bytes));
        let (start, count) = (0, words.len());
        Self {
            bytes,
            start,
            count,
        }
        .write_header()
    }
}

impl<T: AsRef<[u8]>, const N: usize> From<[T; N]> for Command {
    fn from(words: [T; N]) -> Self {
        Self::from(&words[..])
    }
}

/// It shows no arguments, which may be passwords.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Command({} words)", self.count)
    }
}

/// Commands that are sent together.
///
/// ```
/// let mut pipeline = rdmux_client::Pipeline::new();
/// pipeline.push(["INCR", "hits"]).push(["EXPIRE", "hits", "60"]);
/// ```
#[derive(Clone, Default)]
pub struct Pipeline {
    bytes: Vec<u8>,
}

impl Pipeline {
    /// An empty pipeline.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a command.
    pub fn push(&mut self, command: impl Into<Command>) -> &mut Self {
        self.bytes.extend_from_slice(command.into().as_bytes());
        self
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same commands between `MULTI` and `EXEC`.
    pub(crate) fn to_transaction(&self) -> Vec<u8> {
        let [multi, exec] = ["MULTI", "EXEC"].map(Command::new);
        [multi.as_bytes(), &self.bytes, exec.as_bytes()].concat()
    }
}

impl<C: Into<Command>> FromIterator<C> for Pipeline {
    fn from_iter<I: IntoIterator<Item = C>>(commands: I) -> Self {
        let mut pipeline = Self::new();
        for command in commands {
            pipeline.push(command);
        }
        pipeline
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({} bytes)", self.bytes.len())
    }
}

/// Takes the first request off a batch that is not empty.
pub(crate) fn split_request<'a>(batch: &mut &'a [u8]) -> Result<&'a [u8]> {
    let limits = Limits {
        value_size: batch.len(),
        ..Limits::default()
    };
    let Ok(Some(Request::Array(length))) = RequestScanner::default().scan(batch, &limits) else {
        return Err(Error::Misuse(
            "a command must be an array with at least a name",
        ));
    };
    let request;
    (request, *batch) = batch.split_at(length);
    Ok(request)
}
