//! The windows that a sender has been granted, and so when it waits for one.

use std::collections::VecDeque;

use rdmux_protocol::control::Grant;
use rdmux_protocol::ring::MAX_GRANTS;

#[derive(Debug, Default)]
pub(super) struct Windows {
    /// The end address of each window that has not been filled.
    ends: VecDeque<u64>,
    has_seen_grant: bool,
    /// Where the latest WRITE ends, and when its last packet was sent.
    write_end: Option<u64>,
    written_at: Option<u64>,
    /// That WRITE fills the last window.
    is_full: bool,
}

impl Windows {
    /// Takes the first packet of a WRITE. The sender has a window then, even if its grant was not captured.
    pub(super) fn handle_write(&mut self, end: u64) {
        let filled = self.ends.iter().position(|&window| window == end);
        self.ends.drain(..filled.map_or(0, |at| at + 1));
        self.is_full = filled.is_some() && self.ends.is_empty();
        (self.write_end, self.written_at) = (Some(end), None);
    }

    pub(super) fn handle_write_end(&mut self, now: u64) {
        self.written_at = Some(now);
    }

    /// A resend restarts the wait, since the receiver cannot grant again until it has every byte of the window.
    pub(super) fn handle_resend(&mut self, now: u64) {
        self.written_at = self.written_at.map(|_| now);
    }

    /// If the sender was waiting for this grant, returns when that wait began.
    pub(super) fn handle_grant(&mut self, grant: Grant) -> Option<u64> {
        let end = grant.address.wrapping_add(grant.length.into());
        // A capture may begin after the last grant. Valkey grants the same window again, and rdmux the
        // next, so the first that is seen shows whether the sender had filled the one before.
        if !std::mem::replace(&mut self.has_seen_grant, true) {
            self.is_full = [Some(end), Some(grant.address)].contains(&self.write_end);
        }
        self.ends
            .drain(..self.ends.len().saturating_sub(MAX_GRANTS as usize));
        self.ends.push_back(end);
        self.end_wait()
    }

    /// Returns when the wait began, if there is one.
    pub(super) fn end_wait(&mut self) -> Option<u64> {
        let was_full = std::mem::take(&mut self.is_full);
        self.written_at.filter(|_| was_full)
    }
}
