//! The engine's deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use strum::VariantArray;

use crate::driver::{ClientId, Time};

/// The deadlines that belong to no client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub(crate) enum Timer {
    /// Look for room for the links that wait for some.
    Room,
    /// A back-off ends, so a link may be opened again.
    Retry,
    /// Idle links and old answers are let go.
    Sweep,
    /// A burst is over, so its memory goes back to the system.
    Shrink,
    /// The checker may have been silent for too long.
    Checker,
    /// A route that has failed has had time to deliver its last replies.
    FailedRoute,
    /// Requests may have passed `--request-timeout`.
    Timeouts,
    /// The budget is due for review: the overdraft may pass on, or a client may have to be closed.
    Budget,
    /// The process is stopping, and more clients may be old enough to close.
    Drain,
    /// Replies have waited long enough for the rest of their pipeline, and are written.
    Gather,
    /// Entries of the cache may be too old, or a round may be late.
    Cache,
}

/// Each timer and each client has one deadline, the earliest that was asked for. Whoever needs a
/// later one as well asks again when woken.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    by_kind: [Option<Time>; Timer::VARIANTS.len()],
    by_client: BTreeMap<ClientId, Time>,
    by_time: BTreeSet<(Time, ClientId)>,
}

impl Timers {
    pub(crate) fn set(&mut self, timer: Timer, at: Time) {
        let deadline = &mut self.by_kind[timer as usize];
        *deadline = Some(deadline.map_or(at, |earlier| earlier.min(at)));
    }

    pub(crate) fn stop(&mut self, timer: Timer) {
        self.by_kind[timer as usize] = None;
    }

    pub(crate) fn wake_at(&mut self, client: ClientId, at: Time) {
        if self.by_client.get(&client).is_none_or(|&old| at < old) {
            self.cancel(client);
            self.by_client.insert(client, at);
            self.by_time.insert((at, client));
        }
    }

    pub(crate) fn cancel(&mut self, client: ClientId) {
        if let Some(at) = self.by_client.remove(&client) {
            self.by_time.remove(&(at, client));
        }
    }

    pub(crate) fn will_wake(&self, client: ClientId) -> bool {
        self.by_client.contains_key(&client)
    }

    pub(crate) fn next(&self) -> Option<Time> {
        let client = self.by_time.first().map(|&(at, _)| at);
        self.by_kind.into_iter().flatten().chain(client).min()
    }

    /// Takes a timer that has expired.
    pub(crate) fn poll_timer(&mut self, now: Time) -> Option<Timer> {
        let expire = |at: &mut Option<Time>| at.take_if(|at| *at <= now).is_some();
        Some(Timer::VARIANTS[self.by_kind.iter_mut().position(expire)?])
    }

    /// Takes a client whose deadline has passed.
    pub(crate) fn poll_client(&mut self, now: Time) -> Option<ClientId> {
        let &(_, client) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.cancel(client);
        Some(client)
    }
}

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(1);

/// When to try again. The delay doubles, and is jittered so that proxies do not try in step.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    delay: Duration,
    retry_at: Option<Time>,
}

impl Backoff {
    pub(crate) fn fail(&mut self, now: Time, rng: &mut fastrand::Rng) -> Time {
        self.delay = (self.delay * 2).clamp(FIRST_RETRY, LAST_RETRY);
        *(self.retry_at).insert(now + self.delay.mul_f32(0.5 + rng.f32() / 2.0))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.retry_at.is_some()
    }

    /// When the back-off ends, if it has yet to.
    pub(crate) fn pending(&self, now: Time) -> Option<Time> {
        self.retry_at.filter(|&at| at > now)
    }
}
