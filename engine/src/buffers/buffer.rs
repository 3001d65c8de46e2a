//! Bytes in one piece of memory, which count against the budget for as long as they are held.

use std::mem;
use std::ops::Deref;

use super::account::{Account, Charge};

#[derive(Debug)]
pub(crate) struct Buffer {
    memory: Vec<u8>,
    /// How much at the front of the memory has been consumed.
    start: usize,
    charge: Charge,
}

impl Buffer {
    #[inline]
    pub(crate) fn new(account: &Account) -> Self {
        Self {
            memory: Vec::new(),
            start: 0,
            charge: Charge::new(account),
        }
    }

    pub(crate) fn copy_of(bytes: &[u8], account: &Account) -> Self {
        let mut buffer = Self::new(account);
        buffer.extend(bytes);
        buffer
    }

    /// A buffer that takes no more memory than its bytes.
    pub(crate) fn exact(mut bytes: Vec<u8>, account: &Account) -> Self {
        let mut buffer = Self::new(account);
        // Shrinking it in place would leave a hole that the next one of this size cannot use.
        if bytes.capacity() > bytes.len() {
            bytes = bytes.to_vec();
        }
        buffer.charge.raise(bytes.len());
        buffer.memory = bytes;
        buffer
    }

    /// A buffer of what `write` puts in an empty vector.
    pub(crate) fn written_by(write: impl FnOnce(&mut Vec<u8>), account: &Account) -> Self {
        let mut buffer = Self::new(account);
        buffer.memory = buffer.charge.ledger().take_memory(0);
        write(&mut buffer.memory);
        buffer.charge.raise(buffer.len());
        buffer
    }

    /// Counts bytes that its owner keeps beside it, until it is dropped.
    pub(crate) fn add_overhead(&mut self, bytes: usize) {
        self.charge.raise(bytes);
    }

    /// Says how many bytes a link keeps for its owner. They count against that owner, and only once in the total.
    pub(crate) fn set_held_elsewhere(&mut self, bytes: usize) {
        self.charge.set_elsewhere(bytes);
    }

    #[inline]
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        if self.memory.capacity() == 0 {
            self.memory = self.charge.ledger().take_memory(bytes.len());
        } else if self.start >= self.len() {
            self.memory.drain(..mem::take(&mut self.start));
        }
        self.memory.extend_from_slice(bytes);
        self.charge.raise(bytes.len());
    }

    /// Drops bytes from its front.
    pub(crate) fn consume(&mut self, count: usize) {
        self.start += count;
        self.charge.lower(count);
    }

    /// Empties it, and gives its memory back.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.memory.capacity() > 0 {
            self.charge.lower(self.len());
            self.start = 0;
            (self.charge.ledger()).return_memory(mem::take(&mut self.memory));
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

/// What has been read from a stream and has yet to be used. Usually all of a read is used where it landed, and this
/// holds no memory.
#[derive(Debug, Default)]
pub(crate) struct Unused(Option<Buffer>);

impl Unused {
    /// Its bytes and then those of a `fresh` read. [`keep_rest`](Self::keep_rest) must follow.
    #[inline]
    pub(crate) fn followed_by<'a>(&'a mut self, fresh: &'a [u8]) -> &'a [u8] {
        self.0.as_mut().map_or(fresh, |buffer| {
            buffer.extend(fresh);
            buffer
        })
    }

    /// Keeps what is left when this many of those bytes have been `used`.
    #[inline]
    pub(crate) fn keep_rest(&mut self, fresh: &[u8], used: usize, account: &Account) {
        match &mut self.0 {
            None if used == fresh.len() => {}
            None => self.0 = Some(Buffer::copy_of(&fresh[used..], account)),
            Some(buffer) if used == buffer.len() => self.0 = None,
            Some(buffer) => buffer.consume(used),
        }
    }
}

impl Deref for Unused {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}
