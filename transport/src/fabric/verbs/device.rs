//! One thread's use of one device: its context, and the completion queues that its links share.

use std::sync::Arc;

use super::objects::{CompletionQueue, Context};
use crate::Error;

/// The most entries in one queue. Links beyond that get another.
const MAX_CAPACITY: u32 = 32767;

#[derive(Debug)]
pub(super) struct Device {
    pub(super) context: Arc<Context>,
    pub(super) queues: Vec<SharedQueue>,
}

/// One overrun ruins a queue for all its links, so each link reserves all that it could ever add.
#[derive(Debug)]
pub(super) struct SharedQueue {
    pub(super) queue: Arc<CompletionQueue>,
    pub(super) capacity: u32,
    pub(super) is_armed: bool,
    reserved: u32,
    /// The part of `reserved` that belongs to closed links, whose completions may still be queued.
    retiring: u32,
}

impl Device {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let queues = Vec::new();
        Self { context, queues }
    }

    /// Finds a queue with room for `entries` more, adding one of at most `limit` if need be.
    pub(super) fn reserve(
        &mut self,
        entries: u32,
        limit: u32,
        vector: u32,
    ) -> Result<Arc<CompletionQueue>, Error> {
        let has_room = |shared: &&mut SharedQueue| shared.reserved + entries <= shared.capacity;
        if let Some(shared) = self.queues.iter_mut().find(has_room) {
            shared.reserved += entries;
            return Ok(Arc::clone(&shared.queue));
        }
        // A queue is pinned memory too, so start small. Growing threefold keeps them few.
        let so_far: u32 = self.queues.iter().map(|shared| shared.capacity).sum();
        let capacity = (2 * so_far.max(entries)).min(MAX_CAPACITY).min(limit);
        let queue = CompletionQueue::new(&self.context, capacity, vector)
            .map_err(Error::at("create a completion queue"))?;
        self.queues.push(SharedQueue {
            queue: Arc::clone(&queue),
            capacity,
            is_armed: false,
            reserved: entries,
            retiring: 0,
        });
        Ok(queue)
    }

    /// Gives back a reservation, if the queue with this key is ours.
    pub(super) fn release(&mut self, key: usize, entries: u32) {
        if let Some(shared) = self.find(key) {
            shared.retiring += entries;
        }
    }

    /// Notes which queues have used up their wake-up.
    pub(super) fn handle_wake_ups(&mut self) {
        while let Some(key) = self.context.next_wake_up() {
            if let Some(shared) = self.find(key) {
                shared.is_armed = false;
            }
        }
    }

    /// Frees the newest queues while they are unused. Returns whether any is left. If not, the device
    /// should be closed: nothing would tell us of its removal, which may wait for us.
    pub(super) fn trim(&mut self) -> bool {
        while self.queues.last().is_some_and(|last| last.reserved == 0) {
            self.queues.pop();
        }
        !self.queues.is_empty()
    }

    fn find(&mut self, key: usize) -> Option<&mut SharedQueue> {
        self.queues
            .iter_mut()
            .find(|shared| shared.queue.key() == key)
    }
}

impl SharedQueue {
    /// Call when a poll has emptied the queue.
    pub(super) fn handle_empty(&mut self) {
        self.reserved -= std::mem::take(&mut self.retiring);
    }
}
