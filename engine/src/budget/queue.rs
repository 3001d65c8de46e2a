//! A queue of bytes in chunks from the budget. An empty one holds no memory, so idle clients cost no
//! buffer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};

use bytes::{Buf, BytesMut};

use super::Budget;

/// How many chunks one write takes.
const SLICES: usize = 64;

/// It must be [`clear`](Self::clear)ed before it is dropped, to keep the budget's count right.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    chunks: VecDeque<BytesMut>,
    length: usize,
}

impl Queue {
    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline]
    pub(crate) fn push(&mut self, mut bytes: &[u8], budget: &mut Budget) {
        self.length += bytes.len();
        while !bytes.is_empty() {
            match self.chunks.back_mut() {
                Some(chunk) if chunk.len() < chunk.capacity() => {
                    let (part, rest) =
                        bytes.split_at(bytes.len().min(chunk.capacity() - chunk.len()));
                    chunk.extend_from_slice(part);
                    bytes = rest;
                }
                _ => self.chunks.push_back(budget.take_chunk()),
            }
        }
    }

    /// Writes `bytes` behind what is queued, and queues what the sink does not take.
    pub(crate) fn write_through(
        &mut self,
        mut bytes: &[u8],
        sink: &mut impl Write,
        budget: &mut Budget,
    ) -> io::Result<()> {
        while self.is_empty() && !bytes.is_empty() {
            match sink.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        self.push(bytes, budget);
        Ok(())
    }

    /// Writes until the queue is empty or the sink would block, and says how much it took.
    pub(crate) fn flush(
        &mut self,
        sink: &mut impl Write,
        budget: &mut Budget,
    ) -> io::Result<usize> {
        let before = self.length;
        while !self.is_empty() {
            let result = match self.chunks.len() {
                1 => sink.write(&self.chunks[0]),
                count => {
                    let mut slices = [IoSlice::new(&[]); SLICES];
                    for (slice, chunk) in slices.iter_mut().zip(&self.chunks) {
                        *slice = IoSlice::new(chunk);
                    }
                    sink.write_vectored(&slices[..count.min(SLICES)])
                }
            };
            match result {
                Ok(count) => self.advance(count, budget),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(before - self.length)
    }

    pub(crate) fn clear(&mut self, budget: &mut Budget) {
        self.advance(self.length, budget);
    }

    fn advance(&mut self, mut count: usize, budget: &mut Budget) {
        self.length -= count;
        while let Some(mut chunk) = self.chunks.pop_front() {
            if count < chunk.len() {
                chunk.advance(count);
                return self.chunks.push_front(chunk);
            }
            count -= chunk.len();
            budget.return_chunk(chunk);
        }
        self.chunks.shrink_to(2 * SLICES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::CHUNK;

    /// Takes a random amount, or blocks.
    struct Fitful(fastrand::Rng, Vec<u8>);

    impl Write for Fitful {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.write_vectored(&[IoSlice::new(bytes)])
        }

        fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            if self.0.bool() {
                return Err(ErrorKind::WouldBlock.into());
            }
            let before = self.1.len();
            let bytes = slices.iter().flat_map(|slice| slice.iter());
            self.1.extend(bytes.take(self.0.usize(1..3 * CHUNK)));
            Ok(self.1.len() - before)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn bytes_leave_in_order_and_every_chunk_comes_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut budget, mut queue) = (Budget::new(0), Queue::default());
        let (mut sink, mut expected) = (Fitful(rng.fork(), Vec::new()), Vec::new());
        for _ in 0..200 {
            let bytes: Vec<u8> = (0..rng.usize(..3 * CHUNK)).map(|_| rng.u8(..)).collect();
            queue.write_through(&bytes, &mut sink, &mut budget).unwrap();
            expected.extend(bytes);
            queue.flush(&mut sink, &mut budget).unwrap();
            assert_eq!(sink.1.len() + queue.len(), expected.len());
            assert_eq!(budget.is_exhausted(), !queue.is_empty());
        }
        while !queue.is_empty() {
            queue.flush(&mut sink, &mut budget).unwrap();
        }
        assert!(sink.1 == expected && !budget.is_exhausted());
    }
}
