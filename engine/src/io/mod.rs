//! What every part of the engine works with: the streams, the time, and the lists of work to do.

mod outcome;
mod splice;
mod timers;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;

use rdmux_protocol::session::Session;

pub(crate) use outcome::{
    BLOCKED_AFTER, IN_DOUBT, Outcome, Refusal, Step, Stop, TIMED_OUT, Wait, may_have_run,
    unsupported,
};
pub(crate) use splice::Splicer;
pub(crate) use timers::{Backoff, Timer, Timers};

use crate::buffers::{Budget, Queue};
use crate::driver::scripts::Seen;
use crate::driver::{
    ClientId, Event, LinkId, NodeId, Settings, Stream, Streams, Time, Topology, WorkList,
};
use crate::metrics::{Counters, Tally};

/// A bundle of parts that each guard their own state. The streams come last so that the rest of the
/// engine can take it as `Io<dyn Streams>`, and need not be generic.
#[derive(Debug)]
pub(crate) struct Io<S: ?Sized = dyn Streams> {
    pub(crate) settings: Settings,
    pub(crate) topology: Topology,
    pub(crate) now: Time,
    /// Whether clients' requests are being held, by [`Engine::set_paused`](crate::Engine::set_paused).
    pub(crate) is_paused: bool,
    seen_scripts: RefCell<Seen>,
    pub(crate) rng: fastrand::Rng,
    pub(crate) budget: Budget,
    pub(crate) timers: Timers,
    pub(crate) counters: Counters,
    pub(crate) tally: Tally,
    /// The clients to serve, and the links to flush, before this turn ends.
    pub(crate) woken: WorkList<ClientId>,
    pub(crate) unflushed: WorkList<LinkId>,
    /// The clients whose output is to be written at [`Timer::Gather`](crate::io::timers::Timer::Gather).
    pub(crate) gathering: WorkList<ClientId>,
    pub(crate) events: VecDeque<Event>,
    pub(crate) streams: S,
}

impl<S> Io<S> {
    pub(crate) fn new(settings: Settings, topology: Topology, streams: S, seed: u64) -> Self {
        Self {
            budget: Budget::new(settings.max_total_buffer, settings.thresholds.min_evictable),
            settings,
            topology,
            now: Time::default(),
            is_paused: false,
            seen_scripts: RefCell::default(),
            rng: fastrand::Rng::with_seed(seed),
            timers: Timers::default(),
            counters: Counters::default(),
            tally: Tally::default(),
            woken: WorkList::default(),
            unflushed: WorkList::default(),
            gathering: WorkList::default(),
            events: VecDeque::new(),
            streams,
        }
    }
}

impl Io {
    /// Keeps the script in a request, if a lane could take it. One that is longer is known only where it ran.
    pub(crate) fn learn_script(&self, request: &[u8]) {
        let longest = self.settings.thresholds.shared_request;
        self.settings.commons.scripts.learn(request, longest, None);
    }

    /// Does the same with one server, which needs no script loaded until another takes its place.
    #[cold]
    pub(crate) fn note_script(&self, request: &[u8], session: &Session) {
        let (login, longest) = (
            session.identity().login.as_ref(),
            self.settings.thresholds.shared_request,
        );
        if self
            .seen_scripts
            .borrow_mut()
            .is_new(request, login, &self.settings.commons.scripts)
        {
            self.settings.commons.scripts.learn(request, longest, login);
        }
    }

    /// Notes that the server has accepted a session's login, with which the scripts of its user can then be loaded.
    pub(crate) fn note_login(&self, session: &Session) {
        if let Some(login) = &session.identity().login {
            self.settings.commons.scripts.note_login(login);
        }
    }

    /// Writes a queue and then `bytes` to a stream, and queues what that does not take.
    pub(crate) fn write(&mut self, queue: &mut Queue, bytes: &[u8], to: Stream) -> io::Result<()> {
        queue.write_through(bytes, |slices| self.streams.write(to, slices))
    }

    /// Whether the budget lets a client come to hold `bytes`. If not, the client will be woken.
    pub(crate) fn may_hold(&mut self, client: ClientId, bytes: usize) -> bool {
        self.budget.permits(client, bytes, self.now)
    }

    /// As much of a buffer as the budget lets one read for a client fill.
    pub(crate) fn read_room<'a>(&self, client: ClientId, buffer: &'a mut [u8]) -> &'a mut [u8] {
        let size = buffer.len().min(self.budget.read_size(client));
        &mut buffer[..size]
    }

    /// Logs something that has gone wrong with a node or a link to it, and has `rdmux status` show it.
    pub(crate) fn report(&mut self, node: NodeId, message: String) {
        tracing::warn!("{message}");
        self.events.push_back(Event::Trouble(node, message));
    }

    /// Has a node passed over for a while, where another will do.
    pub(crate) fn note_failure(&mut self, node: NodeId) {
        self.topology.note_failure(node);
        self.events.push_back(Event::NodeFailed(node));
    }

    pub(crate) fn request_topology_refresh(&mut self) {
        if self.events.back() != Some(&Event::RefreshTopology) {
            self.events.push_back(Event::RefreshTopology);
        }
    }
}
