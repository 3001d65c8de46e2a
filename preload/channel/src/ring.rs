//! One direction's bytes in shared memory.
//!
//! All that the two ends must agree on is in one word, which they change by compare-and-swap. So a writer cannot
//! add bytes just as the reader goes to sleep, nor take back bytes that the reader has had. The peer may write
//! anything there: every value names bytes inside the ring.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::span::{Source, Span, Target};

/// How often a change is tried. An honest peer makes it fail only by making progress of its own.
const TRIES: usize = 4096;

/// A view of one direction of a [`Segment`](crate::Segment).
#[derive(Clone, Copy, Debug)]
pub struct Ring<'a> {
    pub(crate) header: &'a Header,
    pub(crate) bytes: Target<'a>,
}

#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct Header {
    state: AtomicU64,
    socket_before: AtomicU64,
    socket_taken: AtomicU64,
    pub(crate) uses_nagle: AtomicU64,
}

/// What the reader has promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Nothing, so every byte goes by the socket.
    Away = 0,
    /// It will look at the ring once the socket has woken it.
    Asleep = 1,
    /// It is polling the ring, and needs no wake-up.
    Polling = 2,
}

/// A ring's word, unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    start: usize,
    length: usize,
    /// A count of the times that `start` has jumped, or has gone a whole lap. By it a slow reader
    /// learns that the bytes which it copied are no longer the next.
    epoch: usize,
    /// What the reader has promised.
    pub reader: Reader,
    /// The writer has yet to put some bytes on the socket: replies that it has taken back, or the end of a request.
    pub is_moving: bool,
    /// No byte will be added again.
    pub is_ended: bool,
}

const FIELD: usize = (1 << 20) - 1;

impl State {
    fn unpack(word: u64) -> Self {
        Self {
            start: word as usize % Ring::SIZE,
            length: ((word >> 20) as usize & FIELD).min(Ring::SIZE),
            epoch: (word >> 40) as usize & FIELD,
            reader: match word >> 60 & 3 {
                1 => Reader::Asleep,
                2 => Reader::Polling,
                _ => Reader::Away,
            },
            is_moving: word >> 62 & 1 == 1,
            is_ended: word >> 63 == 1,
        }
    }

    fn pack(self) -> u64 {
        self.start as u64
            | (self.length as u64) << 20
            | ((self.epoch & FIELD) as u64) << 40
            | (self.reader as u64) << 60
            | u64::from(self.is_moving) << 62
            | u64::from(self.is_ended) << 63
    }

    /// How many bytes are unread.
    pub fn len(self) -> usize {
        self.length
    }

    /// Whether all have been read.
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// Counts the first bytes as read.
    pub fn skip(&mut self, count: usize) {
        self.start = (self.start + count) % Ring::SIZE;
        self.length = self.length.saturating_sub(count);
    }

    /// A value that changes when bytes are read or taken back.
    pub fn head(self) -> (usize, usize) {
        (self.epoch, self.start)
    }

    /// A value that changes when bytes are added.
    pub fn tail(self) -> (usize, usize) {
        (self.epoch, (self.start + self.length) % Ring::SIZE)
    }
}

impl<'a> Ring<'a> {
    /// How many bytes it holds.
    pub const SIZE: usize = 512 << 10;

    /// The ring's state now.
    pub fn state(self) -> State {
        State::unpack(self.header.state.load(Acquire))
    }

    /// Changes its state, unless `change` returns false. Returns the state before, if it did.
    pub fn update(self, mut change: impl FnMut(&mut State) -> bool) -> Option<State> {
        let mut tries = 0..TRIES;
        let result = self.header.state.fetch_update(AcqRel, Acquire, |word| {
            let mut state = State::unpack(word);
            tries.next()?;
            change(&mut state).then(|| state.pack())
        });
        result.ok().map(State::unpack)
    }

    /// How many bytes of the socket's come before those in the ring. Call [`state`](Self::state) first.
    pub fn socket_before(self) -> u64 {
        self.header.socket_before.load(Acquire)
    }

    /// Sets [`socket_before`](Self::socket_before). Only the writer may, and only while the ring is
    /// empty.
    pub fn set_socket_before(self, count: u64) {
        self.header.socket_before.store(count, Release);
    }

    /// How many bytes rdmux has read from the socket, or `u64::MAX` during a read. Only the ring of requests has this.
    pub fn socket_taken(self) -> u64 {
        self.header.socket_taken.load(Acquire)
    }

    /// Sets [`socket_taken`](Self::socket_taken). Only the reader may.
    pub fn set_socket_taken(self, count: u64) {
        self.header.socket_taken.store(count, Release);
    }

    /// The bytes that were unread in `state`.
    pub fn filled(self, state: State) -> [Source<'a>; 2] {
        self.run(state.start, state.length).map(Span::as_source)
    }

    /// The room that there was in `state`. An empty ring starts again at its first byte, so that small messages
    /// touch one page.
    pub fn room(self, state: State) -> [Target<'a>; 2] {
        let start = if state.is_empty() { 0 } else { state.tail().1 };
        self.run(start, Self::SIZE - state.length)
    }

    fn run(self, start: usize, length: usize) -> [Target<'a>; 2] {
        let first = self.bytes.skip(start).take(length);
        [first, self.bytes.take(length - first.len())]
    }

    /// Adds `count` bytes that have been copied to the [`room`](Self::room) of `seen`, and applies `change` with them.
    /// It fails if the reader's promise has changed meanwhile.
    pub fn commit(self, seen: State, count: usize, change: impl Fn(&mut State)) -> bool {
        let added = self.update(|state| {
            let is_same = (state.reader, state.epoch) == (seen.reader, seen.epoch);
            if seen.is_empty() {
                (state.start, state.epoch) = (0, state.epoch + 1);
            }
            state.length += count;
            change(state);
            is_same && !state.is_ended && state.length <= Self::SIZE
        });
        added.is_some()
    }

    /// Marks `count` bytes as read, which have been copied from what was [`filled`](Self::filled) in `seen`. It fails
    /// if someone else has had them meanwhile.
    pub fn consume(self, seen: State, count: usize) -> bool {
        let taken = self.update(|state| {
            let is_same = state.head() == seen.head() && count <= state.length;
            state.skip(count);
            // After a whole lap the start alone would not show it.
            state.epoch += usize::from(count == Self::SIZE);
            is_same
        });
        taken.is_some()
    }

    /// For the writer: empties the ring, and returns what was unread. `is_away` withdraws the reader's promise.
    /// Call [`end_move`](Self::end_move) once the bytes have been offered to the socket.
    pub fn reclaim(self, is_away: bool) -> Option<[Source<'a>; 2]> {
        let before = self.update(|state| {
            state.is_moving = !state.is_empty();
            (state.length, state.epoch) = (0, state.epoch + 1);
            if is_away {
                state.reader = Reader::Away;
            }
            true
        });
        before.map(|state| self.filled(state))
    }

    /// Lets a reader stop waiting for the bytes of a [`reclaim`](Self::reclaim).
    pub fn end_move(self) {
        self.update(|state| std::mem::take(&mut state.is_moving));
    }

    /// For the reader: changes its promise. It can stop polling only while the ring is empty.
    pub fn promise(self, reader: Reader) -> bool {
        self.state().reader == reader
            || (self.update(|state| {
                state.reader = reader;
                state.is_empty() || reader == Reader::Polling
            }))
            .is_some()
    }
}
