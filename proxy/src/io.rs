//! What everything on a worker's thread works with.

use std::io::Write;
use std::sync::Arc;

use rdmux_transport::{Options, Reactor, Status, StreamId};

use crate::buffer::Pool;
use crate::settings::Settings;
use crate::upstream::Upstream;

/// Large enough that most values take one read and one write, and small enough to stay in cache.
pub(crate) const SCRATCH_SIZE: usize = 512 << 10;

/// What a worker's sessions work with.
#[derive(Debug)]
pub(crate) struct Io {
    pub(crate) reactor: Reactor,
    pub(crate) pool: Pool,
    /// Where every read lands.
    pub(crate) scratch: Box<[u8]>,
    pub(crate) settings: Arc<Settings>,
    /// Which worker this is.
    pub(crate) number: usize,
}

impl Io {
    pub(crate) fn connect(&mut self, route: &Upstream, tag: Tag) -> StreamId {
        let options = self.options(route);
        self.reactor.connect(&route.address, &options, tag.into())
    }

    /// Each worker takes the next completion vector, so that their interrupts can be spread.
    pub(crate) fn options(&self, route: &Upstream) -> Options {
        let mut options = route.options.clone();
        options.completion_vector = options.completion_vector.wrapping_add(self.number as u32);
        options
    }

    /// Gives a client that is owed nothing else its last word.
    pub(crate) fn write_error(&mut self, client: StreamId, message: &str) {
        // An empty socket or ring has room for it, and a client that has left needs no reason.
        let _ = self.reactor.stream(client).write(&error_line(message));
    }

    pub(crate) fn report_first_contact(&mut self, link: StreamId) {
        match self.reactor.status(link) {
            Status::Connecting => return,
            Status::Failed(error) => drop(self.settings.upstream.report_failure(error)),
            _ => self.settings.upstream.report_success(),
        }
        self.reactor.close(link);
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
    /// The link that is opened at the start, to see whether the upstream is there.
    FirstContact,
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        match tag {
            Tag::Session(key) => (key as u64) << 2,
            Tag::Client(key) => (key as u64) << 2 | 1,
            Tag::Link(key) => (key as u64) << 2 | 2,
            Tag::FirstContact => 3,
        }
    }
}

impl From<u64> for Tag {
    fn from(number: u64) -> Self {
        let key = (number >> 2) as usize;
        match number & 3 {
            0 => Self::Session(key),
            1 => Self::Client(key),
            2 => Self::Link(key),
            _ => Self::FirstContact,
        }
    }
}
