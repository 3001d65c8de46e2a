//! Which rounds may vouch for one client's reads.

use std::time::Duration;

use super::{Proof, Round};
use crate::driver::Time;
use crate::io::Io;

#[derive(Debug, Default)]
pub(crate) struct Reader {
    /// The first round that was sent after the client's last reply from the server, unless that is yet to be.
    floor: Option<Round>,
    ticket: Option<Ticket>,
    head: Head,
    /// When its input was last read, if staleness is allowed. That can be long after the turn began, as on a busy host.
    read_at: Time,
}

/// Stands for requests that had all arrived before a round was sent.
#[derive(Clone, Copy, Debug)]
struct Ticket {
    round: Round,
    /// How many bytes at the end of the client's input are not among them.
    beyond: usize,
}

/// What has become of the client's head request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Head {
    #[default]
    New,
    Waiting,
    Hit,
    Miss,
}

impl Reader {
    /// Notes that more of the client's input has been read.
    #[inline]
    pub(crate) fn note_input(&mut self, bytes: usize, io: &Io) {
        if bytes > 0 && !io.settings.cache_staleness.is_zero() {
            self.read_at = io.now + io.streams.elapsed(io.now);
        }
        if let Some(ticket) = &mut self.ticket {
            ticket.beyond += bytes;
        }
    }

    /// Any request but a hit goes to the server, and no earlier round can vouch for a read that follows it.
    #[inline]
    pub(crate) fn end_request(&mut self) {
        if std::mem::take(&mut self.head) != Head::Hit {
            (self.floor, self.ticket) = (None, None);
        }
    }

    pub(super) fn has_missed(&self) -> bool {
        self.head == Head::Miss
    }

    pub(super) fn note_hit(&mut self) {
        self.head = Head::Hit;
    }

    pub(super) fn note_miss(&mut self) {
        self.head = Head::Miss;
    }

    /// The first round that is known to be sent after the head request arrived, which has this many bytes behind it.
    pub(super) fn round_after_head(&self, following: usize) -> Option<Round> {
        let covers = |it: &Ticket| self.head == Head::Waiting || following >= it.beyond;
        self.ticket.filter(covers).map(|it| it.round)
    }

    /// Notes that the head request waits for the `next` round, which vouches for all of the input but the last bytes.
    /// The client must await no reply.
    pub(super) fn take_ticket(&mut self, next: Round, beyond: usize) {
        self.floor.get_or_insert(next);
        (self.ticket, self.head) = (
            Some(Ticket {
                round: next,
                beyond,
            }),
            Head::Waiting,
        );
    }

    pub(super) fn note_wait(&mut self) {
        self.head = Head::Waiting;
    }

    /// Whether a round that was sent before the head request arrived is recent enough for it.
    pub(super) fn tolerates(&self, proof: Proof, staleness: Duration, now: Time) -> bool {
        self.floor.is_some_and(|it| proof.round >= it)
            && now.max(self.read_at) < proof.at + staleness
    }
}
