//! What the server's replies have shown that a pool's ACL user may run.

use std::time::Duration;

use crate::driver::Time;
use crate::links::signature::Question;

/// How long a user is assumed to be allowed `MULTI`, once a node has accepted it.
const MULTI_ALLOWED_FOR: Duration = Duration::from_secs(1);

/// How long a user's commands are not sent as runs, once a node has refused the `MULTI` of one.
const RUNS_FORBIDDEN_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Permissions {
    /// For each [`Question`], whether the user may not ask it.
    is_denied: [bool; Question::ALL.len()],
    may_multi_until: Time,
    no_runs_until: Time,
}

impl Permissions {
    /// The questions that the user is not known to be denied. Each refusal adds to the server's `ACL LOG`.
    pub(crate) fn questions(&self) -> impl Iterator<Item = Question> {
        (Question::ALL.into_iter()).filter(|&it| !self.is_denied[it as usize])
    }

    pub(crate) fn deny(&mut self, question: Question) {
        self.is_denied[question as usize] = true;
    }

    /// Whether the user's links cannot tell which server they reach.
    pub(crate) fn is_blind(&self) -> bool {
        self.questions().next().is_none()
    }

    /// Whether a cluster has lately let the user run a transaction, so that the proxy can answer
    /// `MULTI` without asking a node.
    pub(crate) fn may_multi(&self, now: Time) -> bool {
        now < self.may_multi_until
    }

    pub(crate) fn allow_multi(&mut self, now: Time) {
        self.may_multi_until = now + MULTI_ALLOWED_FOR;
    }

    /// Whether the proxy may wrap several of the user's commands in a transaction, as a *run*.
    pub(crate) fn may_send_runs(&self, now: Time) -> bool {
        now >= self.no_runs_until
    }

    pub(crate) fn forbid_runs(&mut self, now: Time) {
        self.no_runs_until = now + RUNS_FORBIDDEN_FOR;
    }
}
