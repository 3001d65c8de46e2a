//! What the clients ask for: totals for each command and each kind of error, and samples while somebody watches.

mod sampler;

use std::time::Duration;

use rdmux_protocol::command::Command;

use super::Histogram;
use crate::driver::{ClientId, Time};
use crate::resp::command;
use sampler::Sampler;
pub use sampler::{HotKey, LargeReply, Samples, SlowReply};

/// The first words of the errors that are counted apart. `rdmux` stands for the proxy's own `ERR rdmux ...`,
/// `handshake` for the refusal of an offer that libraries make on every connection and can do without, and
/// `other` for the rest, since a script can make up any number of words.
pub const ERROR_KINDS: [&str; 27] = [
    "other",
    "handshake",
    "rdmux",
    "ERR",
    "ASK",
    "BUSY",
    "BUSYGROUP",
    "BUSYKEY",
    "CLUSTERDOWN",
    "CROSSSLOT",
    "DENIED",
    "EXECABORT",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOAUTH",
    "NOGROUP",
    "NOPERM",
    "NOREPLICAS",
    "NOSCRIPT",
    "OOM",
    "READONLY",
    "TRYAGAIN",
    "UNBLOCKED",
    "WRONGPASS",
    "WRONGTYPE",
];

/// What goes along with a request, so that its reply can be counted. The default belongs to no known command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    command: u16,
    /// The number of the sampler's record of the request, or 0.
    record: u16,
}

/// One command's totals.
#[derive(Clone, Debug, Default)]
pub struct CommandTotals {
    /// Requests taken from clients.
    pub requests: u64,
    /// Error replies that clients were given.
    pub errors: u64,
    /// Microseconds from sending a request to having its whole reply.
    pub latency: Histogram,
}

#[derive(Debug)]
pub(crate) struct Tally {
    /// By each command's number.
    commands: Box<[CommandTotals]>,
    errors: [u64; ERROR_KINDS.len()],
    /// The numbers of the commands whose errors are of the kind `handshake`.
    offers: [u16; 3],
    sampler: Option<Box<Sampler>>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            commands: vec![CommandTotals::default(); Command::MAX_NUMBER + 1].into(),
            errors: Default::default(),
            offers: [&b"SETINFO"[..], b"MAINT_NOTIFICATIONS", b"CAPA"]
                .map(|it| Command::of(&command(&[b"CLIENT", it])).number()),
            sampler: None,
        }
    }
}

impl Tally {
    /// Takes a request, or its start, when it is first looked at.
    #[inline]
    pub(crate) fn stamp(
        &mut self,
        client: ClientId,
        command: &Command,
        request: &[u8],
        now: Time,
    ) -> Stamp {
        let sample = self
            .sampler
            .is_some()
            .then(|| self.sample(client, command, request, now));
        Stamp {
            command: command.number(),
            record: sample.unwrap_or(0),
        }
    }

    #[cold]
    fn sample(&mut self, client: ClientId, command: &Command, request: &[u8], now: Time) -> u16 {
        self.sampler.take_if(|it| it.is_unwatched(now));
        (self.sampler.as_mut()).map_or(0, |it| it.note_request(client, command, request, now))
    }

    pub(crate) fn count_request(&mut self, stamp: Stamp) {
        self.commands[usize::from(stamp.command)].requests += 1;
    }

    /// Takes a server's whole reply.
    #[inline]
    pub(crate) fn count_reply(
        &mut self,
        client: ClientId,
        stamp: Stamp,
        length: usize,
        micros: u64,
    ) {
        self.commands[usize::from(stamp.command)]
            .latency
            .record(micros);
        if let Some(sampler) = &mut self.sampler {
            sampler.note_reply(client, stamp, length, Duration::from_micros(micros));
        }
    }

    /// Takes the start of a reply that a client is given, from a server or from the proxy.
    #[inline]
    pub(crate) fn count_if_error(&mut self, stamp: Stamp, reply: &[u8]) {
        if let [b'-', error @ ..] = reply {
            self.commands[usize::from(stamp.command)].errors += 1;
            self.errors[kind_of(error, self.offers.contains(&stamp.command))] += 1;
        }
    }

    /// The commands that have been seen. All that are not built in are `other`.
    pub(crate) fn commands(&self) -> impl Iterator<Item = (String, CommandTotals)> {
        let seen = (0..)
            .zip(&self.commands)
            .filter(|(_, it)| it.requests + it.errors > 0);
        seen.map(|(number, totals)| (command_name(number), totals.clone()))
    }

    pub(crate) fn errors(&self) -> [u64; ERROR_KINDS.len()] {
        self.errors
    }

    pub(crate) fn samples(&mut self, now: Time) -> Samples {
        self.sampler.take_if(|it| it.is_unwatched(now));
        self.sampler
            .get_or_insert_with(|| Box::new(Sampler::new(now)))
            .report(now)
    }
}

fn command_name(number: u16) -> String {
    Command::name_of(number).unwrap_or_else(|| "other".into())
}

fn kind_of(error: &[u8], is_offer: bool) -> usize {
    let word = match error.starts_with(b"ERR rdmux ") {
        true => Some(&b"rdmux"[..]),
        false if is_offer => Some(&b"handshake"[..]),
        false => error.split(u8::is_ascii_whitespace).next(),
    };
    let kind = ERROR_KINDS
        .iter()
        .position(|it| Some(it.as_bytes()) == word);
    kind.unwrap_or(0)
}
