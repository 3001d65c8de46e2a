//! What the engine has observed of the server as a whole.

use std::time::Duration;

use crate::Time;

#[derive(Debug, Default)]
pub(crate) struct Server {
    epoch: u64,
    paused_until: Time,
}

impl Server {
    /// It changes whenever the server may have lost writes, as by a restart.
    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn start_epoch(&mut self) {
        self.epoch += 1;
    }

    /// Whether a `CLIENT PAUSE` that came through this engine is in force.
    #[inline]
    pub(crate) fn is_paused(&self, now: Time) -> bool {
        now < self.paused_until
    }

    pub(crate) fn pause(&mut self, duration: Duration, now: Time) {
        self.paused_until = self.paused_until.max(now + duration);
    }

    pub(crate) fn unpause(&mut self) {
        self.paused_until = Time::default();
    }
}
