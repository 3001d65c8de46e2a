//! The engine itself: what the driver calls, and the turn that serves the clients.

mod limits;
mod losses;
mod messages;
mod outages;
mod replies;
mod topology;

use std::time::Duration;

use crate::buffers::Scratch;
use crate::cache::Cache;
use crate::client::{Client, Dispatcher};
use crate::context::Context;
use crate::driver::{
    Admission, Arena, ClientId, Event, LinkId, LinkKind, OpenFailure, Settings, Stream, Streams,
    Succession, Time, Topology,
};
use crate::io::{Io, Timer};
use crate::links::{Lane, Link, Role};
use crate::metrics::{
    ClientState, CommandTotals, Counters, ERROR_KINDS, LinkState, LinkUse, Samples,
};

/// How often a stopping engine looks for clients that have become old enough to close.
const DRAIN_TICK: Duration = Duration::from_millis(10);

/// A *burst* is when the buffers hold this much together. Their memory goes back to the system once
/// they have held less for `CALM`.
const BURST: usize = 1 << 20;
const CALM: Duration = Duration::from_millis(400);

/// One thread's clients and links.
///
/// Each turn of the driver's loop makes these calls, in this order:
///
/// 1. [`start_turn`](Self::start_turn), with the time.
/// 2. Any of [`set_topology`](Self::set_topology), [`reconfigure`](Self::reconfigure),
///    [`add_client`](Self::add_client),
///    [`handle_open`](Self::handle_open), [`handle_ready`](Self::handle_ready),
///    [`set_paused`](Self::set_paused) and
///    [`drain`](Self::drain), for what has happened.
/// 3. [`finish_turn`](Self::finish_turn), and then [`poll_event`](Self::poll_event) until it is empty.
///
/// It then waits for a stream, until [`deadline`](Self::deadline) at the latest.
#[derive(Debug)]
pub struct Engine<S> {
    clients: Clients,
    /// The clients that were waiting to be admitted when last they were counted.
    newcomers: Vec<ClientId>,
    scratch: Scratch,
    cx: Context<S>,
}

type Clients = Arena<ClientId, Client>;

impl Clients {
    /// A client's [dispatcher](Client::dispatcher), unless it has gone.
    fn dispatcher(&mut self, id: ClientId) -> Option<&mut Dispatcher> {
        self.get_mut(id)?.dispatcher()
    }
}

impl<S: Streams + 'static> Engine<S> {
    /// `seed` starts the randomness of back-off, so that a run can be repeated.
    pub fn new(settings: Settings, topology: Topology, streams: S, seed: u64) -> Self {
        Self {
            clients: Arena::default(),
            newcomers: Vec::new(),
            scratch: Scratch::allocate(settings.thresholds.read_size),
            cx: Context {
                links: Default::default(),
                checker: Default::default(),
                cache: Cache::new(settings.cache_size, seed),
                aliases: Default::default(),
                commands: Default::default(),
                server: Default::default(),
                io: Io::new(settings, topology, streams, seed),
            },
        }
    }

    /// The driver's streams.
    pub fn streams(&self) -> &S {
        &self.cx.io.streams
    }

    /// The driver's streams.
    pub fn streams_mut(&mut self) -> &mut S {
        &mut self.cx.io.streams
    }

    /// Sets the time, which must not go back.
    pub fn start_turn(&mut self, now: Time) {
        self.cx.io.now = now;
    }

    /// Takes a change of where the servers are.
    pub fn set_topology(&mut self, topology: Topology, succession: Succession) {
        topology::follow(topology, succession, &mut self.clients, &mut self.cx);
    }

    /// Takes new limits, timeouts and a new control login. The mode, the number of main lanes and whatever else
    /// decides where a request goes must be as they were, and so must what the engines share.
    pub fn reconfigure(&mut self, settings: Settings) {
        let cx = &mut self.cx;
        cx.io.budget.set_limit(settings.max_total_buffer);
        cx.cache.resize(settings.cache_size, &mut cx.io);
        cx.io.settings = settings;
        limits::schedule_timeouts(cx);
        for client in self.clients.ids() {
            cx.io.woken.push(client);
        }
    }

    /// Takes a client whose stream is open. The engine first uses that stream after this has returned,
    /// and reads it when it is first said to be ready.
    pub fn add_client(&mut self, admission: Admission) -> ClientId {
        limits::schedule_timeouts(&mut self.cx);
        let id = (self.clients).insert_with(|id| Client::new(id, admission, &mut self.cx));
        self.newcomers.push(id);
        id
    }

    /// How many new clients are waiting for the server. The driver should take no more while there are
    /// many, as a server that has stalled takes none.
    pub fn newcomers(&mut self) -> usize {
        (self.newcomers).retain(|&id| self.clients.get(id).is_some_and(Client::is_admitting));
        self.newcomers.len()
    }

    /// Takes the outcome of a [`Streams::connect`].
    pub fn handle_open(&mut self, link: LinkId, outcome: Result<(), OpenFailure>) {
        let cx: &mut Context = &mut self.cx;
        match (cx.links.get_mut(link), outcome) {
            (None, _) => {}
            (Some(opened), Ok(())) => {
                opened.handle_connected(&mut cx.io);
                let is_scarce = opened.is_overflow() || cx.io.streams.must_drain(link);
                // These may go to `--side-upstream`, which says nothing of the others.
                let is_side = matches!(opened.kind(), LinkKind::Side | LinkKind::Checker);
                if opened.node() == cx.io.topology.home() && (is_scarce || !is_side) {
                    cx.server.set_scarce_links(is_scarce);
                }
                self.handle_ready(Stream::Link(link));
            }
            (Some(_), Err(failure)) => {
                losses::handle_open_failure(link, failure, &mut self.clients, cx)
            }
        }
    }

    /// Takes the news that an open stream may be readable or writable. A false alarm does no harm.
    pub fn handle_ready(&mut self, stream: Stream) {
        let (clients, scratch, cx) = (&mut self.clients, &mut self.scratch, &mut self.cx);
        match stream {
            Stream::Link(link) => replies::handle_ready(link, scratch, clients, cx),
            Stream::Client(id) => {
                if let Some(client) = clients.get_mut(id) {
                    client.handle_ready(scratch, cx);
                }
            }
        }
    }

    /// Starts or ends a *pause*, which holds clients' new requests and lets those that are under way end. A client that
    /// has come to rest with no state at the server outlasts the end of its links, and a change of server.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.cx.io.is_paused = is_paused;
        if !is_paused {
            // The server may have been down meanwhile.
            self.cx.links.forget_failures(|_| true);
            self.cx.checker.reset_backoff();
        }
        for client in self.clients.ids() {
            self.cx.io.woken.push(client);
        }
    }

    /// How many clients have yet to come to rest, or else how many lanes still carry the requests of clients that have
    /// gone or timed out.
    pub fn busy(&self) -> usize {
        let is_busy = |link: &&Link| match link.role() {
            Role::Lane(_, lane) => lane != Lane::Cache && link.has_requests_in_flight(),
            role => role == Role::Retired && link.has_requests_in_flight(),
        };
        match self
            .clients
            .values()
            .filter(|it| it.is_busy(&self.cx))
            .count()
        {
            0 => self.cx.links.iter().filter(is_busy).count(),
            clients => clients,
        }
    }

    /// Has each client closed as soon as that loses nothing, and then the links.
    pub fn drain(&mut self) {
        self.cx.io.timers.set(Timer::Drain, self.cx.io.now);
    }

    /// Acts on the deadlines that have passed, flushes each link, writes the replies, and dispatches
    /// the requests that those have unblocked.
    pub fn finish_turn(&mut self) {
        let (clients, scratch, cx) = (&mut self.clients, &mut self.scratch, &mut self.cx);
        expire_timers(clients, cx);
        serve(clients, scratch, cx);
        while limits::balance(clients, cx) {
            serve(clients, scratch, cx);
        }
        watch_for_burst(&mut cx.io);
    }

    /// The next thing that the driver should know or do.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.cx.io.events.pop_front()
    }

    /// When the next turn must start, even if no stream is ready.
    pub fn deadline(&self) -> Option<Time> {
        let io = &self.cx.io;
        match io.woken.is_empty() && io.unflushed.is_empty() {
            true => io.timers.next(),
            false => Some(io.now),
        }
    }

    /// What it has counted.
    pub fn counters(&self) -> &Counters {
        &self.cx.io.counters
    }

    /// The totals of each command that it has seen, by name.
    pub fn commands(&self) -> impl Iterator<Item = (String, CommandTotals)> {
        self.cx.io.tally.commands()
    }

    /// How many errors clients were given, for each of the [`ERROR_KINDS`].
    pub fn errors(&self) -> [u64; ERROR_KINDS.len()] {
        self.cx.io.tally.errors()
    }

    /// What the clients have lately asked for. The first call starts the sampling, which goes on for as long as
    /// calls keep coming every few seconds.
    pub fn samples(&mut self) -> Samples {
        self.cx.io.tally.samples(self.cx.io.now)
    }

    /// How many bytes it holds for all clients and links together.
    pub fn buffered(&self) -> usize {
        self.cx.io.budget.used()
    }

    /// How many bytes its cache takes.
    pub fn cached(&self) -> usize {
        self.cx.cache.used()
    }

    /// How each client stands.
    pub fn clients(&self) -> impl Iterator<Item = ClientState> {
        self.clients.values().map(|client| client.state(&self.cx))
    }

    /// How each link stands.
    pub fn links(&self) -> impl Iterator<Item = LinkState> {
        self.cx.links.iter().map(|link| LinkState {
            id: link.id(),
            usage: match link.role() {
                Role::Lane(..) | Role::Retired | Role::Feed(_, None) => LinkUse::Shared,
                Role::Lease { .. } | Role::Feed(..) => LinkUse::Leased,
                Role::Spare(_) => LinkUse::Spare,
                Role::Relay(_) if link.kind() == LinkKind::Dedicated => LinkUse::Dedicated,
                Role::Relay(_) => LinkUse::Pinned,
                Role::Checker => LinkUse::Checker,
            },
            is_feed: matches!(link.role(), Role::Feed(..)),
            is_setting_up: !link.is_set_up(),
            is_busy: link.owes_clients(),
            last_error: self.cx.links.last_error(link),
        })
    }

    /// Checks, between turns, that every waiting client has something that will wake it. It takes
    /// time in proportion to the clients times the requests in flight, so it is for tests.
    pub fn audit(&self) -> Result<(), String> {
        self.clients
            .values()
            .try_for_each(|client| client.audit(&self.cx))
    }
}

fn expire_timers(clients: &mut Clients, cx: &mut Context) {
    while let Some(client) = cx.io.timers.poll_client(cx.io.now) {
        cx.io.woken.push(client);
    }
    while let Some(timer) = cx.io.timers.poll_timer(cx.io.now) {
        match timer {
            Timer::Retry => cx.links.reconnect(&mut cx.io),
            Timer::Room => losses::relieve_starved(clients, cx),
            Timer::Sweep => {
                cx.links.sweep(&mut cx.io);
                cx.commands.sweep(cx.io.now);
                topology::leave_silent_replicas(clients, cx);
                match cx.io.topology.is_cluster() {
                    true => topology::look_for_silent_nodes(cx),
                    false => outages::watch_lanes(clients, cx),
                }
            }
            Timer::Shrink => {
                cx.io.budget.shrink();
                cx.io.events.push_back(Event::TrimHeap);
            }
            Timer::Cache => cx.cache.tick(&cx.links, &mut cx.io),
            Timer::Checker => outages::watch_checker(clients, cx),
            Timer::FailedRoute => outages::abandon_failed_route(clients, cx),
            Timer::Timeouts => limits::time_out_requests(clients, cx),
            // Every turn ends with a look at the budget.
            Timer::Budget => {}
            Timer::Gather => {
                while let Some(id) = cx.io.gathering.pop() {
                    let connection = clients.get_mut(id).map(Client::connection_mut);
                    if let Some(connection) = connection.filter(|it| it.unread() > 0) {
                        connection.flush(&mut cx.io);
                        cx.io.woken.push(id);
                    }
                }
            }
            Timer::Drain => {
                cx.io.timers.set(Timer::Drain, cx.io.now + DRAIN_TICK);
                clients.values_mut().for_each(|client| client.drain(cx));
                if clients.is_empty() {
                    for id in cx.links.select(|_| true) {
                        cx.links.close(id, &mut cx.io);
                    }
                    cx.checker = Default::default();
                }
            }
        }
    }
}

fn serve(clients: &mut Clients, scratch: &mut [u8], cx: &mut Context) {
    loop {
        while let Some((id, answer)) = cx.checker.poll_answer() {
            if let Some(client) = clients.get_mut(id) {
                client.handle_answer(answer, cx);
            }
        }
        // The checker is asked only now, so that all the clients that arrived in this turn share
        // one question.
        cx.checker.run(&mut cx.links, &mut cx.io);
        cx.cache.run(&mut cx.links, &mut cx.io);
        if cx.io.woken.is_empty() && cx.io.unflushed.is_empty() {
            return;
        }
        while let Some(id) = cx.io.unflushed.pop() {
            cx.links.flush(id, &mut cx.io);
        }
        cx.io.streams.flush();
        while let Some(id) = cx.io.woken.pop() {
            if clients
                .get_mut(id)
                .is_some_and(|client| !client.serve(scratch, cx))
            {
                clients.remove(id);
            }
        }
    }
}

#[inline]
fn watch_for_burst(io: &mut Io) {
    if io.budget.take_peak() >= BURST {
        io.timers.stop(Timer::Shrink);
        // The timer starts only once the buffers have emptied, so that a client that stalls with a
        // full buffer does not keep waking the worker.
        if io.budget.used() < BURST {
            io.timers.set(Timer::Shrink, io.now + CALM);
        }
    }
}
