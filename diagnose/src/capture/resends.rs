//! Why a sender sends packets again: a loss, a receiver that is not ready, or a timer that fired early.
//!
//! Soft-RoCE's timer is not stopped by the last acknowledgement, so it can resend a packet at any age.

use super::transport::Answer;

/// With no NAK, a resend shows a loss only if no answer has come for `MIN_SILENCE` nanoseconds, and for `MARGIN` times
/// the longest that an answer has taken. The shortest timeout in common use is 67 ms.
const MIN_SILENCE: u64 = 50_000_000;
const MARGIN: u64 = 4;

#[derive(Debug, Default)]
pub(super) struct Resends {
    /// The receiver has said that it is not ready, and has not taken a packet since.
    is_held_back: bool,
    /// A NAK has come, and the sender has not gone back yet.
    has_nak: bool,
    /// The sender is resending after a loss, and has sent nothing new since.
    is_recovering: bool,
    /// The time of the last answer, or of the first new packet after that.
    quiet_since: u64,
    is_awaiting: bool,
    slowest_answer: u64,
}

impl Resends {
    #[inline]
    pub(super) fn handle_new(&mut self, now: u64) {
        self.is_recovering = false;
        if !std::mem::replace(&mut self.is_awaiting, true) {
            self.quiet_since = now;
        }
    }

    #[inline]
    pub(super) fn handle_answer(&mut self, answer: Answer, is_held_back: bool, now: u64) {
        if std::mem::take(&mut self.is_awaiting) {
            self.slowest_answer = self.slowest_answer.max(now - self.quiet_since);
        }
        self.has_nak |= answer == Answer::OutOfSequence && !is_held_back;
        (self.is_held_back, self.quiet_since) = (is_held_back, now);
    }

    /// Returns whether a loss caused this resend. `is_sure` says that the packet itself shows a loss.
    pub(super) fn handle_resend(&mut self, is_sure: bool, now: u64) -> bool {
        let is_overdue =
            now - self.quiet_since >= MIN_SILENCE.max(self.slowest_answer.saturating_mul(MARGIN));
        self.is_recovering |= std::mem::take(&mut self.has_nak) || is_sure || is_overdue;
        self.is_recovering &= !self.is_held_back;
        // The next answer may be to either copy, so it says nothing of how long answers take.
        self.is_awaiting = false;
        self.is_recovering
    }
}
