//! Byte queues that borrow their memory from a worker's pool.
//!
//! An empty queue holds nothing, so idle clients cost no buffer, and steady traffic allocates
//! nothing.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};

use bytes::{Buf, BytesMut};

const CHUNK: usize = 4096;

/// How many free chunks a pool keeps.
const SPARE_CHUNKS: usize = 1024;

/// How many chunks one write takes.
const SLICES: usize = 64;

#[derive(Debug)]
pub(crate) struct Pool {
    free: Vec<BytesMut>,
    /// The bytes of the chunks that are out, and of the buffers that are counted with them.
    lent: usize,
    peak: usize,
    limit: usize,
}

impl Pool {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            free: Vec::with_capacity(SPARE_CHUNKS),
            lent: 0,
            peak: 0,
            limit,
        }
    }

    /// Whether queues hold more than the limit. It is for their owners to act on that.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.lent > self.limit
    }

    pub(crate) fn lent(&self) -> usize {
        self.lent
    }

    /// The most that has been lent since the last call.
    pub(crate) fn take_peak(&mut self) -> usize {
        std::mem::replace(&mut self.peak, self.lent)
    }

    pub(crate) fn drop_spares(&mut self) {
        self.free.clear();
    }

    /// Counts a buffer that has memory of its own, and has changed size.
    pub(crate) fn recount(&mut self, before: usize, after: usize) {
        self.lent = self.lent + after - before;
        self.peak = self.peak.max(self.lent);
    }

    fn take(&mut self) -> BytesMut {
        self.recount(0, CHUNK);
        (self.free.pop()).unwrap_or_else(|| BytesMut::with_capacity(CHUNK))
    }

    fn give_back(&mut self, mut chunk: BytesMut) {
        self.lent -= CHUNK;
        chunk.clear();
        if self.free.len() < SPARE_CHUNKS && chunk.try_reclaim(CHUNK) {
            self.free.push(chunk);
        }
    }
}

/// It must be [`clear`](Self::clear)ed before it is dropped, to keep the pool's count right.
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
    pub(crate) fn push(&mut self, mut bytes: &[u8], pool: &mut Pool) {
        self.length += bytes.len();
        while !bytes.is_empty() {
            match self.chunks.back_mut() {
                Some(chunk) if chunk.len() < chunk.capacity() => {
                    let (part, rest) =
                        bytes.split_at(bytes.len().min(chunk.capacity() - chunk.len()));
                    chunk.extend_from_slice(part);
                    bytes = rest;
                }
                _ => self.chunks.push_back(pool.take()),
            }
        }
    }

    /// Writes `bytes` behind what is queued, and queues what the sink does not take.
    pub(crate) fn write_through(
        &mut self,
        mut bytes: &[u8],
        sink: &mut impl Write,
        pool: &mut Pool,
    ) -> io::Result<()> {
        while self.is_empty() && !bytes.is_empty() {
            match sink.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        self.push(bytes, pool);
        Ok(())
    }

    /// Writes until the queue is empty or the sink would block, and says how much it took.
    pub(crate) fn flush(&mut self, sink: &mut impl Write, pool: &mut Pool) -> io::Result<usize> {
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
                Ok(count) => self.advance(count, pool),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(before - self.length)
    }

    pub(crate) fn clear(&mut self, pool: &mut Pool) {
        self.advance(self.length, pool);
    }

    fn advance(&mut self, mut count: usize, pool: &mut Pool) {
        self.length -= count;
        while let Some(mut chunk) = self.chunks.pop_front() {
            if count < chunk.len() {
                chunk.advance(count);
                return self.chunks.push_front(chunk);
            }
            count -= chunk.len();
            pool.give_back(chunk);
        }
        self.chunks.shrink_to(2 * SLICES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let (mut pool, mut queue) = (Pool::new(0), Queue::default());
        let (mut sink, mut expected) = (Fitful(rng.fork(), Vec::new()), Vec::new());
        for _ in 0..200 {
            let bytes: Vec<u8> = (0..rng.usize(..3 * CHUNK)).map(|_| rng.u8(..)).collect();
            queue.write_through(&bytes, &mut sink, &mut pool).unwrap();
            expected.extend(bytes);
            queue.flush(&mut sink, &mut pool).unwrap();
            assert_eq!(sink.1.len() + queue.len(), expected.len());
            assert_eq!(pool.is_exhausted(), !queue.is_empty());
        }
        while !queue.is_empty() {
            queue.flush(&mut sink, &mut pool).unwrap();
        }
        assert!(sink.1 == expected && !pool.is_exhausted());
    }
}
