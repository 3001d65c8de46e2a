//! SEND and WRITE_WITH_IMM between two shared segments.
//!
//! A segment is a 4 KiB header and then its owner's receive ring. The header holds an inbox that
//! the peer fills and the owner drains. The peer can write all of both segments, so each end keeps
//! its own positions privately, and checks the other's.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use rdmux_protocol::Violation;
use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::{Operation, Work};

use crate::fabric::{Event, Events};
use crate::memory::Region;
use crate::{Error, StreamId};

pub(super) const HEADER_SIZE: usize = 4096;

// Words of the header, far enough apart not to share a cache line.
/// How many entries the peer has added.
const TAIL: usize = 0;
/// How many entries the owner has taken.
const HEAD: usize = 128;
/// What the owner wants to be woken for. The peer clears it when it sends the wake-up.
const SLEEP: usize = 256;
const ENTRIES: usize = 512;

const WAKE_FOR_ENTRY: u32 = 1;
const WAKE_FOR_ROOM: u32 = 2;

/// An entry is its kind, a length, and a control message.
const ENTRY_SIZE: usize = 8 + MESSAGE_SIZE;
const SEND: u32 = 1;
const WRITE_WITH_IMM: u32 = 2;
const SLOTS: u32 = 64;

/// A request completes once the inbox could take a full queue after it. So posting never finds the
/// inbox full, and completions wait only for a peer that has fallen behind.
pub(super) const QUEUE_DEPTH: u16 = SLOTS as u16 / 2;
const SLACK: u32 = SLOTS - QUEUE_DEPTH as u32;

const _: () = assert!(ENTRIES + SLOTS as usize * ENTRY_SIZE <= HEADER_SIZE);

pub(super) fn ring_of(segment: &Region) -> Region {
    segment.slice(HEADER_SIZE..segment.len())
}

#[derive(Debug)]
pub(super) struct Channel {
    ours: Region,
    theirs: Region,
    head: u32,
    tail: u32,
    /// Signalled requests that have not completed, each with `tail` as it stood after it.
    signalled: VecDeque<(u16, u32)>,
}

impl Channel {
    pub(super) fn new(ours: Region, theirs: Region) -> Self {
        Self {
            ours,
            theirs,
            head: 0,
            tail: 0,
            signalled: VecDeque::with_capacity(QUEUE_DEPTH.into()),
        }
    }

    /// Returns whether the peer must be woken.
    pub(super) fn post(&mut self, work: &[Work]) -> Result<bool, Error> {
        for work in work {
            let (kind, length) = match work.operation {
                Operation::Send(message) => {
                    self.theirs.write(entry(self.tail) + 8, &message);
                    (SEND, MESSAGE_SIZE as u32)
                }
                // The send ring is the peer's receive ring, so the bytes are in place.
                Operation::Write { source, target } if target.address == source.into() => {
                    (WRITE_WITH_IMM, target.length)
                }
                Operation::Write { .. } => return Err(Violation::ImpossibleGrant.into()),
            };
            self.theirs.atomic(entry(self.tail)).store(kind, Relaxed);
            self.theirs
                .atomic(entry(self.tail) + 4)
                .store(length, Relaxed);
            self.tail = self.tail.wrapping_add(1);
            // Published one by one, so that the peer reads a window while we fill the next.
            self.theirs.atomic(TAIL).store(self.tail, Release);
            if work.signalled {
                self.signalled.push_back((work.id, self.tail));
            }
        }
        Ok(self.claim_wake_up(WAKE_FOR_ENTRY))
    }

    pub(super) fn report_completions(&mut self, id: StreamId, events: &mut Events) {
        while let Some(&(work, position)) = self.signalled.front() {
            let head = self.theirs.atomic(HEAD).load(Acquire);
            if position.wrapping_sub(head).cast_signed() > SLACK.cast_signed() {
                return;
            }
            self.signalled.pop_front();
            events.push((id, Event::Completed(work)));
        }
    }

    /// Drains the inbox. Returns whether the peer must be woken.
    pub(super) fn report_arrivals(
        &mut self,
        id: StreamId,
        events: &mut Events,
    ) -> Result<bool, Error> {
        let tail = self.ours.atomic(TAIL).load(Acquire);
        if tail == self.head {
            return Ok(false);
        }
        if tail.wrapping_sub(self.head) > SLOTS {
            return Err(Error::BadSharedMemory("it overran our inbox"));
        }
        while self.head != tail {
            let at = entry(self.head);
            let length = self.ours.atomic(at + 4).load(Relaxed);
            let event = match self.ours.atomic(at).load(Relaxed) {
                WRITE_WITH_IMM => Event::Immediate(length),
                SEND => {
                    let mut message = [0; MESSAGE_SIZE];
                    self.ours.read(at + 8, &mut message);
                    Event::Control(message, length)
                }
                _ => return Err(Error::BadSharedMemory("it posted an unknown operation")),
            };
            events.push((id, event));
            self.head = self.head.wrapping_add(1);
        }
        self.ours.atomic(HEAD).store(self.head, Release);
        Ok(self.claim_wake_up(WAKE_FOR_ROOM))
    }

    /// Asks to be woken. The caller must poll once more before it relies on that.
    pub(super) fn sleep(&self) {
        let reasons = match self.signalled.is_empty() {
            true => WAKE_FOR_ENTRY,
            false => WAKE_FOR_ENTRY | WAKE_FOR_ROOM,
        };
        self.ours.atomic(SLEEP).store(reasons, Relaxed);
        // Pairs with the fence in `claim_wake_up`: either the peer sees this word, or our next poll
        // sees what the peer did.
        fence(SeqCst);
    }

    pub(super) fn wake(&self) {
        self.ours.atomic(SLEEP).store(0, Relaxed);
    }

    fn claim_wake_up(&self, reason: u32) -> bool {
        fence(SeqCst);
        let sleep = self.theirs.atomic(SLEEP);
        sleep.load(Relaxed) & reason != 0 && sleep.swap(0, Relaxed) != 0
    }
}

fn entry(position: u32) -> usize {
    ENTRIES + (position % SLOTS) as usize * ENTRY_SIZE
}
