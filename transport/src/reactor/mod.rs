//! One thread's streams.
//!
//! A *link* is a stream that a ring carries over a fabric, and not a socket. A stream's *owner* is
//! the code that opened or accepted it.
//!
//! `slots`, `deadlines`, `upgrades`, `resolver` and `spin` each keep some of the reactor's state.
//! `dial`, `admission`, `parking`, `links`, `encryption` and `wait` move streams from one state to the next, which involves
//! most of that state, so they add methods to [`Reactor`].

mod admission;
mod deadlines;
mod dial;
mod encryption;
mod inspect;
mod links;
mod parking;
mod resolver;
mod slots;
mod spin;
mod stream;
mod upgrades;
mod wait;

use std::time::{Duration, Instant};
use std::{fmt, io};

use mio::Token;
use rdmux_channel::Offer;
use rdmux_protocol::ring::Work;

use crate::Error;
use crate::fabric::{self, Fabrics};
use crate::link::Link;
use crate::socket::Socket;
use crate::splice::Pipe;
use deadlines::Deadlines;
use dial::Dial;
#[cfg(feature = "tls")]
pub(crate) use encryption::{Carrier, Session};
pub use inspect::{LinkState, Statistics};
use resolver::Resolver;
use slots::{Slot, Slots};
pub use spin::Polling;
pub use stream::Stream;
pub use wait::Waker;

/// How long a closed socket waits for the peer's close, so that ours does not become a reset. A
/// closed link whose peer has never granted a window waits as long for one.
const SOCKET_LINGER: Duration = Duration::from_secs(5);

/// How long a closed link waits for a peer that takes none of its last bytes.
const LINK_LINGER: Duration = Duration::from_secs(60);

/// Owns a thread's streams, and waits on them all.
///
/// Readiness is edge-triggered. [`poll`](Self::poll) names a stream when something about it may
/// have changed, and not again until a read or a write has returned `WouldBlock` and the stream can
/// go on. Every stream must be [`close`](Self::close)d, even one that has failed.
#[derive(Debug)]
pub struct Reactor {
    slots: Slots,
    /// Links that may have work to post.
    dirty: Vec<StreamId>,
    /// RDMA streams that are being opened.
    admitting: Vec<StreamId>,
    parked: Vec<StreamId>,
    timers: Deadlines,
    now: Instant,
    fabrics: Fabrics,
    fabric_events: fabric::Events,
    work: Vec<Work>,
    statistics: Statistics,
    /// Opened for the first splice.
    pipe: Option<Pipe>,
    upgrades: upgrades::Upgrades,
    encryption: encryption::Schedule,
    resolver: Resolver,
    waiter: wait::Waiter,
}

/// Names a stream of one [`Reactor`]. It is never mistaken for a later stream, unless that has taken
/// over its link by [`Reactor::recycle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId {
    index: u32,
    generation: u32,
}

/// A stream that is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The stream.
    pub stream: StreamId,
    /// The number that its owner gave it.
    pub tag: u64,
}

/// How a stream's opening has gone. What happens to it later shows in its reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status<'a> {
    /// Reads and writes return `WouldBlock`.
    Connecting,
    /// It opened.
    Open,
    /// It never opened, so the peer has received nothing.
    Failed(&'a Error),
    /// Its owner has closed it.
    Closed,
}

#[derive(Debug)]
enum Io {
    None,
    Socket(Socket),
    Upgraded(Box<upgrades::Listed>),
    /// A fabric is setting the connection up.
    Handshake(fabric::Kind),
    Link(fabric::Kind, Box<Link>),
    /// The socket was open, and was dropped because the peer's host stopped answering.
    Lost(Box<Error>),
}

impl Io {
    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Upgraded(listed) => Some(&listed.stream.socket),
            _ => None,
        }
    }
}

#[derive(Debug)]
enum State {
    Connecting(Box<Dial>),
    Open,
    Failed(Box<Error>),
    /// Closed by its owner, and freed when the peer has everything, or at this time.
    Closing(Instant),
    /// It has no owner, and its link is kept for the next.
    Parked,
}

impl Reactor {
    /// Makes a reactor. It opens no RDMA device until a stream needs one.
    pub fn new() -> io::Result<Self> {
        let waiter = wait::Waiter::new()?;
        Ok(Self {
            slots: Slots::default(),
            dirty: Vec::new(),
            admitting: Vec::new(),
            parked: Vec::new(),
            timers: Deadlines::default(),
            now: Instant::now(),
            fabrics: Fabrics::default(),
            fabric_events: Vec::new(),
            work: Vec::new(),
            statistics: Statistics::default(),
            pipe: None,
            upgrades: Default::default(),
            encryption: Default::default(),
            resolver: Resolver::new(waiter.waker.clone()),
            waiter,
        })
    }

    /// Reads and writes a stream.
    pub fn stream(&mut self, id: StreamId) -> Stream<'_> {
        Stream::new(self, id)
    }

    /// How a stream's opening has gone.
    pub fn status(&self, id: StreamId) -> Status<'_> {
        match self.slots.get(id).map(|slot| (&slot.state, &slot.tls)) {
            Some((State::Connecting(_), _)) => Status::Connecting,
            Some((State::Open, None)) => Status::Open,
            Some((State::Open, Some(layer))) => layer.status(),
            Some((State::Failed(error), _)) => Status::Failed(error),
            Some((State::Closing(_) | State::Parked, _)) | None => Status::Closed,
        }
    }

    /// Changes the number that a stream's events carry.
    pub fn set_tag(&mut self, id: StreamId, tag: u64) {
        if let Some(slot) = self.slots.get_mut(id) {
            slot.tag = tag;
        }
    }

    /// Reports a stream in the next poll, which then does not wait. It is for an owner that stops
    /// before `WouldBlock`, to give other streams their turn.
    pub fn requeue(&mut self, id: StreamId) {
        self.slots.mark_ready(id);
    }

    /// Whether the peer is a server that spins while it has output and no window, as Valkey does.
    /// Such a stream should be read promptly, whether or not its bytes can be passed on.
    pub fn must_drain(&self, id: StreamId) -> bool {
        matches!(self.slots.get(id), Some(Slot { io: Io::Link(_, link), .. }) if link.must_drain())
    }

    /// Upgrades the accepted socket that an offer is for, if it is one of this reactor's.
    pub fn take_offer(&mut self, offer: &Offer) {
        upgrades::take_offer(&mut self.slots, offer);
    }

    /// Ends our half of an open stream, after what has been written.
    ///
    /// Valkey's protocol has no half-close. Such a peer is given time to read and reply, and then
    /// the other half ends too.
    pub fn shutdown(&mut self, id: StreamId) {
        if !self.end_encrypted(id, encryption::End::Half) {
            self.shutdown_carrier(id);
        }
    }

    fn shutdown_carrier(&mut self, id: StreamId) {
        match self.slots.get_mut(id).map(|slot| &mut slot.io) {
            Some(Io::Socket(socket)) => socket.shutdown(),
            Some(Io::Upgraded(_)) => upgrades::shutdown(&mut self.slots[id]),
            Some(Io::Link(_, link)) => {
                link.ring.shutdown();
                self.mark_dirty(id);
            }
            _ => {}
        }
    }

    /// Closes a stream. Later polls deliver what was written to it, and discard what arrives.
    pub fn close(&mut self, id: StreamId) {
        if !self.end_encrypted(id, encryption::End::Whole) {
            self.close_carrier(id);
        }
    }

    fn close_carrier(&mut self, id: StreamId) {
        let now = Instant::now();
        let Some(slot) = self.slots.get_mut(id) else {
            return;
        };
        if matches!(slot.state, State::Connecting(_) | State::Failed(_)) && slot.is_awaiting_reuse()
        {
            return self.park_link(id);
        }
        upgrades::end(slot);
        let linger = match (&slot.state, &mut slot.io) {
            (State::Closing(_) | State::Parked, _) => return,
            (State::Open, Io::Socket(socket)) => (!socket.discard_input()).then_some(SOCKET_LINGER),
            (State::Open, Io::Upgraded(_)) => Some(LINK_LINGER),
            (State::Open, Io::Link(_, link)) if link.end.is_none() => {
                match link.ring.peer_has_granted() {
                    true => Some(LINK_LINGER),
                    false => Some(SOCKET_LINGER),
                }
            }
            _ => None,
        };
        let Some(linger) = linger else {
            return self.abort(id);
        };
        slot.state = State::Closing(now + linger);
        self.set_timer(id, Some(now + linger));
        self.shutdown_carrier(id);
    }

    /// Frees a stream at once. What was written to it may be lost.
    pub fn abort(&mut self, id: StreamId) {
        if self.slots.get(id).is_some() {
            self.set_timer(id, None);
            self.drop_layer(id);
            self.drop_io(id);
            self.slots.remove(id);
            self.parked.retain(|&it| it != id);
        }
    }

    /// Whether every stream has been freed, so that dropping the reactor loses nothing.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.fabrics.are_settled()
    }

    /// The time as of the last poll or flush.
    pub fn now(&self) -> Instant {
        self.now
    }

    fn drop_io(&mut self, id: StreamId) {
        self.end_tenancy(id);
        let io = std::mem::replace(&mut self.slots[id].io, Io::None);
        if let Io::Handshake(kind) | Io::Link(kind, _) = io {
            self.fabrics.get(kind).remove(id);
            // A new attempt keeps the stream's id, and must not receive this attempt's events.
            self.fabric_events.retain(|(owner, _)| *owner != id);
        }
    }

    /// Call after a read or a write. A link may then have a grant or data to post, and an upgraded
    /// stream is worth polling.
    #[inline]
    fn note_use(&mut self, id: StreamId) {
        match &mut self.slots[id].io {
            Io::Link(..) => self.mark_dirty(id),
            Io::Upgraded(listed) => self.upgrades.note_use(id, listed, self.now),
            _ => {}
        }
    }

    fn mark_dirty(&mut self, id: StreamId) {
        if !std::mem::replace(&mut self.slots[id].is_dirty, true) {
            self.dirty.push(id);
        }
    }

    fn set_timer(&mut self, id: StreamId, deadline: Option<Instant>) {
        self.timers.set(id, &mut self.slots[id].timer, deadline);
    }
}

#[cfg(test)]
impl Reactor {
    /// Posts a work request that the ring knows nothing of, as a faulty peer would.
    pub(crate) fn post_raw(&mut self, id: StreamId, operation: rdmux_protocol::ring::Operation) {
        let Io::Link(kind, _) = self.slots[id].io else {
            panic!("not a link");
        };
        let work = Work {
            id: u16::MAX,
            signalled: false,
            operation,
        };
        (self.fabrics.get(kind)).post(id, &[work], &mut self.fabric_events);
    }

    /// Has later writes go straight to the carrier.
    #[cfg(feature = "tls")]
    pub(crate) fn strip_tls(&mut self, id: StreamId) {
        self.drop_layer(id);
    }

    pub(crate) fn ring(&self, id: StreamId) -> &rdmux_protocol::ring::Ring {
        match &self.slots[id].io {
            Io::Link(_, link) => &link.ring,
            _ => panic!("not a link"),
        }
    }
}

/// A number that no other stream of its reactor has.
impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.generation.fmt(f)
    }
}

impl StreamId {
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }

    /// The token of the stream's socket.
    fn token(self) -> Token {
        Token(self.index() << fabric::TOKEN_BITS)
    }
}
