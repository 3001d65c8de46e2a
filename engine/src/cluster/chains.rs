//! Which of a client's jobs may be sent.
//!
//! A redirect lets a later command overtake an earlier one: while a slot is moving, its node runs some
//! commands and turns others away. So the unfinished jobs of one target form a *chain*, and the jobs of a
//! chain are in flight together only if the node will turn them all away or none. That holds for commands on
//! one and the same key, and for a [run](crate::links::Link::open_run).

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::driver::LinkId;
use crate::replies::{KEPT_ROOM, KeyHash, Target};

/// Jobs are known here by their numbers, which count up and wrap.
#[derive(Debug, Default)]
pub(super) struct Chains {
    by_target: FxHashMap<Target, Chain>,
    /// The chains whose first waiting job should be tried.
    ready: VecDeque<Target>,
    /// The jobs of the last request, while they are in no chain. A command with no slot, such as `PUBLISH` or
    /// `FLUSHALL`, keeps its place among all others. So the chains are either all for slots, or all for one such request.
    unchained: VecDeque<(Target, u32)>,
    /// The target of the job that was last put in a chain, which shows whether the chains are for slots.
    latest: Target,
}

#[derive(Debug, Default)]
struct Chain {
    in_flight: u32,
    /// The link of the jobs in flight and the key that they all have, if another on that key may follow.
    leader: Option<(LinkId, KeyHash)>,
    /// Most chains are of one job, which never waits.
    backlog: Option<Box<Backlog>>,
}

#[derive(Debug, Default)]
struct Backlog {
    /// In order.
    waiting: VecDeque<u32>,
    is_ready: bool,
    /// The last job that has run.
    has_run: Option<u32>,
}

/// Whether a waiting job may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Now,
    /// Only on this link, behind an earlier job.
    Behind(LinkId),
    Later,
    /// A later command has run, so this one must not.
    Missed,
}

impl Chains {
    /// Whether a later request must stay in the client's input for now.
    pub(super) fn is_closed_to_more(&self) -> bool {
        self.has_ready() || !self.unchained.is_empty()
    }

    /// Whether a chain's turn has come, so that only a link or a pause can be holding it up.
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// How many chains have a job to try. The caller takes each by [`pop_ready`](Self::pop_ready).
    #[inline]
    pub(super) fn ready_count(&mut self) -> usize {
        if self
            .unchained
            .front()
            .is_some_and(|it| self.may_chain(it.0))
        {
            while let Some((target, number)) = self.unchained.pop_front() {
                self.latest = target;
                self.add_waiting(target, number);
            }
        }
        self.ready.len()
    }

    fn may_chain(&self, target: Target) -> bool {
        use Target::{Home, Slot};
        matches!((self.latest, target), (Slot(_), Slot(_)) | (Home, Home))
            || self.by_target.is_empty()
    }

    /// Adds a new job that waits to be sent.
    pub(super) fn add(&mut self, target: Target, number: u32) {
        self.unchained.push_back((target, number));
    }

    /// If it is the turn of a job that is later than all in the chains, has `choose` find it a link, and counts it as
    /// sent there. `choose` is given the link that it must follow another job on.
    #[inline]
    pub(super) fn send_new(
        &mut self,
        target: Target,
        key: Option<KeyHash>,
        choose: impl FnOnce(Option<LinkId>) -> Option<LinkId>,
    ) -> Option<LinkId> {
        self.may_chain(target).then_some(())?;
        let entry = self.by_target.entry(target);
        let link = choose(match &entry {
            Entry::Vacant(_) => None,
            Entry::Occupied(chain) => match chain.get().turn(key) {
                Turn::Behind(link) if chain.get().waiting().next().is_none() => Some(link),
                _ => return None,
            },
        })?;
        entry.or_default().add_sent(link, key);
        self.latest = target;
        Some(link)
    }

    /// The turn of the first waiting job of a chain.
    pub(super) fn turn(&self, target: Target, number: u32, key: Option<KeyHash>) -> Turn {
        let chain = &self.by_target[&target];
        let has_run = chain.backlog.as_ref().and_then(|it| it.has_run);
        match chain.turn(key) {
            Turn::Now if has_run.is_some_and(|it| is_before(number, it)) => Turn::Missed,
            turn => turn,
        }
    }

    pub(super) fn waiting(&self, target: Target) -> impl Iterator<Item = u32> {
        self.by_target
            .get(&target)
            .into_iter()
            .flat_map(Chain::waiting)
    }

    /// Adds a job that is new, or has been turned away.
    pub(super) fn add_waiting(&mut self, target: Target, number: u32) {
        let chain = self.by_target.entry(target).or_default();
        let waiting = &mut chain.backlog.get_or_insert_default().waiting;
        match waiting.back() {
            Some(&last) if is_before(last, number) => waiting.push_back(number),
            _ => {
                waiting.insert(waiting.partition_point(|&it| is_before(it, number)), number);
                self.make_ready(target);
            }
        }
    }

    /// Takes the first waiting job off its chain. It must then be counted as sent, or as ended.
    pub(super) fn take_waiting(&mut self, target: Target) {
        let chain = self.by_target.get_mut(&target);
        if let Some(backlog) = chain.and_then(|it| it.backlog.as_mut()) {
            backlog.waiting.pop_front();
        }
    }

    /// Counts a job that has been sent. Others on its `key` may follow it.
    #[inline]
    pub(super) fn add_sent(&mut self, target: Target, link: LinkId, key: Option<KeyHash>) {
        self.by_target
            .entry(target)
            .or_default()
            .add_sent(link, key);
        self.latest = target;
    }

    /// Counts a job as neither waiting nor in flight any longer. `has_run` is its number if it has run.
    #[inline]
    pub(super) fn end(&mut self, target: Target, was_sent: bool, has_run: Option<u32>) {
        let Entry::Occupied(mut entry) = self.by_target.entry(target) else {
            return;
        };
        let chain = entry.get_mut();
        chain.in_flight -= u32::from(was_sent);
        match &mut chain.backlog {
            Some(backlog) if !backlog.waiting.is_empty() => {
                backlog.has_run = has_run.or(backlog.has_run);
                if chain.in_flight == 0 && was_sent {
                    self.make_ready(target);
                }
            }
            _ if chain.in_flight == 0 => drop(entry.remove()),
            _ => {}
        }
    }

    pub(super) fn make_ready(&mut self, target: Target) {
        let chain = self.by_target.get_mut(&target);
        if let Some(backlog) = chain.and_then(|it| it.backlog.as_mut())
            && !std::mem::replace(&mut backlog.is_ready, true)
        {
            self.ready.push_back(target);
        }
    }

    pub(super) fn pop_ready(&mut self) -> Option<Target> {
        let target = self.ready.pop_front()?;
        let chain = self.by_target.get_mut(&target);
        if let Some(backlog) = chain.and_then(|it| it.backlog.as_mut()) {
            backlog.is_ready = false;
        }
        Some(target)
    }

    /// Gives back the memory of a burst.
    #[inline]
    pub(super) fn shrink(&mut self) {
        if self.by_target.is_empty() && self.by_target.capacity() > 2 * KEPT_ROOM {
            self.by_target.shrink_to(KEPT_ROOM);
            self.ready.shrink_to(KEPT_ROOM);
            self.unchained.shrink_to(KEPT_ROOM);
        }
    }
}

impl Chain {
    #[inline]
    fn add_sent(&mut self, link: LinkId, key: Option<KeyHash>) {
        self.in_flight += 1;
        self.leader = key.map(|key| (link, key));
    }
    fn waiting(&self) -> impl Iterator<Item = u32> {
        self.backlog.iter().flat_map(|it| &it.waiting).copied()
    }

    #[inline]
    fn turn(&self, key: Option<KeyHash>) -> Turn {
        match self.leader {
            _ if self.in_flight == 0 => Turn::Now,
            Some((link, theirs)) if key == Some(theirs) => Turn::Behind(link),
            _ => Turn::Later,
        }
    }
}

fn is_before(number: u32, other: u32) -> bool {
    (number.wrapping_sub(other) as i32) < 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Arena;

    #[test]
    fn no_command_overtakes_another_on_its_slot() {
        let (link, slot) = (
            Arena::<LinkId, ()>::default().insert_with(|_| ()),
            Target::Slot(1),
        );
        let [a, b] = [b"a", b"b"].map(|key| Some(KeyHash::of(key)));
        let (mut chains, first) = (Chains::default(), u32::MAX);
        chains.add_sent(slot, link, a);
        let free = |behind: Option<_>| behind.xor(Some(link));
        assert!(chains.send_new(Target::Slot(2), b, free).is_some());
        assert_eq!(chains.send_new(slot, b, |_| Some(link)), None);
        assert_eq!(chains.send_new(slot, a, |behind| behind), Some(link));

        // The first is turned away, and the second runs.
        chains.add_waiting(slot, first);
        chains.end(slot, true, None);
        assert_eq!(chains.send_new(slot, a, |_| Some(link)), None);
        assert_eq!(chains.turn(slot, first, None), Turn::Later);
        chains.add_waiting(slot, 1);
        chains.end(slot, true, Some(0));
        assert_eq!(chains.waiting(slot).collect::<Vec<_>>(), [first, 1]);
        assert_eq!(chains.turn(slot, first, None), Turn::Missed);
        assert_eq!(chains.turn(slot, 1, a), Turn::Now);
    }
}
