//! One stream, with a reactor of its own.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use rdmux_transport::{Event, Owner, Reactor, Status, StreamId};

use crate::{Config, Error, Result, TransportError, background};

/// Its reads and writes never block. Dropping it leaves the close to the background thread.
#[derive(Debug)]
pub(crate) struct Wire {
    /// `None` only while it is being dropped.
    reactor: Option<Reactor>,
    id: StreamId,
    events: Vec<Event>,
    pub(crate) owner: Owner,
}

impl Wire {
    /// Starts to connect.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let mut reactor =
            Reactor::new().map_err(|error| os_error("create an event loop", &error))?;
        Ok(Self {
            id: reactor.connect(&config.address, &config.link, 0),
            reactor: Some(reactor),
            events: Vec::new(),
            owner: Owner::current(),
        })
    }

    pub(crate) fn reactor(&mut self) -> &mut Reactor {
        self.reactor.as_mut().expect("it is there until the drop")
    }

    pub(crate) fn is_open(&mut self) -> Result<bool> {
        let id = self.id;
        match self.reactor().status(id) {
            Status::Connecting => Ok(false),
            Status::Failed(error) => Err(Error::Connect(error.clone())),
            _ => Ok(true),
        }
    }

    /// Waits until something may have changed, or `timeout` passes. Returns whether it has.
    pub(crate) fn poll(&mut self, timeout: Option<Duration>) -> Result<bool> {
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
        self.poll(timeout)?;
        Ok(timeout != Some(Duration::ZERO))
    }

    pub(crate) fn shutdown(&mut self) {
        let id = self.id;
        self.reactor().shutdown(id);
        self.reactor().flush();
    }

    pub(crate) fn close(&mut self) {
        let id = self.id;
        self.reactor().close(id);
        self.reactor().flush();
    }

    fn stream(&mut self) -> io::Result<rdmux_transport::Stream<'_>> {
        check(self.owner)?;
        let id = self.id;
        Ok(self.reactor().stream(id))
    }
}

/// A child has none of the rings' memory, and shares its parent's descriptors.
pub(crate) fn check(owner: Owner) -> Result<()> {
    owner.is_current().then_some(()).ok_or(Error::Forked)
}

pub(crate) fn os_error(step: &'static str, error: &io::Error) -> Error {
    let code = error.raw_os_error().unwrap_or(0);
    Error::Connect(TransportError::Os { step, code })
}

impl Read for Wire {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream()?.read(buffer)
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream()?.write(bytes)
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
