//! The shared half of a queue pair: what it accepts, and its ring of posted receives.
//!
//! The owner fills a slot and advances `POSTED`. The one peer fills in the result and advances `PROGRESS`,
//! which also says whether the inbox is open. So a receive is either completed or flushed, and never both.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rdma_sys::ibv_sge;
use rustix::io::Result;

use crate::completion::Completion;
use crate::port::Port;
use crate::shared::Shared;

/// Twice the number of receives used, plus `OPEN`. Each side's words have a cache line of their own.
const PROGRESS: usize = 0;
const OPEN: u64 = 1;
const HAS_STAGED: usize = 1;
const POSTED: usize = 8;
const FIELDS: usize = 16;
const SLOTS: usize = 32;
// A slot's words. Each element takes two.
const OUTCOME: usize = 0;
const IMMEDIATE: usize = 1;
const COUNT: usize = 2;
const ELEMENTS: usize = 3;

/// What the owner publishes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Field {
    Depth,
    SlotWords,
    Serial,
    Context,
    Domain,
    CompletionQueue,
    DoorbellBit,
    PortMtu,
    PathMtu,
    Access,
    RnrTimer,
    PeerPort,
    PeerNumber,
    FirstSequence,
}

#[derive(Debug)]
pub(super) struct Inbox(Shared);

impl Inbox {
    pub(super) fn create(number: u32, depth: u32, elements: u32) -> Result<Self> {
        let (depth, words) = (depth.next_power_of_two(), ELEMENTS + 2 * elements as usize);
        let inbox = Self(Shared::create("inbox", number, (SLOTS + depth as usize * words) * 8)?.0);
        inbox.set(Field::Depth, depth);
        inbox.set(Field::SlotWords, words as u64);
        Ok(inbox)
    }

    pub(super) fn open(port: Port, number: u32) -> Result<Self> {
        Shared::open(port, "inbox", number).map(Self)
    }

    pub(super) fn unlink(&self) {
        self.0.unlink();
    }

    pub(super) fn get(&self, field: Field) -> u64 {
        self.0.word(FIELDS + field as usize).load(Relaxed)
    }

    pub(super) fn set(&self, field: Field, value: impl Into<u64>) {
        self.0
            .word(FIELDS + field as usize)
            .store(value.into(), Relaxed);
    }

    /// How many receives have been used, and whether more may be.
    pub(super) fn progress(&self) -> (u64, bool) {
        let progress = self.0.word(PROGRESS).load(SeqCst);
        (progress / 2, progress & OPEN != 0)
    }

    pub(super) fn start(&self) {
        self.0.word(PROGRESS).fetch_or(OPEN, SeqCst);
    }

    /// Returns whether it was open.
    pub(super) fn close(&self) -> bool {
        self.0.word(PROGRESS).fetch_and(!OPEN, SeqCst) & OPEN != 0
    }

    pub(super) fn posted(&self) -> u64 {
        self.0.word(POSTED).load(Acquire)
    }

    /// The owner must know that there is room.
    pub(super) fn post(&self, elements: &[ibv_sge]) {
        let posted = self.posted();
        let slot = self.slot(posted);
        self.0
            .word(slot + COUNT)
            .store(elements.len() as u64, Relaxed);
        for (index, element) in (slot + ELEMENTS..).step_by(2).zip(elements) {
            self.0.word(index).store(element.addr, Relaxed);
            let rest = u64::from(element.lkey) << 32 | u64::from(element.length);
            self.0.word(index + 1).store(rest, Relaxed);
        }
        self.0.word(POSTED).store(posted + 1, Release);
    }

    /// Takes back the unused receives of a closed inbox.
    pub(super) fn retract(&self) {
        self.0.word(POSTED).store(self.progress().0, Release);
    }

    pub(super) fn elements(&self, receive: u64) -> impl Iterator<Item = ibv_sge> + use<> {
        let slot = self.slot(receive);
        let mut words = [0; 2 * super::MAX_ELEMENTS as usize];
        let count = self.0.word(slot + COUNT).load(Relaxed) as usize;
        for (index, word) in words[..2 * count].iter_mut().enumerate() {
            *word = self.0.word(slot + ELEMENTS + index).load(Relaxed);
        }
        (0..count).map(move |index| ibv_sge {
            addr: words[2 * index],
            length: words[2 * index + 1] as u32,
            lkey: (words[2 * index + 1] >> 32) as u32,
        })
    }

    /// Uses a receive up, and closes the inbox if it failed. Returns false if the inbox closed first.
    pub(super) fn complete(&self, receive: u64, result: &Completion) -> bool {
        let slot = self.slot(receive);
        let outcome =
            u64::from(result.status << 16 | result.opcode) << 32 | u64::from(result.length);
        self.0.word(slot + OUTCOME).store(outcome, Relaxed);
        self.0
            .word(slot + IMMEDIATE)
            .store(result.immediate.map_or(u64::MAX, u64::from), Relaxed);
        let next = 2 * (receive + 1) + u64::from(result.status == 0);
        self.0
            .word(PROGRESS)
            .compare_exchange(2 * receive + OPEN, next, SeqCst, SeqCst)
            .is_ok()
    }

    pub(super) fn result(&self, receive: u64) -> Completion {
        let slot = self.slot(receive);
        let outcome = self.0.word(slot + OUTCOME).load(Relaxed);
        Completion {
            status: (outcome >> 48) as u32,
            opcode: (outcome >> 32) as u32 & 0xffff,
            length: outcome as u32,
            immediate: self.0.word(slot + IMMEDIATE).load(Relaxed).try_into().ok(),
            ..Completion::default()
        }
    }

    /// Tells the owner that it has staged bytes to copy into place.
    pub(super) fn note_staged(&self) {
        self.0.word(HAS_STAGED).store(1, Release);
    }

    pub(super) fn take_staged(&self) -> bool {
        let word = self.0.word(HAS_STAGED);
        word.load(Relaxed) != 0 && word.swap(0, Acquire) != 0
    }

    fn slot(&self, receive: u64) -> usize {
        SLOTS + ((receive & (self.get(Field::Depth) - 1)) * self.get(Field::SlotWords)) as usize
    }
}
