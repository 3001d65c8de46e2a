//! Bytes from the server, cut into replies.

use std::io::{ErrorKind, Read};

use bytes::{Buf, Bytes, BytesMut};
use rdmux_protocol::resp::{ReplyScanner, parse_integer};

use crate::{Config, Error, Result};

/// The least and the most room that a read is given. In between, it grows with the reply.
const MIN_READ: usize = 4 << 10;
const USUAL_READ: usize = 32 << 10;
const MAX_READ: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Inbox {
    /// What has been read, and then zeroed room.
    buffer: BytesMut,
    filled: usize,
    scanned: usize,
    scanner: ReplyScanner,
    max_size: usize,
}

/// How the next reply starts.
#[derive(Debug)]
pub(crate) enum Start {
    /// Too little has come to tell.
    Unknown,
    /// A bulk string of this size.
    Value(usize),
    Other,
}

impl Inbox {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            buffer: BytesMut::new(),
            filled: 0,
            scanned: 0,
            scanner: ReplyScanner::new(config.max_nesting),
            max_size: config.max_reply_size,
        }
    }

    /// Reads once. Returns false if the stream would block.
    pub(crate) fn fill(&mut self, stream: &mut impl Read) -> Result<bool> {
        if self.buffer.len() - self.filled < MIN_READ {
            let room = self.filled.clamp(USUAL_READ, MAX_READ);
            self.buffer.resize(self.filled + room, 0);
        }
        let count = read(stream, &mut self.buffer[self.filled..])?;
        self.filled += count;
        Ok(count > 0)
    }

    /// The next whole reply or push.
    pub(crate) fn next(&mut self) -> Result<Option<Bytes>> {
        if self.scanned == self.filled {
            return Ok(None);
        }
        let end = self.scanner.scan(&self.buffer[self.scanned..self.filled]);
        let end = end.map_err(|error| Error::Reply(error.to_string()))?;
        self.scanned = end.map_or(self.filled, |count| self.scanned + count);
        if self.scanner.is_too_deep() {
            return Err(Error::Reply(
                "it nests deeper than Config::max_nesting".into(),
            ));
        }
        if self.scanned > self.max_size {
            return Err(Error::Reply(
                "it is larger than Config::max_reply_size".into(),
            ));
        }
        Ok(end.map(|_| {
            self.filled -= self.scanned;
            self.buffer
                .split_to(std::mem::take(&mut self.scanned))
                .freeze()
        }))
    }

    pub(crate) fn start(&self) -> Start {
        match (self.header(), &self.buffer[..self.filled]) {
            (Some((_, size)), _) => Start::Value(size),
            (None, bytes @ ([] | [b'$', ..]))
                if self.scanned == 0 && bytes.len() < 24 && !bytes.contains(&b'\n') =>
            {
                Start::Unknown
            }
            _ => Start::Other,
        }
    }

    /// The length of a bulk string's header, and the size that it gives.
    fn header(&self) -> Option<(usize, usize)> {
        let digits = self.buffer[..self.filled.min(24)].strip_prefix(b"$")?;
        let end = digits.windows(2).position(|pair| pair == b"\r\n")?;
        let size = parse_integer(&digits[..end])?.try_into().ok()?;
        (self.scanned == 0).then_some((end + 3, size))
    }

    /// Drops the header of a [`Start::Value`]. The caller must then read or skip the value, and the line end after it.
    pub(crate) fn begin_value(&mut self) {
        self.drop_front(self.header().map_or(0, |(length, _)| length));
    }

    /// Reads part of a value that has been begun. Returns zero if the stream would block.
    pub(crate) fn read_value(
        &mut self,
        stream: &mut impl Read,
        target: &mut [u8],
    ) -> Result<usize> {
        if self.filled == 0 && target.len() >= MIN_READ {
            return read(stream, target);
        }
        let count = self.available(stream)?.min(target.len());
        target[..count].copy_from_slice(&self.buffer[..count]);
        self.drop_front(count);
        Ok(count)
    }

    /// Like [`read_value`](Self::read_value), but drops up to `most` bytes.
    pub(crate) fn skip_value(&mut self, stream: &mut impl Read, most: usize) -> Result<usize> {
        let count = self.available(stream)?.min(most);
        self.drop_front(count);
        Ok(count)
    }

    fn available(&mut self, stream: &mut impl Read) -> Result<usize> {
        if self.filled == 0 {
            self.fill(stream)?;
        }
        Ok(self.filled)
    }

    fn drop_front(&mut self, count: usize) {
        self.filled -= count;
        // An empty buffer keeps its room.
        if self.filled > 0 {
            self.buffer.advance(count);
        }
    }

    /// Moves what has come of a [`Start::Value`] into `target`, which is its size, and says how much
    /// that was. The caller reads the rest itself. The reply is left looking like an empty string.
    pub(crate) fn take_value(&mut self, target: &mut [u8]) -> usize {
        const EMPTY: &[u8] = b"$0\r\n";
        let Some((start, _)) = self.header() else {
            return 0;
        };
        let count = target.len().min(self.filled - start);
        target[..count].copy_from_slice(&self.buffer[start..start + count]);
        self.drop_front(start + count - EMPTY.len());
        self.buffer[..EMPTY.len()].copy_from_slice(EMPTY);
        count
    }
}

/// Returns zero if the stream would block.
pub(crate) fn read(stream: &mut impl Read, buffer: &mut [u8]) -> Result<usize> {
    match stream.read(buffer) {
        Ok(0) => Err(Error::Lost("the server closed it".into())),
        Ok(count) => Ok(count),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        Err(error) => Err(Error::lost(error)),
    }
}
