//! The ring over shared memory.
//!
//! The client connects to a Unix stream socket and sends the line `RDMUX-SHM 1\r\n` with one memfd. The listener
//! answers in kind. Each memfd must be sealed against shrinking, and holds a 4 KiB header and then its owner's receive
//! ring. Words are u32, in the host's order.
//!
//! | Offset | Written by | Contents |
//! |---|---|---|
//! | 0 | Peer | Entries added |
//! | 128 | Owner | Entries taken |
//! | 256 | Both | What the owner sleeps for: bit 0, an entry; bit 1, room in the peer's inbox |
//! | 512 | Peer | 64 entries of 40 bytes: kind (1 SEND, 2 WRITE_WITH_IMM), length, control message |
//!
//! A grant's address is an offset into the ring, and its key is 0. An end that finds the peer asleep for what it has
//! just done clears that word and sends one byte on the socket. While both are awake the link makes no system call. The
//! socket's closing is the disconnect, so there are no keepalives.
//!
//! The send ring is the peer's receive ring itself, so a write is one copy, and only granted windows can be filled.

mod channel;
pub(crate) mod handshake;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use mio::{Interest, Registry};
use rdmux_protocol::control::Grant;
use rdmux_protocol::ring::{Config, Role, Work};
use rustix::net::{self, RecvFlags};

use super::{Event, Events, Fabric, IDLE_POLLS, Kind, Memory, Ready, Table, key};
use crate::memory::Region;
use crate::{Error, Options, RingSize, StreamId, socket};
use channel::Channel;

#[derive(Debug, Default)]
pub(crate) struct Shm {
    endpoints: Table<Endpoint>,
    /// The links that are polled, whose peers therefore need no system call to wake us.
    awake: Vec<StreamId>,
}

#[derive(Debug)]
struct Endpoint {
    id: StreamId,
    socket: OwnedFd,
    state: State,
    /// How many polls in a row found nothing, if it is on the `awake` list.
    idle_polls: Option<u32>,
}

#[derive(Debug)]
enum State {
    /// A client that has sent this segment and awaits the server's.
    Connecting(Region),
    /// A server that awaits the client's segment, and will make one of at most this size.
    Accepting(RingSize),
    Open(Channel),
    Ended,
}

impl Shm {
    pub(super) fn connect(
        &mut self,
        id: StreamId,
        path: &Path,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        let socket = socket::connect_unix(path)?;
        let segment = handshake::send(&socket, options.ring_size)?;
        self.insert(id, socket, State::Connecting(segment), registry)
    }

    pub(super) fn accept(
        &mut self,
        id: StreamId,
        socket: OwnedFd,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        self.insert(id, socket, State::Accepting(options.ring_size), registry)
    }

    fn insert(
        &mut self,
        id: StreamId,
        socket: OwnedFd,
        state: State,
        registry: &Registry,
    ) -> Result<(), Error> {
        let token = Kind::Shm.token(id.index());
        socket::watch(registry, socket.as_fd(), token, Interest::READABLE)?;
        let endpoint = Endpoint {
            id,
            socket,
            state,
            idle_polls: None,
        };
        self.endpoints.insert(id, endpoint);
        Ok(())
    }

    /// Polls each awake link, and lets those sleep that have been idle for `max_idle_polls` polls.
    fn poll_awake(&mut self, max_idle_polls: u32, events: &mut Events) {
        self.awake.retain(|&id| {
            let endpoint = self.endpoints.get(id.index());
            let Some(endpoint) = endpoint.filter(|endpoint| endpoint.id == id) else {
                return false;
            };
            let idle_polls = endpoint.idle_polls.unwrap_or(0);
            let will_sleep = idle_polls >= max_idle_polls;
            if will_sleep && let State::Open(channel) = &endpoint.state {
                channel.sleep();
            }
            if endpoint.poll(events) {
                endpoint.idle_polls = Some(0);
                if will_sleep && let State::Open(channel) = &endpoint.state {
                    channel.wake();
                }
            } else {
                endpoint.idle_polls = (!will_sleep).then_some(idle_polls + 1);
            }
            endpoint.idle_polls.is_some()
        });
    }
}

impl Fabric for Shm {
    fn post(&mut self, id: StreamId, work: &[Work], events: &mut Events) {
        let Some(endpoint) = self.endpoints.get(id.index()) else {
            return;
        };
        // An answer is likely, and will need no wake-up if it comes soon.
        endpoint.wake(&mut self.awake);
        if let State::Open(channel) = &mut endpoint.state {
            let must_wake_peer = channel.post(work);
            channel.report_completions(id, events);
            endpoint.wake_peer_or_end(must_wake_peer, events);
        }
    }

    fn handle_ready(&mut self, ready: &Ready, _: &Registry, events: &mut Events) {
        let Some(endpoint) = self.endpoints.get(key(ready.token())) else {
            return;
        };
        if let Err(error) = endpoint.handle_handshake(events) {
            endpoint.end(Err(error), events);
        }
        if let State::Open(_) = endpoint.state {
            endpoint.handle_doorbell(ready.is_read_closed(), events);
            endpoint.wake(&mut self.awake);
        }
    }

    fn poll(&mut self, events: &mut Events) {
        self.poll_awake(IDLE_POLLS, events);
    }

    fn arm(&mut self, events: &mut Events) {
        self.poll_awake(0, events);
    }

    fn remove(&mut self, id: StreamId) {
        self.endpoints.remove(id.index());
    }
}

impl Endpoint {
    fn handle_handshake(&mut self, events: &mut Events) -> Result<(), Error> {
        let role = match self.state {
            State::Connecting(_) => Role::Client,
            State::Accepting(_) => Role::Server,
            State::Open(_) | State::Ended => return Ok(()),
        };
        let Some((theirs, their_size)) = handshake::receive(&self.socket, role)? else {
            return Ok(());
        };
        let ours = match &self.state {
            State::Accepting(limit) => handshake::send(&self.socket, their_size.min(*limit))?,
            State::Connecting(ours) => ours.clone(),
            State::Open(_) | State::Ended => return Ok(()),
        };
        let receive = channel::ring_of(&ours);
        let send = channel::ring_of(&theirs);
        let grant = Grant {
            address: 0,
            length: receive.len() as u32,
            key: 0,
        };
        let mut config = Config::new(role, send.len() as u32, grant);
        config.writes_in_place = true;
        config.queue_depth = channel::QUEUE_DEPTH;

        self.state = State::Open(Channel::new(ours, theirs));
        let memory = Memory {
            send,
            receive,
            config,
        };
        events.push((self.id, Event::Established(Box::new(memory))));
        Ok(())
    }

    fn handle_doorbell(&mut self, may_be_closed: bool, events: &mut Events) {
        // The peer sends one wake-up byte each time that we sleep, so one read takes all that an
        // honest peer sends.
        let _ = net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT);
        if may_be_closed && socket::has_hung_up(self.socket.as_fd()) {
            self.poll(events);
            self.end(Ok(()), events);
        }
    }

    /// Reports what has arrived or completed, and says whether there was anything.
    fn poll(&mut self, events: &mut Events) -> bool {
        let State::Open(channel) = &mut self.state else {
            return false;
        };
        let before = events.len();
        channel.report_completions(self.id, events);
        let must_wake_peer = channel.report_arrivals(self.id, events);
        self.wake_peer_or_end(must_wake_peer, events);
        events.len() > before
    }

    fn wake_peer_or_end(&mut self, must_wake_peer: Result<bool, Error>, events: &mut Events) {
        match must_wake_peer {
            // A full socket already holds a wake-up, and a closed one has its own event.
            Ok(true) => drop(net::send(&self.socket, &[0], handshake::FLAGS)),
            Ok(false) => {}
            Err(error) => self.end(Err(error), events),
        }
    }

    fn wake(&mut self, awake: &mut Vec<StreamId>) {
        if let State::Open(channel) = &self.state
            && self.idle_polls.replace(0).is_none()
        {
            channel.wake();
            awake.push(self.id);
        }
    }

    fn end(&mut self, outcome: Result<(), Error>, events: &mut Events) {
        if !matches!(
            std::mem::replace(&mut self.state, State::Ended),
            State::Ended
        ) {
            events.push((self.id, Event::Ended(outcome)));
        }
    }
}
