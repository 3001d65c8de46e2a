//! Deciding what to do with each request.

use std::mem;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Request, RequestScanner};

use super::client::Head;
use super::input::MAX_SHARED_REQUEST;
use super::link::Purpose;
use super::{Refusal, Sharing};
use crate::io::error_line;
use crate::relay::DRAIN_LIMIT;

/// How many replies one client may await. It bounds what a client that stops reading can pile up.
const WINDOW: u32 = 1024;
const BULK_WINDOW: u32 = 16;

/// What became of the head request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Done,
    /// Done, and so are this many bytes that follow it.
    DoneWith(usize),
    /// Something has changed: look at it afresh.
    Again,
    /// It waits, and something has been set up that will wake the client.
    Later,
    /// The client's lease is ready to become its pin.
    Pin,
}

/// Why there is no link to send on.
#[derive(Debug)]
pub(super) enum Delay {
    Later,
    Refused(Refusal),
}

impl Sharing {
    /// `following` is the client's input after the request.
    #[inline]
    pub(super) fn dispatch(&mut self, key: usize, request: &[u8], following: &[u8]) -> Step {
        let step = self.decide(key, request, following);
        self.io.counters.requests += u64::from(matches!(step, Step::Done | Step::DoneWith(_)));
        step
    }

    #[inline]
    fn decide(&mut self, key: usize, request: &[u8], following: &[u8]) -> Step {
        let client = &self.clients[key];
        let window = if client.bulk_credit > 0 {
            BULK_WINDOW
        } else {
            WINDOW
        };
        if let Head::Answered = client.head {
            return Step::Done;
        }
        if client.in_flight >= window || client.output.len() >= DRAIN_LIMIT {
            return Step::Later;
        }
        let behaviour = self.classify(key, request);
        let result = match &mut self.clients[key] {
            client
                if matches!(client.head, Head::Refused(_)) && behaviour != Behaviour::SetName =>
            {
                Err(take_refusal(&mut client.head))
            }
            client if !client.has_rights => self.dispatch_without_rights(key, behaviour, request),
            client if client.must_pin => self.try_pin(key),
            _ if self.cluster.is_some() => self.route_in_cluster(key, behaviour, request),
            _ => self.route(key, behaviour, request, following),
        };
        result.unwrap_or_else(|delay| self.handle_delay(key, delay, stands_alone(behaviour)))
    }

    #[inline]
    pub(super) fn route(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
        following: &[u8],
    ) -> Result<Step, Delay> {
        use Behaviour::*;
        let client = &self.clients[key];
        let is_leased = client.lease.is_some();
        match behaviour {
            Write | Script | Multi if self.would_pause(key) => {
                self.send_on_lease(key, behaviour, request)
            }
            Read | Write | Script => self.forward(key, behaviour, request),
            Exec | Discard | Unwatch if !is_leased => self.forward(key, Read, request),
            Multi if !is_leased => self.dispatch_multi(key, request, following),
            Block | Apart | Pause | Unpause | Multi | Exec | Discard | Watch | Unwatch => {
                self.send_on_lease(key, behaviour, request)
            }
            SetName | GetName | SetInfo
                if client
                    .lease
                    .as_ref()
                    .is_none_or(|lease| client.in_flight == 0 && !lease.has_state()) =>
            {
                self.dispatch_label(key, behaviour, request)
            }
            // The rest depend on how the requests before them turn out.
            _ if client.in_flight > 0 => Err(Delay::Later),
            Quit | Http => Ok(self.dispatch_farewell(key, behaviour)),
            Reset => self.dispatch_reset(key, request),
            Unknown | UnknownClient => self.dispatch_unknown(key, behaviour, request),
            Wait | WaitAof => self.dispatch_wait(key, behaviour, request),
            Urgent => self.dispatch_urgent(key, request),
            Auth | Hello | Select | SetName | GetName | SetInfo if is_leased => {
                // In a transaction, the server alone knows when and whether they take effect.
                match self.end_lease(key) {
                    true => Ok(Step::Again),
                    false => self.try_pin(key),
                }
            }
            Auth => self.dispatch_auth(key, request),
            Hello => self.dispatch_hello(key, request),
            Select => self.dispatch_select(key, request),
            _ => self.try_pin(key),
        }
    }

    pub(super) fn dispatch_farewell(&mut self, key: usize, behaviour: Behaviour) -> Step {
        match behaviour {
            Behaviour::Quit => self.reply(key, b"+OK\r\n"),
            _ => tracing::warn!("closing a client that sent an HTTP request"),
        }
        self.dismiss(key);
        Step::Done
    }

    /// Sends a request that any link of the client's pool can take.
    #[inline]
    pub(super) fn forward(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        let link = self.choose_link(key, request.len(), behaviour)?;
        if behaviour != Behaviour::Read {
            self.note_write(key);
        }
        self.send(key, link, request, Purpose::Forward);
        Ok(Step::Done)
    }

    fn dispatch_multi(
        &mut self,
        key: usize,
        request: &[u8],
        following: &[u8],
    ) -> Result<Step, Delay> {
        let Some((length, count, behaviour)) = self.whole_transaction(key, request, following)
        else {
            return self.send_on_lease(key, Behaviour::Multi, request);
        };
        let link = self.choose_link(key, request.len() + length, behaviour)?;
        if behaviour != Behaviour::Read {
            self.note_write(key);
        }
        self.send(key, link, request, Purpose::Forward);
        self.write_to_link(link, &following[..length]);
        (0..count).for_each(|_| self.expect(key, link, Purpose::Forward));
        self.io.counters.requests += u64::from(count);
        Ok(Step::DoneWith(length))
    }

    /// If the rest of a transaction has arrived and can be shared, its length, its count of
    /// commands and their behaviour. Even if the server refuses `MULTI`, none of them harms a lane.
    fn whole_transaction(
        &self,
        key: usize,
        multi: &[u8],
        following: &[u8],
    ) -> Option<(usize, u32, Behaviour)> {
        let following = &following[..following.len().min(MAX_SHARED_REQUEST - multi.len())];
        let (mut used, mut count, mut worst) = (0, 0, Behaviour::Read);
        loop {
            let rest = &following[used..];
            let scanned = RequestScanner::default().scan(rest, &self.io.settings.sharing.limits);
            let Ok(Some(Request::Array(length))) = scanned else {
                return None;
            };
            (used, count) = (used + length, count + 1);
            match self.classify(key, &rest[..length]) {
                Behaviour::Read => {}
                Behaviour::Write if worst == Behaviour::Script => {}
                behaviour @ (Behaviour::Write | Behaviour::Script) => worst = behaviour,
                // Even an EXEC that the server refuses ends the transaction.
                Behaviour::Exec => return Some((used, count, worst)),
                _ => return None,
            }
        }
    }

    /// Starts a request that is too large for a lane, of which `start` has arrived.
    pub(super) fn dispatch_large(&mut self, key: usize, start: &[u8]) -> Step {
        use Behaviour::*;
        let behaviour = self.classify(key, start);
        let client = &mut self.clients[key];
        let result = match behaviour {
            _ if matches!(client.head, Head::Refused(_)) => Err(take_refusal(&mut client.head)),
            _ if client.in_flight > 0 || client.output.len() >= DRAIN_LIMIT => Err(Delay::Later),
            Unknown => self.dispatch_unknown(key, behaviour, start),
            Read | Write | Script | Block | Apart | Watch => {
                self.send_on_lease(key, behaviour, &[]).map(|_| {
                    self.clients[key].head = Head::Streaming;
                    Step::Again
                })
            }
            _ => self.try_pin(key),
        };
        result.unwrap_or_else(|delay| self.handle_delay(key, delay, false))
    }

    /// Gets a link for the client to be pinned to.
    pub(super) fn prepare_pin(&mut self, key: usize) -> Step {
        let client = &mut self.clients[key];
        let result = match client.head {
            Head::Refused(_) => Err(take_refusal(&mut client.head)),
            _ => self.try_pin(key),
        };
        result.unwrap_or_else(|delay| self.handle_delay(key, delay, false))
    }

    fn handle_delay(&mut self, key: usize, delay: Delay, stands_alone: bool) -> Step {
        let Delay::Refused(refusal) = delay else {
            return Step::Later;
        };
        let was_switching = self.leave_other_pool(key);
        let is_survivable = match &refusal {
            Refusal::Server(error) => {
                self.reply(key, error);
                stands_alone || was_switching
            }
            Refusal::NoLink(reason) => {
                self.reply(key, &error_line(reason));
                stands_alone
            }
            Refusal::Revoked => false,
        };
        // A transaction that lacks one of its commands must not commit.
        if is_survivable && !self.clients[key].is_midway() {
            return Step::Done;
        }
        self.dismiss(key);
        Step::Later
    }
}

/// Whether the requests after this one mean the same if it is never sent. After a `MULTI` or a
/// `SELECT` that could not be sent they would not, so the client is closed.
fn stands_alone(behaviour: Behaviour) -> bool {
    use Behaviour::*;
    matches!(
        behaviour,
        Read | Write | Script | Block | Apart | Pause | Unpause | Urgent | Wait | WaitAof | Unknown
    )
}

fn take_refusal(head: &mut Head) -> Delay {
    match mem::take(head) {
        Head::Refused(refusal) => Delay::Refused(*refusal),
        _ => Delay::Later,
    }
}
