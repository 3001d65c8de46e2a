//! The trait through which all of the engine's I/O goes, and what else the engine asks of its driver.

use std::io::{self, IoSlice};
use std::time::Duration;

use rdmux_protocol::session::Login;

use super::{ClientId, LinkId, NodeId, Time};

/// One of the engine's byte streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    /// A client's connection.
    Client(ClientId),
    /// A connection to a server.
    Link(LinkId),
}

/// What a link is opened for, from which the driver chooses its route and the size of its rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// It carries many clients' ordinary requests.
    MainLane,
    /// It keeps scripts off a main lane, which serves if this one fails to open.
    ExtraLane,
    /// It carries large values or deep pipelines. Another kind serves if this one fails to open.
    Bulk,
    /// It is for one client at a time.
    Side,
    /// Logins are checked on it.
    Checker,
    /// It is a client's own in [`Mode::Dedicated`](crate::Mode::Dedicated).
    Dedicated,
}

impl LinkKind {
    /// Whether another kind serves if one of this kind fails to open.
    pub fn has_substitute(self) -> bool {
        matches!(self, Self::ExtraLane | Self::Bulk)
    }
}

/// Why a link did not open. A text is the cause and the cure, such as `cannot connect to ADDRESS: …`.
#[derive(Clone, Debug)]
pub enum OpenFailure {
    /// The server could not be reached.
    Unreachable(String),
    /// This process ran short of descriptors or of locked memory.
    Shortage(String),
    /// Valkey has no room for another RDMA link, and no TCP port can stand in.
    NoRoom(String),
    /// Valkey's RDMA links cannot be counted, since it has given this error to the link's login, or
    /// for want of one.
    Login(String),
}

/// Where the bytes of a [`Streams::splice`] went.
#[derive(Clone, Copy, Debug)]
pub struct Spliced {
    /// How many the other stream took.
    pub sent: usize,
    /// How many, after those, are at the start of the buffer.
    pub kept: usize,
}

/// Non-blocking, edge-triggered byte streams.
///
/// After a read or a write has returned `WouldBlock`, the driver must call
/// [`Engine::handle_ready`](crate::Engine::handle_ready) when the stream can go on.
pub trait Streams {
    /// Starts to open a link. The driver reports the outcome to
    /// [`Engine::handle_open`](crate::Engine::handle_open). Until then, reads and writes would block.
    ///
    /// `login` is the one that will be sent on it, if that is known.
    fn connect(&mut self, link: LinkId, node: NodeId, kind: LinkKind, login: Option<&Login>);

    /// As [`io::Read::read`].
    fn read(&mut self, stream: Stream, buffer: &mut [u8]) -> io::Result<usize>;

    /// As [`io::Write::write_vectored`]. A link that has not been reported open would block, even if it has failed.
    fn write(&mut self, stream: Stream, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Reads a stream, but first offers another up to `limit` of the bytes, without copying them. That one may
    /// hold the last of those back until it is next written to.
    fn splice(
        &mut self,
        from: Stream,
        to: Stream,
        limit: usize,
        buffer: &mut [u8],
    ) -> io::Result<Spliced>;

    /// Sends what has been written, on transports that gather writes.
    fn flush(&mut self);

    /// Has a stream reported as ready in the next turn, although it has not returned `WouldBlock`.
    fn requeue(&mut self, stream: Stream);

    /// Ends our half of a link, after what has been written.
    fn shutdown(&mut self, link: LinkId);

    /// Gives a stream up. What has been written to it is still delivered.
    fn close(&mut self, stream: Stream);

    /// Gives a link up that `RESET` would make as good as new, so that the driver may keep it for a later
    /// [`connect`](Self::connect). It has been given only whole requests, and none of them is blocking.
    fn recycle(&mut self, link: LinkId);

    /// How long ago this time was, by the clock as it is now, and not as it was when the turn began.
    fn elapsed(&self, since: Time) -> Duration;

    /// The address that an open link goes to, which may be another than its node's.
    fn route(&self, link: LinkId) -> String;

    /// Whether a link goes to Valkey's RDMA port. Valkey uses a whole core while it waits to send there, and
    /// such connections are scarce.
    fn must_drain(&self, link: LinkId) -> bool;

    /// Whether an open link goes by TCP, in place of Valkey's RDMA port.
    fn is_overflow(&self, link: LinkId) -> bool;

    /// Whether a new link like this one, which has overflowed, would now go by RDMA.
    fn has_rdma_room(&self, link: LinkId) -> bool;

    /// Whether a link goes by RDMA, and Valkey's budget would be better served if it were recycled and went by TCP.
    fn is_misplaced(&self, link: LinkId) -> bool;

    /// The host and port at which a cluster-aware client is told that the proxy is.
    fn announced_address(&self, client: ClientId) -> Option<(String, u16)>;
}

/// Something that the driver should know or do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Something went wrong with a node, or with a link to it. The message is for `rdmux status`.
    Trouble(NodeId, String),
    /// A node of a cluster cannot be used.
    NodeFailed(NodeId),
    /// The cluster may have changed, and should be asked soon.
    RefreshTopology,
    /// Much memory has been freed, and can go back to the system.
    TrimHeap,
}
