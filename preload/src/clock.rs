//! The kernel's clock. The C library's may be another library's imitation, which can stand still or run fast.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since some moment in the past.
pub(crate) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// The time since `start`, which [`now`] gave.
pub(crate) fn since(start: Duration) -> Duration {
    now().saturating_sub(start)
}
