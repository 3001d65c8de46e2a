//! The engine's streams, on a worker's reactor.

use std::io::{self, IoSlice, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdmux_engine::{ClientId, LinkId, LinkKind, NodeId, Spliced, Stream, Streams, Time};
use rdmux_protocol::session::Login;
use rdmux_transport::{
    Address, Event, HostPort, Options, Reactor, RingSize, StreamId, Usage, valkey_budgets,
};

use crate::permit::Permit;
use crate::routes::Destination;
use crate::settings::Settings;
use crate::upstream::Upstream;

/// What is known of a client from its arrival.
#[derive(Debug)]
pub(super) struct ClientInfo {
    pub(super) _permit: Permit,
    pub(super) transport: &'static str,
    pub(super) address: Option<SocketAddr>,
    pub(super) arrived_at: Instant,
}

#[derive(Debug)]
pub(super) struct ReactorStreams {
    reactor: Reactor,
    /// The engine's time starts here.
    started_at: Instant,
    settings: Arc<Settings>,
    /// Which worker this is.
    number: usize,
    destination: Destination,
    /// By the index of each id.
    clients: Vec<Option<Client>>,
    links: Vec<Option<Link>>,
}

#[derive(Debug)]
struct Client {
    id: ClientId,
    stream: StreamId,
    info: ClientInfo,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) id: LinkId,
    pub(super) stream: StreamId,
    pub(super) upstream: Arc<Upstream>,
    /// If it fails to open, the engine uses a link of another kind.
    pub(super) has_substitute: bool,
    /// The engine has been told that it opened.
    pub(super) is_open: bool,
}

/// Whose stream an event is for.
#[derive(Debug)]
pub(super) enum Owner<'a> {
    /// A client that the engine has yet to be given, since its stream is being set up.
    Handshake(usize),
    Client(ClientId),
    Link(&'a mut Link),
}

/// The low bits of a stream's tag say which table the rest is an index of.
const TAG_BITS: u32 = 2;
const HANDSHAKE: u64 = 0;
const CLIENT: u64 = 1;
const LINK: u64 = 2;

fn tag(table: u64, index: usize) -> u64 {
    (index as u64) << TAG_BITS | table
}

pub(super) fn handshake_tag(index: usize) -> u64 {
    tag(HANDSHAKE, index)
}

impl ReactorStreams {
    pub(super) fn new(
        reactor: Reactor,
        settings: Arc<Settings>,
        number: usize,
        destination: Destination,
    ) -> Self {
        Self {
            started_at: reactor.now(),
            reactor,
            settings,
            number,
            destination,
            clients: Vec::new(),
            links: Vec::new(),
        }
    }

    /// The time as of the last poll or flush.
    pub(super) fn now(&self) -> Time {
        Time::default() + (self.reactor.now() - self.started_at)
    }

    pub(super) fn reactor(&mut self) -> &mut Reactor {
        &mut self.reactor
    }

    pub(super) fn destination(&self) -> &Destination {
        &self.destination
    }

    /// Sets how new streams are opened, and where the nodes of the engine's next topology are.
    pub(super) fn reconfigure(&mut self, settings: Arc<Settings>, destination: Destination) {
        if settings.polling != self.settings.polling {
            self.reactor.set_polling(settings.polling);
        }
        self.reactor
            .close_parked(|address| destination.has(address));
        (self.settings, self.destination) = (settings, destination);
    }

    pub(super) fn upstream(&self, node: NodeId) -> Option<&Arc<Upstream>> {
        self.destination.upstream(node)
    }

    /// The options for a connection that a listener has taken in.
    pub(super) fn accept_options(&self, ring_size: Option<RingSize>) -> Options {
        self.adapt(self.settings.link.clone(), ring_size)
    }

    /// Each worker takes the next completion vector, so that their interrupts can be spread.
    fn adapt(&self, mut options: Options, ring_size: Option<RingSize>) -> Options {
        options.ring_size = ring_size.unwrap_or(options.ring_size);
        options.completion_vector = options.completion_vector.wrapping_add(self.number as u32);
        options
    }

    /// The address that a link really goes to.
    pub(super) fn address(&self, id: LinkId) -> &Address {
        let link = self.link(id);
        (self.reactor.overflow_address(link.stream)).unwrap_or(&link.upstream.address)
    }

    /// Gives a client that the engine has taken its stream, which is open.
    pub(super) fn add_client(&mut self, id: ClientId, stream: StreamId, info: ClientInfo) {
        self.reactor.set_tag(stream, tag(CLIENT, id.index()));
        self.reactor.requeue(stream);
        *place(&mut self.clients, id.index()) = Some(Client { id, stream, info });
    }

    /// Returns `None` for a stream that has been closed since the event.
    #[inline]
    pub(super) fn owner(&mut self, event: &Event) -> Option<Owner<'_>> {
        let index = (event.tag >> TAG_BITS) as usize;
        match event.tag % (1 << TAG_BITS) {
            HANDSHAKE => Some(Owner::Handshake(index)),
            CLIENT => {
                let client = self.clients[index].as_ref()?;
                (client.stream == event.stream).then_some(Owner::Client(client.id))
            }
            _ => {
                let link = self.links[index].as_mut()?;
                (link.stream == event.stream).then_some(Owner::Link(link))
            }
        }
    }

    pub(super) fn client(&self, id: ClientId) -> (StreamId, &ClientInfo) {
        let client = self.clients[id.index()].as_ref();
        let client = client.expect("the engine names only streams that it has not closed");
        (client.stream, &client.info)
    }

    #[inline]
    pub(super) fn link(&self, id: LinkId) -> &Link {
        let link = self.links[id.index()].as_ref();
        link.expect("the engine names only streams that it has not closed")
    }

    /// Returns `None` for a link that has been closed.
    pub(super) fn find_link(&self, id: LinkId) -> Option<&Link> {
        self.links
            .get(id.index())?
            .as_ref()
            .filter(|it| it.id == id)
    }

    #[inline]
    fn id(&self, stream: Stream) -> StreamId {
        match stream {
            Stream::Client(client) => self.client(client).0,
            Stream::Link(link) => self.link(link).stream,
        }
    }
}

fn place<T>(table: &mut Vec<Option<T>>, index: usize) -> &mut Option<T> {
    if table.len() <= index {
        table.resize_with(index + 1, || None);
    }
    &mut table[index]
}

impl Streams for ReactorStreams {
    fn connect(&mut self, id: LinkId, node: NodeId, kind: LinkKind, login: Option<&Login>) {
        let (settings, side_ring) = (&self.settings, Some(self.settings.sharing.side_ring_size));
        let (usage, ring_size) = match kind {
            LinkKind::MainLane | LinkKind::ExtraLane => (Usage::Shared, None),
            LinkKind::Bulk => (Usage::Shared, Some(settings.bulk_ring_size())),
            LinkKind::Side => (Usage::Side, side_ring),
            // Where links are few, a lane may inherit the checker's.
            LinkKind::Checker if valkey_budgets().iter().any(|it| it.budget.is_some()) => {
                (Usage::Control, None)
            }
            LinkKind::Checker => (Usage::Control, side_ring),
            LinkKind::Dedicated => (Usage::Dedicated, None),
        };
        let mut options = self.adapt(settings.link_options(usage), ring_size);
        options.claimant.login = login.cloned();
        let side = (settings.valkey.side.as_ref())
            .filter(|_| matches!(usage, Usage::Side | Usage::Control));
        let upstream = side.or(self.upstream(node));
        let upstream =
            Arc::clone(upstream.expect("the engine connects only to nodes of its topology"));
        let stream = (self.reactor).connect(&upstream.address, &options, tag(LINK, id.index()));
        *place(&mut self.links, id.index()) = Some(Link {
            id,
            stream,
            upstream,
            has_substitute: kind.has_substitute(),
            is_open: false,
        });
    }

    fn read(&mut self, stream: Stream, buffer: &mut [u8]) -> io::Result<usize> {
        self.reactor.stream(self.id(stream)).read(buffer)
    }

    fn write(&mut self, stream: Stream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // A link that has found no room is dialled again, and must still have all its bytes then.
        if matches!(stream, Stream::Link(id) if !self.link(id).is_open) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.reactor.stream(self.id(stream)).write_vectored(slices)
    }

    fn splice(
        &mut self,
        from: Stream,
        to: Stream,
        limit: usize,
        buffer: &mut [u8],
    ) -> io::Result<Spliced> {
        let (source, sink) = (self.id(from), self.id(to));
        let passed = self.reactor.stream(source).pass_to(sink, limit, buffer)?;
        Ok(Spliced {
            sent: passed.sent,
            kept: passed.kept,
        })
    }

    fn flush(&mut self) {
        self.reactor.flush();
    }

    fn requeue(&mut self, stream: Stream) {
        self.reactor.requeue(self.id(stream));
    }

    fn shutdown(&mut self, link: LinkId) {
        self.reactor.shutdown(self.link(link).stream);
    }

    fn close(&mut self, stream: Stream) {
        self.reactor.close(self.id(stream));
        match stream {
            Stream::Client(client) => self.clients[client.index()] = None,
            Stream::Link(link) => self.links[link.index()] = None,
        }
    }

    fn recycle(&mut self, link: LinkId) {
        self.reactor.recycle(self.link(link).stream);
        self.links[link.index()] = None;
    }

    fn elapsed(&self, since: Time) -> Duration {
        (Time::default() + self.started_at.elapsed()).since(since)
    }

    fn route(&self, link: LinkId) -> String {
        self.address(link).to_string()
    }

    fn is_overflow(&self, link: LinkId) -> bool {
        self.reactor
            .overflow_address(self.link(link).stream)
            .is_some()
    }

    fn has_rdma_room(&self, link: LinkId) -> bool {
        self.reactor.has_rdma_room(self.link(link).stream)
    }

    fn is_misplaced(&self, link: LinkId) -> bool {
        self.reactor.is_misplaced(self.link(link).stream)
    }

    fn must_drain(&self, link: LinkId) -> bool {
        self.reactor.must_drain(self.link(link).stream)
    }

    fn announced_address(&self, client: ClientId) -> Option<(String, u16)> {
        let local = || {
            let at = self.reactor.local_address(self.client(client).0)?;
            Some(HostPort::from(SocketAddr::new(
                at.ip().to_canonical(),
                at.port(),
            )))
        };
        let HostPort { host, port } = self.settings.announce.clone().or_else(local)?;
        Some((host, port))
    }
}
