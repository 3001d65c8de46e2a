//! rdmux's end of an *upgraded* connection: a client's socket, with the rings that `rdmux run` has put beside it.
//!
//! The two directions keep their order in different ways, so that the client's library needs no timer or buffer:
//!
//! - A reply goes on the socket only while its ring is empty. Replies that stay unread are taken back, and sent there.
//! - Requests on the socket may come before or after those in their ring, which says how many came before. The library
//!   adds to that ring only when it knows of every byte that has gone on the socket.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use rdmux_channel::span::{self, Source, Target};
use rdmux_channel::{Reader, Ring, Segment, State, WORTH_SPLITTING};

use crate::socket::Socket;

/// Once the ring of replies has filled, the stream is reported as writable again when this much is
/// free.
const ROOM: usize = Ring::SIZE / 8;

#[derive(Debug)]
pub(crate) struct Upgraded {
    pub(crate) socket: Socket,
    segment: Segment,
    /// Bytes that have been read from the socket, and must be delivered after those in the ring.
    held_back: Vec<u8>,
    /// How many bytes of requests were in the ring at the last poll, less those read since.
    polled_length: usize,
    /// Replies that have been accepted, and wait for room in the socket.
    unsent: Vec<u8>,
    is_full: bool,
    /// Where the unread replies began at the last sweep.
    swept: Option<(usize, usize)>,
    /// A request has come on the socket, and no reply has gone there to carry its acknowledgement.
    /// Under Nagle's algorithm, the client's kernel holds its next small write back until that
    /// comes.
    is_ack_due: bool,
    uses_nagle: bool,
}

impl Upgraded {
    pub(crate) fn new(socket: Socket, segment: Segment) -> Self {
        segment.requests().set_socket_taken(socket.received());
        segment.requests().promise(Reader::Asleep);
        Self {
            uses_nagle: segment.uses_nagle(),
            socket,
            segment,
            held_back: Vec::new(),
            polled_length: 0,
            unsent: Vec::new(),
            is_full: false,
            swept: None,
            is_ack_due: false,
        }
    }

    /// Whether either end has gone back to the socket.
    pub(crate) fn is_ended(&self) -> bool {
        self.segment.requests().state().is_ended
    }

    /// Whether the upgrade has ended and no bytes are left in the rings or the buffers, so that the
    /// socket alone will do.
    pub(crate) fn can_downgrade(&self) -> bool {
        let (requests, replies) = (
            self.segment.requests().state(),
            self.segment.replies().state(),
        );
        requests.is_ended
            && requests.is_empty()
            && replies.is_empty()
            && self.held_back.is_empty()
            && self.unsent.is_empty()
    }

    pub(crate) fn read(&mut self, target: Target<'_>) -> io::Result<usize> {
        // Reading the socket can show that the ring's bytes are next, and the other way round.
        for _ in 0..2 {
            let ring = self.segment.requests();
            let state = ring.state();
            let count = match ring.socket_before().saturating_sub(self.delivered()) {
                _ if state.is_empty() => self.read_socket_in_order(target)?,
                0 => Some(self.read_ring(state, target)?),
                ahead => return self.read_socket(target.take(ahead as usize)),
            };
            if let Some(count) = count {
                return Ok(count);
            }
        }
        Err(ErrorKind::WouldBlock.into())
    }

    /// How many of the socket's bytes have been passed on.
    fn delivered(&self) -> u64 {
        self.socket.received() - self.held_back.len() as u64
    }

    fn read_ring(&mut self, state: State, target: Target<'_>) -> io::Result<usize> {
        let ring = self.segment.requests();
        let count = span::copy([target], ring.filled(state), state.len());
        if !ring.consume(state, count) {
            let cause = "a client under `rdmux run` has damaged its shared memory";
            return Err(io::Error::new(ErrorKind::InvalidData, cause));
        }
        self.polled_length = self.polled_length.saturating_sub(count);
        Ok(count)
    }

    /// Reads the socket, when the ring has been seen to be empty. If the ring has gained bytes
    /// meanwhile, those of the socket's that follow them are held back. Returns `None` if nothing
    /// is left to deliver.
    fn read_socket_in_order(&mut self, target: Target<'_>) -> io::Result<Option<usize>> {
        let result = self.read_socket(target);
        let (count, ring) = (*result.as_ref().unwrap_or(&0), self.segment.requests());
        if ring.state().is_empty() {
            return result.map(Some);
        }
        let behind = self.delivered().saturating_sub(ring.socket_before());
        let ahead = (count as u64).saturating_sub(behind) as usize;
        let later = std::mem::take(&mut self.held_back);
        target
            .take(count)
            .skip(ahead)
            .append_to(&mut self.held_back);
        self.held_back.extend(later);
        Ok((ahead > 0).then_some(ahead))
    }

    fn read_socket(&mut self, target: Target<'_>) -> io::Result<usize> {
        if self.held_back.is_empty() {
            return self.receive(target);
        }
        let count = target.copy_from(self.held_back[..].into());
        self.held_back = self.held_back.split_off(count);
        Ok(count)
    }

    fn receive(&mut self, target: Target<'_>) -> io::Result<usize> {
        if !self.socket.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let ring = self.segment.requests();
        ring.set_socket_taken(u64::MAX);
        let result = self.socket.read(target);
        ring.set_socket_taken(self.socket.received());
        self.is_ack_due |= self.uses_nagle && result.is_ok();
        result
    }

    pub(crate) fn write(&mut self, sources: &[Source<'_>]) -> io::Result<usize> {
        self.flush()?;
        let (ring, total) = (self.segment.replies(), span::total(sources));
        let state = ring.state();
        if let Some(first) = waking_bytes(state).filter(|&it| it == 0 || total >= WORTH_SPLITTING) {
            let count = span::copy(ring.room(state), span::skip(sources, first), total);
            if count == 0 && total > 0 {
                self.is_full = true;
                return Err(ErrorKind::WouldBlock.into());
            }
            if self.commit(state, first, count, 0) {
                sources
                    .iter()
                    .filter(|it| !it.is_empty())
                    .take(first)
                    .for_each(|it| it.take(1).append_to(&mut self.unsent));
                // An error is ignored here, since the next write will meet it.
                let _ = self.flush();
                return Ok(first + count);
            }
        }
        if !self.segment.replies().state().is_empty() {
            self.reclaim(false);
            self.flush()?;
        }
        self.is_ack_due = false;
        self.socket.write(sources)
    }

    /// Lets `fill` put bytes straight into the client's ring, and returns how many it did. A sleeping client is woken by
    /// the first of them. If the client has changed its promise meanwhile, they go on the socket.
    pub(crate) fn fill(
        &mut self,
        fill: impl FnOnce(Target<'_>) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let ring = self.segment.replies();
        let state = ring.state();
        let (first, room) = (waking_bytes(state)?, ring.room(state)[0]);
        if room.is_empty() || !self.unsent.is_empty() {
            return None;
        }
        Some(fill(room).inspect(|&count| {
            let first = first.min(count);
            let for_socket = match count == 0 || self.commit(state, first, count, first) {
                true => first,
                false => {
                    self.reclaim(false);
                    count
                }
            };
            let room = self.segment.replies().room(state)[0];
            room.take(for_socket).append_to(&mut self.unsent);
            let _ = self.flush();
        }))
    }

    /// Whether [`fill`](Self::fill) will work again once the client has read.
    pub(crate) fn is_full(&self) -> bool {
        let state = self.segment.replies().state();
        !state.is_ended && state.len() == Ring::SIZE
    }

    /// Adds `count` bytes that have been copied to the ring, less the first `skipped` of those. Ahead of them, `first`
    /// more must go on the socket.
    fn commit(&mut self, seen: State, first: usize, count: usize, skipped: usize) -> bool {
        let ring = self.segment.replies();
        if seen.is_empty() {
            ring.set_socket_before(self.socket.sent() + first as u64);
        }
        // With no reply on the socket to carry it, the acknowledgement would wait for 40 ms.
        if std::mem::take(&mut self.is_ack_due) && first == 0 {
            let _ = rustix::net::sockopt::set_tcp_quickack(self.socket.as_fd(), true);
        }
        ring.commit(seen, count, |state| {
            state.skip(skipped);
            state.reader = Reader::Polling;
        })
    }

    /// Writes the unsent replies to the socket. It succeeds only if all have gone.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.socket.write(&[self.unsent[..].into()]) {
                Ok(count) => self.unsent = self.unsent.split_off(count),
                Err(error) => {
                    if error.kind() != ErrorKind::WouldBlock {
                        self.unsent = Vec::new();
                        self.segment.end();
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Moves the unread replies to the socket. `is_away` has later ones go there too, until the client polls again.
    fn reclaim(&mut self, is_away: bool) {
        // With an honest client, `unsent` holds at most the wake-up byte while the ring has
        // replies. The check keeps it to one ring's worth, whatever the client writes to the ring's
        // state.
        if let Some(unread) = self
            .segment
            .replies()
            .reclaim(is_away)
            .filter(|_| self.unsent.len() <= 1)
        {
            unread
                .into_iter()
                .for_each(|it| it.append_to(&mut self.unsent));
        }
        let _ = self.flush();
        self.segment.replies().end_move();
    }

    /// Ends the upgrade. Returns whether every reply has reached the socket.
    pub(crate) fn end(&mut self) -> bool {
        self.segment.end();
        self.reclaim(true);
        self.unsent.is_empty()
    }

    /// Tells the client that the ring of requests is polled, so that it need not wake us through
    /// the socket.
    pub(crate) fn start_polling(&self) {
        self.segment.requests().promise(Reader::Polling);
    }

    /// Returns whether the stream is worth trying again.
    pub(crate) fn poll(&mut self) -> bool {
        let length = self.segment.requests().state().len();
        let has_room = self.is_full && self.segment.replies().state().len() <= Ring::SIZE - ROOM;
        self.is_full &= !has_room;
        (std::mem::replace(&mut self.polled_length, length) < length) | has_room
    }

    /// Tells the client to wake us through the socket from now on. Returns whether the stream is
    /// worth trying again first.
    ///
    /// Requests that the stream's owner has been told of need no wake-up. A client cannot signal
    /// that it has made room, so a full ring of replies is moved to the socket.
    pub(crate) fn stop_polling(&mut self) -> bool {
        self.segment.requests().promise(Reader::Asleep);
        let has_news = self.poll();
        if !has_news && std::mem::take(&mut self.is_full) {
            self.reclaim(false);
            return true;
        }
        has_news
    }

    pub(crate) fn has_unread_replies(&self) -> bool {
        !self.segment.replies().state().is_empty()
    }

    /// Takes back replies of which none has been read since the last sweep. The client may be waiting in a way that its
    /// library does not see. Returns whether any are still in the ring.
    pub(crate) fn sweep(&mut self) -> bool {
        let state = self.segment.replies().state();
        let is_stale = self.swept.replace(state.head()) == Some(state.head()) || state.is_ended;
        if is_stale && !state.is_empty() {
            self.reclaim(true);
        }
        let has_unread = !is_stale && !state.is_empty();
        self.swept.take_if(|_| !has_unread);
        has_unread
    }
}

/// How many bytes of a reply must go on the socket, to wake the client, if the others may go in the ring.
fn waking_bytes(replies: State) -> Option<usize> {
    match replies.reader {
        _ if replies.is_ended => None,
        Reader::Polling => Some(0),
        Reader::Asleep if replies.is_empty() => Some(1),
        Reader::Asleep | Reader::Away => None,
    }
}
