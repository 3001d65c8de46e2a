//! The connection manager: what the kernel does for librdmacm. A thread reads every identifier's socket, so
//! states change, and events queue up, whatever the program is doing.

mod channel;
mod id;
mod wire;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use rdma_sys::rdma_cm_event_type::*;
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::io::{Errno, Result};
use rustix::net;

use crate::per_process::PerProcess;
use crate::port::{fresh_number, sweep};
use crate::settings::SETTINGS;
use crate::threads::{after, lock, spawn};
pub(crate) use channel::{Channel, Event};
pub(crate) use id::Route;
use id::{Id, NO_LISTENER, STALE, State};
pub(crate) use wire::Terms;
use wire::{Message, Received};

/// How long Linux keeps resending a request or a disconnect.
const PATIENCE: Duration = Duration::from_secs(69);
const TIME_WAIT: Duration = Duration::from_millis(500);
/// A dying process closes its sockets before it unlocks its folder.
const SWEEP_DELAY: Duration = Duration::from_millis(200);

static SOCKETS: PerProcess<OnceLock<OwnedFd>> = PerProcess::new();

#[derive(Debug, Default)]
pub(crate) struct Manager {
    ids: BTreeMap<u32, Id>,
    /// The queue-pair numbers that peers remember, if this process reuses them.
    remembered: BTreeMap<u32, Memory>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Memory {
    /// This identifier is connected with the number.
    Connected(u32),
    TimeWait(Instant),
    /// Its identifier was destroyed without a disconnect. The first rejection clears that up.
    Abandoned,
}

pub(crate) fn manager() -> MutexGuard<'static, Manager> {
    static MANAGER: PerProcess<Mutex<Manager>> = PerProcess::new();
    lock(&MANAGER)
}

impl Manager {
    pub(crate) fn create_channel(&mut self) -> Result<Arc<Channel>> {
        if SOCKETS.get().is_none() {
            let sockets = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            SOCKETS.get_or_init(|| sockets);
            spawn("card-cm", read_sockets);
        }
        Channel::new()
    }

    pub(crate) fn create_id(&mut self, channel: Arc<Channel>) -> Result<u32> {
        let key = fresh_number();
        self.ids.insert(key, Id::new(key, channel, State::Idle)?);
        Ok(key)
    }

    pub(crate) fn id(&mut self, key: u32) -> Result<&mut Id> {
        self.ids.get_mut(&key).ok_or(Errno::INVAL)
    }

    /// A listener takes with it the requests that the program has not seen.
    pub(crate) fn destroy_id(&mut self, key: u32) {
        let Some(id) = self.ids.remove(&key) else {
            return;
        };
        if id.state == State::Listening {
            self.ids
                .retain(|_, other| other.state != State::Incoming(key));
        }
        while let Some(event) = id.channel.take(|event| event.owner() == key) {
            self.destroy_id(event.id);
        }
        id.take_leave();
        // A forked child may keep the socket open.
        id.socket.as_ref().inspect(|socket| unwatch(socket));
        match self.remembered.get_mut(&id.ours.queue_pair) {
            Some(memory) if *memory != Memory::Connected(key) => {}
            Some(memory) if id.state == State::Established => *memory = Memory::Abandoned,
            Some(memory) => *memory = Memory::TimeWait(Instant::now() + TIME_WAIT),
            None => {}
        }
    }

    /// Takes an event, and says which identifier it is counted against.
    pub(crate) fn next_event(&mut self, channel: &Channel) -> Option<(Event, u32)> {
        let event = channel.take(|_| true)?;
        let owner = event.owner();
        Some((event, owner))
    }

    pub(crate) fn migrate(&mut self, key: u32, to: &Arc<Channel>) -> Result<()> {
        let from = std::mem::replace(&mut self.id(key)?.channel, Arc::clone(to));
        for id in self
            .ids
            .values_mut()
            .filter(|id| id.state == State::Incoming(key))
        {
            id.channel = Arc::clone(to);
        }
        let events: Vec<_> =
            std::iter::from_fn(|| from.take(|event| event.owner() == key)).collect();
        for event in events {
            let request = event.listener.map(|_| event.id);
            to.push(event);
            request.map_or(Ok(()), |request| self.migrate(request, to))?;
        }
        Ok(())
    }

    pub(crate) fn listen(&mut self, key: u32) -> Result<()> {
        let id = self.id(key)?;
        if id.state == State::Idle {
            id.bind(([0; 4], 0).into())?;
        }
        id.expect(State::Bound)?;
        let socket = id.socket.as_ref().ok_or(Errno::INVAL)?;
        // Nothing on the fabric reaches a loopback address.
        if !id.route.local.is_some_and(|local| local.ip().is_loopback()) {
            net::listen(socket, 4096)?;
            watch(socket, key)?;
        }
        id.state = State::Listening;
        Ok(())
    }

    pub(crate) fn connect(&mut self, key: u32, offer: Terms) -> Result<()> {
        let number = offer.queue_pair;
        let id = self.ids.get_mut(&key).ok_or(Errno::INVAL)?;
        id.expect(State::RouteResolved)?;
        id.adopt(offer, 56)?;
        if SETTINGS.is_iwarp && id.queue_pair.strong_count() == 0 {
            return Err(Errno::INVAL);
        }
        let is_stale = match self.remembered.get(&number) {
            Some(Memory::TimeWait(end)) => Instant::now() < *end,
            Some(Memory::Abandoned) => self.remembered.remove(&number).is_some(),
            memory => memory.is_some(),
        };
        let (socket, target) = id
            .socket
            .as_ref()
            .zip(id.route.remote)
            .ok_or(Errno::INVAL)?;
        if is_stale || wire::connect(socket, target.port()).is_err() {
            id.handle_rejection(if is_stale { STALE } else { NO_LISTENER }, Terms::default());
            return Ok(());
        }
        watch(socket, key)?;
        id.send(&Message::Request(id.ours.clone()));
        id.state = State::RequestSent;
        give_up_later(key, State::RequestSent, RDMA_CM_EVENT_UNREACHABLE);
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, key: u32) -> Result<()> {
        let id = self.id(key)?;
        match id.state {
            State::Established => {
                id.send(&Message::Disconnect);
                id.state = State::DisconnectSent;
                give_up_later(key, State::DisconnectSent, RDMA_CM_EVENT_DISCONNECTED);
                if let Some(pair) = id.queue_pair.upgrade().filter(|_| SETTINGS.is_iwarp) {
                    pair.fail();
                }
            }
            State::DisconnectReceived => {
                id.send(&Message::Disconnect);
                id.state = State::Closed;
                self.handle_change(key, State::DisconnectReceived);
            }
            State::Idle
            | State::Bound
            | State::Listening
            | State::AddressResolved
            | State::RouteResolved => {
                return Err(Errno::INVAL);
            }
            // Linux sends nothing in these states, and reports success.
            _ => {}
        }
        Ok(())
    }

    /// On iWARP, the connection ends with its queue pair.
    pub(crate) fn hang_up(&mut self, serial: u32) {
        let has_pair = |id: &&Id| {
            id.queue_pair
                .upgrade()
                .is_some_and(|pair| pair.serial() == serial)
        };
        if let Some(key) = self.ids.values().find(has_pair).map(|id| id.key) {
            let _ = self.disconnect(key);
        }
    }

    fn handle_readable(&mut self, key: u32) {
        while let Some(id) = self.ids.get_mut(&key)
            && let Some(socket) = &id.socket
        {
            let before = id.state;
            if before == State::Listening {
                return self.accept_sockets(key);
            }
            match wire::receive(socket) {
                Received::Nothing => return,
                Received::Message(message) => id.handle_message(message),
                Received::End => {
                    if let Some((pair, theirs)) = id.queue_pair.upgrade().zip(id.theirs.as_ref()) {
                        pair.forget(theirs.port);
                    }
                    id.handle_message(Message::Goodbye);
                    after(SWEEP_DELAY, sweep);
                }
            }
            match id.state {
                State::Incoming(_) if id.socket.is_none() => self.destroy_id(key),
                _ => self.handle_change(key, before),
            }
        }
    }

    fn accept_sockets(&mut self, listener: u32) {
        while let Some(parent) = self.ids.get(&listener)
            && let Some(Ok(socket)) = parent
                .socket
                .as_ref()
                .map(|socket| net::accept_with(socket, wire::FLAGS))
        {
            let key = fresh_number();
            if let Ok(mut id) = Id::new(key, Arc::clone(&parent.channel), State::Incoming(listener))
                && watch(&socket, key).is_ok()
            {
                id.route.local = parent
                    .route
                    .local
                    .map(|local| (SETTINGS.address, local.port()).into());
                (id.socket, id.options) = (Some(socket), parent.options);
                self.ids.insert(key, id);
            }
        }
    }

    /// Keeps track of which numbers peers remember, and of time-wait.
    fn handle_change(&mut self, key: u32, before: State) {
        use State::*;
        let Some(id) = self.ids.get(&key).filter(|_| !SETTINGS.is_iwarp) else {
            return;
        };
        let memory = match (before, id.state) {
            (RequestSent, ReplyReceived) | (ReplySent, Established) => Memory::Connected(key),
            (Established | DisconnectSent | DisconnectReceived, Closed) => {
                after(TIME_WAIT, move || {
                    if let Ok(id) = manager().id(key) {
                        id.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
                    }
                });
                Memory::TimeWait(Instant::now() + TIME_WAIT - Duration::from_millis(1))
            }
            _ => return,
        };
        if SETTINGS.reuses_numbers {
            self.remembered.insert(id.ours.queue_pair, memory);
        }
    }
}

fn give_up_later(key: u32, state: State, event: u32) {
    after(PATIENCE, move || {
        let mut manager = manager();
        if let Some(id) = manager.ids.get_mut(&key).filter(|id| id.state == state) {
            id.take_leave();
            id.state = State::Closed;
            id.report(event, -libc::ETIMEDOUT);
            manager.handle_change(key, state);
        }
    });
}

fn watch(socket: &OwnedFd, key: u32) -> Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(
        SOCKETS.wait(),
        socket,
        epoll::EventData::new_u64(key.into()),
        flags,
    )
}

fn unwatch(socket: &OwnedFd) {
    // It fails for a socket that was never connected.
    let _ = epoll::delete(SOCKETS.wait(), socket);
}

fn read_sockets() {
    let mut events = Vec::with_capacity(64);
    loop {
        // Stopping and resuming the process interrupts the wait.
        let _ = epoll::wait(SOCKETS.wait(), spare_capacity(&mut events), None);
        for event in events.drain(..) {
            manager().handle_readable(event.data.u64() as u32);
        }
    }
}
