//! Driving links: a fabric's events go into each ring, and the ring's work requests go to the
//! fabric.

use std::mem;
use std::time::Instant;

use rdmux_protocol::Violation;
use rdmux_protocol::ring::Phase;

use super::dial::Step;
use super::{Io, LINK_LINGER, Reactor, State, StreamId};
use crate::Error;
use crate::fabric::Event;
use crate::link::Link;

impl Reactor {
    /// Posts all that has been written to links since the last flush, as one work request for each
    /// contiguous span. [`poll`](Self::poll) does this first.
    pub fn flush(&mut self) {
        if !self.dirty.is_empty() {
            self.now = Instant::now();
            self.flush_links();
        }
    }

    pub(super) fn flush_links(&mut self) {
        self.waiter.is_parked = false;
        let mut dirty = mem::take(&mut self.dirty);
        for id in dirty.drain(..) {
            self.flush_link(id);
        }
        dirty.append(&mut self.dirty);
        self.dirty = dirty;
    }

    fn flush_link(&mut self, id: StreamId) {
        let Some(slot) = self.slots.get_mut(id) else {
            return;
        };
        slot.is_dirty = false;
        let Io::Link(kind, link) = &mut slot.io else {
            return;
        };
        if link.end.is_some() {
            return;
        }
        match slot.state {
            State::Closing(_) => link.discard_input(),
            State::Open => {}
            _ => link.advance_exchange(),
        }
        let posted = link.ring.counters().tx_posted;
        self.work.clear();
        (self.work).extend(std::iter::from_fn(|| link.ring.poll_work(self.now)));
        if !self.work.is_empty() {
            self.statistics.work_requests += self.work.len() as u64;
            (self.fabrics.get(*kind)).post(id, &self.work, &mut self.fabric_events);
        }
        self.statistics.grant_wait += link.time_without_window(self.now);
        let mut limit = None;
        if let State::Closing(deadline) = &mut slot.state {
            if link.ring.counters().tx_posted > posted {
                *deadline = self.now + LINK_LINGER;
            }
            limit = Some(*deadline);
        }
        let must_yield =
            || (slot.tenancy.as_ref()).is_some_and(|it| it.claim.must_yield(&it.options));
        match (link.ring.phase(), &slot.state) {
            (Phase::Closed, _) | (Phase::HalfClosed, State::Closing(_)) => {
                self.end_link(id, Ok(()))
            }
            (_, State::Connecting(_)) => {}
            (_, State::Parked)
                if link
                    .exchange_outcome()
                    .is_some_and(|it| it.is_err() || must_yield()) =>
            {
                self.abort(id)
            }
            _ => {
                let timer = link.ring.poll_timeout().into_iter().chain(limit).min();
                self.set_timer(id, timer);
            }
        }
    }

    /// Returns whether there were any events.
    pub(super) fn handle_fabric_events(&mut self) -> bool {
        let mut events = mem::take(&mut self.fabric_events);
        let has_news = !events.is_empty();
        for (id, event) in events.drain(..) {
            self.statistics.completions +=
                u64::from(!matches!(event, Event::Established(_) | Event::Ended(_)));
            if let Err(violation) = self.handle_fabric_event(id, event) {
                self.end_link(id, Err(violation.into()));
            }
        }
        self.fabric_events = events;
        has_news
    }

    fn handle_fabric_event(&mut self, id: StreamId, event: Event) -> Result<(), Violation> {
        let now = self.now;
        let Some(slot) = self.slots.get_mut(id) else {
            return Ok(());
        };
        let is_news = match (&mut slot.io, event) {
            (&mut Io::Handshake(kind), Event::Established(memory)) => {
                slot.io = Io::Link(kind, Box::new(Link::new(*memory, now)));
                false
            }
            (Io::Link(_, link), _) if link.end.is_some() => return Ok(()),
            (Io::Link(_, link), Event::Control(message, length)) => {
                let length = length as usize;
                let message = message
                    .get(..length)
                    .ok_or(Violation::MessageLength(length))?;
                link.ring.handle_control(message, now)?;
                link.ring.peer_has_ended() | mem::take(&mut link.is_full)
            }
            (Io::Link(_, link), Event::Immediate(length)) => {
                link.handle_immediate(length)?;
                true
            }
            (Io::Link(_, link), Event::Completed(work)) => {
                link.ring.handle_completion(work);
                mem::take(&mut link.is_full)
            }
            (Io::Handshake(_) | Io::Link(..), Event::Ended(outcome)) => {
                self.end_link(id, outcome);
                return Ok(());
            }
            _ => return Ok(()),
        };
        match (&slot.state, &slot.io) {
            // A link that was parked is still exchanging while its host is looked up, and must be reset first.
            (State::Connecting(dial), Io::Link(_, link))
                if link.is_usable()
                    && !link.is_exchanging()
                    && matches!(dial.step(), Step::Plain) =>
            {
                self.open(id)
            }
            (State::Open, _) if is_news => self.requeue(id),
            _ => {}
        }
        self.mark_dirty(id);
        Ok(())
    }

    /// Frees the connection beneath a link. Its owner can still read what had arrived.
    fn end_link(&mut self, id: StreamId, outcome: Result<(), Error>) {
        let slot = &self.slots[id];
        let is_orderly = matches!(&slot.io, Io::Link(_, it) if it.ring.peer_has_ended() || it.ring.phase() != Phase::Open);
        if outcome.is_err() || !is_orderly {
            self.note_loss(id);
        }
        let is_reused = slot.is_awaiting_reuse();
        let server = slot.tenancy.as_ref().map(|it| it.claim.server());
        if let State::Open = slot.state {
            self.end_tenancy(id);
        }
        let slot = &mut self.slots[id];
        match (&slot.state, &mut slot.io) {
            (State::Connecting(_), _) => match server.filter(|_| is_reused) {
                Some(server) => self.retry_at(id, server),
                None => self.fail_attempt(id, outcome.err().unwrap_or(Error::Refused)),
            },
            (State::Failed(_), _) => self.drop_io(id),
            (State::Open, Io::Link(kind, link)) => {
                link.end = Some(outcome);
                self.fabrics.get(*kind).remove(id);
                self.set_timer(id, None);
                self.requeue(id);
            }
            _ => self.abort(id),
        }
    }
}
