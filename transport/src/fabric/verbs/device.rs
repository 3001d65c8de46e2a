//! One thread's use of one device: its context, and the completion queues that its links share.

use std::sync::Arc;

use super::jobs::Reservation;
use super::objects::{CompletionQueue, Context};

/// The most entries in one queue. Links beyond that get another.
const MAX_CAPACITY: u32 = 32767;

#[derive(Debug)]
pub(super) struct Device {
    pub(super) context: Arc<Context>,
    pub(super) queues: Vec<SharedQueue>,
}

/// A completion queue that links share. One overrun ruins it for all of them, so each link reserves
/// room for every completion that it could have waiting.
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

    /// Finds a queue with room for `entries` more.
    pub(super) fn reserve(&mut self, entries: u32) -> Option<Arc<CompletionQueue>> {
        let has_room = |shared: &&mut SharedQueue| shared.reserved + entries <= shared.capacity;
        let shared = self.queues.iter_mut().find(has_room)?;
        shared.reserved += entries;
        Some(Arc::clone(&shared.queue))
    }

    /// A queue is locked memory too, so the first is small. Growing threefold keeps them few.
    pub(super) fn next_capacity(&self, entries: u32) -> u32 {
        let so_far: u32 = self.queues.iter().map(|shared| shared.capacity).sum();
        (2 * so_far.max(entries))
            .min(MAX_CAPACITY)
            .min(self.context.capabilities().limits.completions)
            .max(entries)
    }

    pub(super) fn add(&mut self, queue: Arc<CompletionQueue>, capacity: u32) {
        self.queues.push(SharedQueue {
            queue,
            capacity,
            is_armed: false,
            reserved: 0,
            retiring: 0,
        });
    }

    /// Gives back a reservation, if its queue is ours.
    pub(super) fn release(&mut self, reservation: Reservation) {
        if let Some(shared) = self.find(reservation.queue) {
            shared.retiring += reservation.entries;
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

    /// Gives up the newest queue if it is unused. With none left, the device should be closed: nothing would
    /// tell us of its removal, which may wait for us.
    pub(super) fn trim(&mut self) -> Option<SharedQueue> {
        self.queues.pop_if(|last| last.reserved == 0)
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
