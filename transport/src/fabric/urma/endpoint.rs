//! One URMA connection: where its handshake stands, and how it ends.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use mio::{Interest, Registry};
use rdmux_protocol::ring::{Role, Work};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::Source;
use super::context::{AsyncEvent, Context};
use super::greeting::{Greeting, NOT_RESP, READY};
use super::jetty::Jetty;
use crate::fabric::blocking_pool::BlockingPool;
use crate::fabric::{Event, Events};
use crate::{Error, Options, RingSize, StreamId, socket};

/// The Jetty is stopped before the socket's close tells the peer so.
#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) id: StreamId,
    role: Role,
    state: State,
    jetty: Option<Jetty>,
    binding: Option<Binding>,
    socket: OwnedFd,
    context: Arc<Context>,
    options: Options,
    blocking_pool: BlockingPool,
    unsent: Secret,
    received: Secret,
    is_armed: bool,
    /// How many polls in a row found nothing, if it is on the `awake` list.
    pub(super) idle_polls: Option<u32>,
}

/// How the Jetty comes back from being bound, and the descriptor that then wakes the loop.
type Binding = (Receiver<Result<Jetty, Error>>, Arc<OwnedFd>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// A client whose TCP connection is on its way.
    Connecting,
    AwaitingGreeting,
    Binding,
    /// A server that has bound, and awaits word that the client has.
    AwaitingReady,
    Open,
    Ended,
}

/// Bytes of a greeting, which holds the tokens that give access to a ring.
#[derive(Default)]
struct Secret(Vec<u8>);

impl Endpoint {
    pub(super) fn new(
        id: StreamId,
        role: Role,
        socket: OwnedFd,
        context: Arc<Context>,
        options: Options,
        blocking_pool: BlockingPool,
    ) -> Self {
        Self {
            id,
            role,
            state: if role == Role::Client {
                State::Connecting
            } else {
                State::AwaitingGreeting
            },
            jetty: None,
            binding: None,
            socket,
            context,
            options,
            blocking_pool,
            unsent: Secret::default(),
            received: Secret::default(),
            is_armed: false,
            idle_polls: None,
        }
    }

    pub(super) fn handle_socket(&mut self, registry: &Registry, events: &mut Events) {
        if let Err(error) = self.converse(registry, events) {
            if let (Role::Server, Error::BadUrmaPeer(_)) = (self.role, &error) {
                // Unread input would turn the close into a reset, which could destroy the answer.
                let _ = net::recv(&self.socket, &mut [0; 4096], RecvFlags::empty());
                let _ = net::send(&self.socket, NOT_RESP, SendFlags::NOSIGNAL);
            }
            self.end(Err(error), events);
        }
    }

    fn converse(&mut self, registry: &Registry, events: &mut Events) -> Result<(), Error> {
        if self.state == State::Connecting && socket::is_connected(self.socket.as_fd())? {
            let jetty = self.make_jetty(self.options.ring_size, registry)?;
            self.unsent.0 = self.jetty.insert(jetty).greeting()?.encode();
            self.state = State::AwaitingGreeting;
        }
        if self.state == State::Binding
            && let Some(bound) = self
                .binding
                .as_ref()
                .and_then(|(outcome, _)| outcome.try_recv().ok())
        {
            self.handle_bound(bound?, events)?;
        }
        loop {
            self.send()?;
            let wanted = match self.state {
                State::Connecting | State::Binding | State::Ended => return Ok(()),
                State::AwaitingGreeting => Greeting::missing(&self.received.0)?,
                State::AwaitingReady | State::Open => 1,
            };
            if wanted == 0 {
                self.handle_greeting(registry)?;
                continue;
            }
            let mut buffer = [0; 1024];
            let bytes = match net::recv(
                &self.socket,
                &mut buffer[..wanted.min(1024)],
                RecvFlags::empty(),
            ) {
                Ok((count @ 1.., _)) => &buffer[..count],
                Err(Errno::AGAIN) => return Ok(()),
                _ if self.state != State::Open => return Err(Error::Refused),
                Ok(_) | Err(Errno::CONNRESET) => {
                    self.end(Ok(()), events);
                    return Ok(());
                }
                Err(error) => {
                    return Err(Error::LinkLost(format!(
                        "its TCP connection failed: {error}"
                    )));
                }
            };
            match (self.state, bytes) {
                (State::AwaitingGreeting, _) => self.received.0.extend_from_slice(bytes),
                (State::AwaitingReady, [READY]) => self.establish(events),
                _ => return Err(Error::BadUrmaPeer("it said more than a greeting over TCP")),
            }
        }
    }

    fn handle_greeting(&mut self, registry: &Registry) -> Result<(), Error> {
        let peer = Greeting::decode(&std::mem::take(&mut self.received.0))?;
        let waker = eventfd(0, EventfdFlags::CLOEXEC).map_err(Error::at("bind a Jetty"))?;
        let waker = Arc::new(waker);
        socket::watch(
            registry,
            waker.as_fd(),
            Source::Socket(self.id.index()).token(),
            Interest::READABLE,
        )?;
        let mut jetty = match self.jetty.take() {
            Some(jetty) => jetty,
            None => self.make_jetty(peer.ring_size.min(self.options.ring_size), registry)?,
        };
        let (sender, receiver) = mpsc::channel();
        (self.state, self.binding) = (State::Binding, Some((receiver, Arc::clone(&waker))));
        self.blocking_pool.add(move || {
            let _ = sender.send(jetty.bind(&peer).map(|()| jetty));
            let _ = rustix::io::write(&waker, &1_u64.to_ne_bytes());
        });
        Ok(())
    }

    fn handle_bound(&mut self, jetty: Jetty, events: &mut Events) -> Result<(), Error> {
        self.binding = None;
        let jetty = self.jetty.insert(jetty);
        if self.role == Role::Client {
            self.unsent.0.push(READY);
            self.establish(events);
        } else {
            self.unsent.0 = jetty.greeting()?.encode();
            self.state = State::AwaitingReady;
        }
        Ok(())
    }

    fn make_jetty(&self, ring_size: RingSize, registry: &Registry) -> Result<Jetty, Error> {
        let jetty = Jetty::new(Arc::clone(&self.context), ring_size, &self.options)
            .map_err(|error| error.or_locked_memory(ring_size))?;
        socket::watch(
            registry,
            jetty.wake_up_fd(),
            Source::Completions(self.id.index()).token(),
            Interest::READABLE,
        )?;
        Ok(jetty)
    }

    fn send(&mut self) -> Result<(), Error> {
        while !self.unsent.0.is_empty() && self.state != State::Ended {
            match net::send(&self.socket, &self.unsent.0, SendFlags::NOSIGNAL) {
                Ok(count) => drop(self.unsent.0.drain(..count)),
                Err(Errno::AGAIN) => break,
                Err(_) => return Err(Error::Refused),
            }
        }
        Ok(())
    }

    fn establish(&mut self, events: &mut Events) {
        if let Some(jetty) = &self.jetty {
            self.state = State::Open;
            events.push((
                self.id,
                Event::Established(Box::new(jetty.memory(self.role))),
            ));
        }
    }

    pub(super) fn post(&mut self, work: &[Work], events: &mut Events) {
        if let (State::Open, Some(jetty)) = (self.state, &self.jetty)
            && let Err(error) = work.iter().try_for_each(|work| jetty.post(work))
        {
            self.end(Err(error), events);
        }
    }

    pub(super) fn handle_wake_up(&mut self) {
        self.is_armed = false;
        self.jetty.iter().for_each(Jetty::take_wake_ups);
    }

    /// Reports what has arrived or completed, and says whether there was anything. If it is to sleep
    /// next, it asks for a wake-up first.
    pub(super) fn poll(&mut self, will_sleep: bool, events: &mut Events) -> bool {
        let (State::Open, Some(jetty)) = (self.state, &self.jetty) else {
            return false;
        };
        let armed = match will_sleep && !std::mem::replace(&mut self.is_armed, true) {
            true => jetty.arm(),
            false => Ok(()),
        };
        armed
            .and_then(|()| jetty.poll(|event| events.push((self.id, event))))
            .unwrap_or_else(|error| {
                // A peer that has just closed no longer answers, which is no failure.
                let outcome = if socket::has_hung_up(self.socket.as_fd()) {
                    Ok(())
                } else {
                    Err(error)
                };
                self.state = State::Ended;
                events.push((self.id, Event::Ended(outcome)));
                true
            })
    }

    pub(super) fn handle_async_event(
        &mut self,
        context: &Arc<Context>,
        async_event: &AsyncEvent,
        events: &mut Events,
    ) {
        let reason = match async_event {
            AsyncEvent::Fatal if Arc::ptr_eq(context, &self.context) => {
                "the device failed, was reset, or lost its entity id"
            }
            AsyncEvent::ObjectFailed(object)
                if self.jetty.as_ref().is_some_and(|jetty| jetty.owns(*object)) =>
            {
                "the device failed its Jetty"
            }
            _ => return,
        };
        self.end(Err(Error::LinkLost(reason.into())), events);
    }

    /// What came before the end is reported first.
    fn end(&mut self, outcome: Result<(), Error>, events: &mut Events) {
        match (
            std::mem::replace(&mut self.state, State::Ended),
            &self.jetty,
        ) {
            (State::Ended, _) => return,
            (State::Open, Some(jetty)) => drop(jetty.poll(|event| events.push((self.id, event)))),
            _ => {}
        }
        events.push((self.id, Event::Ended(outcome)));
    }

    pub(super) fn number(&self) -> Option<u32> {
        self.jetty.as_ref().map(Jetty::number)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}
