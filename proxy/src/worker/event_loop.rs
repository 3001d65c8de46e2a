//! One worker's loop: it polls the reactor, and tells the engine what has happened.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};

use rdmux_channel::Offer;
use rdmux_engine::{self as engine, Admission, Engine, LinkId, OpenFailure, Stream, Time};
use rdmux_transport::{Error, Event, Incoming, Reactor, RingSize, Status, StreamId, Waker};
use slab::Slab;

use super::reporting;
use super::streams::{ClientInfo, Owner, ReactorStreams, handshake_tag};
use crate::permit::{Permit, Permits};
use crate::report::{Detail, Report};
use crate::routes::Routes;
use crate::upstream::{Upstream, is_shortage};

#[derive(Debug)]
pub(super) struct Worker {
    number: usize,
    engine: Engine<ReactorStreams>,
    routes: Arc<Routes>,
    /// The value of [`Routes::generation`] when the engine was last told of a change.
    generation: u64,
    /// The clients whose rings or TLS sessions are being set up.
    handshakes: Slab<(StreamId, Admission, ClientInfo)>,
    connections: u64,
    /// One permit for each new client that waits for the server, and where the permits come from.
    newcomers: (Vec<Permit>, Permits),
    messages: Receiver<Message>,
    /// Requests for reports. They are answered at the end of the turn, so that a reply that has only just come is not
    /// counted as unread.
    questions: Vec<(Detail, Sender<Report>)>,
    events: Vec<Event>,
    /// Where the engine's time starts.
    /// Set once the process is stopping.
    is_drained: Option<Arc<AtomicBool>>,
}

/// What another thread asks of a worker.
#[derive(Debug)]
pub(super) enum Message {
    /// Take a client. The permit counts it among the new clients that wait for the server, until the engine's own count
    /// includes it.
    Accept(Incoming, Admission, ClientInfo, Permit),
    /// Upgrade the client that this is for, if it is yours.
    Upgrade(Arc<Offer>),
    /// Say how things stand.
    Report(Detail, Sender<Report>),
    /// Start or end a pause.
    SetPaused(bool),
    /// Close each client as soon as that loses nothing, and set the flag when all is delivered.
    Drain(Arc<AtomicBool>),
}

impl Worker {
    /// Returns what makes the worker, which must be called on its own thread since an engine cannot leave that.
    pub(super) fn prepare(
        number: usize,
        routes: &Arc<Routes>,
        messages: Receiver<Message>,
        newcomers: Permits,
    ) -> io::Result<(impl FnOnce() -> Self + use<>, Waker)> {
        let (generation, mut reactor) = (routes.generation(), Reactor::new()?);
        let (settings, destination) = (routes.settings(), routes.current());
        reactor.set_polling(settings.polling);
        routes.subscribe(reactor.waker());
        let waker = reactor.waker();
        let topology = destination.to_topology();
        let streams = ReactorStreams::new(reactor, Arc::clone(&settings), number, destination);
        let routes = Arc::clone(routes);
        let make = move || Self {
            number,
            engine: Engine::new(
                settings.for_engine(number),
                topology,
                streams,
                fastrand::u64(..),
            ),
            routes,
            generation,
            handshakes: Slab::new(),
            connections: 0,
            newcomers: (Vec::new(), newcomers),
            messages,
            questions: Vec::new(),
            events: Vec::new(),
            is_drained: None,
        };
        Ok((make, waker))
    }

    pub(super) fn turn(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        let timeout = self.engine.deadline().map(|at| at.since(self.now()));
        (self.reactor().poll(&mut events, timeout)).expect("epoll fails only if it is misused");
        let now = self.now();
        self.engine.start_turn(now);
        self.apply_changes();
        events.iter().for_each(|event| self.handle_event(event));
        self.events = events;
        while let Ok(message) = self.messages.try_recv() {
            self.handle_message(message);
        }
        self.engine.finish_turn();
        while let Some((detail, sender)) = self.questions.pop() {
            let report = reporting::report(&mut self.engine, self.number, detail, now);
            // Whoever asked may have stopped waiting.
            let _ = sender.send(Report {
                connections: self.connections,
                ..report
            });
        }
        let (held, permits) = &mut self.newcomers;
        held.resize_with(self.engine.newcomers(), || permits.take());
        while let Some(event) = self.engine.poll_event() {
            self.handle_engine_event(event);
        }
        if let Some(is_drained) = &self.is_drained {
            is_drained.store(
                self.engine.streams_mut().reactor().has_delivered(),
                Ordering::Relaxed,
            );
        }
    }

    fn reactor(&mut self) -> &mut Reactor {
        self.engine.streams_mut().reactor()
    }

    fn now(&mut self) -> Time {
        self.engine.streams_mut().now()
    }

    /// Tells the engine of a change of route, of settings or of the control login, if there has been one.
    #[inline]
    fn apply_changes(&mut self) {
        let generation = self.routes.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            let (new, settings) = (self.routes.current(), self.routes.settings());
            let succession = new.succeeds(self.engine.streams().destination());
            self.engine.reconfigure(settings.for_engine(self.number));
            let topology = new.to_topology();
            self.engine.streams_mut().reconfigure(settings, new);
            self.engine.set_topology(topology, succession);
        }
    }

    #[inline]
    fn handle_event(&mut self, event: &Event) {
        match self.engine.streams_mut().owner(event) {
            None => {}
            Some(Owner::Handshake(index)) => self.continue_handshake(index),
            Some(Owner::Client(id)) => self.engine.handle_ready(Stream::Client(id)),
            Some(Owner::Link(link)) if link.is_open => {
                let id = link.id;
                self.engine.handle_ready(Stream::Link(id));
            }
            Some(Owner::Link(link)) => {
                let (id, has_substitute, upstream) =
                    (link.id, link.has_substitute, Arc::clone(&link.upstream));
                match self.reactor().status(event.stream) {
                    Status::Connecting => {}
                    Status::Failed(error) => {
                        let error = error.clone();
                        self.handle_open_failure(id, has_substitute, &upstream, &error);
                    }
                    _ => {
                        upstream.report_success(self.reactor().overflow_address(event.stream));
                        upstream.note_certificate(self.reactor().peer_expires_at(event.stream));
                        if let Some(Owner::Link(link)) = self.engine.streams_mut().owner(event) {
                            link.is_open = true;
                        }
                        self.engine.handle_open(id, Ok(()));
                    }
                }
            }
        }
    }

    fn handle_open_failure(
        &mut self,
        id: LinkId,
        has_substitute: bool,
        upstream: &Arc<Upstream>,
        error: &Error,
    ) {
        let reason = format!("cannot connect to {}: {error}", upstream.address);
        // The transport logs a lack of room, and a refused login is its client's concern.
        if has_substitute || matches!(error, Error::NoRoom(_) | Error::Login(_)) {
            tracing::debug!("{reason}");
        } else {
            upstream.report_failure(error);
            // If this changes the route, those who wait get a link on the new one, and no error.
            self.routes.handle_failure(upstream, error);
            self.apply_changes();
        }
        let failure = match error {
            Error::NoRoom(_) => OpenFailure::NoRoom(reason),
            Error::Login(reply) => OpenFailure::Login(reply.clone()),
            _ if is_shortage(error) => OpenFailure::Shortage(reason),
            _ => OpenFailure::Unreachable(reason),
        };
        self.engine.handle_open(id, Err(failure));
    }

    fn handle_engine_event(&mut self, event: engine::Event) {
        let streams = self.engine.streams();
        match event {
            engine::Event::Trouble(node, message) => {
                streams.upstream(node).inspect(|it| it.note_error(&message));
            }
            engine::Event::NodeFailed(node) => {
                streams
                    .upstream(node)
                    .inspect(|it| self.routes.handle_node_failure(it));
            }
            engine::Event::RefreshTopology => self.routes.request_topology_refresh(),
            engine::Event::TrimHeap => rdmux_transport::trim_heap(),
        }
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Accept(incoming, admission, info, permit) => {
                self.newcomers.0.push(permit);
                self.connections += 1;
                // A reload may have brought a new certificate.
                self.apply_changes();
                let is_turned_away =
                    matches!(admission, Admission::Refused(_) | Admission::Unavailable);
                let options = self
                    .engine
                    .streams()
                    .accept_options(is_turned_away.then_some(RingSize::MIN));
                let tag = handshake_tag(self.handshakes.vacant_key());
                let stream = self.reactor().accept(incoming, &options, tag);
                let index = self.handshakes.insert((stream, admission, info));
                self.continue_handshake(index);
            }
            Message::Upgrade(offer) => self.reactor().take_offer(&offer),
            Message::Report(detail, sender) => self.questions.push((detail, sender)),
            Message::SetPaused(is_paused) => {
                // A change of server must come within the pause.
                self.apply_changes();
                self.engine.set_paused(is_paused);
            }
            Message::Drain(is_drained) => {
                self.is_drained = Some(is_drained);
                self.engine.drain();
            }
        }
    }

    fn continue_handshake(&mut self, index: usize) {
        let Some(&(stream, admission, _)) = self.handshakes.get(index) else {
            return;
        };
        let is_open = match self.reactor().status(stream) {
            Status::Connecting => return,
            // It hung up during the handshake.
            Status::Failed(Error::Refused) => false,
            Status::Failed(error) => {
                let error = error.clone();
                let from = self.handshakes[index]
                    .2
                    .address
                    .map(|it| format!(" from {it}"));
                tracing::warn!(
                    "cannot accept a client{}: {error}",
                    from.unwrap_or_default()
                );
                false
            }
            _ => true,
        };
        let (.., info) = self.handshakes.remove(index);
        if is_open {
            // The main thread may have admitted the client because of a route that this worker has yet to see.
            self.apply_changes();
            let id = self.engine.add_client(admission);
            self.engine.streams_mut().add_client(id, stream, info);
        } else {
            self.reactor().close(stream);
        }
    }
}
