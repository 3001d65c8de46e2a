//! When the operator pauses the proxy, and whether the server is changed meanwhile.

use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::Time;

use crate::servers::Fault;

#[derive(Debug)]
pub(crate) struct Pauses {
    /// It is apart from the run's own, so that a run with no pause does not depend on this.
    rng: Rng,
    left: usize,
    ends_at: Option<Time>,
    /// The engine has said that nothing is in flight.
    is_quiet: bool,
}

impl Pauses {
    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        Self {
            left: if rng.u8(..4) == 0 { rng.usize(1..4) } else { 0 },
            rng,
            ends_at: None,
            is_quiet: false,
        }
    }

    pub(crate) fn ends_at(&self) -> Option<Time> {
        self.ends_at
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// Returns whether a pause starts now.
    pub(crate) fn poll_start(&mut self, now: Time) -> bool {
        let is_due = self.left > 0 && self.ends_at.is_none() && self.rng.u8(..25) == 0;
        if is_due {
            self.left -= 1;
            self.ends_at = Some(now + Duration::from_millis(1 << self.rng.u8(..12)));
        }
        is_due
    }

    /// Returns whether the pause ends now.
    pub(crate) fn poll_end(&mut self, now: Time) -> bool {
        let has_ended = self.ends_at.take_if(|at| *at <= now).is_some();
        self.is_quiet &= !has_ended;
        has_ended
    }

    /// Takes the news that nothing is in flight. Returns what the operator then does to the one server.
    pub(crate) fn handle_quiet(&mut self) -> Option<Fault> {
        self.is_quiet = true;
        [Fault::Failover, Fault::Restart]
            .get(self.rng.usize(..3))
            .copied()
    }

    pub(crate) fn extend(&mut self, until: Time) {
        self.ends_at = self.ends_at.max(Some(until));
    }
}
