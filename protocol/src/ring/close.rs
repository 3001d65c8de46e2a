//! Ending a stream without losing its last bytes.
//!
//! A completion only shows that bytes reached the peer's memory. That is enough for another rdmux,
//! but Valkey and its client both drop what they have not read once they see a disconnect. So
//! there are three ways to finish:
//!
//! - **To rdmux**, send `EndOfStream` and wait for its completion.
//! - **To a Valkey server**, send a *fence*: a `GetServerFeature` behind the last byte. Valkey
//!   answers from the handler that then reads its ring, so the commands will run. Their replies
//!   come a little later, so fence again until nothing has moved between two answers.
//! - **To Valkey's client**, which can be asked nothing, linger after the last completion.

use std::time::{Duration, Instant};

use super::queue::SendQueue;
use super::rx::Rx;
use super::tx::Tx;
use super::{Phase, Role, negotiation};
use crate::control::Message;

/// The pause between fences, in which a server can run what it has read and reply. It is short
/// because a blocked command whose client has left can still take an element meanwhile.
const SETTLE: Duration = Duration::from_millis(10);

/// On a link that has been idle this long, one fence is enough.
const IDLE: Duration = Duration::from_millis(100);

/// How long a server may keep sending after the first fence. A subscription never falls silent.
const FENCING_LIMIT: Duration = Duration::from_secs(5);

/// How long Valkey's client gets to wake up and read its last reply.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Close {
    role: Role,
    state: State,
    /// A count that changes whenever the peer has something new to deal with, and when it last did.
    progress: u64,
    active_at: Instant,
}

#[derive(Debug)]
enum State {
    Open,
    Flushing,
    Announcing { mark: u64 },
    Fencing(Fencing),
    Lingering { mark: u64 },
    HalfClosed,
    Closed,
}

#[derive(Debug)]
struct Fencing {
    /// When to post the next fence. `None` while one is unanswered.
    due: Option<Instant>,
    /// If `progress` still has this value at the next answer, the server has no more to say.
    silence: Option<u64>,
    first_answered_at: Option<Instant>,
}

impl Close {
    pub(super) fn new(role: Role, now: Instant) -> Self {
        Self {
            role,
            state: State::Open,
            progress: 0,
            active_at: now,
        }
    }

    pub(super) fn start(&mut self) {
        if self.is_open() {
            self.state = State::Flushing;
        }
    }

    /// Notes traffic, and finishes the steps that only wait.
    pub(super) fn observe(&mut self, tx: &Tx, rx: &Rx, queue: &SendQueue, now: Instant) {
        self.note_progress(tx, rx, now);
        match self.state {
            State::Announcing { mark } if queue.has_completed(mark) => {
                self.state = State::HalfClosed;
            }
            State::Lingering { .. } if self.deadline(queue).is_some_and(|at| at <= now) => {
                self.state = State::Closed;
            }
            _ => {}
        }
    }

    fn note_progress(&mut self, tx: &Tx, rx: &Rx, now: Instant) {
        let progress = match self.role {
            Role::Client => tx.posted + rx.offset + rx.granted,
            Role::Server => tx.completed,
        };
        if progress != self.progress {
            self.progress = progress;
            self.active_at = now;
        }
    }

    /// The message to post, signalled, now that every byte has been posted.
    pub(super) fn poll_message(
        &mut self,
        half_close: bool,
        queue: &SendQueue,
        now: Instant,
    ) -> Option<Message> {
        if let State::Flushing = self.state {
            let mark = queue.next_mark();
            if half_close {
                self.state = State::Announcing { mark };
                return Some(Message::EndOfStream);
            }
            if self.role == Role::Server {
                self.state = State::Lingering { mark };
                return Some(Message::Keepalive);
            }
            self.state = State::Fencing(Fencing {
                due: Some(now),
                silence: (now >= self.active_at + IDLE).then_some(self.progress),
                first_answered_at: None,
            });
        }
        let State::Fencing(fencing) = &mut self.state else {
            return None;
        };
        fencing.due.take_if(|due| *due <= now)?;
        Some(negotiation::question())
    }

    pub(super) fn awaits_answer(&self) -> bool {
        matches!(&self.state, State::Fencing(fencing) if fencing.due.is_none())
    }

    pub(super) fn handle_answer(&mut self, tx: &Tx, rx: &Rx, now: Instant) {
        self.note_progress(tx, rx, now);
        let State::Fencing(fencing) = &mut self.state else {
            return;
        };
        // A server that has no window may have replies that it cannot send, so its silence proves
        // nothing.
        let is_silent = fencing.silence == Some(self.progress) && !rx.is_exhausted();
        if is_silent || now >= *fencing.first_answered_at.get_or_insert(now) + FENCING_LIMIT {
            self.state = State::Closed;
        } else {
            fencing.silence = Some(self.progress);
            fencing.due = Some(now + SETTLE);
        }
    }

    pub(super) fn deadline(&self, queue: &SendQueue) -> Option<Instant> {
        match &self.state {
            State::Lingering { mark } if queue.has_completed(*mark) => {
                Some(self.active_at + LINGER)
            }
            State::Fencing(fencing) => fencing.due,
            _ => None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub(super) fn phase(&self) -> Phase {
        match self.state {
            State::Open => Phase::Open,
            State::HalfClosed => Phase::HalfClosed,
            State::Closed => Phase::Closed,
            _ => Phase::Closing,
        }
    }
}
