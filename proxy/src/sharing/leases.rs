//! Links of a client's own: leases, which end, and pins, which do not.

use std::mem;
use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, parse_integer};

use super::client::Head;
use super::cluster::NO_PINS;
use super::dispatch::{Delay, Step};
use super::labels::Label;
use super::link::{Duty, Purpose};
use super::{Pinned, Refusal, Sharing};
use crate::admission::Seat;
use crate::guard::Guard;
use crate::io::error_line;
use crate::meter::Meter;
use crate::observe::PinReason;
use crate::relay::Relay;

/// A pause opens no side links beyond this many, since every client may want one at once.
const PAUSED_LEASES: usize = 16;

#[derive(Debug)]
pub(super) struct Lease {
    pub(super) link: usize,
    pub(super) is_in_multi: bool,
    pub(super) is_watching: bool,
    /// It outlasts its use, so that the server shows the client under its name.
    pub(super) kept: Option<Seat>,
}

impl Lease {
    pub(super) fn has_state(&self) -> bool {
        self.is_in_multi || self.is_watching
    }

    pub(super) fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// Follows the transaction by the server's replies. In doubt the state is kept, since keeping a
    /// lease is harmless and lending out an open transaction is not.
    pub(super) fn handle_reply(&mut self, behaviour: Behaviour, reply: &[u8]) {
        let is_ok = reply == b"+OK\r\n";
        let has_ended = match behaviour {
            Behaviour::Exec => !reply.starts_with(b"-") || reply.starts_with(b"-EXECABORT"),
            Behaviour::Discard => is_ok,
            _ => false,
        };
        match behaviour {
            _ if has_ended => (self.is_in_multi, self.is_watching) = (false, false),
            Behaviour::Multi if is_ok => self.is_in_multi = true,
            Behaviour::Watch if is_ok => self.is_watching = true,
            Behaviour::Unwatch if is_ok => self.is_watching = false,
            _ => {}
        }
    }
}

impl Sharing {
    pub(super) fn send_on_lease(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        use Behaviour::*;
        let link = self.lease(key)?;
        let purpose = match behaviour {
            Multi | Exec | Discard | Watch | Unwatch => Purpose::Transaction(behaviour),
            Pause => {
                let millis = Arguments::new(request).nth(2).and_then(parse_integer);
                Purpose::Pause(Some(
                    millis
                        .and_then(|millis| millis.try_into().ok())
                        .unwrap_or(u32::MAX),
                ))
            }
            Unpause => Purpose::Pause(None),
            _ => Purpose::Forward,
        };
        if !self.clients[key].labels.get(Label::Name).is_empty() && self.may_keep_link() {
            self.keep_lease(key);
        }
        if matches!(behaviour, Write | Script | Block | Unknown) {
            self.note_write(key);
        }
        self.send(key, link, request, purpose);
        Ok(Step::Done)
    }

    /// The client's lease, taken if it has none, once it is ready.
    pub(super) fn lease(&mut self, key: usize) -> Result<usize, Delay> {
        self.lease_from(key, self.clients[key].pool)
    }

    fn lease_from(&mut self, key: usize, pool: usize) -> Result<usize, Delay> {
        let client = &self.clients[key];
        if let Some(lease) = &client.lease {
            return self.if_ready(key, lease.link);
        }
        if client.in_flight > 0 {
            return Err(Delay::Later);
        }
        self.take_lease(key, pool, self.home)
    }

    pub(super) fn take_lease(
        &mut self,
        key: usize,
        pool: usize,
        node: usize,
    ) -> Result<usize, Delay> {
        let client = self.clients[key].id;
        let (duty, spares) = (Duty::Lease { pool, client }, &mut self.pools[pool].spares);
        let link = match spares
            .iter()
            .rposition(|&spare| self.links[spare].node == node)
        {
            Some(place) => spares.remove(place),
            None => self.open_side_link(duty, node)?,
        };
        self.links[link].duty = duty;
        self.clients[key].lease = Some(Lease {
            link,
            is_in_multi: false,
            is_watching: false,
            kept: None,
        });
        self.replay_labels(key, link);
        self.if_ready(key, link)
    }

    /// Opens one if the limit allows, if need be at the cost of the spares.
    pub(super) fn open_side_link(&mut self, duty: Duty, node: usize) -> Result<usize, Delay> {
        let limit = (self.io.settings).share_of(self.io.settings.sharing.max_side_links);
        if self.side_links.taken() >= limit {
            self.close_spares();
        }
        if self.side_links.taken() >= limit {
            let reason = "ERR rdmux has as many leased and pinned links as --max-side-links allows";
            return Err(Delay::Refused(Refusal::NoLink(reason.into())));
        }
        Ok(self.open_link(duty, node))
    }

    pub(super) fn close_spares(&mut self) {
        let spares: Vec<_> = (self.pools.iter_mut())
            .flat_map(|(_, pool)| mem::take(&mut pool.spares))
            .collect();
        for link in spares {
            self.remove_link(link);
        }
    }

    /// Notes a `CLIENT PAUSE`, or with `None` its end.
    pub(super) fn handle_pause(&mut self, millis: Option<u32>) {
        let until =
            millis.map(|millis| self.io.reactor.now() + Duration::from_millis(millis.into()));
        self.paused_until = until.and(until.max(self.paused_until));
    }

    /// Whether a write would be paused, and can wait on a lease and not in front of others' reads.
    #[inline]
    pub(super) fn would_pause(&self, key: usize) -> bool {
        self.paused_until
            .is_some_and(|until| self.io.reactor.now() < until)
            && (self.side_links.taken() < PAUSED_LEASES || self.clients[key].lease.is_some())
    }

    pub(super) fn may_keep_link(&self) -> bool {
        self.kept_links.taken() < self.io.settings.sharing.named_links
    }

    pub(super) fn keep_lease(&mut self, key: usize) {
        if let Some(lease) = &mut self.clients[key].lease {
            lease.kept.get_or_insert_with(|| self.kept_links.take());
        }
    }

    /// Ends the client's lease if nothing holds it. Returns whether the client is without one.
    #[inline]
    pub(super) fn release_lease(&mut self, key: usize) -> bool {
        let stays = |lease: &Lease| lease.is_kept() && !self.is_stale(lease.link);
        !self.clients[key].lease.as_ref().is_some_and(stays) && self.end_lease(key)
    }

    /// Like `release_lease`, but ends one that is kept for the client's name too.
    pub(super) fn end_lease(&mut self, key: usize) -> bool {
        let client = &self.clients[key];
        if client.in_flight == 0 && !client.lease.as_ref().is_some_and(Lease::has_state) {
            self.return_lease(key);
        }
        self.clients[key].lease.is_none()
    }

    /// Makes a spare of the client's lease, which must be idle and have no state.
    pub(super) fn return_lease(&mut self, key: usize) {
        let Some(Lease { link, .. }) = self.clients[key].lease.take() else {
            return;
        };
        if self.is_stale(link) {
            self.remove_link(link);
            return;
        }
        if let Duty::Lease { pool, .. } = self.links[link].duty {
            self.links[link].duty = Duty::Spare { pool };
            self.links[link].active_at = self.io.reactor.now();
            self.pools[pool].spares.push(link);
        }
        // Job queues count their workers by the names in CLIENT LIST.
        if !self.links[link].labels.get(Label::Name).is_empty() {
            self.relabel(link, Label::Name, Vec::new());
        }
    }

    /// Ends the client's lease whatever its state. Closing the link is what unblocks a command and
    /// discards a transaction.
    pub(super) fn abandon_lease(&mut self, key: usize) {
        // A client that is closing has stopped following its replies.
        let is_clean = |link: &super::link::Link| link.expected.is_empty() && link.is_ready;
        let client = &self.clients[key];
        if client
            .lease
            .as_ref()
            .is_some_and(|lease| is_clean(&self.links[lease.link]))
        {
            self.end_lease(key);
        }
        if let Some(lease) = self.clients[key].lease.take() {
            self.clients[key].in_flight = 0;
            self.remove_link(lease.link);
        }
    }

    /// A server that is running a script refuses `SELECT`, so such a command goes to database 0.
    pub(super) fn dispatch_urgent(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        if self.clients[key].other_pool.is_none() && !self.release_lease(key) {
            return self.send_on_lease(key, Behaviour::Urgent, request);
        }
        let mut identity = self.identity(key);
        identity.database = 0;
        let pool = self.visit_pool(key, identity);
        let link = self.lease_from(key, pool)?;
        self.send(key, link, request, Purpose::Urgent);
        self.clients[key].is_suspended = true;
        Ok(Step::Done)
    }

    pub(super) fn handle_urgent_reply(&mut self, key: usize) {
        self.clients[key].is_suspended = false;
        self.release_lease(key);
        self.leave_other_pool(key);
    }

    /// Gets a client's link ready to be pinned to.
    pub(super) fn try_pin(&mut self, key: usize) -> Result<Step, Delay> {
        if self.clients[key].in_flight > 0 {
            return Err(Delay::Later);
        }
        if self.cluster.is_some() {
            let reason = format!("ERR rdmux cannot run this in a cluster: {NO_PINS}");
            self.leave_other_pool(key);
            self.doom_transaction(key);
            self.reply(key, &error_line(&reason));
            return Ok(Step::Done);
        }
        self.clients[key].must_pin = true;
        let link = self.lease(key)?;
        self.cover_writes_for_pin(key, link)?;
        Ok(Step::Pin)
    }

    /// Hands a client and its lease to the worker, with all that is buffered either way.
    pub(super) fn pin(&mut self, key: usize) {
        let Some(lease) = self.clients[key].lease.take() else {
            return;
        };
        let uncovered = self.uncovered_waits(key);
        let client = self.remove_client(key);
        let link = self.links.remove(lease.link);
        let reason = match PinReason::of(&client.input) {
            _ if !client.must_pin => PinReason::HalfClose,
            _ if lease.has_state() => PinReason::Transaction,
            reason => reason,
        };
        self.io.counters.pins[reason as usize] += 1;
        let unfinished = matches!(client.head, Head::Streaming).then_some(client.scanner);
        let mut meter = Meter::resume(unfinished.clone(), link.scanner, link.expected.len() as u64);
        meter.inherit_transaction(lease.is_in_multi, lease.is_watching);
        let guard = uncovered.map(|waits| Guard::new(waits, unfinished));
        let mut relay = Box::new(Relay::new(client.stream, link.stream, link.route));
        relay.resume(client.output, link.output, meter, guard);
        relay.take_requests(&client.input, client.has_ended, &mut self.io);
        self.pinned.push(Pinned {
            relay,
            visitor: client.visitor,
            reason,
            link_seat: link.seat,
        });
    }
}
