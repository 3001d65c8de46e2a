//! One rdma_cm identifier: what it knows of its connection, and how it answers each message.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rdma_sys::rdma_cm_event_type::*;
use rustix::io::{Errno, Result};

use super::channel::{Channel, Event};
use super::wire::{self, Message, Terms};
use crate::domain::REMOTE_WRITE;
use crate::port::{Port, random};
use crate::queue_pair::QueuePair;
use crate::queue_pair::attributes::{Attributes, port_mtu};
use crate::settings::SETTINGS;

// The InfiniBand CM's reasons for a rejection.
pub(super) const NO_LISTENER: i32 = 8;
pub(super) const STALE: i32 = 10;
const BY_PEER: i32 = 28;
/// 537 ms, which is what Linux gives a RoCE path.
const ACK_TIMEOUT: u8 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    RequestSent,
    ReplyReceived,
    /// A socket that this listener accepted, on which no request has come yet.
    Incoming(u32),
    RequestReceived,
    ReplySent,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Closed,
}

/// What `rdma_set_option` sets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) traffic_class: u8,
    pub(crate) is_only_v6: bool,
    pub(crate) ack_timeout: Option<u8>,
}

/// What the program sees in `rdma_cm_id::route`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<SocketAddr>,
    /// The path's `ibv_mtu`, once there is a path.
    pub(crate) mtu: Option<u8>,
}

#[derive(Debug)]
pub(crate) struct Id {
    pub(super) key: u32,
    pub(super) channel: Arc<Channel>,
    pub(super) state: State,
    pub(super) socket: Option<OwnedFd>,
    pub(crate) options: Options,
    pub(crate) route: Route,
    pub(super) ours: Terms,
    pub(super) theirs: Option<Terms>,
    pub(super) queue_pair: Weak<QueuePair>,
}

impl Id {
    pub(super) fn new(key: u32, channel: Arc<Channel>, state: State) -> Result<Self> {
        let ours = Terms {
            port: Port::ours()?,
            sequence: random() as u32 & 0xff_ffff,
            mtu: port_mtu() as u8,
            ..Terms::default()
        };
        Ok(Self {
            key,
            channel,
            state,
            socket: None,
            options: Options::default(),
            route: Route::default(),
            ours,
            theirs: None,
            queue_pair: Weak::new(),
        })
    }

    pub(super) fn expect(&self, state: State) -> Result<()> {
        (self.state == state).then_some(()).ok_or(Errno::INVAL)
    }

    pub(crate) fn bind(&mut self, mut address: SocketAddr) -> Result<()> {
        self.expect(State::Idle)?;
        let ip = address.ip();
        if ip != SETTINGS.address && !ip.is_unspecified() && !ip.is_loopback() {
            return Err(Errno::NODEV);
        }
        self.socket = Some(wire::bind(&mut address, self.options.is_only_v6)?);
        (self.state, self.route.local) = (State::Bound, Some(address));
        Ok(())
    }

    pub(crate) fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        target: SocketAddr,
    ) -> Result<()> {
        if self.state == State::Idle {
            self.bind(source.unwrap_or((SETTINGS.address, 0).into()))?;
        }
        self.expect(State::Bound)?;
        // Further addresses on the card's interface let a test give one server several names.
        let is_alias =
            !target.ip().is_loopback() && std::net::UdpSocket::bind((target.ip(), 0)).is_ok();
        if target.ip() != SETTINGS.address && !is_alias {
            self.report(RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV);
            return Ok(());
        }
        self.ours.source_port = self.route.local.map_or(0, |local| local.port());
        self.route.local = Some((SETTINGS.address, self.ours.source_port).into());
        self.route.remote = Some(target);
        self.enter(State::AddressResolved, RDMA_CM_EVENT_ADDR_RESOLVED);
        Ok(())
    }

    pub(crate) fn resolve_route(&mut self) -> Result<()> {
        self.expect(State::AddressResolved)?;
        self.route.mtu = Some(self.ours.mtu);
        self.enter(State::RouteResolved, RDMA_CM_EVENT_ROUTE_RESOLVED);
        Ok(())
    }

    /// Takes the parts of the terms that the program chooses. InfiniBand pads private data to `room`.
    pub(super) fn adopt(&mut self, offer: Terms, room: usize) -> Result<()> {
        let mut private_data = offer.private_data;
        if !SETTINGS.is_iwarp {
            if private_data.len() > room {
                return Err(Errno::INVAL);
            }
            private_data.resize(room, 0);
        }
        self.queue_pair = QueuePair::find(offer.queue_pair)
            .as_ref()
            .map_or_else(Weak::new, Arc::downgrade);
        let retries = self
            .theirs
            .as_ref()
            .map_or(offer.retries, |theirs| theirs.retries);
        self.ours = Terms {
            port: self.ours.port,
            sequence: self.ours.sequence,
            source_port: self.ours.source_port,
            mtu: self.ours.mtu,
            traffic_class: self.options.traffic_class,
            retries: retries.min(7),
            rnr_retries: offer.rnr_retries.min(7),
            private_data,
            ..offer
        };
        Ok(())
    }

    pub(crate) fn accept(&mut self, offer: Terms) -> Result<()> {
        self.expect(State::RequestReceived)?;
        self.adopt(offer, 196)?;
        if SETTINGS.is_iwarp {
            self.connect_queue_pair()?;
        }
        self.send(&Message::Reply(self.ours.clone()));
        self.state = State::ReplySent;
        Ok(())
    }

    pub(crate) fn reject(&mut self, private_data: Vec<u8>) -> Result<()> {
        self.expect(State::RequestReceived)
            .or(self.expect(State::ReplyReceived))?;
        self.adopt(
            Terms {
                private_data,
                ..Terms::default()
            },
            148,
        )?;
        self.send(&Message::Reject(self.ours.clone()));
        self.state = State::Closed;
        Ok(())
    }

    pub(crate) fn establish(&mut self) -> Result<()> {
        self.expect(State::ReplyReceived)?;
        self.send(&Message::Ready);
        self.state = State::Established;
        Ok(())
    }

    /// Traffic has come before the client's confirmation.
    pub(crate) fn notify(&mut self) -> Result<()> {
        if self.state == State::Established {
            return Err(Errno::ISCONN);
        }
        self.expect(State::ReplySent)?;
        self.enter(State::Established, RDMA_CM_EVENT_ESTABLISHED);
        Ok(())
    }

    /// What the connection calls for in a queue pair, once the peer's terms are known.
    pub(crate) fn attributes(&self) -> Option<Attributes> {
        let theirs = self
            .theirs
            .as_ref()
            .filter(|_| self.state != State::Closed)?;
        Some(Attributes {
            access: REMOTE_WRITE,
            mtu: self.ours.mtu.into(),
            peer_port: theirs.port,
            peer_number: theirs.queue_pair,
            traffic_class: self.options.traffic_class,
            receive_sequence: theirs.sequence,
            send_sequence: self.ours.sequence,
            reads_in: theirs.reads_out,
            reads_out: theirs.reads_in,
            rnr_timer: 0,
            timeout: self.options.ack_timeout.unwrap_or(ACK_TIMEOUT),
            retries: self.ours.retries,
            rnr_retries: theirs.rnr_retries,
        })
    }

    pub(super) fn handle_message(&mut self, message: Message) {
        use State::*;
        match (message, self.state) {
            (Message::Request(terms), Incoming(listener)) => self.handle_request(listener, terms),
            (Message::Reply(terms), RequestSent) => self.handle_reply(terms),
            (Message::Ready, ReplySent) => self.enter(Established, RDMA_CM_EVENT_ESTABLISHED),
            (
                Message::Reject(terms),
                RequestSent | ReplyReceived | RequestReceived | ReplySent | Established,
            ) => {
                self.handle_rejection(BY_PEER, terms);
            }
            (Message::Disconnect, Established) if SETTINGS.is_iwarp => {
                self.send(&Message::Disconnect);
                self.handle_end();
            }
            (Message::Disconnect, Established) => {
                self.enter(DisconnectReceived, RDMA_CM_EVENT_DISCONNECTED)
            }
            (Message::Disconnect, DisconnectSent) => self.handle_end(),
            (Message::Goodbye, _) => {
                self.socket = None;
                self.handle_end();
            }
            _ => {}
        }
    }

    fn handle_request(&mut self, listener: u32, terms: Terms) {
        self.route.remote = Some((SETTINGS.address, terms.source_port).into());
        self.route.mtu = Some(terms.mtu);
        (self.ours.mtu, self.ours.retries) = (terms.mtu, terms.retries);
        self.options.traffic_class = terms.traffic_class;
        (self.state, self.theirs) = (State::RequestReceived, Some(terms.clone()));
        self.channel.push(Event {
            listener: Some(listener),
            ..self.event(RDMA_CM_EVENT_CONNECT_REQUEST, 0, terms)
        });
    }

    fn handle_reply(&mut self, terms: Terms) {
        (self.state, self.theirs) = (State::ReplyReceived, Some(terms.clone()));
        let (kind, status) = match SETTINGS.is_iwarp {
            false => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0),
            true => match self.connect_queue_pair().and_then(|()| self.establish()) {
                Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                Err(error) => (RDMA_CM_EVENT_CONNECT_ERROR, -error.raw_os_error()),
            },
        };
        self.channel.push(self.event(kind, status, terms));
    }

    pub(super) fn handle_rejection(&mut self, reason: i32, terms: Terms) {
        let status = if SETTINGS.is_iwarp {
            -libc::ECONNREFUSED
        } else {
            reason
        };
        self.state = State::Closed;
        self.channel
            .push(self.event(RDMA_CM_EVENT_REJECTED, status, terms));
    }

    /// The peer has no identifier any more, or has answered our disconnect.
    pub(super) fn handle_end(&mut self) {
        use State::*;
        match self.state {
            RequestSent => self.handle_rejection(NO_LISTENER, Terms::default()),
            ReplyReceived | RequestReceived | ReplySent => {
                self.handle_rejection(BY_PEER, Terms::default())
            }
            Established | DisconnectSent => {
                if let Some(pair) = self.queue_pair.upgrade().filter(|_| SETTINGS.is_iwarp) {
                    pair.fail();
                }
                self.enter(Closed, RDMA_CM_EVENT_DISCONNECTED);
            }
            _ => {}
        }
    }

    /// Tells the peer that this identifier is being destroyed.
    pub(super) fn take_leave(&self) {
        use State::*;
        if matches!(
            self.state,
            RequestSent | ReplyReceived | RequestReceived | ReplySent
        ) {
            self.send(&Message::Reject(Terms::default()));
        }
        self.send(&Message::Goodbye);
    }

    fn connect_queue_pair(&self) -> Result<()> {
        let (pair, attributes) = self
            .queue_pair
            .upgrade()
            .zip(self.attributes())
            .ok_or(Errno::INVAL)?;
        pair.connect(attributes)
    }

    pub(super) fn send(&self, message: &Message) {
        self.socket
            .as_ref()
            .inspect(|socket| wire::send(socket, message));
    }

    fn enter(&mut self, state: State, event: u32) {
        self.state = state;
        self.report(event, 0);
    }

    pub(super) fn report(&self, kind: u32, status: i32) {
        self.channel
            .push(self.event(kind, status, Terms::default()));
    }

    fn event(&self, kind: u32, status: i32, terms: Terms) -> Event {
        Event {
            id: self.key,
            listener: None,
            kind,
            status,
            terms,
        }
    }
}
