//! Opening streams.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::{Io, Reactor, State, StreamId};
use crate::listener::Request;
use crate::socket::{self, Socket};
use crate::{Address, Error, Incoming, Options};

/// The wait before trying a Unix socket again, when its backlog was full.
const BACKLOG_RETRY: Duration = Duration::from_millis(5);

/// How often to check that a TCP server's host still acknowledges what it is sent.
pub(super) const TCP_CHECK: Duration = Duration::from_secs(3);

/// A stream that is being opened.
#[derive(Debug)]
pub(super) struct Dial {
    /// `None` for a stream that is being accepted.
    address: Option<Address>,
    options: Options,
    deadline: Instant,
    /// The host's addresses that have yet to be tried.
    candidates: VecDeque<SocketAddr>,
}

impl Reactor {
    /// Starts to open a stream. Its events will carry `tag`, and one comes when its
    /// [`status`](Self::status) changes. A host name is looked up afresh, off this thread.
    pub fn connect(&mut self, address: &Address, options: &Options, tag: u64) -> StreamId {
        let id = self.start_dial(Some(address.carrier().clone()), options, tag);
        if address.is_encrypted() && !self.encrypt(id, Some(address), options) {
            return id;
        }
        match address.host_port().map(|host| (host, host.literal())) {
            Some((host, None)) => self.resolver.resolve(host, id),
            Some((_, Some(literal))) => self.handle_resolved(id, Ok(vec![literal])),
            None => self.attempt(id),
        }
        id
    }

    /// Adopts a connection from a listener, which may belong to another thread.
    pub fn accept(&mut self, incoming: Incoming, options: &Options, tag: u64) -> StreamId {
        let id = match incoming.request {
            Request::Socket(fd) => {
                let id = self.slots.insert(tag, State::Open);
                match self.adopt_socket(id, fd) {
                    Ok(io) => self.slots[id].io = io,
                    Err(error) => self.fail_to_open(id, error),
                }
                id
            }
            Request::Ring(request) => {
                let id = self.start_dial(None, options, tag);
                match self
                    .fabrics
                    .accept(id, request, options, self.waiter.registry())
                {
                    Ok(kind) => self.slots[id].io = Io::Handshake(kind),
                    Err(error) => self.fail_to_open(id, error),
                }
                id
            }
        };
        if incoming.is_encrypted && !matches!(self.slots[id].state, State::Failed(_)) {
            self.encrypt(id, None, options);
        }
        id
    }

    fn start_dial(&mut self, address: Option<Address>, options: &Options, tag: u64) -> StreamId {
        self.now = Instant::now();
        let deadline = self.now + options.bounded_connect_timeout();
        let dial = Dial {
            address,
            options: options.clone(),
            deadline,
            candidates: VecDeque::new(),
        };
        let id = self.slots.insert(tag, State::Connecting(Box::new(dial)));
        self.set_timer(id, Some(deadline));
        id
    }

    pub(super) fn handle_resolved(&mut self, id: StreamId, found: Result<Vec<SocketAddr>, Error>) {
        let Some(dial) = self.dial(id) else {
            return;
        };
        match found {
            Ok(candidates) => {
                dial.candidates = candidates.into();
                self.attempt(id);
            }
            Err(error) => self.fail_to_open(id, error),
        }
    }

    /// Tries the path, or the next of the host's addresses.
    fn attempt(&mut self, id: StreamId) {
        let State::Connecting(dial) = &mut self.slots[id].state else {
            return;
        };
        // Each address gets an equal share of the time left, in case packets to one are silently
        // dropped.
        let shares = dial.candidates.len().max(1) as u32;
        let give_up = self.now + dial.deadline.saturating_duration_since(self.now) / shares;
        let registry = self.waiter.registry();
        let socket = |fd| Socket::new(fd, registry, id.token()).map(Io::Socket);
        let result = match (&dial.address, dial.candidates.pop_front()) {
            (Some(Address::Tcp(_)), Some(address)) => socket::connect_tcp(address).and_then(socket),
            (Some(Address::Unix(path)), _) => socket::connect_unix(path).and_then(socket),
            (Some(address), resolved) if resolved.is_some() || address.host_port().is_none() => {
                (self
                    .fabrics
                    .connect(id, address, resolved, &dial.options, registry))
                .map(Io::Handshake)
            }
            _ => return,
        };
        match result {
            Ok(io) => {
                self.slots[id].io = io;
                self.set_timer(id, Some(give_up));
            }
            Err(error) if error.code() == Some(libc::EAGAIN) => {
                self.set_timer(id, Some(give_up.min(self.now + BACKLOG_RETRY)));
            }
            Err(error) => self.fail_attempt(id, error),
        }
    }

    fn adopt_socket(&self, id: StreamId, fd: OwnedFd) -> Result<Io, Error> {
        Socket::accepted(fd, self.waiter.registry(), id.token()).map(Io::Socket)
    }

    pub(super) fn handle_dial_timeout(&mut self, id: StreamId) {
        let now = self.now;
        let is_between_attempts = matches!(self.slots[id].io, Io::None);
        let Some(dial) = self.dial(id) else {
            return;
        };
        let error = Error::TimedOut(dial.options.connect_timeout);
        if now >= dial.deadline {
            self.fail_to_open(id, error);
        } else if is_between_attempts {
            self.attempt(id);
        } else {
            self.fail_attempt(id, error);
        }
    }

    pub(super) fn fail_attempt(&mut self, id: StreamId, error: Error) {
        if self
            .dial(id)
            .is_some_and(|dial| !dial.candidates.is_empty())
        {
            self.drop_io(id);
            self.attempt(id);
        } else {
            self.fail_to_open(id, error);
        }
    }

    pub(super) fn fail_to_open(&mut self, id: StreamId, error: Error) {
        self.drop_layer(id);
        self.drop_io(id);
        self.slots[id].state = State::Failed(Box::new(error));
        self.set_timer(id, None);
        self.requeue(id);
    }

    pub(super) fn open(&mut self, id: StreamId) {
        let is_tcp = self
            .dial(id)
            .is_some_and(|dial| matches!(dial.address, Some(Address::Tcp(_))));
        self.slots[id].state = State::Open;
        self.set_timer(id, is_tcp.then(|| self.now + TCP_CHECK));
        self.requeue(id);
    }

    fn dial(&mut self, id: StreamId) -> Option<&mut Dial> {
        match &mut self.slots.get_mut(id)?.state {
            State::Connecting(dial) => Some(dial),
            _ => None,
        }
    }
}
