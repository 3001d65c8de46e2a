//! A client's queue of jobs, and the rule that keeps them in order.
//!
//! A redirect lets a later command overtake an earlier one: while a slot is moving, its node runs
//! some commands and turns others away. So a client has one command in flight for each slot. Only a
//! run of commands on one and the same key is pipelined, since a node turns those all away or none.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::feeds::Feeds;
use super::transaction::{Transaction, Watch};
use crate::routing::Merge;
use crate::sharing::Refusal;

#[derive(Debug, Default)]
pub(in crate::sharing) struct Routing {
    pub(super) jobs: VecDeque<Job>,
    /// The number of the first job. They count up, and wrap.
    pub(super) first: u32,
    /// How many jobs are [`State::Waiting`].
    pub(super) waiting: usize,
    /// The bytes in the jobs and in the transaction.
    pub(in crate::sharing) held: usize,
    pub(super) transaction: Option<Transaction>,
    pub(super) watch: Option<Watch>,
    pub(super) feeds: Feeds,
    /// Why the lease or the feed that it is waiting for did not open.
    pub(super) refusal: Option<Box<Refusal>>,
}

#[derive(Debug, Default)]
pub(super) struct Job {
    pub(super) request: Vec<u8>,
    pub(super) reply: Vec<u8>,
    pub(super) state: State,
    pub(super) target: Target,
    pub(super) kind: Kind,
    /// Where the request has its key, if it has just one.
    pub(super) key: Option<Range<usize>>,
    /// It would hold up or endanger a shared link.
    pub(super) needs_lease: bool,
    /// It could run away, so it keeps off the main lanes, by which it would be killed.
    pub(super) has_script: bool,
    /// It is a transaction that must go where its keys are watched.
    pub(super) is_watched: bool,
    /// How many replies come before the one that counts, and how many of those are still to come.
    pub(super) preamble: u32,
    pub(super) unread: u32,
    /// The first error among them.
    pub(super) objection: Option<Box<[u8]>>,
    pub(super) detour: Option<Box<Detour>>,
    /// How many parts of the same request are before it, and after it.
    pub(super) before: u32,
    pub(super) after: u32,
    /// On the first of several parts: how to merge them, and how many have ended.
    pub(super) merge: Option<Box<Merge>>,
    pub(super) ended: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Waiting,
    Sent(usize),
    /// Its reply is going straight to the client.
    Streaming(usize),
    Done,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Target {
    Slot(u16),
    #[default]
    Home,
    /// The home node, which may redirect it.
    Unknown,
    Node(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    Plain,
    Script,
    Blocking,
    Watch,
    /// An empty transaction, which shows whether the user may run one.
    Trial,
    Exec,
}

/// What a job that has been turned away does next.
#[derive(Debug)]
pub(super) struct Detour {
    /// The node that was named, and whether to send `ASKING` first.
    pub(super) to: Option<(usize, bool)>,
    /// Redirects since the last `TRYAGAIN`, and refusals of either kind in all.
    pub(super) hops: u8,
    pub(super) refusals: u32,
    pub(super) since: Instant,
    /// When it may be sent, and then when it was.
    pub(super) not_before: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Now,
    /// Only on this link, behind an earlier job.
    Behind(usize),
    Later,
    /// A later command has run, so this one must not.
    Missed,
}

impl Routing {
    /// Whether the next request has to stay in the client's input.
    pub(super) fn is_holding(&self) -> bool {
        self.waiting > 0 || self.jobs.back().is_some_and(Job::is_alone)
    }

    pub(in crate::sharing) fn is_midway(&self) -> bool {
        self.transaction.is_some()
    }

    /// A watch that was on it is found to be lost at `EXEC`.
    pub(in crate::sharing) fn handle_lease_lost(&mut self, refusal: Option<Refusal>) {
        let is_wanted = self
            .jobs
            .iter()
            .any(|job| job.needs_lease && job.state == State::Waiting && !job.is_watched);
        self.refusal = refusal.filter(|_| is_wanted).map(Box::new);
    }

    pub(super) fn index(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }

    /// Whether a waiting job may be sent.
    pub(super) fn turn(&self, index: usize) -> Turn {
        let job = &self.jobs[index];
        let earlier = self.jobs.range(..index - job.before as usize);
        let nearest = earlier
            .rev()
            .find(|other| other.state != State::Done && job.conflicts_with(other));
        if let Some(other) = nearest {
            return match other.state {
                State::Sent(link) | State::Streaming(link) if job.may_follow(other) => {
                    Turn::Behind(link)
                }
                _ => Turn::Later,
            };
        }
        let later = self.jobs.range(index + 1 + job.after as usize..);
        for other in later.filter(|other| job.detour.is_some() && job.conflicts_with(other)) {
            match other.state {
                State::Sent(_) => return Turn::Later,
                State::Done if !other.reply.starts_with(b"-") && !other.request.is_empty() => {
                    return Turn::Missed;
                }
                _ => {}
            }
        }
        Turn::Now
    }
}

impl Job {
    /// Whether it shares the queue with no later request.
    fn is_alone(&self) -> bool {
        self.needs_lease
            || self.kind == Kind::Trial
            || matches!(self.target, Target::Unknown | Target::Node(_))
    }

    /// A command with no slot, such as `PUBLISH` or `FLUSHALL`, keeps its place among all others.
    #[inline]
    fn conflicts_with(&self, other: &Self) -> bool {
        match (self.target, other.target) {
            (Target::Slot(ours), Target::Slot(theirs)) => ours == theirs,
            _ => true,
        }
    }

    fn may_follow(&self, other: &Self) -> bool {
        let is_alike = match (self.target, other.target) {
            (Target::Home, Target::Home) => true,
            _ => self.key().is_some() && self.key() == other.key(),
        };
        is_alike && self.detour.is_none() && other.detour.is_none() && !self.needs_lease
    }

    fn key(&self) -> Option<&[u8]> {
        self.request.get(self.key.clone()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each job is a slot and a key. The one in the middle is waiting, and its turn is returned.
    fn turn(jobs: [(u16, &str, State); 3], is_redirected: bool) -> Turn {
        let job = |(slot, key, state): (u16, &str, State)| Job {
            target: Target::Slot(slot),
            request: key.into(),
            key: Some(0..key.len()),
            state,
            ..Job::default()
        };
        let mut routing = Routing {
            jobs: jobs.map(job).into(),
            ..Routing::default()
        };
        let (since, not_before) = (Instant::now(), Instant::now());
        let detour = Detour {
            to: None,
            hops: 1,
            refusals: 1,
            since,
            not_before,
        };
        routing.jobs[1].detour = is_redirected.then(|| Box::new(detour));
        routing.turn(1)
    }

    #[test]
    fn no_command_overtakes_another_on_its_slot() {
        use State::*;
        let (job, unrelated) = ((1, "a", Waiting), (2, "z", Sent(7)));
        assert_eq!(turn([unrelated, job, unrelated], true), Turn::Now);
        assert_eq!(
            turn([(1, "b", Sent(7)), job, unrelated], false),
            Turn::Later
        );
        assert_eq!(
            turn([(1, "a", Sent(7)), job, unrelated], false),
            Turn::Behind(7)
        );
        assert_eq!(turn([(1, "a", Sent(7)), job, unrelated], true), Turn::Later);
        assert_eq!(
            turn([(1, "a", Done), job, (1, "a", Sent(7))], true),
            Turn::Later
        );
        assert_eq!(
            turn([(1, "a", Done), job, (1, "a", Waiting)], true),
            Turn::Now
        );
        assert_eq!(
            turn([(1, "a", Done), job, (1, "a", Done)], true),
            Turn::Missed
        );
    }
}
