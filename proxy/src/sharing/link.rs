//! A link to the server: opening it, and writing to it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::ReplyScanner;
use rdmux_transport::StreamId;

use super::barrier::Probe;
use super::client::ClientId;
use super::identity::command;
use super::labels::{Label, Labels};
use super::{Refusal, Sharing, error_text};
use crate::admission::{PasswordCheck, Seat};
use crate::buffer::Queue;
use crate::io::Tag;
use crate::upstream::Upstream;

/// With this much waiting to be written, a link takes no more requests.
const FULL: usize = 1 << 20;

/// A request this large is offered to the stream at once, which saves copying it.
const WRITE_THROUGH: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Link {
    pub(super) stream: StreamId,
    pub(super) route: Arc<Upstream>,
    /// Its place in the cluster, if there is one.
    pub(super) node: usize,
    pub(super) seat: Seat,
    pub(super) duty: Duty,
    pub(super) is_connected: bool,
    /// Whether it has its identity and labels. Until then no client's request may follow, or it
    /// could run with the wrong rights or in the wrong database.
    pub(super) is_ready: bool,
    /// Our half of it has been ended.
    pub(super) is_shut: bool,
    pub(super) labels: Labels,

    pub(super) output: Queue,
    pub(super) is_dirty: bool,
    /// How many requests of clients it has been given since its last flush.
    batch: u64,
    /// One entry for each reply to come.
    pub(super) expected: VecDeque<Expected>,
    pub(super) scanner: ReplyScanner,
    pub(super) incoming: Incoming,
    /// Its next read is a short one, since a large value has just bypassed the proxy.
    pub(super) is_peeking: bool,
    /// When it last had a reply, or began to wait for one.
    pub(super) active_at: Instant,
}

/// The reply that is arriving.
#[derive(Debug, Default)]
pub(super) struct Incoming {
    pub(super) length: usize,
    pub(super) is_push: bool,
    /// All of it, or its first bytes, if its purpose calls for them.
    pub(super) kept: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    Lane {
        pool: usize,
        number: usize,
    },
    Lease {
        pool: usize,
        client: ClientId,
    },
    Spare {
        pool: usize,
    },
    Checker,
    /// A subscriber's own link to a node of a cluster.
    Feed {
        pool: usize,
        client: ClientId,
    },
    /// A lane on a route that has been left. It takes no more requests.
    Retired,
}

#[derive(Debug)]
pub(super) struct Expected {
    /// `None` for the link's own requests.
    pub(super) client: Option<ClientId>,
    pub(super) purpose: Purpose,
    /// By the worker's clock.
    pub(super) sent_at: u64,
}

/// What to do with a reply.
#[derive(Debug)]
pub(super) enum Purpose {
    /// Pass it to the client.
    Forward,
    /// Pass it on, and note what it says of the lease's transaction.
    Transaction(Behaviour),
    /// Pass it on, and if it is no error, give the client this label.
    Label(Box<(Label, Vec<u8>)>),
    /// Pass it on, and if it is no error, move the client to its other pool, with this name.
    Switch(Option<Box<(Label, Vec<u8>)>>),
    /// Pass it on, and if it is no error, note that writes are paused for this many milliseconds.
    Pause(Option<u32>),
    /// Pass it on, and end the lease.
    Urgent,
    /// Pass on an error, or else the client's own name.
    GetName,
    Discard,
    Setup(Setup),
    Barrier(Probe),
    /// It describes the command of this name.
    Describe(Box<Box<[u8]>>),
    /// It is for the client's job of this number.
    Job(u32),
    /// It is for the checker.
    Check,
}

/// A step in making a link ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setup {
    Login,
    /// Shows that no login is needed.
    Ping,
    /// `HELLO` or `SELECT`.
    State,
    /// An error does not matter.
    Label,
}

impl Link {
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.output.len() >= FULL
    }
}

impl Sharing {
    /// Starts to open a link, with the commands that give it its pool's identity.
    pub(super) fn open_link(&mut self, duty: Duty, node: usize) -> usize {
        let (settings, key) = (Arc::clone(&self.io.settings), self.links.vacant_key());
        let (route, ring_size, seats) = match duty {
            Duty::Lane { .. } => (None, settings.link.ring_size, &self.shared_links),
            _ => (
                settings.sharing.side.as_ref(),
                settings.sharing.side_ring_size,
                &self.side_links,
            ),
        };
        let route = Arc::clone(route.unwrap_or(match duty {
            Duty::Checker => &self.io.destination.route,
            _ => self.route_to(node),
        }));
        self.links.insert(Link {
            stream: self.io.connect(&route, ring_size, Tag::Link(key)),
            route,
            node,
            // The checker is not counted, so that logins work however many leases there are.
            seat: if duty == Duty::Checker {
                Seat::default()
            } else {
                seats.take()
            },
            duty,
            is_connected: false,
            is_ready: duty == Duty::Checker,
            is_shut: false,
            labels: Labels::default(),
            output: Queue::default(),
            is_dirty: false,
            batch: 0,
            expected: VecDeque::new(),
            scanner: ReplyScanner::new(settings.sharing.max_nesting),
            incoming: Incoming::default(),
            is_peeking: false,
            active_at: self.io.reactor.now(),
        });
        let (Duty::Lane { pool, .. } | Duty::Lease { pool, .. } | Duty::Feed { pool, .. }) = duty
        else {
            return key;
        };
        let identity = self.pools[pool].identity.clone();
        // First, since some servers do not answer a failed AUTH that is behind another command.
        match &identity.login {
            Some(login) => self.set_up(key, &login.command(), Setup::Login),
            None => self.set_up(key, &command(&[b"PING"]), Setup::Ping),
        }
        if identity.is_resp3 {
            self.set_up(key, &command(&[b"HELLO", b"3"]), Setup::State);
        }
        if identity.database != 0 {
            let database = identity.database.to_string();
            self.set_up(
                key,
                &command(&[b"SELECT", database.as_bytes()]),
                Setup::State,
            );
        }
        if let Duty::Lane { .. } = duty {
            self.set_up(
                key,
                &Label::Name.command(self.name.as_bytes()),
                Setup::Label,
            );
        }
        key
    }

    pub(super) fn set_up(&mut self, key: usize, request: &[u8], step: Setup) {
        self.links[key].is_ready = false;
        self.send_own(key, request, Purpose::Setup(step));
    }

    pub(super) fn handle_setup_reply(&mut self, key: usize, step: Setup, reply: &[u8]) {
        let failure = || Refusal::NoLink(error_text(reply));
        let refusal = match step {
            Setup::Ping => match PasswordCheck::of(reply) {
                PasswordCheck::NotDemanded => None,
                PasswordCheck::Demanded => Some(Refusal::Revoked),
                PasswordCheck::Unclear => Some(failure()),
            },
            _ if !reply.starts_with(b"-") => None,
            Setup::Login if reply.starts_with(b"-WRONGPASS") => Some(Refusal::Revoked),
            Setup::Login => Some(failure()),
            Setup::State => Some(Refusal::Server(reply.into())),
            Setup::Label => None,
        };
        let link = &mut self.links[key];
        if refusal.is_some() {
            self.lose_link(key, refusal);
        } else if link.expected.is_empty() {
            link.is_ready = true;
            if let Duty::Lane { pool, number } = link.duty {
                self.handle_lane_ready(pool, number);
            }
            self.wake_waiting();
        }
    }

    /// Sends a client's request.
    #[inline]
    pub(super) fn send(&mut self, client: usize, key: usize, request: &[u8], purpose: Purpose) {
        self.expect(client, key, purpose);
        self.write_to_link(key, request);
    }

    /// Sends a request whose reply is for no client.
    pub(super) fn send_own(&mut self, key: usize, request: &[u8], purpose: Purpose) {
        let (client, sent_at) = (None, self.io.clock);
        if self.links[key].expected.is_empty() {
            self.links[key].active_at = self.io.reactor.now();
        }
        (self.links[key].expected).push_back(Expected {
            client,
            purpose,
            sent_at,
        });
        self.write_to_link(key, request);
    }

    #[inline]
    pub(super) fn expect(&mut self, client: usize, key: usize, purpose: Purpose) {
        let (client, link) = (&mut self.clients[client], &mut self.links[key]);
        client.in_flight += 1;
        client.link = key;
        client.waiting_since = None;
        if link.expected.is_empty() {
            link.active_at = self.io.reactor.now();
        }
        link.batch += 1;
        let (client, sent_at) = (Some(client.id), self.io.clock);
        link.expected.push_back(Expected {
            client,
            purpose,
            sent_at,
        });
    }

    #[inline]
    pub(super) fn write_to_link(&mut self, key: usize, bytes: &[u8]) {
        let (link, io) = (&mut self.links[key], &mut self.io);
        if bytes.len() < WRITE_THROUGH {
            link.output.push(bytes, &mut io.pool);
        } else {
            // A link that cannot be written to is about to end, which its next read reports.
            let stream = &mut io.reactor.stream(link.stream);
            let _ = (link.output.flush(stream, &mut io.pool))
                .and_then(|_| link.output.write_through(bytes, stream, &mut io.pool));
        }
        if !mem::replace(&mut link.is_dirty, true) {
            self.dirty_links.push(key);
        }
    }

    pub(super) fn flush_link(&mut self, key: usize) {
        let Some(link) = self.links.get_mut(key) else {
            return;
        };
        link.is_dirty = false;
        let (was_full, io) = (link.is_full(), &mut self.io);
        if let (batch @ 1.., Duty::Lane { .. }) = (mem::take(&mut link.batch), link.duty) {
            io.counters.batches.record(batch);
        }
        if (link
            .output
            .flush(&mut io.reactor.stream(link.stream), &mut io.pool))
        .is_err()
        {
            io.reactor.requeue(link.stream);
        }
        if was_full && !link.is_full() {
            self.wake_waiting();
        }
    }
}
