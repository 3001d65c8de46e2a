//! One stream, with a reactor of its own.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Boundary, RequestStream};
use rdmux_protocol::session::Change;
use rdmux_transport::{Event, Owner, Reactor, Status, StreamId};

use crate::{Address, Config, Error, Result, TransportError, background};

/// How often a call that waits asks its [`Interrupt`].
pub(crate) const INTERRUPT_CHECK: Duration = Duration::from_millis(50);

/// Says whether the program wants a call that waits to give up.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Interrupt(pub(crate) Option<fn() -> bool>);

impl Interrupt {
    pub(crate) fn is_raised(self) -> bool {
        self.0.is_some_and(|is_raised| is_raised())
    }
}

/// Two configs that differ only in this make the same connection, so they are equal.
impl PartialEq for Interrupt {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Interrupt {}

/// A link whose reads and writes never block. Dropping it leaves the close to the background thread.
#[derive(Debug)]
pub struct Wire {
    /// `None` only while it is being dropped.
    reactor: Option<Reactor>,
    id: StreamId,
    events: Vec<Event>,
    interrupt: Interrupt,
    checked_at: Instant,
    /// What has been written, while the link could be recycled.
    requests: Option<RequestStream>,
    /// Nothing has been read since the last write. The server may be holding that back, and drops it only at a close.
    is_unanswered: bool,
    has_login: bool,
    pub(crate) owner: Owner,
}

impl Wire {
    /// Starts to connect.
    pub fn new(config: &Config) -> Result<Self> {
        let parked = (!config.link.claimant.usage.is_brief())
            .then(|| background::take_parked(&config.address));
        let reactor = parked.flatten().map_or_else(Reactor::new, Ok);
        let mut reactor = reactor.map_err(|error| os_error("create an event loop", &error))?;
        let options = config.link_options();
        Ok(Self {
            interrupt: config.interrupt,
            checked_at: Instant::now(),
            id: reactor.connect(&config.address, &options, 0),
            requests: matches!(config.address, Address::Rdma(_)).then(RequestStream::default),
            is_unanswered: false,
            has_login: options.claimant.login.is_some(),
            reactor: Some(reactor),
            events: Vec::new(),
            owner: Owner::current(),
        })
    }

    /// The event loop that drives the link.
    pub fn reactor(&mut self) -> &mut Reactor {
        self.reactor.as_mut().expect("it is there until the drop")
    }

    /// Whether it has finished opening.
    pub fn is_open(&mut self) -> Result<bool> {
        let (id, has_login) = (self.id, self.has_login);
        match self.reactor().status(id) {
            Status::Connecting => Ok(false),
            Status::Failed(TransportError::Login(refusal)) if has_login => {
                Err(Error::Setup(refusal.clone()))
            }
            Status::Failed(error) => Err(Error::Connect(error.clone())),
            _ => {
                if !self.reactor().must_drain(id) {
                    self.requests = None;
                }
                Ok(true)
            }
        }
    }

    /// Polls it if its owner has not for this long. The owner's next poll gets the news, and any error.
    pub(crate) fn poll_if_neglected(&mut self, duration: Duration) {
        let id = self.id;
        if self.reactor().now().elapsed() >= duration && self.poll(Some(Duration::ZERO)).is_ok() {
            self.reactor().requeue(id);
            // An event loop may be watching the descriptor.
            self.reactor().waker().wake();
        }
    }

    /// Waits until something may have changed, or `timeout` passes. Returns whether it has.
    pub fn poll(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let mut events = std::mem::take(&mut self.events);
        self.reactor()
            .poll(&mut events, timeout)
            .map_err(Error::lost)?;
        self.events = events;
        Ok(!self.events.is_empty())
    }

    /// Like `poll`, but returns false only once the deadline has passed.
    pub(crate) fn wait(&mut self, deadline: Option<Instant>) -> Result<bool> {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if self.interrupt.0.is_none() {
            self.poll(timeout)?;
        } else {
            self.poll(Some(
                timeout.map_or(INTERRUPT_CHECK, |it| it.min(INTERRUPT_CHECK)),
            ))?;
            if self.checked_at.elapsed() >= INTERRUPT_CHECK {
                self.checked_at = Instant::now();
                if self.interrupt.is_raised() {
                    return Err(Error::Interrupted);
                }
            }
        }
        Ok(timeout != Some(Duration::ZERO))
    }

    pub(crate) fn overflow_address(&mut self) -> Option<Address> {
        let id = self.id;
        self.reactor().overflow_address(id).cloned()
    }

    pub(crate) fn peer_expires_at(&mut self) -> Option<std::time::SystemTime> {
        let id = self.id;
        self.reactor().peer_expires_at(id)
    }

    pub(crate) fn shutdown(&mut self) {
        let id = self.id;
        self.reactor().shutdown(id);
        self.reactor().flush();
    }

    /// Starts to close it, or to recycle it. Later polls finish that.
    pub fn close(&mut self) {
        let id = self.id;
        match self
            .requests
            .take()
            .is_some_and(|it| it.is_between_requests() && !self.is_unanswered)
        {
            true => self.reactor().recycle(id),
            false => self.reactor().close(id),
        }
        self.reactor().flush();
    }

    fn stream(&mut self) -> io::Result<rdmux_transport::Stream<'_>> {
        refuse_if_forked(self.owner)?;
        let id = self.id;
        Ok(self.reactor().stream(id))
    }
}

/// A forked child has none of the rings' memory, and shares its parent's descriptors.
pub(crate) fn refuse_if_forked(owner: Owner) -> Result<()> {
    owner.is_current().then_some(()).ok_or(Error::Forked)
}

/// Whether a link that has carried this request must be closed after use. Replies are not followed here, so a
/// request that may block is taken to be blocking still.
fn spoils_link(request: &[u8]) -> bool {
    let behaviour = Behaviour::of(request);
    matches!(
        behaviour,
        Behaviour::Block | Behaviour::Wait | Behaviour::WaitAof
    ) || Change::may_outlast_reset(behaviour, request)
}

pub(crate) fn os_error(step: &'static str, error: &io::Error) -> Error {
    let code = error.raw_os_error().unwrap_or(0);
    Error::Connect(TransportError::Os { step, code })
}

impl AsMut<Self> for Wire {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl Read for Wire {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream()?.read(buffer)?;
        self.is_unanswered = false;
        Ok(count)
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.stream()?.write(bytes)?;
        self.is_unanswered |= count > 0;
        self.requests.take_if(|requests| {
            let mut is_spoiled = false;
            requests.scan(&bytes[..count], |it| {
                is_spoiled |= matches!(it, Boundary::Start(it) if spoils_link(it))
            });
            is_spoiled
        });
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream()?.flush()
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            // Freeing any of it would end the parent's link.
            return std::mem::forget(self.reactor.take());
        }
        self.close();
        if let Some(reactor) = self.reactor.take().filter(|reactor| !reactor.is_empty()) {
            background::finish(reactor);
        }
    }
}
