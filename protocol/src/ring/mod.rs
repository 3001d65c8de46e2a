//! A byte stream over SEND and WRITE_WITH_IMM, as a state machine.
//!
//! The ring holds counters, not bytes. It says where in the driver's two buffers to copy to and
//! from, and which work requests to post.

mod close;
mod credit;
mod negotiation;
mod queue;
mod rx;
mod tx;

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::Violation;
use crate::control::{Grant, HALF_CLOSE, MESSAGE_SIZE, Message, SEVERAL_GRANTS};
use close::Close;
use credit::Credit;
use negotiation::Negotiation;
use queue::SendQueue;
use rx::Rx;
use tx::Tx;

/// The most grants that an end queues, and so the most windows that a ring can have.
pub const MAX_GRANTS: u32 = 16;

/// Which end of the link this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The end that connected. It opens the negotiation.
    Client,
    /// The end that accepted. It only answers, since Valkey's client knows no feature messages.
    Server,
}

/// The shape of one end's memory and queues.
#[derive(Clone, Debug)]
pub struct Config {
    /// Which end this is.
    pub role: Role,
    /// The size of the send ring.
    pub send_size: u32,
    /// The whole receive ring, as the peer must name it.
    pub receive: Grant,
    /// How many equal windows the receive ring is divided into, from 1 to [`MAX_GRANTS`]. More
    /// windows hand memory back sooner; fewer mean fewer stalls for a peer that holds one grant.
    pub windows: u32,
    /// How many work requests may await completion at once.
    pub queue_depth: u16,
    /// The most bytes that one work request may carry.
    pub max_write: u32,
    /// How often to probe the peer's device. `None` suits a fabric that notices a dead peer itself.
    pub keepalive: Option<Duration>,
    /// Whether each request uses up one of the peer's posted receives. A client then holds data back rather
    /// than use up the last.
    pub counts_receives: bool,
    /// Whether the send ring is the peer's receive ring itself, as over shared memory. Only its granted windows are
    /// then free.
    pub writes_in_place: bool,
}

impl Config {
    /// A ring of four windows with a send queue of 128, and no keepalives.
    pub fn new(role: Role, send_size: u32, receive: Grant) -> Self {
        Self {
            role,
            send_size,
            receive,
            windows: 4,
            queue_depth: 128,
            max_write: u32::MAX,
            keepalive: None,
            counts_receives: false,
            writes_in_place: false,
        }
    }
}

/// A work request. They must be posted in the order in which the ring gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// Counts up from zero and wraps. It goes to [`Ring::handle_completion`].
    pub id: u16,
    /// Whether the ring needs to hear of its completion.
    pub signalled: bool,
    /// What to do.
    pub operation: Operation,
}

/// The two operations that a fabric provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// SEND a control message.
    Send([u8; MESSAGE_SIZE]),
    /// WRITE_WITH_IMM, with the length as the immediate.
    Write {
        /// Where the bytes start in the send ring.
        source: u32,
        /// Where they go, and how many there are.
        target: Grant,
    },
}

impl From<Message> for Operation {
    fn from(message: Message) -> Self {
        Self::Send(message.encode())
    }
}

/// How far an orderly close has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// [`Ring::shutdown`] has not been called.
    Open,
    /// Disconnecting now could lose what was written.
    Closing,
    /// The peer has everything, and knows that no more follows. It may still send.
    HalfClosed,
    /// Nothing more will travel either way: disconnect.
    Closed,
}

/// The four stream positions. Each counts bytes since the link opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Placed in the send ring.
    pub tx_offset: u64,
    /// Handed to the device.
    pub tx_posted: u64,
    /// Announced by the peer's immediates.
    pub rx_offset: u64,
    /// Consumed by the reader.
    pub rx_pos: u64,
}

/// One end of a link.
///
/// In each turn of its loop, a driver:
///
/// 1. passes every completion to `handle_control`, `handle_immediate` or `handle_completion`;
/// 2. reads with `receive_span` and `consume`, and writes with `send_span` and `commit`;
/// 3. posts what `poll_work` gives until it gives `None`, so that all the turn's bytes leave as
///    one work request for each contiguous span;
/// 4. looks at `phase`, and sleeps no later than `poll_timeout`.
#[derive(Debug)]
pub struct Ring {
    tx: Tx,
    rx: Rx,
    queue: SendQueue,
    negotiation: Negotiation,
    close: Close,
    keepalive: Option<Keepalive>,
    credit: Option<Credit>,
}

#[derive(Debug)]
struct Keepalive {
    interval: Duration,
    due: Instant,
    /// The send queue's position after the last one. Only one may be outstanding: a peer that is
    /// busy or idle reposts no receives, and is still alive.
    mark: u64,
}

impl Ring {
    /// Starts a ring on a link that has just been established.
    ///
    /// # Panics
    ///
    /// If a size is zero, or the receive ring does not divide into `windows`.
    pub fn new(config: &Config, now: Instant) -> Self {
        Self {
            tx: Tx::new(config.send_size, config.max_write, config.writes_in_place),
            rx: Rx::new(config.receive, config.windows),
            queue: SendQueue::new(config.queue_depth, config.send_size),
            negotiation: Negotiation::new(config.role),
            close: Close::new(config.role, now),
            credit: (config.counts_receives && config.role == Role::Client).then(Credit::default),
            keepalive: config.keepalive.map(|interval| Keepalive {
                interval,
                due: now + interval,
                mark: 0,
            }),
        }
    }

    /// Takes a message that arrived by SEND.
    pub fn handle_control(&mut self, bytes: &[u8], now: Instant) -> Result<(), Violation> {
        match Message::decode(bytes)? {
            Message::GetServerFeature(_) if self.awaits_confirmation() => {
                if let Some(credit) = &mut self.credit {
                    credit.handle_answer();
                }
            }
            Message::GetServerFeature(_) if self.close.awaits_answer() => {
                self.close.handle_answer(&self.tx, &self.rx, now);
            }
            Message::GetServerFeature(features) => self.negotiation.handle_get(features)?,
            Message::SetClientFeature(features) => self.negotiation.handle_set(features)?,
            Message::Keepalive => {}
            Message::RegisterXferMemory(grant) => {
                self.tx.handle_grant(grant)?;
                self.negotiation.handle_grant();
            }
            Message::EndOfStream if self.negotiation.has(HALF_CLOSE) => self.rx.ended = true,
            Message::EndOfStream => return Err(Violation::OutOfTurn("EndOfStream")),
        }
        Ok(())
    }

    /// Takes the immediate of a WRITE_WITH_IMM that arrived.
    pub fn handle_immediate(&mut self, length: u32) -> Result<(), Violation> {
        self.rx.announce(length)
    }

    /// Takes the completion of a work request, which stands for all earlier ones too.
    pub fn handle_completion(&mut self, id: u16) {
        if let Some(position) = self.queue.complete(id) {
            self.tx.completed = position;
        }
    }

    /// The next unread bytes of the receive ring. More may follow at the ring's start.
    pub fn receive_span(&self) -> Range<usize> {
        self.rx.span()
    }

    /// Marks the first `count` bytes of [`receive_span`](Self::receive_span) as read.
    pub fn consume(&mut self, count: usize) {
        assert!(count <= self.receive_span().len());
        self.rx.pos += count as u64;
    }

    /// The next free bytes of the send ring. More may follow at the ring's start.
    pub fn send_span(&self) -> Range<usize> {
        match self.close.is_open() {
            true => self.tx.span(),
            false => 0..0,
        }
    }

    /// Marks the first `count` bytes of [`send_span`](Self::send_span) as filled.
    pub fn commit(&mut self, count: usize) {
        assert!(count <= self.send_span().len());
        self.tx.offset += count as u64;
    }

    /// Ends our half of the stream, after the bytes already committed.
    ///
    /// A peer without the half-close cannot be told so. It is given time to read and answer, and
    /// then the whole link becomes [`Phase::Closed`].
    pub fn shutdown(&mut self) {
        self.close.start();
    }

    /// Asks the server for a sign of life, which it gives only while its event loop runs. It does
    /// nothing on a ring that does not count receives.
    pub fn ping(&mut self) {
        if let Some(credit) = &mut self.credit {
            credit.want_answer();
        }
    }

    /// Whether the last [`ping`](Self::ping) has yet to be answered.
    pub fn awaits_pong(&self) -> bool {
        self.credit.as_ref().is_some_and(Credit::is_answer_wanted)
    }

    /// The next work request to post.
    pub fn poll_work(&mut self, now: Instant) -> Option<Work> {
        self.close.observe(&self.tx, &self.rx, &self.queue, now);
        if self.queue.is_full() {
            return None;
        }
        let (operation, must_signal) = match self.poll_routine() {
            Some(operation) => (operation, false),
            None => (
                self.poll_close(now)
                    .or_else(|| self.poll_keepalive(now))?
                    .into(),
                true,
            ),
        };
        if let Some(credit) = &mut self.credit {
            credit.note_post();
        }
        Some(self.queue.push(operation, self.tx.posted, must_signal))
    }

    /// Grants go before data, so that our backlog never holds up the peer.
    fn poll_routine(&mut self) -> Option<Operation> {
        let (several, is_settled) = (
            self.negotiation.has(SEVERAL_GRANTS),
            self.negotiation.is_settled(),
        );
        let message = (self.negotiation.poll_message())
            .or_else(|| self.rx.poll_grant(several).map(Message::RegisterXferMemory));
        let is_valkey = is_settled && !self.peer_is_extended();
        let (None, Some(credit)) = (message, &mut self.credit) else {
            return message
                .map(Operation::from)
                .or_else(|| self.tx.poll_write());
        };
        // Every question gets the same answer, so only one is asked at a time.
        if is_settled && !self.close.awaits_answer() && credit.poll_question(is_valkey) {
            return Some(negotiation::question().into());
        }
        credit
            .allows_data(is_valkey)
            .then(|| self.tx.poll_write())?
    }

    fn awaits_confirmation(&self) -> bool {
        self.credit.as_ref().is_some_and(Credit::awaits_answer)
    }

    fn poll_close(&mut self, now: Instant) -> Option<Message> {
        if self.tx.posted < self.tx.offset
            || !self.negotiation.is_settled()
            || self.awaits_confirmation()
        {
            return None;
        }
        let half_close = self.negotiation.has(HALF_CLOSE);
        self.close.poll_message(half_close, &self.queue, now)
    }

    fn poll_keepalive(&mut self, now: Instant) -> Option<Message> {
        let keepalive = self.keepalive.as_mut()?;
        if now < keepalive.due || !self.queue.has_completed(keepalive.mark) {
            return None;
        }
        keepalive.due = now + keepalive.interval;
        keepalive.mark = self.queue.next_mark();
        Some(Message::Keepalive)
    }

    /// When to call [`poll_work`](Self::poll_work) again if nothing else happens.
    pub fn poll_timeout(&self) -> Option<Instant> {
        if self.queue.is_full() {
            return None;
        }
        let keepalive = (self.keepalive.as_ref())
            .filter(|keepalive| self.queue.has_completed(keepalive.mark))
            .map(|keepalive| keepalive.due);
        keepalive
            .into_iter()
            .chain(
                self.close
                    .deadline(&self.queue)
                    .filter(|_| !self.awaits_confirmation()),
            )
            .min()
    }

    /// How far the close has come, as of the last [`poll_work`](Self::poll_work).
    pub fn phase(&self) -> Phase {
        match self.close.phase() {
            Phase::HalfClosed if self.rx.ended => Phase::Closed,
            phase => phase,
        }
    }

    /// Whether the peer has ended its half of the stream. Unread bytes may remain.
    pub fn peer_has_ended(&self) -> bool {
        self.rx.ended
    }

    /// Whether the peer has granted a window yet. A server that refuses a client never does.
    pub fn peer_has_granted(&self) -> bool {
        self.tx.was_granted()
    }

    /// Whether the negotiation has ended, so that [`peer_is_extended`](Self::peer_is_extended) is final.
    pub fn has_negotiated(&self) -> bool {
        self.negotiation.is_settled()
    }

    /// Whether the peer has agreed to any extension, which marks it as another rdmux.
    pub fn peer_is_extended(&self) -> bool {
        self.negotiation.has(SEVERAL_GRANTS | HALF_CLOSE)
    }

    /// What is left of the window that the next bytes will go to.
    pub fn window(&self) -> Option<Grant> {
        self.tx.window()
    }

    /// The stream positions.
    pub fn counters(&self) -> Counters {
        Counters {
            tx_offset: self.tx.offset,
            tx_posted: self.tx.posted,
            rx_offset: self.rx.offset,
            rx_pos: self.rx.pos,
        }
    }
}

/// The part of the stream from `position`, at most `count` long, that is contiguous in a ring.
fn span(position: u64, count: u64, size: u32) -> Range<usize> {
    let start = position % u64::from(size);
    let end = (start + count).min(u64::from(size));
    start as usize..end as usize
}
