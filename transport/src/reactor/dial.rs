//! Opening streams.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rdmux_protocol::capacity::Usage;

use super::{Io, Reactor, State, StreamId};
use crate::listener::Request;
use crate::options::Grants;
use crate::socket::{self, Socket};
use crate::valkey::{Applicant, Order, Report};
use crate::{Address, Error, Incoming, Options};

/// The wait before trying a Unix socket again, when its backlog was full.
const BACKLOG_RETRY: Duration = Duration::from_millis(5);

/// How often to check that a TCP server's host still acknowledges what it is sent.
pub(super) const TCP_CHECK: Duration = Duration::from_secs(3);

/// An RDMA device stops resending a lost packet within this time, and fails the link.
const RETRANSMIT_LIMIT: Duration = Duration::from_secs(15);

/// A stream that is being opened.
#[derive(Debug)]
pub(super) struct Dial {
    /// `None` for a stream that is being accepted.
    address: Option<Address>,
    options: Options,
    deadline: Instant,
    /// When the attempt at one of the host's addresses ends.
    give_up: Instant,
    /// The host's addresses that have yet to be tried.
    candidates: VecDeque<SocketAddr>,
    step: Step,
    /// Its application for an RDMA link, until the last order has come.
    applicant: Option<Applicant>,
}

/// What an RDMA stream that is being opened waits for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// It is not an RDMA stream, or its host is being looked up.
    Plain,
    /// The keeper's next order.
    Waiting,
    /// A sign of life on another link to the server. Its own will then grant such windows.
    Pinging(StreamId, Grants),
    /// The link's handshake and negotiation.
    Opening,
    /// The replies to the keeper's requests.
    Asking,
    /// The reset of a link that was parked.
    Resetting,
}

impl Dial {
    pub(super) fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    pub(super) fn step(&self) -> Step {
        self.step
    }

    pub(super) fn set_step(&mut self, step: Step) {
        self.step = step;
    }

    pub(super) fn begin_application(&mut self, applicant: Applicant) {
        (self.applicant, self.step) = (Some(applicant), Step::Waiting);
    }

    pub(super) fn end_application(&mut self) {
        self.reprieve();
        self.applicant = None;
    }

    /// Whether the keeper is to hear how the link has opened.
    pub(super) fn is_scout(&self) -> bool {
        self.applicant.is_some()
    }

    pub(super) fn poll_order(&mut self) -> Option<Order> {
        self.applicant.as_mut()?.poll()
    }

    pub(super) fn report(&mut self, report: Report) {
        if let Some(applicant) = &self.applicant {
            applicant.report(report);
        }
        self.step = Step::Waiting;
    }

    /// Starts the timeout again from when the queue of applications last moved.
    fn reprieve(&mut self) {
        let timeout = match (self.step, self.options.claimant.usage) {
            // If the path drops large packets, the device's error says so.
            (Step::Asking, Usage::Trial | Usage::Diagnosis) => RETRANSMIT_LIMIT,
            _ => Duration::ZERO,
        };
        if let Some(moved_at) = self.applicant.as_ref().map(Applicant::moved_at) {
            let timeout = self.options.bounded_connect_timeout().max(timeout);
            self.deadline = self.deadline.max(moved_at + timeout);
            self.give_up = self
                .give_up
                .max(moved_at + timeout / (self.candidates.len() as u32 + 1));
        }
    }
}

impl Reactor {
    /// Starts to open a stream. Its events will carry `tag`, and one comes when its
    /// [`status`](Self::status) changes. A host name is looked up afresh, off this thread.
    ///
    /// A stream to Valkey's RDMA port may be given a link that was [recycled](Self::recycle), or
    /// [go by TCP](Self::overflow_address) if Valkey has no room for another.
    pub fn connect(&mut self, address: &Address, options: &Options, tag: u64) -> StreamId {
        let parked = self.take_parked(address, options);
        let id = self.start_dial(parked, Some(address.carrier().clone()), options, tag);
        self.look_up(id, address, options);
        id
    }

    /// Has a stream that is being opened go to another address.
    pub(super) fn redirect(&mut self, id: StreamId, address: &Address) {
        let now = self.now;
        if let Some(dial) = self.dial(id) {
            (dial.address, dial.step, dial.applicant) =
                (Some(address.carrier().clone()), Step::Plain, None);
            dial.deadline = now + dial.options.bounded_connect_timeout();
            dial.candidates.clear();
            let (options, deadline) = (dial.options.clone(), dial.deadline);
            self.set_timer(id, Some(deadline));
            self.look_up(id, address, &options);
        }
    }

    fn look_up(&mut self, id: StreamId, address: &Address, options: &Options) {
        if address.is_encrypted() && !self.encrypt(id, Some(address), options) {
            return;
        }
        match address.host_port().map(|host| (host, host.literal())) {
            Some((host, None)) => self.resolver.resolve(host, id),
            Some((_, Some(literal))) => self.handle_resolved(id, Ok(vec![literal])),
            None => self.attempt(id),
        }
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
                let id = self.start_dial(None, None, options, tag);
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

    /// `parked` is a stream whose link the new one takes over.
    fn start_dial(
        &mut self,
        parked: Option<StreamId>,
        address: Option<Address>,
        options: &Options,
        tag: u64,
    ) -> StreamId {
        self.now = Instant::now();
        let deadline = self.now + options.bounded_connect_timeout();
        let dial = Dial {
            address,
            options: options.clone(),
            deadline,
            give_up: deadline,
            candidates: VecDeque::new(),
            step: Step::Plain,
            applicant: None,
        };
        let id = parked.unwrap_or_else(|| self.slots.insert(tag, State::Open));
        (self.slots[id].tag, self.slots[id].state) = (tag, State::Connecting(Box::new(dial)));
        self.set_timer(id, Some(deadline));
        id
    }

    pub(super) fn handle_resolved(&mut self, id: StreamId, found: Result<Vec<SocketAddr>, Error>) {
        // A stream that was parked while its host was being looked up may since have been taken again.
        if !self
            .dial(id)
            .is_some_and(|it| matches!(it.step, Step::Plain))
        {
            return;
        }
        match found {
            Ok(candidates) if self.start_reuse(id, &candidates) => {}
            Ok(candidates) => {
                if let Some(dial) = self.dial(id) {
                    dial.candidates = candidates.into();
                }
                self.attempt(id);
            }
            Err(error) => self.fail_to_open(id, error),
        }
    }

    /// Starts a stream afresh, at an RDMA port.
    pub(super) fn dial_again(&mut self, id: StreamId, server: SocketAddr, options: &Options) {
        let (address, tag) = (Address::Rdma(server.into()), self.slots[id].tag);
        self.start_dial(Some(id), Some(address), options, tag);
        self.retry_at(id, server);
    }

    /// Drops a stream's link, and tries for a new one to the same server.
    pub(super) fn retry_at(&mut self, id: StreamId, server: SocketAddr) {
        self.drop_io(id);
        if let Some(dial) = self.dial(id) {
            dial.candidates.push_front(server);
        }
        self.attempt(id);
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
        (dial.step, dial.applicant, dial.give_up) = (Step::Plain, None, give_up);
        let result = match (&dial.address, dial.candidates.pop_front()) {
            (Some(Address::Rdma(_)), Some(server)) => {
                self.set_timer(id, Some(give_up));
                return self
                    .apply(id, server)
                    .unwrap_or_else(|error| self.fail_attempt(id, error));
            }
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
        let has_io = !matches!(self.slots[id].io, Io::None);
        let Some(dial) = self.dial(id) else {
            return;
        };
        let error = Error::TimedOut(dial.options.connect_timeout);
        dial.reprieve();
        let (is_admitting, give_up) = (!matches!(dial.step, Step::Plain), dial.give_up);
        if is_admitting && now < give_up {
            self.set_timer(id, Some(give_up));
        } else if !has_io && !is_admitting && now < dial.deadline {
            self.attempt(id);
        } else if now >= dial.deadline {
            self.fail_to_open(id, error);
        } else {
            self.fail_attempt(id, error);
        }
    }

    pub(super) fn fail_attempt(&mut self, id: StreamId, error: Error) {
        if let (Error::NothingListening(_), Some(tenancy)) = (&error, &self.slots[id].tenancy)
            && tenancy.address.is_rdma()
        {
            tenancy.claim.note_absence();
        }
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
        // A parked link whose server is only slow is parked again when its owner closes the stream.
        let is_slow = matches!(error, Error::TimedOut(_) | Error::Unresolved { .. });
        if !(is_slow && self.slots[id].is_awaiting_reuse()) {
            self.drop_io(id);
        }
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
        // A link's next flush sets the timer of its keepalives.
        self.note_use(id);
        self.requeue(id);
    }

    pub(super) fn dial(&mut self, id: StreamId) -> Option<&mut Dial> {
        match &mut self.slots.get_mut(id)?.state {
            State::Connecting(dial) => Some(dial),
            _ => None,
        }
    }
}
