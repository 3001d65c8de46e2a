//! The requests that wait to be written to a link.
//!
//! Small requests gather into a *batch*, which is written when the turn ends, so that the server reads
//! many at once. A large request, or a full batch, is written without waiting.

use std::io;

use super::Role;
use crate::buffers::Queue;
use crate::driver::{LinkId, Stream};
use crate::io::Io;

#[derive(Debug)]
pub(super) struct Output {
    link: LinkId,
    queue: Queue,
    /// The last flush left part of the queue unwritten.
    is_blocked: bool,
    /// How many requests of clients are in the current batch.
    batch: u64,
}

impl Output {
    pub(super) fn new(link: LinkId, io: &Io) -> Self {
        Self {
            link,
            queue: Queue::new(io.budget.account()),
            is_blocked: false,
            batch: 0,
        }
    }

    /// How many bytes wait to be written.
    pub(super) fn backlog(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn is_full(&self, io: &Io) -> bool {
        self.backlog() >= io.settings.thresholds.full_link
    }

    /// Counts a client's request towards the batch.
    pub(super) fn count_request(&mut self) {
        self.batch += 1;
    }

    /// Adds bytes, which are flushed before the turn ends. Only a lane's batches go into the metrics,
    /// which is what `role` is for.
    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8], role: Role, io: &mut Io) {
        let limits = &io.settings.thresholds;
        let is_batch_full = self.batch >= limits.batch as u64;
        if bytes.len() < limits.write_through && !is_batch_full {
            self.queue.push(bytes);
        } else {
            self.write_batch(bytes, role, io);
            // A ring would hold the batch until the turn ends, and the server would stand idle meanwhile.
            if is_batch_full {
                io.streams.flush();
            }
        }
        io.unflushed.push(self.link);
    }

    /// Returns whether it was full and now has room, or was blocked and is now empty.
    pub(super) fn flush(&mut self, role: Role, io: &mut Io) -> bool {
        let (was_full, was_blocked) = (self.is_full(io), self.is_blocked);
        self.write_batch(&[], role, io);
        self.is_blocked = !self.queue.is_empty();
        was_full && !self.is_full(io) || was_blocked && !self.is_blocked
    }

    /// Writes the batch, which ends with `bytes`.
    fn write_batch(&mut self, bytes: &[u8], role: Role, io: &mut Io) {
        if let (batch @ 1.., Role::Lane(..)) = (std::mem::take(&mut self.batch), role) {
            io.counters.batches.record(batch);
        }
        if self.write_now(bytes, io).is_err() {
            io.streams.requeue(Stream::Link(self.link));
        }
    }

    /// Writes the queue and then `bytes`, and queues what the stream does not take.
    pub(super) fn write_now(&mut self, bytes: &[u8], io: &mut Io) -> io::Result<()> {
        let result = io.write(&mut self.queue, bytes, Stream::Link(self.link));
        result.inspect_err(|_| self.queue.discard())
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(super) fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }
}
