//! When to spin instead of sleeping: the one rule of the reactor, the client library and programs under `rdmux run`.
//! Each of them has its own clock and its own way to pause. None spins on one processor, where its peer could not run.

use std::time::Duration;

/// About what a sleep and a wake-up cost, so spinning for it at most doubles the price of waiting.
const SPIN: Duration = Duration::from_micros(50);

/// After a wait this long, the next is not expected to be short enough to spin through.
const LONG_WAIT: Duration = Duration::from_micros(250);

/// How the next wait is expected to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// It is worth spinning for.
    Brief,
    /// It sleeps at once.
    Long,
}

impl Outlook {
    /// After a wait that has ended. Only one that soon found something earns a spin, so an idle thread never spins.
    #[inline]
    pub fn after(has_found: bool, waited: impl FnOnce() -> Duration) -> Self {
        match has_found && waited() < LONG_WAIT {
            true => Self::Brief,
            false => Self::Long,
        }
    }

    /// Whether a wait that has begun should still be spinning. The clock is read only if it may be.
    #[inline]
    pub fn spins(self, waited: impl FnOnce() -> Duration) -> bool {
        self == Self::Brief && waited() < SPIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_spins_briefly_and_only_after_prompt_traffic() {
        for (has_found, waited, spins) in [
            (true, SPIN, true),
            (false, SPIN, false),
            (true, LONG_WAIT, false),
        ] {
            let outlook = Outlook::after(has_found, || waited);
            assert_eq!(outlook.spins(|| Duration::ZERO), spins);
            assert!(!outlook.spins(|| SPIN));
        }
    }
}
