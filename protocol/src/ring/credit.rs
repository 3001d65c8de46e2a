//! Never using up the server's posted receives.
//!
//! Each work request that we post takes one. If none is left, a device waits as long as the
//! server's RNR (receiver not ready) timer says, which in Valkey is 655 ms, and a device with no
//! RNR retry ends the link. So the client sends a *question*, which is a `GetServerFeature`. A
//! server reposts its receives in order, so its answer *confirms* that every receive used before
//! the question has been reposted.

/// How many requests may be unconfirmed when data is posted. Valkey has 1,024 receives, and the rest are for
/// the keepalives of a long stall.
const VALKEY: u64 = 896;

/// The same for rdmux, which has at least 128, and reposts them 16 at a time.
const RDMUX: u64 = 96;

#[derive(Debug, Default)]
pub(super) struct Credit {
    posted: u64,
    confirmed: u64,
    /// `posted` as it stood before the question that has yet to be answered.
    asked_at: Option<u64>,
    /// The driver wants an answer, however few receives have been used.
    is_answer_wanted: bool,
}

impl Credit {
    pub(super) fn note_post(&mut self) {
        self.posted += 1;
    }

    pub(super) fn allows_data(&self, is_valkey: bool) -> bool {
        self.posted - self.confirmed < limit(is_valkey)
    }

    /// Returns whether to post the question now. It is posted when half of the limit is used, so
    /// that its answer is back before the rest is.
    pub(super) fn poll_question(&mut self, is_valkey: bool) -> bool {
        let is_due = self.asked_at.is_none()
            && (self.is_answer_wanted || self.posted - self.confirmed >= limit(is_valkey) / 2);
        if is_due {
            self.asked_at = Some(self.posted);
        }
        is_due
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.asked_at.is_some()
    }

    pub(super) fn want_answer(&mut self) {
        self.is_answer_wanted = true;
    }

    pub(super) fn is_answer_wanted(&self) -> bool {
        self.is_answer_wanted
    }

    pub(super) fn handle_answer(&mut self) {
        self.is_answer_wanted = false;
        self.confirmed = self.asked_at.take().unwrap_or(self.confirmed);
    }
}

fn limit(is_valkey: bool) -> u64 {
    if is_valkey { VALKEY } else { RDMUX }
}
