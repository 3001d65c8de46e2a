//! What carries a ring.
//!
//! A fabric connects, registers memory, posts SEND and WRITE_WITH_IMM, and reports completions.
//! It makes no decision of the ring's. To add one, implement [`Fabric`], and give it a [`Kind`] and
//! a line in each method of [`Fabrics`].
//!
//! A peer can announce any length and rewrite ring bytes at any time. Lengths are checked by the ring. No reference is
//! formed to memory that a peer can write: bytes are copied out, and the copy is used. Shared memory must be sealed
//! against shrinking, or a peer could make us fault.

mod blocking_pool;
mod shape;
pub(crate) mod shm;
pub(crate) mod urma;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mio::event::Event as Ready;
use mio::{Registry, Token};
use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::{Config, Role, Work};

use crate::memory::Region;
use crate::valkey::Claim;
use crate::{Address, Error, Options, StreamId, socket};

#[cfg(not(feature = "verbs"))]
pub(crate) const NO_VERBS: Error =
    Error::Unsupported("this build has no RDMA support. Build it with the `verbs` feature");

/// After this many empty polls a link goes back to being woken through a descriptor, so that a turn's cost
/// follows the number of busy links. Verbs has no need of it, since its links share their queues.
pub(crate) const IDLE_POLLS: u32 = 256;

/// The operations on connections that exist. Each appends what it learns to `events`.
pub(crate) trait Fabric {
    /// Posts work requests in order.
    fn post(&mut self, id: StreamId, work: &[Work], events: &mut Events);

    /// Serves a descriptor that the fabric registered under one of its kind's tokens.
    fn handle_ready(&mut self, ready: &Ready, registry: &Registry, events: &mut Events);

    /// Collects some completions, with no system call.
    fn poll(&mut self, events: &mut Events);

    /// Asks to be woken by the next completion, then polls once more. If that adds no event, the
    /// thread may sleep.
    fn arm(&mut self, events: &mut Events);

    /// Disconnects and frees a connection, if it is still there. No further event names it.
    fn remove(&mut self, id: StreamId);

    /// The number by which the device's own tools and packet captures know a connection.
    fn queue_number(&mut self, _: StreamId) -> Option<u32> {
        None
    }

    /// Whether the fabric has finished with every connection that was removed, so that it can be
    /// dropped.
    fn is_settled(&self) -> bool {
        true
    }
}

pub(crate) type Events = Vec<(StreamId, Event)>;

/// An event of one connection. `Established` comes before any completion, and `Ended` after the
/// last.
#[derive(Debug)]
pub(crate) enum Event {
    Established(Box<Memory>),
    /// A SEND arrived. The length is the peer's claim.
    Control([u8; MESSAGE_SIZE], u32),
    /// A WRITE_WITH_IMM arrived, with this immediate.
    Immediate(u32),
    /// A signalled work request of ours completed.
    Completed(u16),
    /// The peer disconnected, or the connection failed.
    Ended(Result<(), Error>),
}

/// The two rings of an established connection, and what its queues allow.
#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) send: Region,
    pub(crate) receive: Region,
    pub(crate) config: Config,
}

/// A connection that a listener has taken in.
#[derive(Debug)]
pub(crate) enum Request {
    Shm(OwnedFd),
    Urma(OwnedFd),
    #[cfg(feature = "verbs")]
    Verbs(verbs::Request),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Shm = 1,
    #[cfg(feature = "verbs")]
    Verbs = 2,
    Urma = 3,
}

/// A token's low bits say whose descriptor it is: zero for the reactor's own, or a [`Kind`].
pub(crate) const TOKEN_BITS: u32 = 2;

/// The rest of a token: which of its owner's descriptors it is.
pub(crate) fn key(token: Token) -> usize {
    token.0 >> TOKEN_BITS
}

impl Kind {
    pub(crate) const ALL: &[Self] = &[
        Self::Shm,
        #[cfg(feature = "verbs")]
        Self::Verbs,
        Self::Urma,
    ];

    fn token(self, key: usize) -> Token {
        Token(key << TOKEN_BITS | self as usize)
    }

    pub(crate) fn of(token: Token) -> Option<Self> {
        let bits = token.0 % (1 << TOKEN_BITS);
        Self::ALL
            .iter()
            .copied()
            .find(|&kind| kind as usize == bits)
    }
}

/// One thread's fabrics. One that is not in use holds nothing.
#[derive(Debug, Default)]
pub(crate) struct Fabrics {
    shm: shm::Shm,
    #[cfg(feature = "verbs")]
    verbs: verbs::Verbs,
    urma: urma::Urma,
}

impl Fabrics {
    /// Connects to the server of a claim, which is the only way to open an RDMA link.
    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub(crate) fn connect_rdma(
        &mut self,
        id: StreamId,
        claim: Arc<Claim>,
        options: &Options,
        registry: &Registry,
    ) -> Result<Kind, Error> {
        #[cfg(feature = "verbs")]
        return (self.verbs.connect(id, claim, options, registry)).map(|()| Kind::Verbs);
        #[cfg(not(feature = "verbs"))]
        Err(NO_VERBS)
    }

    /// `resolved` is one of the host's addresses, if `address` has a host.
    pub(crate) fn connect(
        &mut self,
        id: StreamId,
        address: &Address,
        resolved: Option<SocketAddr>,
        options: &Options,
        registry: &Registry,
    ) -> Result<Kind, Error> {
        match (address, resolved) {
            (Address::Shm(path), _) => {
                (self.shm.connect(id, path, options, registry)).map(|()| Kind::Shm)
            }
            (Address::Urma(_), Some(target)) => {
                // A missing library or device is reported first, since that is more use to know
                // than whether the server is there.
                urma::urma_devices()?;
                (self.urma.start(
                    id,
                    Role::Client,
                    socket::connect_tcp(target)?,
                    options,
                    registry,
                ))
                .map(|()| Kind::Urma)
            }
            _ => Err(Error::Unsupported("no fabric has that address")),
        }
    }

    pub(crate) fn accept(
        &mut self,
        id: StreamId,
        request: Request,
        options: &Options,
        registry: &Registry,
    ) -> Result<Kind, Error> {
        match request {
            Request::Urma(fd) => {
                (self.urma.start(id, Role::Server, fd, options, registry)).map(|()| Kind::Urma)
            }
            Request::Shm(fd) => (self.shm.accept(id, fd, options, registry)).map(|()| Kind::Shm),
            #[cfg(feature = "verbs")]
            Request::Verbs(request) => {
                (self.verbs.accept(id, request, options, registry)).map(|()| Kind::Verbs)
            }
        }
    }

    pub(crate) fn are_settled(&self) -> bool {
        #[cfg(feature = "verbs")]
        if !self.verbs.is_settled() {
            return false;
        }
        self.shm.is_settled()
    }

    pub(crate) fn get(&mut self, kind: Kind) -> &mut dyn Fabric {
        match kind {
            Kind::Shm => &mut self.shm,
            Kind::Urma => &mut self.urma,
            #[cfg(feature = "verbs")]
            Kind::Verbs => &mut self.verbs,
        }
    }
}

/// A fabric's connections, each at the index of its stream.
#[derive(Debug)]
struct Table<T>(Vec<Option<Box<T>>>);

impl<T> Table<T> {
    fn insert(&mut self, id: StreamId, value: T) {
        if self.0.len() <= id.index() {
            self.0.resize_with(id.index() + 1, || None);
        }
        self.0[id.index()] = Some(Box::new(value));
    }

    fn get(&mut self, index: usize) -> Option<&mut T> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(|value| &mut **value)
    }

    fn remove(&mut self, index: usize) -> Option<Box<T>> {
        self.0.get_mut(index)?.take()
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
