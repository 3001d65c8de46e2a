//! Send-queue accounting and selective signalling.
//!
//! A queue slot and its send memory come back only with a completion, and most requests ask for
//! none. Signalling after each quarter of the queue or of the send ring means that whenever either
//! is full, a completion is on its way that frees most of it.

use std::collections::VecDeque;

use super::{Operation, Work};

#[derive(Debug)]
pub(super) struct SendQueue {
    /// `tx.posted` as it stood after each outstanding request, oldest first.
    outstanding: VecDeque<u64>,
    /// How many requests have completed.
    completed: u64,
    depth: usize,
    unsignalled: usize,
    /// `tx.posted` at the last signalled request.
    signalled_at: u64,
    signal_bytes: u64,
}

impl SendQueue {
    pub(super) fn new(depth: u16, send_size: u32) -> Self {
        assert!(depth > 0);
        Self {
            outstanding: VecDeque::with_capacity(depth.into()),
            completed: 0,
            depth: depth.into(),
            unsignalled: 0,
            signalled_at: 0,
            signal_bytes: send_size.div_ceil(4).into(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.outstanding.len() == self.depth
    }

    pub(super) fn push(&mut self, operation: Operation, posted: u64, must_signal: bool) -> Work {
        let id = (self.completed + self.outstanding.len() as u64) as u16;
        self.outstanding.push_back(posted);
        self.unsignalled += 1;
        let signalled = must_signal
            || self.unsignalled >= self.depth / 4
            || posted - self.signalled_at >= self.signal_bytes;
        if signalled {
            self.unsignalled = 0;
            self.signalled_at = posted;
        }
        Work {
            id,
            signalled,
            operation,
        }
    }

    /// Retires every request up to `id`, and says how much of the stream they covered.
    pub(super) fn complete(&mut self, id: u16) -> Option<u64> {
        let index = usize::from(id.wrapping_sub(self.completed as u16));
        let posted = *self.outstanding.get(index)?;
        self.outstanding.drain(..=index);
        self.completed += index as u64 + 1;
        Some(posted)
    }

    /// A mark by which to recognise the completion of the next request pushed.
    pub(super) fn next_mark(&self) -> u64 {
        self.completed + self.outstanding.len() as u64 + 1
    }

    pub(super) fn has_completed(&self, mark: u64) -> bool {
        self.completed >= mark
    }
}
