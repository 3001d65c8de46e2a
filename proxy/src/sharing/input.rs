//! Reading a client's input, and cutting it into requests.

use std::io::{ErrorKind, Read};
use std::mem;

use bytes::Buf;
use rdmux_protocol::resp::{InlineError, Limits, Request, RequestError, encode_inline};

use super::Sharing;
use super::client::{Client, Head};
use super::dispatch::Step;
use super::lanes::BULK_SIZE;
use crate::relay::DRAIN_LIMIT;

/// The largest request that a lane takes. No server can be set to refuse one this small, which would
/// close the lane. A larger one streams over a lease.
pub(super) const MAX_SHARED_REQUEST: usize = (1 << 20) - (64 << 10);

/// How much input is read ahead of a request that has to wait.
const READ_AHEAD: usize = 1 << 20;

/// How many emptied buffers of large requests a worker keeps.
const SPARE_INPUTS: usize = 8;

const READS_PER_TURN: usize = 2;

/// Why dispatching stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    /// No whole request is left.
    Starved,
    /// The head request has to wait.
    Held,
    /// The head request, and all after it, are for a link of the client's own.
    Pin,
}

impl Client {
    /// Many libraries write a whole pipeline before they read. Such a client's replies back up, and
    /// it would wait for ever if its input were held back too.
    ///
    /// A client with a request on a lease may be blocked there. It is read on, as a server would, since
    /// its close comes behind its input and must unblock it.
    pub(super) fn wants_input(&self) -> bool {
        let may_be_blocked =
            self.lease.is_some() && self.in_flight > 0 && !matches!(self.head, Head::Streaming);
        (may_be_blocked
            || self.input.len() < READ_AHEAD
            || self.is_starved
            || self.output.len() >= DRAIN_LIMIT)
            && (!self.is_leaving || self.is_closing || self.is_midway())
    }
}

impl Sharing {
    pub(crate) fn handle_client_event(&mut self, key: usize) {
        let Some(client) = self.clients.get(key) else {
            return;
        };
        if !client.output.is_empty() {
            self.wake(key);
        }
        let mut scratch = mem::take(&mut self.io.scratch);
        self.read_client(key, &mut scratch);
        self.io.scratch = scratch;
    }

    fn read_client(&mut self, key: usize, scratch: &mut [u8]) {
        for _ in 0..READS_PER_TURN {
            let Some(client) = self.clients.get_mut(key).filter(|client| !client.has_ended) else {
                return;
            };
            if !client.wants_input() {
                client.is_throttled = true;
                // A blocked command must not take an element for a client that has left.
                if client.is_leaving && self.io.reactor.peer_has_ended(client.stream) {
                    client.has_ended = true;
                    self.wake(key);
                }
                return;
            }
            match self.io.reactor.stream(client.stream).read(scratch) {
                Ok(1..) if client.is_closing => {}
                Ok(count @ 1..) => self.take_input(key, &scratch[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(0) | Err(_) => {
                    client.has_ended = true;
                    return self.wake(key);
                }
            }
        }
        if let Some(client) = self.clients.get(key) {
            self.io.reactor.requeue(client.stream);
        }
    }

    /// Dispatches the requests that were held up.
    pub(super) fn resume(&mut self, key: usize) {
        self.take_input(key, &[]);
    }

    fn take_input(&mut self, key: usize, fresh: &[u8]) {
        let mut input = mem::take(&mut self.clients[key].input);
        let before = input.len();
        self.io.counters.request_bytes += fresh.len() as u64;
        // Usually whole requests arrive, and are dispatched from where they were read.
        let stop = if input.is_empty() {
            let (used, stop) = self.dispatch_all(key, fresh);
            if fresh.len() - used >= BULK_SIZE {
                input = self.spare_inputs.pop().unwrap_or_default();
            }
            input.extend_from_slice(&fresh[used..]);
            stop
        } else {
            input.extend_from_slice(fresh);
            let (used, stop) = self.dispatch_all(key, &input);
            input.advance(used);
            stop
        };
        self.io.pool.recount(before, input.len());
        let client = &mut self.clients[key];
        if !input.is_empty() {
            client.input = input;
        } else if before >= BULK_SIZE
            && self.spare_inputs.len() < SPARE_INPUTS
            && input.try_reclaim(before)
            && input.capacity() <= 2 * READ_AHEAD
        {
            self.spare_inputs.push(input);
        }
        if client.buffered() > self.io.settings.sharing.max_client_buffer {
            self.wake(key);
        }
        self.settle(key, stop);
    }

    fn settle(&mut self, key: usize, stop: Stop) {
        let client = &mut self.clients[key];
        client.is_starved = stop == Stop::Starved;
        if stop == Stop::Starved {
            client.waiting_since = None;
        }
        let is_idle = client.in_flight == 0 && !client.is_suspended;
        let is_leased = client.lease.is_some() && client.in_flight > 0 && !client.is_suspended;
        if client.is_closing {
        } else if client.has_ended && is_leased && self.cluster.is_some() {
            self.pass_on_half_close(key);
        } else if stop == Stop::Pin || client.has_ended && is_leased {
            // Only the server knows whether to answer a client that has left, or to unblock it.
            self.pin(key);
        } else if (client.has_ended || client.is_leaving && !client.is_midway())
            && is_idle
            && stop == Stop::Starved
        {
            self.dismiss(key);
        } else if is_idle && stop == Stop::Starved {
            self.release_lease(key);
        }
    }

    /// Returns how many of the bytes are done with.
    fn dispatch_all(&mut self, key: usize, bytes: &[u8]) -> (usize, Stop) {
        // A request that may be redirected has to be kept, so in a cluster none is streamed.
        let largest = if self.cluster.is_some() {
            usize::MAX
        } else {
            MAX_SHARED_REQUEST
        };
        let mut used = 0;
        loop {
            let (client, rest) = (&mut self.clients[key], &bytes[used..]);
            if client.is_suspended || client.is_closing {
                return (used, Stop::Held);
            }
            if let Head::Streaming = client.head {
                let (count, stop) = self.stream_request(key, rest);
                used += count;
                match stop {
                    Some(stop) => return (used, stop),
                    None => continue,
                }
            }
            let limits = match client.has_rights {
                true => &self.io.settings.sharing.limits,
                false => &Limits::UNAUTHENTICATED,
            };
            let (length, step) = match client.scanner.scan(rest, limits) {
                Ok(Some(Request::Array(length))) if length <= largest => {
                    let (request, following) = rest.split_at(length);
                    (length, self.dispatch(key, request, following))
                }
                Ok(Some(Request::Inline(length))) => {
                    (length, self.dispatch_inline(key, &rest[..length]))
                }
                Ok(Some(Request::Empty(length))) => (length, Step::Done),
                Ok(None) if rest.len() <= largest => return (used, Stop::Starved),
                Ok(_) => (0, self.dispatch_large(key, rest)),
                Err(error) => (0, self.refuse_malformed(key, &self.describe(key, error))),
            };
            match step {
                Step::Later => return (used, Stop::Held),
                Step::Pin => return (used, Stop::Pin),
                Step::Again => continue,
                Step::Done => used += length,
                Step::DoneWith(more) => used += length + more,
            }
            let client = &mut self.clients[key];
            client.scanner.reset();
            client.head = Head::New;
            client.must_pin = false;
        }
    }

    fn dispatch_inline(&mut self, key: usize, line: &[u8]) -> Step {
        let mut request = mem::take(&mut self.encoded);
        request.clear();
        let step = match encode_inline(line, &mut request) {
            Ok(()) if request.is_empty() => Step::Done,
            Ok(()) => self.dispatch(key, &request, &[]),
            Err(InlineError::Ambiguous) if self.clients[key].has_rights => self.prepare_pin(key),
            Err(_) => self.refuse_malformed(key, &InlineError::UnbalancedQuotes.to_string()),
        };
        self.encoded = request;
        step
    }

    /// Passes on the next part of a large request. Returns how much, and why it stopped short.
    fn stream_request(&mut self, key: usize, bytes: &[u8]) -> (usize, Option<Stop>) {
        let link = self.clients[key].link;
        if self.links[link].is_full() {
            self.queue_for_link(key);
            return (0, Some(Stop::Held));
        }
        let client = &mut self.clients[key];
        let result = client.scanner.scan(bytes, &self.io.settings.sharing.limits);
        let count = client.scanner.release();
        match result {
            Ok(Some(_)) => {
                client.scanner.reset();
                client.head = Head::New;
                self.io.counters.requests += 1;
            }
            Ok(None) => {}
            Err(error) => {
                // Its other replies have all come, so the error is in order.
                self.abandon_lease(key);
                self.refuse_malformed(key, &self.describe(key, error));
                return (0, Some(Stop::Held));
            }
        }
        self.write_to_link(link, &bytes[..count]);
        (count, (result == Ok(None)).then_some(Stop::Starved))
    }

    fn describe(&self, key: usize, error: RequestError) -> String {
        let (limits, usual) = (self.io.settings.sharing.limits, Limits::default());
        match (error, self.clients[key].has_rights) {
            (RequestError::TooManyArguments, false) => "unauthenticated multibulk length".into(),
            (RequestError::ValueTooLarge, false) => "unauthenticated bulk length".into(),
            (RequestError::TooManyArguments, true) if limits.arguments != usual.arguments => {
                format!("{error} (see rdmux's --max-arguments)")
            }
            (RequestError::ValueTooLarge, true) if limits.value_size != usual.value_size => {
                format!("{error} (see rdmux's --max-value-size)")
            }
            _ => error.to_string(),
        }
    }

    fn refuse_malformed(&mut self, key: usize, reason: &str) -> Step {
        if self.clients[key].in_flight == 0 {
            self.dismiss_with(key, &format!("ERR Protocol error: {reason}"));
        }
        Step::Later
    }
}
