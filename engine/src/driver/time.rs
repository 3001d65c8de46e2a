//! Time as the driver tells it.

use std::ops::Add;
use std::time::Duration;

/// A moment, counted from any start that the driver likes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    micros: u64,
}

impl Time {
    /// How long after `earlier` it is, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.micros_since(earlier))
    }

    pub(crate) fn micros_since(self, earlier: Self) -> u64 {
        self.micros.saturating_sub(earlier.micros)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let more = duration.as_micros().try_into().unwrap_or(u64::MAX);
        let micros = self.micros.saturating_add(more);
        Self { micros }
    }
}
