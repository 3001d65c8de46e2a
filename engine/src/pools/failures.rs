//! Telling whether a link failed to open before or after a client began to wait for one.
//!
//! A request is refused only for a failure that came after it did, so that it never suffers for one
//! that has passed. Failures are numbered for that purpose.

use crate::outcome::Refusal;

/// Counts the failures to open a link.
#[derive(Debug, Default)]
pub(super) struct Failures {
    count: u64,
}

/// How many failures there had been when a client began to wait, if it is waiting.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket(Option<u64>);

#[derive(Debug)]
pub(super) struct Failure {
    number: u64,
    refusal: Refusal,
}

impl Failures {
    pub(super) fn record(&mut self, refusal: Refusal) -> Failure {
        self.count += 1;
        let number = self.count;
        Failure { number, refusal }
    }

    /// Does nothing to a ticket whose wait has begun already.
    pub(super) fn begin_wait(&self, ticket: &mut Ticket) {
        ticket.0.get_or_insert(self.count);
    }
}

impl Failure {
    pub(super) fn is_after(&self, ticket: Ticket) -> bool {
        ticket.0.is_some_and(|before| self.number > before)
    }

    pub(super) fn refusal(&self) -> &Refusal {
        &self.refusal
    }
}
