//! What everything on a worker's thread works with.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;

use rdmux_transport::{Error, Options, Reactor, RingSize, StreamId};

use crate::buffer::Pool;
use crate::observe::Counters;
use crate::scratch::Scratch;
use crate::settings::Settings;
use crate::upstream::{Destination, Routes, Upstream};

/// What a worker's sessions work with.
#[derive(Debug)]
pub(crate) struct Io {
    pub(crate) reactor: Reactor,
    pub(crate) pool: Pool,
    pub(crate) scratch: Scratch,
    pub(crate) settings: Arc<Settings>,
    /// Which worker this is.
    pub(crate) number: usize,
    pub(crate) counters: Counters,
    /// Microseconds since the worker started, as of this turn's poll.
    pub(crate) clock: u64,
    pub(crate) destination: Destination,
    pub(crate) routes: Arc<Routes>,
    generation: u64,
}

impl Io {
    pub(crate) fn new(
        number: usize,
        settings: &Arc<Settings>,
        routes: &Arc<Routes>,
    ) -> io::Result<Self> {
        let mut reactor = Reactor::new()?;
        reactor.set_polling(settings.polling);
        routes.subscribe(reactor.waker());
        Ok(Self {
            reactor,
            pool: Pool::new(settings.share_of(settings.max_total_buffer)),
            scratch: Scratch::allocate(),
            settings: Arc::clone(settings),
            number,
            counters: Counters::default(),
            clock: 0,
            generation: routes.generation(),
            destination: routes.current(),
            routes: Arc::clone(routes),
        })
    }

    /// Brings the destination up to date, and returns how many times it has changed.
    #[inline]
    pub(crate) fn follow_route(&mut self) -> u64 {
        let generation = self.routes.generation();
        if mem::replace(&mut self.generation, generation) != generation {
            self.destination = self.routes.current();
        }
        generation
    }

    /// Logs a failure to connect, which may change the route. Returns the error to give a client.
    pub(crate) fn report_failure(&mut self, route: &Arc<Upstream>, error: &Error) -> String {
        let reason = route.report_failure(error);
        self.routes.handle_failure(route, error);
        self.follow_route();
        reason
    }

    pub(crate) fn connect(&mut self, route: &Upstream, ring_size: RingSize, tag: Tag) -> StreamId {
        let options = self.options(ring_size);
        self.reactor.connect(&route.address, &options, tag.into())
    }

    /// Each worker takes the next completion vector, so that their interrupts can be spread.
    pub(crate) fn options(&self, ring_size: RingSize) -> Options {
        let mut options = self.settings.link.clone();
        options.ring_size = ring_size;
        options.completion_vector = options.completion_vector.wrapping_add(self.number as u32);
        options
    }

    /// Gives a client that is owed nothing else its last word.
    pub(crate) fn write_error(&mut self, client: StreamId, message: &str) {
        // An empty socket or ring has room for it, and a client that has left needs no reason.
        let _ = self.reactor.stream(client).write(&error_line(message));
    }
}

/// An error reply. Whatever the message holds, it stays one line.
pub(crate) fn error_line(message: &str) -> Vec<u8> {
    format!("-{}\r\n", message.replace(['\r', '\n'], " ")).into_bytes()
}

/// The message in an error reply.
pub(crate) fn error_text(reply: &[u8]) -> String {
    let text = String::from_utf8_lossy(reply);
    text.trim_start_matches('-').trim_end().to_owned()
}

/// Whose stream an event is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tag {
    Session(usize),
    Client(usize),
    Link(usize),
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        match tag {
            Tag::Session(key) => (key as u64) << 2,
            Tag::Client(key) => (key as u64) << 2 | 1,
            Tag::Link(key) => (key as u64) << 2 | 2,
        }
    }
}

impl From<u64> for Tag {
    fn from(number: u64) -> Self {
        let key = (number >> 2) as usize;
        match number & 3 {
            0 => Self::Session(key),
            1 => Self::Client(key),
            _ => Self::Link(key),
        }
    }
}
