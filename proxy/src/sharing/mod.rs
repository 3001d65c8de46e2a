//! `--mode shared`: many clients on a few links, without any of them noticing.
//!
//! A client's ordinary commands go on a *lane*, a link that it shares with the clients of the same
//! [`Identity`]. For anything that holds a connection up or leaves state on it for a while, it
//! *leases* a link. For anything beyond that it is *pinned*: it leaves this module with a link of
//! its own, as a [`Relay`].
//!
//! A client has requests in flight on one link at a time, which keeps its replies in order. A
//! request that cannot go yet stays in the client's input, and is dispatched again when the client
//! is next woken.
//!
//! The state is all in [`Sharing`]. Each file adds the methods for one job.

mod barrier;
mod bypass;
mod checker;
mod client;
mod cluster;
mod dispatch;
mod drain;
mod identity;
mod input;
mod inspect;
mod labels;
mod lanes;
mod leases;
mod link;
mod login;
mod losses;
mod pool;
mod replies;
mod reroute;
mod shrink;
mod unknown;
mod upkeep;

use std::collections::HashMap;
use std::mem;
use std::time::Instant;

use bytes::BytesMut;
use rdmux_transport::StreamId;
use slab::Slab;

use crate::admission::{Admission, Seat, Seats, Visitor};
use crate::io::{Io, error_text};
use crate::observe::PinReason;
use crate::relay::Relay;
use checker::Checker;
use client::{Client, ClientId};
use cluster::Cluster;
use identity::Identity;
pub(crate) use identity::Login;
use link::Link;
use pool::Pool;

/// One worker's clients and links.
#[derive(Debug)]
pub(crate) struct Sharing {
    pub(crate) io: Io,
    clients: Slab<Client>,
    links: Slab<Link>,
    pools: Slab<Pool>,
    pool_keys: HashMap<Identity, usize>,
    checker: Checker,
    cluster: Option<Box<Cluster>>,
    /// The node that takes what is for no node in particular. With no cluster, it is the only one.
    home: usize,

    /// Clients to write to and dispatch for, and links to flush, before this turn ends.
    woken_clients: Vec<ClientId>,
    dirty_links: Vec<usize>,
    /// Clients that wait for a lane to open or to have room.
    waiting: Vec<ClientId>,
    /// Clients that have been pinned, for the worker to take.
    pub(crate) pinned: Vec<Pinned>,

    shared_links: Seats,
    side_links: Seats,
    kept_links: Seats,
    /// What lanes are called in `CLIENT LIST`.
    name: String,
    /// Counts clients, so that a late reply never reaches a successor in the same slot.
    serial: u32,
    /// Counts failures to open a lane, so that a client can tell which came after its request.
    failures: u64,
    /// Counts the losses of links that could mean a restarted server.
    losses: u64,
    /// The count of route changes that the links have been brought up to.
    route_generation: u64,
    route_breaks: u64,
    paused_until: Option<Instant>,
    next_upkeep: Option<Instant>,
    shrink_at: Option<Instant>,
    /// Where inline commands are re-encoded.
    encoded: Vec<u8>,
    /// For large requests that arrive in pieces. Fresh pages cost more than filling them.
    spare_inputs: Vec<BytesMut>,
}

/// A client that has left with its link.
#[derive(Debug)]
pub(crate) struct Pinned {
    pub(crate) relay: Box<Relay>,
    pub(crate) visitor: Visitor,
    pub(crate) reason: PinReason,
    pub(crate) link_seat: Seat,
}

impl Sharing {
    pub(crate) fn new(io: Io) -> Self {
        Self {
            name: format!("{}:{}", io.settings.sharing.name, io.number),
            io,
            clients: Slab::new(),
            links: Slab::new(),
            pools: Slab::new(),
            pool_keys: HashMap::new(),
            checker: Checker::default(),
            cluster: None,
            home: 0,
            woken_clients: Vec::new(),
            dirty_links: Vec::new(),
            waiting: Vec::new(),
            pinned: Vec::new(),
            shared_links: Seats::default(),
            side_links: Seats::default(),
            kept_links: Seats::default(),
            serial: 0,
            failures: 0,
            losses: 0,
            route_generation: 0,
            route_breaks: 0,
            paused_until: None,
            next_upkeep: None,
            shrink_at: None,
            encoded: Vec::new(),
            spare_inputs: Vec::new(),
        }
    }

    /// Takes over a client whose stream is open.
    pub(crate) fn adopt(&mut self, stream: StreamId, admission: Admission, visitor: Visitor) {
        self.follow_route();
        self.serial = self.serial.wrapping_add(1);
        let id = ClientId {
            key: self.clients.vacant_key() as u32,
            serial: self.serial,
        };
        let pool = self.join_pool(Identity::default());
        self.clients.insert(Client::new(id, stream, pool, visitor));
        self.io.reactor.set_tag(stream, id.tag());
        self.io.reactor.requeue(stream);
        self.admit(id.key(), admission);
    }

    /// Flushes each link once, writes the replies, and dispatches what that has unblocked.
    pub(crate) fn finish_turn(&mut self) {
        self.follow_route();
        if self
            .next_upkeep
            .is_some_and(|at| at <= self.io.reactor.now())
        {
            self.keep_up();
        }
        // Waiting until now lets a burst of clients share one question.
        self.run_checker();
        while !self.dirty_links.is_empty() || !self.woken_clients.is_empty() {
            while let Some(key) = self.dirty_links.pop() {
                self.flush_link(key);
            }
            self.io.reactor.flush();
            let mut next = 0;
            while let Some(&id) = self.woken_clients.get(next) {
                next += 1;
                if let Some(client) = self.client(id) {
                    client.is_woken = false;
                    self.tend(id.key());
                }
            }
            self.woken_clients.clear();
            self.run_checker();
        }
        self.enforce_total_limit();
        self.shrink_after_burst();
    }

    /// When [`finish_turn`](Self::finish_turn) must next be called.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.woken_clients.is_empty() && self.dirty_links.is_empty() {
            true => self.next_upkeep.into_iter().chain(self.shrink_at).min(),
            false => Some(self.io.reactor.now()),
        }
    }

    fn client(&mut self, id: ClientId) -> Option<&mut Client> {
        self.clients
            .get_mut(id.key())
            .filter(|client| client.id == id)
    }

    /// Has a client tended before this turn ends.
    fn wake(&mut self, key: usize) {
        let client = &mut self.clients[key];
        if !mem::replace(&mut client.is_woken, true) {
            self.woken_clients.push(client.id);
        }
    }

    fn wake_waiting(&mut self) {
        while let Some(id) = self.waiting.pop() {
            if let Some(client) = self.client(id) {
                client.is_queued = false;
                self.wake(id.key());
            }
        }
    }

    /// Has a client woken at the next change to any lane.
    fn queue_for_link(&mut self, key: usize) {
        let client = &mut self.clients[key];
        if !mem::replace(&mut client.is_queued, true) {
            self.waiting.push(client.id);
        }
    }
}

/// A reply that the proxy gives in the server's stead, when a request cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Refusal {
    /// The server's own error, to the `HELLO` or `SELECT` that opens a link.
    Server(Vec<u8>),
    /// No link could be had, for this reason.
    NoLink(String),
    /// The client's login no longer works.
    Revoked,
}
