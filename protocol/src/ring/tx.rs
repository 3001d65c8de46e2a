//! The sending half: our send ring, and the windows that the peer has granted.

use std::collections::VecDeque;
use std::ops::Range;

use super::{MAX_GRANTS, Operation, span};
use crate::Violation;
use crate::control::Grant;

/// `completed ≤ posted ≤ offset ≤ completed + size`
#[derive(Debug)]
pub(super) struct Tx {
    /// Bytes placed in the send ring.
    pub(super) offset: u64,
    /// Bytes handed to the device.
    pub(super) posted: u64,
    /// Bytes that the device has finished with. Only their memory may be reused.
    pub(super) completed: u64,
    size: u32,
    max_write: u32,
    /// Bytes that the peer has given room for, if they are placed straight in its ring.
    granted: Option<u64>,
    /// The unfilled parts of the peer's windows, oldest first.
    grants: VecDeque<Grant>,
}

impl Tx {
    pub(super) fn new(size: u32, max_write: u32, is_in_place: bool) -> Self {
        assert!(size > 0 && max_write > 0);
        Self {
            offset: 0,
            posted: 0,
            completed: 0,
            size,
            max_write,
            granted: is_in_place.then_some(0),
            grants: VecDeque::with_capacity(MAX_GRANTS as usize),
        }
    }

    pub(super) fn span(&self) -> Range<usize> {
        let end = self.completed + u64::from(self.size);
        let free = self.granted.map_or(end, |granted| granted.min(end)) - self.offset;
        span(self.offset, free, self.size)
    }

    pub(super) fn handle_grant(&mut self, grant: Grant) -> Result<(), Violation> {
        if grant.length == 0 || grant.address.checked_add(grant.length.into()).is_none() {
            return Err(Violation::ImpossibleGrant);
        }
        if self.grants.len() == MAX_GRANTS as usize {
            return Err(Violation::Flood("RegisterXferMemory"));
        }
        self.grants.push_back(grant);
        self.granted = self.granted.map(|it| it + u64::from(grant.length));
        Ok(())
    }

    pub(super) fn window(&self) -> Option<Grant> {
        self.grants.front().copied()
    }

    pub(super) fn was_granted(&self) -> bool {
        self.posted > 0 || !self.grants.is_empty()
    }

    /// The longest run of unposted bytes that is contiguous both here and at the peer.
    pub(super) fn poll_write(&mut self) -> Option<Operation> {
        if self.posted == self.offset {
            return None;
        }
        let window = self.grants.front_mut()?;
        let source = span(self.posted, self.offset - self.posted, self.size);
        let length = (source.len() as u32).min(window.length).min(self.max_write);
        let target = Grant { length, ..*window };

        self.posted += u64::from(length);
        window.address += u64::from(length);
        window.length -= length;
        if window.length == 0 {
            self.grants.pop_front();
        }
        Some(Operation::Write {
            source: source.start as u32,
            target,
        })
    }
}
