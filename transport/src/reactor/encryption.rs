//! TLS as a layer above a stream of any kind, which is called its carrier.
//!
//! The rest of the reactor knows only carriers. An encrypted stream's events come here first: they drive its
//! handshake, or send the records that the carrier had no room for, and only then reach its owner.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, mem};

use rdmux_channel::span;

use super::{Deadlines, Event, Io, LINK_LINGER, Reactor, State, Status, StreamId};
use crate::{Address, Error, Options};

/// How long handshakes may run before other streams are looked at. One signature can take longer.
const HANDSHAKE_SLICE: Duration = Duration::from_micros(200);

/// The reactor counts as busy for this long after an open stream's event. While it is busy,
/// handshakes get at most half of its time.
const BUSY: Duration = Duration::from_millis(10);

/// One end of a TLS connection. No method blocks.
pub(crate) trait Session: fmt::Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Goes on with the handshake. Returns whether it is complete.
    fn handshake(&mut self, carrier: &mut Carrier<'_>) -> Result<bool, Error>;

    /// The error for a handshake that is not complete after this long.
    fn timeout_error(&self, timeout: Duration) -> Error;

    fn read(&mut self, carrier: &mut Carrier<'_>, buffer: &mut [u8]) -> io::Result<usize>;

    /// Takes nothing while earlier records wait for room. What it takes is sent by this call or by `send`.
    fn write(&mut self, carrier: &mut Carrier<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Sends the records that wait, and returns `WouldBlock` if some still do.
    fn send(&mut self, carrier: &mut Carrier<'_>) -> io::Result<()>;

    /// Adds the record that ends our half.
    fn end(&mut self);

    fn peer_expires_at(&self) -> Option<SystemTime>;
}

/// The stream beneath a session.
#[derive(Debug)]
pub(crate) struct Carrier<'a>(&'a mut Io);

#[derive(Debug)]
pub(super) struct Layer {
    session: Box<dyn Session>,
    phase: Phase,
    deadline: Option<Instant>,
}

#[derive(Debug)]
enum Phase {
    Handshake {
        timeout: Duration,
        is_queued: bool,
    },
    Failed(Error),
    Open,
    /// The carrier is ended in this way once it has taken the last records.
    Ending(End),
    /// Our half has ended.
    HalfClosed,
}

/// How much of a stream its owner ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Half,
    Whole,
}

/// What a reactor's encrypted streams are waiting for.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// The streams whose carriers have had an event in this poll.
    ready: Vec<StreamId>,
    /// The streams whose handshakes can go on, in the order in which they will.
    handshakes: VecDeque<StreamId>,
    /// When handshakes may run again.
    resume_at: Option<Instant>,
    /// When an open stream last had an event.
    served_at: Option<Instant>,
    deadlines: Deadlines,
}

impl Schedule {
    pub(super) fn note_ready(&mut self, id: StreamId) {
        self.ready.push(id);
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        let resume_at = self.resume_at.filter(|_| !self.handshakes.is_empty());
        let deadline = self.deadlines.earliest();
        resume_at.into_iter().chain(deadline).min()
    }
}

impl Reactor {
    /// Puts TLS on a new stream, which goes to `server` or else is being accepted. If it cannot, it fails the
    /// stream and returns false.
    pub(super) fn encrypt(
        &mut self,
        id: StreamId,
        server: Option<&Address>,
        options: &Options,
    ) -> bool {
        let session = match open_session(server, options) {
            Ok(session) => session,
            Err(error) => {
                self.fail_to_open(id, error);
                return false;
            }
        };
        let timeout = options.bounded_connect_timeout();
        self.slots[id].tls = Some(Box::new(Layer {
            session,
            phase: Phase::Handshake {
                timeout,
                is_queued: false,
            },
            deadline: None,
        }));
        self.set_layer_deadline(id, Some(Instant::now() + timeout));
        true
    }

    /// Adds the encrypted streams' events to the others.
    #[inline]
    pub(super) fn advance_encryption(&mut self, events: &mut Vec<Event>) {
        if !self.encryption.ready.is_empty() {
            let mut ready = mem::take(&mut self.encryption.ready);
            events.extend(
                ready
                    .drain(..)
                    .filter_map(|id| self.handle_carrier_event(id)),
            );
            self.encryption.ready = ready;
        }
        // Every handshake has a deadline, so an empty set means that none is under way. But a
        // stream that has been closed may still be in the queue.
        if !self.encryption.deadlines.is_empty() || !self.encryption.handshakes.is_empty() {
            if !events.is_empty() {
                self.encryption.served_at = Some(self.now);
            }
            self.run_handshakes(events);
            self.handle_layer_deadlines();
        }
    }

    /// Handles an event of an encrypted stream's carrier. Returns the event to give the owner, if
    /// any.
    fn handle_carrier_event(&mut self, stream: StreamId) -> Option<Event> {
        let slot = self.slots.get_mut(stream)?;
        let tag = slot.tag;
        if let Phase::Handshake { is_queued, .. } = &mut slot.tls.as_mut()?.phase {
            if !mem::replace(is_queued, true) {
                self.encryption.handshakes.push_back(stream);
            }
            return None;
        }
        self.send_records(stream);
        (self.status(stream) != Status::Closed).then_some(Event { stream, tag })
    }

    fn run_handshakes(&mut self, events: &mut Vec<Event>) {
        let schedule = &self.encryption;
        if schedule.handshakes.is_empty() || schedule.resume_at.is_some_and(|at| self.now < at) {
            return;
        }
        let is_busy = schedule.served_at.is_some_and(|at| self.now < at + BUSY);
        let start = Instant::now();
        while self.now < start + HANDSHAKE_SLICE
            && let Some(id) = self.encryption.handshakes.pop_front()
        {
            events.extend(self.continue_handshake(id));
            self.now = Instant::now();
        }
        // The owner has written nothing, so it has no reason to flush the handshake's last message.
        self.flush_links();
        self.encryption.resume_at = Some(match is_busy {
            true => self.now + self.now.saturating_duration_since(start),
            false => self.now,
        });
    }

    /// Returns the owner's event once the handshake has an outcome.
    fn continue_handshake(&mut self, stream: StreamId) -> Option<Event> {
        let slot = self.slots.get_mut(stream)?;
        let (tag, layer) = (slot.tag, slot.tls.as_mut()?);
        let Phase::Handshake { is_queued, .. } = &mut layer.phase else {
            return None;
        };
        *is_queued = false;
        match layer.session.handshake(&mut Carrier(&mut slot.io)) {
            Ok(false) => {}
            Ok(true) => layer.phase = Phase::Open,
            Err(error) => layer.phase = Phase::Failed(error),
        }
        let has_outcome = layer.status() != Status::Connecting;
        self.note_use(stream);
        has_outcome.then(|| {
            self.set_layer_deadline(stream, None);
            Event { stream, tag }
        })
    }

    fn handle_layer_deadlines(&mut self) {
        while let Some(id) = self.encryption.deadlines.first_due(self.now) {
            self.set_layer_deadline(id, None);
            let slot = &mut self.slots[id];
            let (State::Open, Some(layer)) = (&slot.state, &mut slot.tls) else {
                // The carrier is still connecting. Its own deadline is no later than this one, and
                // will fail the stream.
                self.set_layer_deadline(id, Some(self.now + BUSY));
                continue;
            };
            match layer.phase {
                // The peer has answered, and the handshake is only waiting for its turn here. So it
                // gets more time.
                Phase::Handshake {
                    timeout,
                    is_queued: true,
                } => {
                    self.set_layer_deadline(id, Some(self.now + timeout.max(BUSY)));
                }
                Phase::Handshake { timeout, .. } => {
                    layer.phase = Phase::Failed(layer.session.timeout_error(timeout));
                    self.requeue(id);
                }
                _ => self.abort(id),
            }
        }
    }

    /// Ends an encrypted stream behind its last records. Returns false if the caller is to end the carrier.
    pub(super) fn end_encrypted(&mut self, id: StreamId, end: End) -> bool {
        let Some(layer) = self.slots.get_mut(id).and_then(|slot| slot.tls.as_mut()) else {
            return false;
        };
        match (&layer.phase, end) {
            (Phase::Open, _) => layer.session.end(),
            (Phase::Ending(End::Half), End::Whole) => {}
            (Phase::Ending(End::Whole), _) | (_, End::Half) => return true,
            (_, End::Whole) => {
                self.drop_layer(id);
                return false;
            }
        }
        layer.phase = Phase::Ending(end);
        self.send_records(id);
        true
    }

    fn send_records(&mut self, id: StreamId) {
        let slot = &mut self.slots[id];
        let Some(layer) = &mut slot.tls else {
            return;
        };
        // Any error but `WouldBlock` is ignored here, since the owner's next write will meet it.
        let sent = layer.session.send(&mut Carrier(&mut slot.io));
        let is_blocked = sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        match (&layer.phase, is_blocked) {
            (Phase::Ending(End::Half), false) => {
                layer.phase = Phase::HalfClosed;
                self.shutdown_carrier(id);
            }
            (Phase::Ending(End::Whole), false) => {
                self.drop_layer(id);
                return self.close_carrier(id);
            }
            (Phase::Ending(End::Whole), true) => {
                // A peer that is blocked in a write would never read our last records.
                slot.io.discard_input();
                if layer.deadline.is_none() {
                    self.set_layer_deadline(id, Some(self.now + LINK_LINGER));
                }
            }
            _ => {}
        }
        self.note_use(id);
    }

    pub(super) fn drop_layer(&mut self, id: StreamId) {
        self.set_layer_deadline(id, None);
        self.slots[id].tls = None;
    }

    fn set_layer_deadline(&mut self, id: StreamId, deadline: Option<Instant>) {
        if let Some(layer) = &mut self.slots[id].tls {
            (self.encryption.deadlines).set(id, &mut layer.deadline, deadline);
        }
    }
}

#[cfg(feature = "tls")]
use crate::tls::open_session;

#[cfg(not(feature = "tls"))]
fn open_session(_: Option<&Address>, _: &Options) -> Result<Box<dyn Session>, Error> {
    Err(Error::Unsupported(
        "this build has no TLS. Turn on the crate's `tls` feature",
    ))
}

impl Layer {
    /// The stream's status, given that its carrier is open.
    pub(super) fn status(&self) -> Status<'_> {
        match &self.phase {
            Phase::Handshake { .. } => Status::Connecting,
            Phase::Failed(error) => Status::Failed(error),
            Phase::Open | Phase::Ending(End::Half) | Phase::HalfClosed => Status::Open,
            Phase::Ending(End::Whole) => Status::Closed,
        }
    }

    pub(super) fn read(&mut self, io: &mut Io, buffer: &mut [u8]) -> io::Result<usize> {
        self.check_open()?;
        self.session.read(&mut Carrier(io), buffer)
    }

    pub(super) fn write(&mut self, io: &mut Io, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.check_open()?;
        match self.phase {
            Phase::Open => self.session.write(&mut Carrier(io), slices),
            _ if slices.is_empty() => self.session.send(&mut Carrier(io)).map(|()| 0),
            _ => Err(ErrorKind::BrokenPipe.into()),
        }
    }

    pub(super) fn peer_expires_at(&self) -> Option<SystemTime> {
        self.session.peer_expires_at()
    }

    fn check_open(&self) -> io::Result<()> {
        match self.status() {
            Status::Open => Ok(()),
            Status::Connecting => Err(ErrorKind::WouldBlock.into()),
            Status::Failed(error) => Err(error.clone().into()),
            Status::Closed => Err(ErrorKind::NotConnected.into()),
        }
    }
}

impl Io {
    fn discard_input(&mut self) {
        match self {
            Self::Socket(socket) => drop(socket.discard_input()),
            Self::Link(_, link) => link.discard_input(),
            _ => {}
        }
    }
}

impl Read for Carrier<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer.into())
    }
}

impl Write for Carrier<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(span::sources(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
