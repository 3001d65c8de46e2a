//! A ring and its memory: the byte stream that every fabric carries.

use std::io;
use std::time::{Duration, Instant};

use rdmux_channel::span::{Source, Target};
use rdmux_protocol::Violation;
use rdmux_protocol::ring::{Phase, Ring, Role};

use crate::Error;
use crate::exchange::Exchange;
use crate::fabric::Memory;
use crate::memory::Region;

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) ring: Ring,
    role: Role,
    send: Region,
    receive: Region,
    /// How the connection ended. Bytes that arrived before that can still be read.
    pub(crate) end: Option<Result<(), Error>>,
    /// Whether a writer is waiting for room, or for a window to flush into.
    pub(crate) is_full: bool,
    /// When the link was last seen to have bytes to send and no window.
    starved_at: Option<Instant>,
    /// The transport's own requests, while no owner has the link.
    exchange: Option<Box<Exchange>>,
    /// A write of just a line ending has come since the exchange began.
    has_split_write: bool,
}

impl Link {
    pub(crate) fn new(memory: Memory, now: Instant) -> Self {
        Self {
            ring: Ring::new(&memory.config, now),
            role: memory.config.role,
            send: memory.send,
            receive: memory.receive,
            end: None,
            is_full: false,
            starved_at: None,
            exchange: None,
            has_split_write: false,
        }
    }

    /// Whether its opening is complete.
    pub(crate) fn is_usable(&self) -> bool {
        // Valkey accepts a connection before it decides to refuse it, but then grants nothing.
        self.role == Role::Server || self.ring.peer_has_granted()
    }

    pub(crate) fn must_drain(&self) -> bool {
        self.role == Role::Client
            && self.end.is_none()
            && self.ring.has_negotiated()
            && !self.ring.peer_is_extended()
    }

    /// Call after each flush. Returns how long the link has waited for a grant since the previous
    /// call.
    pub(crate) fn time_without_window(&mut self, now: Instant) -> Duration {
        let counters = self.ring.counters();
        let is_starved = (self.is_full || counters.tx_posted < counters.tx_offset)
            && self.ring.window().is_none();
        std::mem::replace(&mut self.starved_at, is_starved.then_some(now))
            .map_or(Duration::ZERO, |at| now.saturating_duration_since(at))
    }

    /// The next unread bytes. More may follow at the ring's start.
    pub(crate) fn unread(&self) -> Source<'_> {
        self.receive.span(self.ring.receive_span()).as_source()
    }

    /// The next free bytes of the send ring, unless writing would fail.
    pub(crate) fn room(&self) -> Target<'_> {
        self.send.span(if self.end.is_none() {
            self.ring.send_span()
        } else {
            0..0
        })
    }

    pub(crate) fn read(&mut self, target: Target<'_>) -> io::Result<usize> {
        let mut done = 0;
        while let count @ 1.. = target.skip(done).copy_from(self.unread()) {
            self.ring.consume(count);
            done += count;
        }
        match &self.end {
            _ if done > 0 || target.is_empty() || self.ring.peer_has_ended() => Ok(done),
            Some(Ok(())) if self.ring.peer_is_extended() => {
                Err(Error::LinkLost("the peer stopped, or dropped the link".into()).into())
            }
            Some(Ok(())) => Ok(0),
            Some(Err(error)) => Err(error.clone().into()),
            None => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    pub(crate) fn write(&mut self, sources: &[Source<'_>]) -> io::Result<usize> {
        match &self.end {
            Some(Err(error)) => return Err(error.clone().into()),
            None if self.ring.phase() == Phase::Open => {}
            _ => return Err(io::ErrorKind::BrokenPipe.into()),
        }
        let mut done = 0;
        for mut rest in sources.iter().copied() {
            while !rest.is_empty() {
                let count = self.room().copy_from(rest);
                if count == 0 {
                    self.is_full = true;
                    return (done > 0)
                        .then_some(done)
                        .ok_or(io::ErrorKind::WouldBlock.into());
                }
                self.ring.commit(count);
                (rest, done) = (rest.skip(count), done + count);
            }
        }
        Ok(done)
    }

    #[inline]
    pub(crate) fn handle_immediate(&mut self, length: u32) -> Result<(), Violation> {
        self.has_split_write |= length == 2;
        self.ring.handle_immediate(length)
    }

    /// Starts an [`Exchange`], which [`advance_exchange`](Self::advance_exchange) carries out.
    pub(crate) fn start_exchange(
        &mut self,
        requests: &[u8],
        keeps_replies: bool,
    ) -> Result<(), Error> {
        self.has_split_write = false;
        self.exchange
            .get_or_insert_default()
            .start(requests, keeps_replies)
    }

    #[inline]
    pub(crate) fn advance_exchange(&mut self) {
        let Some(mut exchange) = self.exchange.take() else {
            return;
        };
        // A link that has ended is dealt with by whoever notes that.
        exchange.note_sent(self.write(&[exchange.unsent().into()]).unwrap_or(0));
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = self.read((&mut buffer[..]).into()) {
            exchange.handle_bytes(&buffer[..count]);
        }
        self.exchange = Some(exchange);
    }

    pub(crate) fn is_exchanging(&self) -> bool {
        self.exchange.is_some()
    }

    pub(crate) fn exchange_outcome(&self) -> Option<Result<&[u8], Error>> {
        self.exchange.as_ref()?.outcome()
    }

    /// Returns whether a string's line ending came in a write of its own.
    pub(crate) fn end_exchange(&mut self) -> bool {
        self.exchange = None;
        self.has_split_write
    }

    /// Throws away what has arrived, so that the peer never waits for a window.
    pub(crate) fn discard_input(&mut self) {
        while let count @ 1.. = self.ring.receive_span().len() {
            self.ring.consume(count);
        }
    }
}
