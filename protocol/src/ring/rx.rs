//! The receiving half: our receive ring, granted window by window.
//!
//! Windows are granted in order and filled to their last byte, so byte `n` of the stream always
//! lands at `n % size`.

use std::ops::Range;

use super::{MAX_GRANTS, span};
use crate::Violation;
use crate::control::Grant;

/// `pos ≤ offset ≤ granted ≤ pos + size`
#[derive(Debug)]
pub(super) struct Rx {
    /// Bytes consumed by the reader.
    pub(super) pos: u64,
    /// Bytes announced by the peer's immediates.
    pub(super) offset: u64,
    /// Whether the peer has said that no more follow.
    pub(super) ended: bool,
    /// Bytes that the peer has been given room for.
    pub(super) granted: u64,
    ring: Grant,
    window: u32,
}

impl Rx {
    pub(super) fn new(ring: Grant, windows: u32) -> Self {
        assert!((1..=MAX_GRANTS).contains(&windows));
        assert!(ring.length > 0 && ring.length.is_multiple_of(windows));
        Self {
            pos: 0,
            offset: 0,
            ended: false,
            granted: 0,
            ring,
            window: ring.length / windows,
        }
    }

    pub(super) fn span(&self) -> Range<usize> {
        span(self.pos, self.offset - self.pos, self.ring.length)
    }

    pub(super) fn announce(&mut self, announced: u32) -> Result<(), Violation> {
        if self.ended {
            return Err(Violation::DataAfterEnd);
        }
        let room = match self.is_exhausted() {
            true => 0,
            false => self.window - (self.offset % u64::from(self.window)) as u32,
        };
        if announced > room {
            return Err(Violation::Overrun { announced, room });
        }
        self.offset += u64::from(announced);
        Ok(())
    }

    /// Whether the peer has filled every window that it was given.
    pub(super) fn is_exhausted(&self) -> bool {
        self.offset == self.granted
    }

    /// Grants the next window once the reader has left it.
    ///
    /// Unless the peer holds `several`, a grant replaces the one before, which must be full.
    pub(super) fn poll_grant(&mut self, several: bool) -> Option<Grant> {
        let size = u64::from(self.ring.length);
        let is_free = self.granted + u64::from(self.window) <= self.pos + size;
        if !is_free || !(several || self.is_exhausted()) || self.ended {
            return None;
        }
        let address = self.ring.address + self.granted % size;
        self.granted += u64::from(self.window);
        Some(Grant {
            address,
            length: self.window,
            key: self.ring.key,
        })
    }
}
