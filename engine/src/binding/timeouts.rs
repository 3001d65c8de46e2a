//! `--request-timeout` for one client: the deadline of its present wait, and its requests that have timed out.

use crate::context::Context;
use crate::driver::{ClientId, LinkId, NodeId, Time};
use crate::io::{Refusal, Stop, TIMED_OUT, Wait};
use crate::links::Link;

#[derive(Debug)]
pub(crate) struct Timeouts {
    client: ClientId,
    /// When the present wait for a link passes `--request-timeout`.
    deadline: Option<Time>,
    /// The links on which requests of its have timed out.
    late_on: Vec<LinkId>,
}

impl Timeouts {
    pub(crate) fn new(client: ClientId) -> Self {
        Self {
            client,
            deadline: None,
            late_on: Vec::new(),
        }
    }

    pub(crate) fn end_wait(&mut self) {
        self.deadline = None;
    }

    /// Whether a wait for a link or a login has passed `--request-timeout`. If it has yet to, the client
    /// will be woken when it does.
    pub(crate) fn is_overdue(&mut self, cx: &mut Context) -> bool {
        cx.io.settings.request_timeout.is_some_and(|timeout| {
            let deadline = *self.deadline.get_or_insert(cx.io.now + timeout);
            if cx.io.now < deadline {
                cx.io.timers.wake_at(self.client, deadline);
            }
            cx.io.now >= deadline
        })
    }

    /// Turns a wait for a link into a refusal, once it has passed `--request-timeout`.
    #[inline]
    pub(crate) fn in_time<T>(
        &mut self,
        result: Result<T, Stop>,
        cx: &mut Context,
    ) -> Result<T, Stop> {
        match result {
            Err(Stop::Wait(Wait::Link)) if self.is_overdue(cx) => {
                Err(Refusal::NoLink(TIMED_OUT.into()).into())
            }
            result => result,
        }
    }

    pub(crate) fn may_have_late_replies(&self) -> bool {
        !self.late_on.is_empty()
    }

    pub(crate) fn note_timeout(&mut self, link: LinkId) {
        if !self.late_on.contains(&link) {
            self.late_on.push(link);
        }
    }

    /// Makes the client wait while one of its requests that timed out is unanswered. That request
    /// may yet run, and no later one may run before it.
    #[inline]
    pub(crate) fn await_late_replies(
        &mut self,
        node: NodeId,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if self.late_on.is_empty() {
            return Ok(());
        }
        (self.late_on).retain(|&id| cx.links.get(id).is_some_and(Link::has_late_replies));
        let shard_of = |node| cx.io.topology.shard_of(node);
        let is_in_the_way = |&id: &LinkId| shard_of(cx.links[id].node()) == shard_of(node);
        if self.late_on.iter().any(is_in_the_way) {
            return Err(cx.links.await_change(self.client));
        }
        Ok(())
    }
}
