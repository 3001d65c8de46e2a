//! Looking at streams without using them.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use rdmux_protocol::ring::Counters;

use super::{Io, Reactor, State, StreamId};

/// What a reactor's links have done, in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Work requests posted to send queues.
    pub work_requests: u64,
    /// Completions taken, of sends and of receives.
    pub completions: u64,
    /// How long links had bytes to send and no window. A wait is added when it is next looked at.
    pub grant_wait: Duration,
}

/// Where a link's ring stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkState {
    /// The number of its queue pair, if a device carries it.
    pub queue_pair: Option<u32>,
    /// The four stream positions.
    pub counters: Counters,
    /// What is left of the peer's current window, in bytes.
    pub window: u32,
}

impl Reactor {
    /// What its links have done.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Where a stream's ring stands. A socket has none, nor has a link that is still being set up.
    pub fn inspect(&mut self, id: StreamId) -> Option<LinkState> {
        let slot = self.slots.get(id)?;
        let Io::Link(kind, link) = &slot.io else {
            return None;
        };
        Some(LinkState {
            queue_pair: self.fabrics.get(*kind).queue_number(id),
            counters: link.ring.counters(),
            window: link.ring.window().map_or(0, |window| window.length),
        })
    }

    /// Whether the peer has ended its half of a stream, even if bytes are still unread.
    pub fn peer_has_ended(&self, id: StreamId) -> bool {
        match self.slots.get(id).map(|slot| &slot.io) {
            Some(Io::Link(_, link)) => link.ring.peer_has_ended() || link.end.is_some(),
            io => io.and_then(Io::socket).is_some_and(|it| it.has_hung_up()),
        }
    }

    /// Whether a stream's peer is a program under `rdmux run` that uses shared memory.
    pub fn is_upgraded(&self, id: StreamId) -> bool {
        let io = self.slots.get(id).map(|slot| &slot.io);
        matches!(io, Some(Io::Upgraded(it)) if !it.stream.is_ended())
    }

    /// When the certificate of an encrypted stream's peer expires.
    pub fn peer_expires_at(&self, id: StreamId) -> Option<SystemTime> {
        self.slots.get(id)?.tls.as_ref()?.peer_expires_at()
    }

    /// The address that a TCP stream has at this end.
    pub fn local_address(&self, id: StreamId) -> Option<SocketAddr> {
        self.slots.get(id)?.io.socket()?.local_address()
    }

    /// Whether every stream is closed or parked and its peer has all its bytes, so that exiting loses nothing.
    /// Unlike [`is_empty`](Self::is_empty) it does not wait for peers to close too, and no event
    /// says when it comes to hold.
    pub fn has_delivered(&self) -> bool {
        let is_delivered = |state: &State, io: &Io| match (state, io) {
            (State::Closing(_), Io::Socket(socket)) => socket.has_delivered(),
            (State::Parked, Io::Link(_, link)) => link.exchange_outcome().is_some(),
            _ => false,
        };
        self.fabrics.are_settled()
            && (self.slots.iter()).all(|slot| is_delivered(&slot.state, &slot.io))
    }
}
