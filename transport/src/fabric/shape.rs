//! How a link on a device lays out its memory and its queues.

use std::time::Duration;

use rdmux_protocol::control::{Grant, MESSAGE_SIZE};
use rdmux_protocol::ring::{Config, Role};

use super::Memory;
use crate::RingSize;
use crate::memory::Region;
use crate::options::{Grants, MAX_SENDS};

/// How often the peer's device is probed. With the device's retries, a cut link is noticed within 15 s.
const KEEPALIVE: Duration = Duration::from_secs(2);

/// What the device and a port allow.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    pub(super) queue_depth: u32,
    pub(super) completions: u32,
    pub(super) message_size: u32,
}

/// The sizes of a link's rings and queues.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) ring: u32,
    /// A power of two, so that a request's wrapping id picks its message slot.
    pub(super) sends: u32,
    pub(super) receives: u32,
    /// How many windows the receive ring has, at the connecting end.
    windows: u32,
    message_size: u32,
}

impl Shape {
    pub(super) fn new(ring: RingSize, grants: Grants, limits: Limits) -> Self {
        let ring = grants.ring(ring);
        let most = limits.queue_depth.min(limits.completions / 2).max(1);
        Self {
            ring: ring.bytes(),
            sends: 1 << most.min(MAX_SENDS).ilog2(),
            receives: grants.receives(ring).min(most),
            windows: grants.windows(ring),
            message_size: limits.message_size,
        }
    }

    /// The most completions that can be waiting. A failure completes unsignalled requests too.
    pub(super) fn completions(&self) -> u32 {
        self.sends + self.receives
    }

    /// Local memory is the send ring, then a message slot for each send and each receive.
    pub(super) fn local_size(&self) -> usize {
        self.receive_slot(self.receives).next_multiple_of(4096)
    }

    pub(super) fn send_slot(&self, id: u16) -> usize {
        self.ring as usize + (u32::from(id) % self.sends) as usize * MESSAGE_SIZE
    }

    pub(super) fn receive_slot(&self, slot: u32) -> usize {
        self.ring as usize + (self.sends + slot) as usize * MESSAGE_SIZE
    }

    /// `address` and `key` are what the peer must name the receive ring by.
    pub(super) fn memory(
        &self,
        role: Role,
        local: &Region,
        receive: &Region,
        address: u64,
        key: u32,
    ) -> Memory {
        let mut config = Config::new(
            role,
            self.ring,
            Grant {
                address,
                length: self.ring,
                key,
            },
        );
        config.queue_depth = self.sends as u16;
        config.max_write = self.message_size;
        config.keepalive = Some(KEEPALIVE);
        config.counts_receives = true;
        if role == Role::Client {
            config.windows = self.windows;
        }
        Memory {
            send: local.slice(0..self.ring as usize),
            receive: receive.clone(),
            config,
        }
    }
}
