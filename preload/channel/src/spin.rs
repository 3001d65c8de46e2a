//! When to spin instead of sleeping: the one rule of the reactor, the client library and programs under `rdmux run`.
//! Each of them has its own clock and its own way to pause. None spins on one processor, where its peer could not run.

use std::time::Duration;

/// About what a sleep and a wake-up cost, so spinning for it at most doubles the price of waiting.
const SPIN: Duration = Duration::from_micros(50);

/// After a wait this long, the next is not expected to be short enough to spin through.
const LONG_WAIT: Duration = Duration::from_micros(250);

/// The most waits that sleep at once, after spins that have run out.
const MAX_SKIPS: u8 = 31;

/// How the next wait is expected to go.
///
/// A spin that runs out has gained nothing, and may have kept a processor from the very process that it awaited. So
/// each one in a row doubles the number of waits that do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    /// How many waits are to sleep at once.
    skips: u8,
    /// What `skips` becomes if the next spin runs out.
    penalty: u8,
}

impl Outlook {
    /// The next wait is worth spinning for.
    pub const BRIEF: Self = Self {
        skips: 0,
        penalty: 0,
    };
    /// It sleeps at once.
    pub const LONG: Self = Self {
        skips: 1,
        penalty: 0,
    };

    /// After a wait that has ended. Only one that soon found something earns a spin, so an idle thread never spins.
    #[inline]
    pub fn after(self, has_found: bool, waited: impl FnOnce() -> Duration) -> Self {
        let Self { skips, penalty } = self;
        match has_found.then(waited) {
            Some(waited) if waited < SPIN && skips == 0 => Self::BRIEF,
            Some(waited) if waited < LONG_WAIT && skips == 0 => Self {
                skips: penalty,
                penalty: MAX_SKIPS.min(2 * penalty + 1),
            },
            Some(waited) if waited < LONG_WAIT => Self {
                skips: skips - 1,
                penalty,
            },
            _ => Self {
                skips: skips.max(1),
                penalty,
            },
        }
    }

    /// Whether a wait that has begun should still be spinning. The clock is read only if it may be.
    #[inline]
    pub fn spins(self, waited: impl FnOnce() -> Duration) -> bool {
        self.skips == 0 && waited() < SPIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_spins(has_found: bool, waited: Duration) -> usize {
        let next = |it: &Outlook| Some(it.after(has_found, || waited));
        let outlooks = std::iter::successors(Some(Outlook::LONG), next).take(1000);
        outlooks.filter(|it| it.spins(|| Duration::ZERO)).count()
    }

    #[test]
    fn it_spins_briefly_and_only_while_that_pays() {
        assert_eq!(count_spins(true, SPIN / 2), 999);
        assert_eq!(count_spins(true, SPIN), 36);
        assert_eq!(
            count_spins(true, LONG_WAIT) + count_spins(false, SPIN / 2),
            0
        );
        assert!(!Outlook::BRIEF.spins(|| SPIN));
    }
}
