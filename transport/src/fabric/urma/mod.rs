//! The ring over URMA, the verbs of UnifiedBus machines. It has never run on hardware.
//!
//! Each link has a TCP connection, on which the ends describe their Jetties, and whose close ends it.
//!
//! A link is a reliable-connected Jetty with a JFR, a JFC and a JFCE of its own. Its receive ring is a Segment that the
//! peer imports once. The Jetty and the Segment each have a random token. Control messages are SENDs and data goes by
//! WRITE_IMM, as in docs/protocol.md, but the immediate is in the host's order and a grant's key is 0.
//!
//! 1. The client connects by TCP, and sends a greeting.
//! 2. The listener makes rings no larger than the client's, imports, binds, and sends its own greeting.
//! 3. The client imports, binds, and sends the byte `R`. Neither sends on its Jetty before the other is bound.
//! 4. The TCP connection stays open and silent. Its close is the disconnect.
//!
//! | A greeting | |
//! |---|---|
//! | `RDMUX-URMA 1\r\n` | The version |
//! | Five u32, big-endian | The ring's size, the Jetty's token, the Segment's token, and the lengths of the two descriptors |
//! | The descriptors | As `urma_get_rjetty` and `urma_get_seg_ctx` make them. Each must be 48 bytes. |
//!
//! Binding a Jetty and deleting one can take half a minute, so they run on up to 16 threads beside each worker. Every
//! request is signalled, fenced and strongly ordered, because the guides disagree on whether less will do.

mod abi;
mod context;
mod endpoint;
mod greeting;
mod jetty;
mod library;
mod segment;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use mio::{Interest, Registry, Token};
use rdmux_protocol::ring::{Role, Work};

use super::blocking_pool::BlockingPool;
use super::{Events, Fabric, IDLE_POLLS, Kind, Ready, Table, key};
use crate::{Error, Options, StreamId, socket};
use context::{AsyncEvent, Context};
use endpoint::Endpoint;
pub use library::{UrmaDevice, urma_devices};

#[derive(Debug, Default)]
pub(crate) struct Urma {
    endpoints: Table<Endpoint>,
    /// The links that are polled. The others are armed.
    awake: Vec<StreamId>,
    /// A device is closed with its last link.
    contexts: Vec<Weak<Context>>,
    blocking_pool: BlockingPool,
}

/// A descriptor of this fabric's. The number is a stream's index.
#[derive(Clone, Copy, Debug)]
enum Source {
    Devices,
    Socket(usize),
    Completions(usize),
}

impl Urma {
    /// Starts a link on a socket that has been accepted, or is connecting.
    pub(super) fn start(
        &mut self,
        id: StreamId,
        role: Role,
        socket: OwnedFd,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), Error> {
        if self.blocking_pool.is_overloaded() {
            return Err(Error::NoUrma(
                "thousands of links are waiting for the device. See the kernel's log".into(),
            ));
        }
        let context = self.context(options, registry)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        socket::watch(
            registry,
            socket.as_fd(),
            Source::Socket(id.index()).token(),
            interest,
        )?;
        self.endpoints.insert(
            id,
            Endpoint::new(
                id,
                role,
                socket,
                context,
                options.clone(),
                self.blocking_pool.clone(),
            ),
        );
        Ok(())
    }

    fn context(&mut self, options: &Options, registry: &Registry) -> Result<Arc<Context>, Error> {
        self.contexts.retain(|context| context.strong_count() > 0);
        let mut open = self.contexts.iter().filter_map(Weak::upgrade);
        if let Some(context) = open.find(|context| context.wanted == options.urma_device) {
            return Ok(context);
        }
        let context = Arc::new(Context::open(options.urma_device.as_deref())?);
        socket::watch(
            registry,
            context.async_fd(),
            Source::Devices.token(),
            Interest::READABLE,
        )?;
        self.contexts.push(Arc::downgrade(&context));
        Ok(context)
    }

    fn handle_async_events(&mut self, events: &mut Events) {
        self.contexts.retain(|context| {
            let (Some(context), mut is_sound) = (context.upgrade(), true) else {
                return false;
            };
            while is_sound && let Some(async_event) = context.next_async_event() {
                match async_event {
                    // A link outlives a brief flap, so its retries decide.
                    AsyncEvent::PortDown => tracing::warn!("a URMA port is down"),
                    AsyncEvent::Fatal => is_sound = false,
                    AsyncEvent::ObjectFailed(_) | AsyncEvent::Other => {}
                }
                for endpoint in self.endpoints.iter_mut() {
                    endpoint.handle_async_event(&context, &async_event, events);
                }
            }
            is_sound
        });
    }

    /// Polls each awake link, and arms those that have been idle for `max_idle_polls` polls.
    fn poll_awake(&mut self, max_idle_polls: u32, events: &mut Events) {
        self.awake.retain(|&id| {
            let endpoint = self.endpoints.get(id.index());
            let Some(endpoint) = endpoint.filter(|endpoint| endpoint.id == id) else {
                return false;
            };
            let idle_polls = endpoint.idle_polls.unwrap_or(0);
            let will_sleep = idle_polls >= max_idle_polls;
            let was_busy = endpoint.poll(will_sleep, events);
            endpoint.idle_polls =
                (!will_sleep).then_some(if was_busy { 0 } else { idle_polls + 1 });
            !will_sleep
        });
    }

    fn wake(&mut self, index: usize) {
        if let Some(endpoint) = self.endpoints.get(index)
            && endpoint.idle_polls.replace(0).is_none()
        {
            self.awake.push(endpoint.id);
        }
    }
}

impl Fabric for Urma {
    fn post(&mut self, id: StreamId, work: &[Work], events: &mut Events) {
        if let Some(endpoint) = self.endpoints.get(id.index()) {
            endpoint.post(work, events);
            self.wake(id.index());
        }
    }

    fn handle_ready(&mut self, ready: &Ready, registry: &Registry, events: &mut Events) {
        let (source, index) = match Source::of(ready.token()) {
            Source::Devices => return self.handle_async_events(events),
            source @ (Source::Socket(index) | Source::Completions(index)) => (source, index),
        };
        match (self.endpoints.get(index), source) {
            (Some(endpoint), Source::Socket(_)) => endpoint.handle_socket(registry, events),
            (Some(endpoint), _) => endpoint.handle_wake_up(),
            (None, _) => {}
        }
        self.wake(index);
    }

    fn poll(&mut self, events: &mut Events) {
        self.poll_awake(IDLE_POLLS, events);
    }

    fn arm(&mut self, events: &mut Events) {
        self.poll_awake(0, events);
    }

    fn remove(&mut self, id: StreamId) {
        if let Some(endpoint) = self.endpoints.remove(id.index()) {
            self.blocking_pool.add(move || drop(endpoint));
        }
    }

    fn queue_number(&mut self, id: StreamId) -> Option<u32> {
        self.endpoints.get(id.index())?.number()
    }
}

impl Drop for Urma {
    /// The process may be about to exit, which unloads the library.
    fn drop(&mut self) {
        self.blocking_pool.wait_for_all();
    }
}

impl Source {
    fn token(self) -> Token {
        Kind::Urma.token(match self {
            Self::Devices => 0,
            Self::Socket(index) => 2 * index + 1,
            Self::Completions(index) => 2 * index + 2,
        })
    }

    fn of(token: Token) -> Self {
        match key(token) {
            0 => Self::Devices,
            key if key % 2 == 1 => Self::Socket(key / 2),
            key => Self::Completions(key / 2 - 1),
        }
    }
}
