//! The trait through which all of the engine's I/O goes.

use std::io::{self, IoSlice};

use crate::{ClientId, LinkId, NodeId};

/// One of the engine's byte streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    /// A client's connection.
    Client(ClientId),
    /// A connection to a server.
    Link(LinkId),
}

/// What a link is opened for, from which the driver chooses the size of its rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// It carries many clients' ordinary requests.
    MainLane,
    /// It keeps scripts off a main lane, which serves if this one fails to open.
    ExtraLane,
    /// It carries large values or deep pipelines. Another kind serves if this one fails to open.
    Bulk,
    /// It is for one client at a time, or for checking logins.
    Side,
    /// It is a client's own in [`Mode::Dedicated`](crate::Mode::Dedicated).
    Dedicated,
}

/// Why a link did not open.
#[derive(Clone, Debug)]
pub struct OpenFailure {
    /// The cause and the cure, such as `cannot connect to ADDRESS: …`.
    pub reason: String,
    /// This process ran short of descriptors or of locked memory. Otherwise the server could not be
    /// reached.
    pub is_shortage: bool,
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
    /// With a `tcp_port`, it goes by TCP to that port of the node's host.
    fn connect(&mut self, link: LinkId, node: NodeId, kind: LinkKind, tcp_port: Option<u16>);

    /// As [`io::Read::read`].
    fn read(&mut self, stream: Stream, buffer: &mut [u8]) -> io::Result<usize>;

    /// As [`io::Write::write_vectored`].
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

    /// Whether a link goes to Valkey's RDMA port. Valkey uses a whole core while it waits to send there, and
    /// such connections are scarce.
    fn must_drain(&self, link: LinkId) -> bool;

    /// The host and port at which a cluster-aware client is told that the proxy is.
    fn announced_address(&self, client: ClientId) -> Option<(String, u16)>;
}
