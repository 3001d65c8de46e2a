//! Deciding when to spin instead of sleeping.

use std::time::{Duration, Instant};

/// How a [`Reactor`](super::Reactor) waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// It sleeps whenever there is nothing to do.
    Event,
    /// It spins briefly while traffic flows, and gives way to any thread that wants its processor.
    #[default]
    Adaptive,
    /// It never sleeps.
    Busy,
}

#[derive(Debug)]
pub(super) struct Spinner {
    polling: Polling,
    limit: Duration,
    began_at: Instant,
    is_worthwhile: bool,
}

impl Spinner {
    pub(super) fn new(polling: Polling) -> Self {
        let micros = std::env::var("SPIN")
            .ok()
            .and_then(|s| s.parse().ok())
            .unwrap_or(50);
        Self {
            polling,
            limit: Duration::from_micros(micros),
            began_at: Instant::now(),
            is_worthwhile: false,
        }
    }

    pub(super) fn begin(&mut self, now: Instant) {
        self.began_at = now;
    }

    pub(super) fn is_spinning(&self, now: Instant) -> bool {
        match self.polling {
            Polling::Event => false,
            Polling::Adaptive => self.is_worthwhile && now < self.began_at + self.limit,
            Polling::Busy => true,
        }
    }

    pub(super) fn pause(&mut self, _now: Instant) {
        match self.polling {
            Polling::Busy => std::hint::spin_loop(),
            _ => std::thread::yield_now(),
        }
    }

    pub(super) fn end(&mut self, found_work: bool, _now: Instant) {
        self.is_worthwhile = found_work;
    }
}
