//! The replies that a link owes, and who takes each.

use std::collections::VecDeque;

use super::run::{Framing, Run};
use super::{Piece, Setup};
use crate::driver::{ClientId, Time};
use crate::io::{Io, TIMED_OUT};
use crate::metrics::Stamp;
use crate::resp::error_line;

/// Who takes a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Taker {
    Client(ClientId, Purpose),
    Setup(Setup),
    Checker,
    Cache,
    /// The link, which has loaded a script ahead of a client's request.
    Script,
    /// It stands for all the framing of a [run](super::run) of this many commands.
    Run(u32),
    /// Nobody, since its request has timed out.
    Late,
    Nobody,
}

/// What a client's reply is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The client gets it, and the proxy does not look at it.
    Forward,
    /// The client gets it, and the proxy notes from its start whether the request succeeded.
    Tracked,
    /// The proxy reads it whole, and the client does not get it.
    Private,
    /// It is for the client's job of this number.
    Job(u32),
}

#[derive(Debug, Default)]
pub(super) struct Owed {
    replies: VecDeque<Reply>,
    /// How many of them are to requests that have timed out.
    late: usize,
    run: Run,
    /// The first error in the framing of the run that is being answered.
    run_error: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) taker: Taker,
    pub(super) stamp: Stamp,
    pub(super) sent_at: Time,
    /// The position of its request in the link's output.
    pub(super) position: u64,
}

impl Reply {
    /// Counts a piece of it in the metrics, if it is a client's.
    #[inline]
    pub(super) fn count(&self, piece: Piece<'_>, is_leased: bool, io: &mut Io) {
        let Taker::Client(client, purpose) = self.taker else {
            return;
        };
        // A job's error may be a redirect, which its client never sees.
        if piece.is_first() && matches!(purpose, Purpose::Forward | Purpose::Tracked) {
            io.tally.count_if_error(self.stamp, piece.bytes);
        }
        if piece.is_last && purpose != Purpose::Private {
            let micros = io.now.micros_since(self.sent_at);
            match is_leased {
                true => io.counters.leased_latency.record(micros),
                false => io.counters.shared_latency.record(micros),
            }
            io.tally
                .count_reply(client, self.stamp, piece.length, micros);
        }
    }
}

impl Owed {
    pub(super) fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    pub(super) fn get(&self, place: usize) -> Option<&Reply> {
        self.replies.get(place)
    }

    pub(super) fn takers(&self) -> impl Iterator<Item = Taker> {
        self.replies.iter().map(|reply| reply.taker)
    }

    pub(super) fn has_late(&self) -> bool {
        self.late > 0
    }

    pub(super) fn push(&mut self, reply: Reply) {
        self.replies.push_back(reply);
    }

    pub(super) fn pop(&mut self) -> Option<Taker> {
        let taker = self.replies.pop_front()?.taker;
        self.late -= usize::from(matches!(taker, Taker::Late));
        Some(taker)
    }

    /// Has the reply at this place dropped when it comes, since its client no longer waits for it.
    pub(super) fn disown(&mut self, place: usize, io: &mut Io) {
        let reply = &mut self.replies[place];
        // Only a forwarded request's timeout is counted here. A job's error is counted when it is
        // delivered, and any other timeout closes its client.
        if let Taker::Client(_, Purpose::Forward) = reply.taker {
            io.tally.count_if_error(reply.stamp, &error_line(TIMED_OUT));
        }
        reply.taker = Taker::Late;
        self.late += 1;
    }

    /// Whether the next reply is to the `EXEC` of a run.
    pub(super) fn awaits_exec(&self) -> bool {
        matches!(self.run, Run::Queueing(0))
    }

    /// Takes the start of a reply to the framing of the run that is first. Returns whether `MULTI` was refused.
    pub(super) fn handle_framing(&mut self, count: u32, reply: &[u8]) -> Result<bool, String> {
        self.run_error.take_if(|_| self.run == Run::Opening);
        if reply.starts_with(b"-") {
            self.run_error.get_or_insert_with(|| reply.into());
        }
        let framing = self.run.advance(count, reply)?;
        if framing == Framing::Fails {
            let exec = Reply {
                taker: Taker::Nobody,
                ..self.replies[count as usize]
            };
            self.replies.insert(count as usize + 1, exec);
        }
        if framing != Framing::Continues {
            self.pop();
        }
        Ok(framing == Framing::Fails)
    }

    /// The taker of the next command of a run that has been refused, which will get no reply.
    pub(super) fn pop_refused(&mut self) -> Option<(Taker, Option<Vec<u8>>)> {
        self.run = match self.run {
            Run::Refused(1) => Run::Opening,
            Run::Refused(left) => Run::Refused(left - 1),
            _ => return None,
        };
        Some((self.pop()?, self.run_error.take()))
    }
}
