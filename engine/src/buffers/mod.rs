//! The count of every buffered byte, and the one rule for slowing or closing a client.
//!
//! 1. Up to half of the limit, nobody is slowed.
//! 2. Beyond that, a client that holds more than a small *allowance* is not read, and has no more
//!    requests sent. One such client at a time has the *overdraft*, and goes on, so that large requests
//!    still finish in turn.
//! 3. Once the limit has been passed for a second, or by half, the client that holds the most by its
//!    own doing is closed. What waits for the server, or for the overdraft, is not a client's doing.
//!
//! Every buffer counts itself as it grows and when it is dropped. Its memory is then reused, so steady traffic
//! allocates nothing.

mod account;
mod buffer;
mod queue;
mod scratch;

use std::rc::Rc;
use std::time::Duration;

pub(crate) use account::Account;
use account::Ledger;
pub(crate) use buffer::{Buffer, Unused};
pub(crate) use queue::Queue;
pub(crate) use scratch::Scratch;

use crate::driver::{ClientId, Time, WorkList};

/// How long the limit may be passed, and how long a client keeps the overdraft while others want it.
const GRACE: Duration = Duration::from_secs(1);

/// How many small clients it takes, each too small to be closed, before [`Budget::least_evictable`]
/// is lowered.
const CROWD: usize = 512;

#[derive(Debug)]
pub(crate) struct Budget {
    ledger: Rc<Ledger>,
    /// For the buffers that need no account of their own.
    account: Account,
    limit: usize,
    /// See [`Thresholds::min_evictable`](crate::Thresholds::min_evictable).
    min_evictable: usize,
    /// Since when the limit has been passed.
    exceeded_at: Option<Time>,
    /// Who has the overdraft and since when, and who waits for it.
    overdraft: Option<(ClientId, Time)>,
    slowed: WorkList<ClientId>,
}

impl Budget {
    pub(crate) fn new(limit: usize, min_evictable: usize) -> Self {
        let ledger = Rc::default();
        Self {
            account: Account::new(&ledger),
            ledger,
            limit,
            min_evictable,
            exceeded_at: None,
            overdraft: None,
            slowed: WorkList::default(),
        }
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    /// An account that can be asked what its own buffers hold.
    pub(crate) fn open_account(&self) -> Account {
        Account::new(&self.ledger)
    }

    pub(crate) fn used(&self) -> usize {
        self.ledger.used()
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.used() > self.limit
    }

    pub(crate) fn is_under_pressure(&self) -> bool {
        self.used() > self.limit / 2
    }

    /// Whether there is nothing to [`review`](Self::review).
    #[inline]
    pub(crate) fn is_calm(&self) -> bool {
        !self.is_under_pressure()
            && self.slowed.is_empty()
            && self.overdraft.is_none()
            && self.exceeded_at.is_none()
    }

    /// How much a client may hold without the overdraft. Past the limit it shrinks, so that a crowd of
    /// clients cannot go far beyond.
    #[inline]
    pub(crate) fn allowance(&self) -> usize {
        match self.is_under_pressure() {
            false => usize::MAX,
            true if self.is_exhausted() => self.min_evictable / 16,
            true => self.min_evictable,
        }
    }

    /// A client that holds no more than this is not closed. It is less if a crowd of such clients has taken the
    /// buffers far past the limit.
    pub(crate) fn least_evictable(&self) -> usize {
        match self.used().saturating_sub(self.limit) > self.limit / 2 + CROWD * self.min_evictable {
            true => self.allowance(),
            false => self.min_evictable,
        }
    }

    /// The most bytes for one read on a client's behalf.
    #[inline]
    pub(crate) fn read_size(&self, client: ClientId) -> usize {
        match self.overdraft_holder() == Some(client) {
            true => usize::MAX,
            false => self.allowance(),
        }
    }

    /// Whether a client may come to hold `bytes`. Beyond the allowance it takes the overdraft if
    /// that is free, and otherwise joins the queue for it.
    #[inline]
    pub(crate) fn permits(&mut self, client: ClientId, bytes: usize, now: Time) -> bool {
        if bytes <= self.allowance() {
            return true;
        }
        let has_overdraft = self.overdraft.get_or_insert((client, now)).0 == client;
        if !has_overdraft {
            self.slowed.push(client);
        }
        has_overdraft
    }

    pub(crate) fn overdraft_holder(&self) -> Option<ClientId> {
        self.overdraft.map(|(client, _)| client)
    }

    pub(crate) fn end_overdraft(&mut self) {
        self.overdraft = None;
    }

    pub(crate) fn will_wake(&self, client: ClientId) -> bool {
        self.slowed.contains(client)
    }

    /// Whether a client is not to blame for holding `input` bytes of requests: the budget has kept
    /// it from finishing them, or has only just let it go on.
    pub(crate) fn excuses(&self, client: ClientId, input: usize, now: Time) -> bool {
        let is_recent = |(holder, since)| holder == client && now < since + GRACE;
        self.slowed.contains(client) || self.overdraft.is_some_and(is_recent) && input <= self.limit
    }

    /// Passes the overdraft on, or wakes all who wait if it is no longer needed. Returns whether a client
    /// should be closed, and when to review again.
    pub(crate) fn review(
        &mut self,
        now: Time,
        woken: &mut WorkList<ClientId>,
    ) -> (bool, Option<Time>) {
        let is_exhausted = self.is_exhausted();
        self.exceeded_at = is_exhausted.then(|| self.exceeded_at.unwrap_or(now));
        // Past the limit, a second holder would only take the buffers further.
        let may_pass_on = !is_exhausted && !self.slowed.is_empty();
        (self.overdraft).take_if(|(_, since)| may_pass_on && now >= *since + GRACE);
        if !self.is_under_pressure() {
            self.overdraft = None;
            std::iter::from_fn(|| self.slowed.pop()).for_each(|client| woken.push(client));
        } else if self.overdraft.is_none() {
            self.overdraft = self.slowed.pop().map(|client| (client, now));
            if let Some((client, _)) = self.overdraft {
                woken.push(client);
            }
        }
        let is_overdue = self.exceeded_at.is_some_and(|at| now >= at + GRACE);
        let must_close = is_overdue || self.used().saturating_sub(self.limit) > self.limit / 2;
        let is_unsettled = is_exhausted || !self.slowed.is_empty();
        (must_close, is_unsettled.then(|| now + GRACE / 4))
    }

    /// The most that has been in use since the last call.
    pub(crate) fn take_peak(&self) -> usize {
        self.ledger.take_peak()
    }

    /// Frees the memory that is kept for reuse.
    pub(crate) fn shrink(&self) {
        self.ledger.shrink();
    }
}
