//! A queue of bytes in chunks from the budget. An empty one holds no memory, so idle clients cost no
//! buffer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::ops::{Deref, Range};
use std::rc::Rc;

use super::Buffer;
use super::account::{Account, CHUNK, Charge};

/// How many chunks one write takes.
const SLICES: usize = 64;

/// A byte's *position* is the number of bytes that were queued before it.
#[derive(Debug)]
pub(crate) struct Queue {
    charge: Charge,
    chunks: VecDeque<Chunk>,
    /// The positions of the first chunk's first byte, and of the next byte to be queued.
    start: u64,
    end: u64,
    /// How many bytes are still to be written. The first is in this chunk, at this offset.
    length: usize,
    next: (usize, usize),
    /// Bytes that have been written stay until they are [`release`](Self::release)d.
    keeps: bool,
}

#[derive(Debug)]
enum Chunk {
    Own(Vec<u8>),
    /// Other queues hold it too, and it counts once.
    Shared(Rc<Buffer>),
}

impl Deref for Chunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Queue {
    pub(crate) fn new(account: &Account) -> Self {
        Self {
            charge: Charge::new(account),
            chunks: VecDeque::new(),
            start: 0,
            end: 0,
            length: 0,
            next: (0, 0),
            keeps: false,
        }
    }

    /// How many bytes are still to be written.
    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The position that the next byte will have.
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    /// From now on, has bytes stay after they have been written.
    pub(crate) fn keep(&mut self) {
        self.keeps = true;
    }

    /// A copy of bytes that have not been released.
    pub(crate) fn copy(&self, span: Range<u64>) -> Vec<u8> {
        let (mut skipped, length) = (
            (span.start - self.start) as usize,
            (span.end - span.start) as usize,
        );
        let mut copy = Vec::with_capacity(length);
        for chunk in &self.chunks {
            let rest = chunk.get(skipped..).unwrap_or_default();
            skipped = skipped.saturating_sub(chunk.len());
            copy.extend_from_slice(&rest[..rest.len().min(length - copy.len())]);
            if copy.len() == length {
                break;
            }
        }
        copy
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        self.end += bytes.len() as u64;
        match self.chunks.back_mut() {
            Some(Chunk::Own(chunk)) if bytes.len() <= chunk.capacity() - chunk.len() => {
                chunk.extend_from_slice(bytes)
            }
            _ => self.add_chunks(bytes),
        }
    }

    #[inline(never)]
    fn add_chunks(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.chunks.back_mut() {
                Some(Chunk::Own(chunk)) if chunk.len() < chunk.capacity() => {
                    let (part, rest) =
                        bytes.split_at(bytes.len().min(chunk.capacity() - chunk.len()));
                    chunk.extend_from_slice(part);
                    bytes = rest;
                }
                _ => {
                    self.charge.raise(CHUNK);
                    self.chunks
                        .push_back(Chunk::Own(self.charge.ledger().take_chunk()));
                }
            }
        }
    }

    /// Queues bytes that other queues hold too, with no copy. If they fit in the room that the last chunk
    /// has, they are copied there, since that room would otherwise be wasted.
    pub(crate) fn push_shared(&mut self, bytes: &Rc<Buffer>) {
        if matches!(self.chunks.back(), Some(Chunk::Own(it)) if it.len() + bytes.len() <= it.capacity())
        {
            return self.push(bytes);
        }
        self.length += bytes.len();
        self.end += bytes.len() as u64;
        self.chunks.push_back(Chunk::Shared(Rc::clone(bytes)));
    }

    /// Writes what is queued and then `bytes`, until the sink would block, and queues the rest.
    pub(crate) fn write_through(
        &mut self,
        mut bytes: &[u8],
        mut sink: impl FnMut(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<()> {
        if self.keeps {
            self.push(std::mem::take(&mut bytes));
        }
        while !self.is_empty() || !bytes.is_empty() {
            let (index, offset) = self.find_next();
            let result = match self.chunks.len() - index {
                _ if self.is_empty() => sink(&[IoSlice::new(bytes)]),
                1 => sink(&[IoSlice::new(&self.chunks[index][offset..])]),
                count => {
                    let mut slices = [IoSlice::new(&self.chunks[index][offset..]); SLICES];
                    for (slice, chunk) in slices[1..].iter_mut().zip(self.chunks.range(index + 1..))
                    {
                        *slice = IoSlice::new(chunk);
                    }
                    sink(&slices[..count.min(SLICES)])
                }
            };
            match result {
                Ok(count) if self.is_empty() => bytes = &bytes[count..],
                Ok(count) => self.advance(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        self.push(bytes);
        Ok(())
    }

    /// Takes all its bytes as written, since they never can be.
    pub(crate) fn discard(&mut self) {
        self.advance(self.length);
    }

    fn advance(&mut self, count: usize) {
        self.length -= count;
        self.next.1 += count;
        self.find_next();
        if !self.keeps {
            self.release(self.end);
        }
    }

    /// Moves past the chunks that have been written, except for the last, which may yet be added to.
    #[inline]
    fn find_next(&mut self) -> (usize, usize) {
        let (index, offset) = &mut self.next;
        while *index + 1 < self.chunks.len() && *offset >= self.chunks[*index].len() {
            (*index, *offset) = (*index + 1, *offset - self.chunks[*index].len());
        }
        self.next
    }

    /// Gives back the chunks that have been written, and that end before this position.
    #[inline]
    pub(crate) fn release(&mut self, position: u64) {
        let position = position.min(self.end - self.length as u64);
        while let Some(chunk) = self.chunks.pop_front() {
            if self.start + chunk.len() as u64 > position {
                return self.chunks.push_front(chunk);
            }
            self.start += chunk.len() as u64;
            self.next = match self.next {
                (0, _) => (0, 0),
                (index, offset) => (index - 1, offset),
            };
            if let Chunk::Own(bytes) = chunk {
                self.charge.lower(CHUNK);
                self.charge.ledger().return_chunk(bytes);
            }
        }
        self.chunks.shrink_to(2 * SLICES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffers::Budget;

    /// Takes a random amount, or blocks.
    struct Fitful(fastrand::Rng, Vec<u8>);

    impl Fitful {
        fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            if self.0.bool() {
                return Err(ErrorKind::WouldBlock.into());
            }
            let before = self.1.len();
            let bytes = slices.iter().flat_map(|slice| slice.iter());
            self.1.extend(bytes.take(self.0.usize(1..3 * CHUNK)));
            Ok(self.1.len() - before)
        }
    }

    #[test]
    fn bytes_leave_in_order_are_kept_until_released_and_every_chunk_comes_back() {
        for keeps in [false, true] {
            let mut rng = fastrand::Rng::with_seed(1);
            let budget = Budget::new(0, 0);
            let mut queue = Queue::new(budget.account());
            let (mut sink, mut expected) = (Fitful(rng.fork(), Vec::new()), Vec::new());
            queue.keeps = keeps;
            for _ in 0..200 {
                let size = [rng.usize(..3 * CHUNK), CHUNK - expected.len() % CHUNK][rng.usize(..2)];
                let bytes: Vec<u8> = (0..size).map(|_| rng.u8(..)).collect();
                let start = queue.end();
                if rng.bool() && size > 0 {
                    queue.push_shared(&Rc::new(Buffer::copy_of(&bytes, budget.account())));
                } else {
                    queue.write_through(&bytes, |it| sink.write(it)).unwrap();
                }
                queue.write_through(&[], |it| sink.write(it)).unwrap();
                queue.release(start);
                assert!(!keeps || queue.copy(start..queue.end()) == bytes);
                expected.extend(bytes);
                assert_eq!(sink.1.len() + queue.len(), expected.len());
                assert_eq!(budget.is_exhausted(), keeps || !queue.is_empty());
            }
            while !queue.is_empty() {
                queue.write_through(&[], |it| sink.write(it)).unwrap();
            }
            queue.release(queue.end());
            assert!(sink.1 == expected && !budget.is_exhausted());
        }
    }
}
