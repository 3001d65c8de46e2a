//! The engine's streams, in memory: short reads, short writes, and events only where they are promised.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{ClientId, LinkId, LinkKind, NodeId, Spliced, Stream, Streams, Time};
use rdmux_protocol::session::Login;

use crate::trace::{event, show};
use crate::valkey::{Ports, Route};

/// No turn flushes this often unless it is going round in circles.
const MAX_FLUSHES: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Network {
    rng: Rng,
    capacity: usize,
    ports: Option<Ports>,
    /// A stream stays here until both of its ends have done with it.
    wires: BTreeMap<Stream, Wire>,
    /// The links that the engine has asked for, and that have yet to open or fail.
    dialled: Vec<Dial>,
    /// What each link was dialled at.
    routes: BTreeMap<LinkId, NodeId>,
    flushes: usize,
}

/// A link that the engine has asked for.
#[derive(Debug)]
pub(crate) struct Dial {
    pub(crate) link: LinkId,
    pub(crate) node: usize,
    pub(crate) route: Route,
    pub(crate) login: Option<Login>,
}

/// One connection. The far end is a client or a server.
#[derive(Debug, Default)]
pub(crate) struct Wire {
    is_connecting: bool,
    /// The engine has closed it as one that `RESET` would make as good as new.
    is_recycled: bool,
    inbound: VecDeque<u8>,
    outbound: VecDeque<u8>,
    /// The far end has ended its half. The engine sees that after the last of `inbound`.
    has_far_ended: bool,
    /// The far end reads no more, so the engine's writes fail.
    is_far_gone: bool,
    is_reset: bool,
    is_shut: bool,
    is_closed: bool,
    /// The engine has been told `WouldBlock`, and is owed an event.
    awaits_input: bool,
    awaits_room: bool,
    is_ready: bool,
    /// The last bytes that were spliced, which wait for the next write.
    corked: Vec<u8>,
}

impl Network {
    pub(crate) fn new(rng: Rng, capacity: usize, ports: Option<Ports>) -> Self {
        Self {
            rng,
            capacity,
            ports,
            wires: BTreeMap::new(),
            dialled: Vec::new(),
            routes: BTreeMap::new(),
            flushes: 0,
        }
    }

    pub(crate) fn add_client(&mut self, client: ClientId) {
        self.wires.insert(
            Stream::Client(client),
            Wire {
                is_ready: true,
                ..Wire::default()
            },
        );
    }

    pub(crate) fn wire(&mut self, stream: Stream) -> &mut Wire {
        self.wires.get_mut(&stream).expect("the stream exists")
    }

    pub(crate) fn remove(&mut self, stream: Stream) {
        self.wires.remove(&stream);
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn ports(&mut self) -> Option<&mut Ports> {
        self.ports.as_mut()
    }

    pub(crate) fn node_of(&self, link: LinkId) -> NodeId {
        self.routes[&link]
    }

    pub(crate) fn has_dialled(&self) -> bool {
        !self.dialled.is_empty()
    }

    pub(crate) fn take_dialled(&mut self) -> Vec<Dial> {
        std::mem::take(&mut self.dialled)
    }

    /// The streams that are owed an event, as at the start of a turn.
    pub(crate) fn take_ready(&mut self) -> Vec<Stream> {
        self.flushes = 0;
        let ready = self.wires.iter_mut().filter_map(|(&stream, wire)| {
            (std::mem::take(&mut wire.is_ready) && !wire.is_closed).then_some(stream)
        });
        ready.collect()
    }

    pub(crate) fn has_ready(&self) -> bool {
        self.wires
            .values()
            .any(|wire| wire.is_ready && !wire.is_closed)
    }

    pub(crate) fn is_open(&self, link: LinkId) -> bool {
        (self.wires.get(&Stream::Link(link))).is_some_and(|it| !it.is_closed)
    }

    /// The streams that the engine has yet to close.
    pub(crate) fn open_streams(&self) -> BTreeSet<Stream> {
        let open = self.wires.iter().filter(|(_, wire)| !wire.is_closed);
        open.map(|(&stream, _)| stream).collect()
    }

    fn own(&mut self, stream: Stream) -> &mut Wire {
        let wire = self.wires.get_mut(&stream).filter(|wire| !wire.is_closed);
        wire.unwrap_or_else(|| panic!("the engine used {stream:?} after closing it"))
    }

    /// How much of `most` one call moves.
    fn portion(&mut self, most: usize) -> usize {
        if most > 1 && self.rng.u8(..4) == 0 {
            self.rng.usize(1..most)
        } else {
            most
        }
    }
}

impl Wire {
    pub(crate) fn open(&mut self) {
        self.is_connecting = false;
    }

    /// Takes as many of the far end's bytes as fit, and returns how many that is.
    pub(crate) fn send(&mut self, bytes: &[u8], capacity: usize) -> usize {
        if self.is_closed {
            return bytes.len();
        }
        let count = bytes.len().min(capacity.saturating_sub(self.inbound.len()));
        self.inbound.extend(&bytes[..count]);
        self.is_ready |= count > 0 && std::mem::take(&mut self.awaits_input);
        count
    }

    /// Gives the far end up to `most` of what the engine has written.
    pub(crate) fn receive(&mut self, most: usize) -> Vec<u8> {
        let count = most.min(self.outbound.len());
        self.is_ready |= count > 0 && std::mem::take(&mut self.awaits_room);
        self.outbound.drain(..count).collect()
    }

    /// Whether the far end has had all that the engine will ever write.
    pub(crate) fn is_at_end(&self) -> bool {
        (self.is_shut || self.is_closed) && self.outbound.is_empty()
    }

    pub(crate) fn is_recycled(&self) -> bool {
        self.is_recycled
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.outbound.is_empty()
    }

    /// Ends the far end's half, behind what it has sent.
    pub(crate) fn end(&mut self) {
        (self.has_far_ended, self.is_ready) = (true, true);
    }

    /// Has the far end read no more.
    pub(crate) fn stop_reading(&mut self) {
        (self.is_far_gone, self.is_ready) = (true, true);
        self.outbound.clear();
    }

    /// Breaks it, and loses what is on the way.
    pub(crate) fn reset(&mut self) {
        self.stop_reading();
        self.end();
        self.inbound.clear();
        self.is_reset = true;
    }
}

impl Streams for Network {
    fn connect(&mut self, link: LinkId, node: NodeId, kind: LinkKind, login: Option<&Login>) {
        self.routes.insert(link, node);
        let (node, login) = (node.index(), login.cloned());
        let route = (self.ports.as_mut()).map_or(Route::Socket, |it| it.connect(link, node, kind));
        event!(
            "engine dials link {} to node {node} as {kind:?}: {route:?}",
            link.index()
        );
        let wire = Wire {
            is_connecting: true,
            ..Wire::default()
        };
        self.wires.insert(Stream::Link(link), wire);
        self.dialled.push(Dial {
            link,
            node,
            route,
            login,
        });
    }

    fn read(&mut self, stream: Stream, buffer: &mut [u8]) -> io::Result<usize> {
        let available = self.own(stream).inbound.len();
        let (count, wire) = (self.portion(available.min(buffer.len())), self.own(stream));
        if wire.is_reset {
            return Err(ErrorKind::ConnectionReset.into());
        } else if available == 0 && !wire.has_far_ended {
            wire.awaits_input = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        buffer
            .iter_mut()
            .zip(wire.inbound.drain(..count))
            .for_each(|(place, byte)| *place = byte);
        event!(
            "engine reads {}: {}",
            name(stream),
            if count == 0 {
                "END".into()
            } else {
                show(&buffer[..count])
            }
        );
        Ok(count)
    }

    fn write(&mut self, stream: Stream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let room = self
            .capacity
            .saturating_sub(self.own(stream).outbound.len());
        let size: usize = slices.iter().map(|slice| slice.len()).sum();
        let (count, wire) = (self.portion(size.min(room)), self.own(stream));
        if wire.is_far_gone || wire.is_shut {
            return Err(ErrorKind::BrokenPipe.into());
        } else if count == 0 || wire.is_connecting {
            wire.awaits_room = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        wire.outbound.extend(wire.corked.drain(..));
        let bytes = || {
            slices
                .iter()
                .flat_map(|slice| slice.iter().copied())
                .take(count)
        };
        event!(
            "engine writes {}: {}",
            name(stream),
            show(&bytes().collect::<Vec<_>>())
        );
        wire.outbound.extend(bytes());
        Ok(count)
    }

    fn splice(
        &mut self,
        from: Stream,
        to: Stream,
        limit: usize,
        buffer: &mut [u8],
    ) -> io::Result<Spliced> {
        let count = self.read(from, &mut buffer[..limit])?;
        let room = self.capacity.saturating_sub(self.own(to).outbound.len());
        let (sent, sink) = (self.portion(count.min(room)), self.own(to));
        if !sink.is_far_gone {
            sink.outbound.extend(sink.corked.drain(..));
            sink.corked.extend(&buffer[..sent]);
        }
        buffer.copy_within(sent..count, 0);
        Ok(Spliced {
            sent,
            kept: count - sent,
        })
    }

    fn flush(&mut self) {
        self.flushes += 1;
        assert!(self.flushes < MAX_FLUSHES, "the turn does not end");
    }

    fn requeue(&mut self, stream: Stream) {
        self.own(stream).is_ready = true;
    }

    fn shutdown(&mut self, link: LinkId) {
        event!("engine shuts link {} down", link.index());
        let wire = self.own(Stream::Link(link));
        wire.outbound.extend(wire.corked.drain(..));
        wire.is_shut = true;
    }

    fn close(&mut self, stream: Stream) {
        event!("engine closes {}", name(stream));
        let wire = self.own(stream);
        wire.outbound.extend(wire.corked.drain(..));
        wire.is_closed = true;
        let (has_opened, is_parked) = (!wire.is_connecting, wire.is_recycled && !wire.is_far_gone);
        if let (Stream::Link(link), Some(ports)) = (stream, &mut self.ports) {
            ports.close(link, has_opened, is_parked);
        }
    }

    fn recycle(&mut self, link: LinkId) {
        event!("engine recycles link {}", link.index());
        let wire = self.own(Stream::Link(link));
        assert!(
            !wire.is_shut,
            "the engine recycled a link that it had shut down"
        );
        wire.is_recycled = true;
        self.close(Stream::Link(link));
    }

    /// No time passes within a turn.
    fn elapsed(&self, _: Time) -> Duration {
        Duration::ZERO
    }

    fn route(&self, link: LinkId) -> String {
        format!("{:?}", self.routes[&link])
    }

    fn must_drain(&self, link: LinkId) -> bool {
        (self.ports.as_ref()).is_some_and(|it| it.route(link) == Route::Rdma)
    }

    fn is_overflow(&self, link: LinkId) -> bool {
        (self.ports.as_ref()).is_some_and(|it| it.route(link) == Route::Overflow)
    }

    fn is_misplaced(&self, link: LinkId) -> bool {
        self.ports.as_ref().is_some_and(|it| it.is_misplaced(link))
    }

    fn has_rdma_room(&self, link: LinkId) -> bool {
        self.ports.as_ref().is_some_and(|it| it.has_room(link))
    }

    fn announced_address(&self, _: ClientId) -> Option<(String, u16)> {
        None
    }
}

pub(crate) fn name(stream: Stream) -> String {
    match stream {
        Stream::Client(client) => format!("client stream {}", client.index()),
        Stream::Link(link) => format!("link {}", link.index()),
    }
}
