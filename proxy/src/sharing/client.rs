//! One client's state, its output, and its end.

use bytes::BytesMut;
use rdmux_protocol::resp::RequestScanner;
use rdmux_transport::StreamId;

use super::barrier::{Barrier, Writes};
use super::cluster::Routing;
use super::labels::Labels;
use super::leases::Lease;
use super::{Refusal, Sharing};
use crate::admission::Visitor;
use crate::buffer::Queue;
use crate::io::{Tag, error_line};

/// A piece of a reply this large is offered to the client at once, which saves copying it.
const WRITE_THROUGH: usize = 16 << 10;

/// A client that holds no more than this is never closed for the sake of the total.
const BLAMELESS: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ClientId {
    pub(super) key: u32,
    pub(super) serial: u32,
}

impl ClientId {
    pub(super) fn key(self) -> usize {
        self.key as usize
    }

    pub(super) fn tag(self) -> u64 {
        Tag::Client(self.key()).into()
    }
}

#[derive(Debug)]
pub(super) struct Client {
    pub(super) id: ClientId,
    pub(super) stream: StreamId,
    pub(super) visitor: Visitor,

    /// What has been read and not dispatched. It starts with the *head* request.
    pub(super) input: BytesMut,
    pub(super) scanner: RequestScanner,
    pub(super) head: Head,
    pub(super) output: Queue,

    /// The pool of its identity.
    pub(super) pool: usize,
    /// A pool that it is moving to, or borrowing from.
    pub(super) other_pool: Option<usize>,
    /// Whether it has logged in, or needs no login.
    pub(super) has_rights: bool,
    pub(super) labels: Labels,
    pub(super) writes: Writes,

    /// How many replies it awaits, all from `link`.
    pub(super) in_flight: u32,
    pub(super) link: usize,
    pub(super) lease: Option<Lease>,
    /// In a cluster, `in_flight` counts its jobs there.
    pub(super) routing: Option<Box<Routing>>,
    /// How many more small replies it takes to leave the bulk lane.
    pub(super) bulk_credit: u8,
    /// The count of failures when it began to wait for a lane.
    pub(super) waiting_since: Option<u64>,

    /// Nothing is dispatched until an answer comes that may change what its requests mean.
    pub(super) is_suspended: bool,
    /// Only a link of its own can hold the state that its head request leads to.
    pub(super) must_pin: bool,
    pub(super) is_woken: bool,
    pub(super) is_queued: bool,
    /// Reading stopped before the stream would block.
    pub(super) is_throttled: bool,
    /// Its input holds no whole request.
    pub(super) is_starved: bool,
    /// It has ended its input.
    pub(super) has_ended: bool,
    /// The process is stopping. It is read no further than it takes to end a transaction.
    pub(super) is_leaving: bool,
    /// It is closed as soon as its output has gone.
    pub(super) is_closing: bool,
    /// Its socket holds back the end of a value that bypassed the proxy, until the next write.
    pub(super) is_corked: bool,
    /// It cannot be written to. What it has already sent still runs.
    pub(super) is_broken: bool,
}

/// What has been done so far for the head request.
#[derive(Debug, Default)]
pub(super) enum Head {
    #[default]
    New,
    /// It has had its reply, and only needs taking off the input.
    Answered,
    Refused(Box<Refusal>),
    /// Its login has been accepted.
    LoggedIn,
    Barrier(Barrier),
    /// It is large, and its first bytes have gone to the lease.
    Streaming,
}

impl Client {
    pub(super) fn new(id: ClientId, stream: StreamId, pool: usize, visitor: Visitor) -> Self {
        Self {
            id,
            stream,
            visitor,
            input: BytesMut::new(),
            scanner: RequestScanner::default(),
            head: Head::New,
            output: Queue::default(),
            pool,
            other_pool: None,
            has_rights: false,
            labels: Labels::default(),
            writes: Writes::None,
            in_flight: 0,
            link: 0,
            lease: None,
            routing: None,
            bulk_credit: 0,
            waiting_since: None,
            is_suspended: false,
            must_pin: false,
            is_woken: false,
            is_queued: false,
            is_throttled: false,
            is_starved: true,
            has_ended: false,
            is_leaving: false,
            is_closing: false,
            is_corked: false,
            is_broken: false,
        }
    }

    /// Whether it has begun a transaction, or a large request, that it has yet to end.
    pub(super) fn is_midway(&self) -> bool {
        self.lease.as_ref().is_some_and(Lease::has_state)
            || self.routing.as_deref().is_some_and(Routing::is_midway)
            || matches!(self.head, Head::Streaming)
    }

    pub(super) fn buffered(&self) -> usize {
        self.input.len()
            + self.output.len()
            + self.routing.as_ref().map_or(0, |routing| routing.held)
    }
}

impl Sharing {
    /// Adds to a client's output.
    #[inline]
    pub(super) fn reply(&mut self, key: usize, bytes: &[u8]) {
        let (client, io) = (&mut self.clients[key], &mut self.io);
        if bytes.len() >= WRITE_THROUGH || client.is_corked || client.is_broken {
            return self.reply_at_once(key, bytes);
        }
        io.counters.reply_bytes += bytes.len() as u64;
        client.output.push(bytes, &mut io.pool);
        self.wake(key);
    }

    /// Writes a client's output and then `bytes`, and keeps what it does not take.
    pub(super) fn reply_at_once(&mut self, key: usize, bytes: &[u8]) {
        let (client, io) = (&mut self.clients[key], &mut self.io);
        io.counters.reply_bytes += bytes.len() as u64;
        client.is_corked = false;
        if !client.is_broken {
            let stream = &mut io.reactor.stream(client.stream);
            let result = (client.output.flush(stream, &mut io.pool))
                .and_then(|_| client.output.write_through(bytes, stream, &mut io.pool));
            client.is_broken = result.is_err();
        }
        self.wake(key);
    }

    /// Answers the head request, which was waiting.
    pub(super) fn conclude(&mut self, key: usize, reply: &[u8]) {
        self.clients[key].head = Head::Answered;
        self.reply(key, reply);
    }

    /// Closes a client once it has had the replies that have come.
    pub(super) fn dismiss(&mut self, key: usize) {
        self.clients[key].is_closing = true;
        self.wake(key);
    }

    /// Dismisses a client that awaits no reply, with a reason.
    pub(super) fn dismiss_with(&mut self, key: usize, error: &str) {
        self.reply(key, &error_line(error));
        self.dismiss(key);
    }

    /// Writes a woken client's output, and carries on with whatever was held up.
    pub(super) fn tend(&mut self, key: usize) {
        let (client, io) = (&mut self.clients[key], &mut self.io);
        let stream = &mut io.reactor.stream(client.stream);
        if client.is_broken || client.output.flush(stream, &mut io.pool).is_err() {
            client.is_broken = true;
            client.output.clear(&mut io.pool);
        }
        let limit = io.settings.sharing.max_client_buffer;
        if client.buffered() > limit {
            return self.evict(key, "--max-client-buffer");
        }
        if client.is_closing {
            if client.output.is_empty() {
                self.close_client(key);
            } else {
                // It may not read its replies until it has finished writing.
                io.pool.recount(std::mem::take(&mut client.input).len(), 0);
                if std::mem::take(&mut client.is_throttled) {
                    io.reactor.requeue(client.stream);
                }
                self.abandon_lease(key);
            }
            return;
        }
        if client.routing.is_some() {
            self.tend_jobs(key);
        }
        let client = &self.clients[key];
        if !client.input.is_empty()
            || client.has_ended
            || client.is_leaving
            || client.lease.is_some()
        {
            self.resume(key);
        }
        if let Some(client) = self.clients.get_mut(key)
            && client.is_throttled
            && client.wants_input()
        {
            client.is_throttled = false;
            self.io.reactor.requeue(client.stream);
        }
    }

    /// While all buffers together pass their limit, closes the client that holds the most.
    pub(super) fn enforce_total_limit(&mut self) {
        while self.io.pool.is_exhausted() {
            let largest = self
                .clients
                .iter()
                .max_by_key(|(_, client)| client.buffered());
            match largest {
                Some((key, client)) if client.buffered() > BLAMELESS => {
                    self.evict(key, "--max-total-buffer")
                }
                _ => return,
            }
        }
    }

    fn evict(&mut self, key: usize, flag: &str) {
        let client = &self.clients[key];
        let (input, output) = (client.input.len(), client.output.len());
        tracing::warn!(
            "closing a client that has {input} bytes of requests and {output} of replies \
             waiting, which passes {flag}"
        );
        // Anywhere else, an error would land among the replies that are being dropped.
        if output == 0 && client.in_flight == 0 {
            let message = format!("ERR rdmux cannot buffer this request; see {flag}");
            self.io.write_error(client.stream, &message);
        }
        self.close_client(key);
    }

    /// Closes a client now. Replies that are on their way to it are discarded when they come.
    pub(super) fn close_client(&mut self, key: usize) {
        self.abandon_lease(key);
        let mut client = self.remove_client(key);
        client.output.clear(&mut self.io.pool);
        self.io.reactor.close(client.stream);
    }

    pub(super) fn remove_client(&mut self, key: usize) -> Client {
        self.leave_other_pool(key);
        self.end_routing(key);
        let client = self.clients.remove(key);
        self.pools[client.pool].clients -= 1;
        self.io.pool.recount(client.input.len(), 0);
        client
    }
}
