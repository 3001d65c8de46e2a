//! Completion queues, and the channels on which they wake a program.
//!
//! The entries are private. A peer records a receive in the queue pair's inbox and sets that queue pair's bit
//! in the queue's shared *doorbell*; a poll then collects it. So a peer that stops half-way blocks no other.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::{iter, mem};

use rdma_sys::ibv_event_type::{IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL};
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use rustix::io::{Errno, Result};

use crate::context::Context;
use crate::locked::Locked;
use crate::per_process::PerProcess;
use crate::port::{Port, fresh_number};
use crate::queue_pair::QueuePair;
use crate::shared::{EventReader, EventWriter, Shared};
use crate::threads::{Unacknowledged, lock};

pub(crate) const MAX_ENTRIES: i32 = (1 << 22) - 1;

// The doorbell's words. `ARMING` counts the requests for an event, above two bits for what the last one asked.
const ARMING: usize = 0;
/// A bit for each word of `READY` that has any set.
const SUMMARY: usize = 1;
const CHANNEL: usize = 2;
/// The first of 64 words with a bit for each member.
const READY: usize = 3;
const MAX_MEMBERS: usize = 64 * 64;
const ANY: u64 = 1;
const SOLICITED: u64 = 2;

static QUEUES: PerProcess<Mutex<BTreeMap<u32, Arc<CompletionQueue>>>> = PerProcess::new();

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) status: u32,
    pub(crate) opcode: u32,
    pub(crate) length: u32,
    pub(crate) immediate: Option<u32>,
    pub(crate) queue_pair: u32,
}

/// A completion, and the slots of a work queue that polling it frees.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) completion: Completion,
    pub(crate) held: Arc<AtomicU32>,
    pub(crate) frees: u32,
}

#[derive(Debug)]
pub(crate) struct Channel {
    number: u32,
    /// Each event is a queue's number, and the count of the request that it answers.
    events: EventReader,
}

impl Channel {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let number = fresh_number();
        let events = EventReader::create(number)?;
        Ok(Arc::new(Self { number, events }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.events.fd()
    }

    pub(crate) fn is_busy(&self) -> bool {
        let is_ours = |channel: &Arc<Self>| channel.number == self.number;
        lock(&QUEUES)
            .values()
            .any(|queue| queue.channel.as_ref().is_some_and(is_ours))
    }

    /// Takes an event, which the program must acknowledge.
    pub(crate) fn next_event(&self) -> Result<Arc<CompletionQueue>> {
        loop {
            let (number, request) = self.events.read()?;
            if let Some(queue) = lock(&QUEUES).get(&number)
                && request.wrapping_sub(queue.answered.load(Relaxed)) as i32 > 0
            {
                queue.answered.store(request, Relaxed);
                queue.unacknowledged.add();
                return Ok(Arc::clone(queue));
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct CompletionQueue {
    number: u32,
    capacity: usize,
    context: Arc<Context>,
    channel: Option<Arc<Channel>>,
    doorbell: Shared,
    /// The last request for an event that was answered. Peers that race may answer one twice.
    answered: AtomicU32,
    contents: Mutex<Contents>,
    pub(crate) unacknowledged: Unacknowledged,
    /// The address of the program's `ibv_cq`.
    pub(crate) handle: AtomicUsize,
    _locked: Locked,
}

#[derive(Debug, Default)]
struct Contents {
    entries: VecDeque<Entry>,
    members: Vec<Option<Weak<QueuePair>>>,
    has_overrun: bool,
}

impl CompletionQueue {
    pub(crate) fn new(
        context: Arc<Context>,
        channel: Option<Arc<Channel>>,
        capacity: usize,
    ) -> Result<Arc<Self>> {
        let locked = Locked::queue((capacity + 1).next_power_of_two() * 64)?;
        let number = fresh_number();
        let (doorbell, _) = Shared::create("doorbell", number, (READY + 64) * 8)?;
        let channel_number = channel.as_ref().map_or(0, |channel| channel.number);
        doorbell.word(CHANNEL).store(channel_number.into(), SeqCst);
        let queue = Arc::new(Self {
            number,
            capacity,
            context,
            channel,
            doorbell,
            answered: AtomicU32::new(0),
            contents: Mutex::default(),
            unacknowledged: Unacknowledged::default(),
            handle: AtomicUsize::new(0),
            _locked: locked,
        });
        lock(&QUEUES).insert(number, Arc::clone(&queue));
        Ok(queue)
    }

    pub(crate) fn destroy(&self) -> Result<()> {
        if lock(&self.contents).members.iter().any(Option::is_some) {
            return Err(Errno::BUSY);
        }
        lock(&QUEUES).remove(&self.number);
        self.unacknowledged.await_none();
        Ok(())
    }

    /// The queue that an asynchronous event names, which now awaits its acknowledgement.
    pub(crate) fn take_overrun(number: u32) -> Option<Arc<Self>> {
        lock(&QUEUES)
            .get(&number)
            .inspect(|queue| queue.unacknowledged.add())
            .cloned()
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn arm(&self, only_solicited: bool) {
        let wish = if only_solicited { SOLICITED } else { ANY };
        let renew = |arming: u64| Some(((arming & !3) + 4) | (arming & ANY) | wish);
        let _ = self
            .doorbell
            .word(ARMING)
            .fetch_update(SeqCst, SeqCst, renew);
    }

    /// Gives `deliver` up to `most` completions.
    pub(crate) fn poll(&self, most: usize, mut deliver: impl FnMut(&Completion)) -> Result<()> {
        let summary = self.doorbell.word(SUMMARY);
        if summary.load(SeqCst) != 0 {
            for word in bits(summary.swap(0, SeqCst)) {
                for bit in bits(self.doorbell.word(READY + word).swap(0, SeqCst)) {
                    let member = lock(&self.contents).members[word * 64 + bit]
                        .as_ref()
                        .and_then(Weak::upgrade);
                    member.inspect(|member| member.collect());
                }
            }
        }
        let mut contents = lock(&self.contents);
        if contents.has_overrun {
            return Err(Errno::OVERFLOW);
        }
        for entry in iter::from_fn(|| contents.entries.pop_front()).take(most) {
            entry.held.fetch_sub(entry.frees, Relaxed);
            deliver(&entry.completion);
        }
        Ok(())
    }

    /// Adds a completion that arose in this process.
    pub(crate) fn complete(&self, entry: Entry) {
        let is_error = entry.completion.status != IBV_WC_SUCCESS;
        self.add(entry);
        if let Some(channel) = &self.channel {
            wake(&self.doorbell, is_error, |request| {
                channel.events.write(self.number, request)
            });
        }
    }

    /// Adds a completion for which a peer has already rung.
    pub(crate) fn add(&self, entry: Entry) {
        let mut contents = lock(&self.contents);
        if contents.entries.len() < self.capacity {
            contents.entries.push_back(entry);
        } else if !mem::replace(&mut contents.has_overrun, true) {
            self.context.raise(IBV_EVENT_CQ_ERR, self.number);
            let members = contents.members.clone();
            drop(contents);
            for member in members.iter().flatten().filter_map(Weak::upgrade) {
                if member.close_inbox() {
                    self.context.raise(IBV_EVENT_QP_FATAL, member.serial());
                }
            }
        }
    }

    /// Drops the completions of one work queue.
    pub(crate) fn purge(&self, held: &Arc<AtomicU32>) {
        lock(&self.contents)
            .entries
            .retain(|entry| !Arc::ptr_eq(&entry.held, held));
    }

    /// Returns the member's bit in the doorbell. The queue is busy until every member has left.
    pub(crate) fn join(&self, member: &Arc<QueuePair>) -> Result<usize> {
        let members = &mut lock(&self.contents).members;
        let bit = members
            .iter()
            .position(Option::is_none)
            .unwrap_or(members.len());
        if bit == MAX_MEMBERS {
            return Err(Errno::NOMEM);
        }
        members.resize(members.len().max(bit + 1), None);
        members[bit] = Some(Arc::downgrade(member));
        Ok(bit)
    }

    pub(crate) fn leave(&self, member: &QueuePair) {
        for place in &mut lock(&self.contents).members {
            place.take_if(|weak| std::ptr::eq(weak.as_ptr(), member));
        }
    }
}

/// One member's bit in a peer's completion queue.
#[derive(Debug)]
pub(crate) struct Doorbell {
    queue: u32,
    bit: usize,
    words: Shared,
    channel: Option<Arc<EventWriter>>,
}

impl Doorbell {
    pub(crate) fn open(port: Port, queue: u32, bit: usize) -> Result<Self> {
        let words = Shared::open(port, "doorbell", queue)?;
        let channel = match words.word(CHANNEL).load(SeqCst) {
            0 => None,
            number => Some(EventWriter::open(port, number as u32)?),
        };
        Ok(Self {
            queue,
            bit,
            words,
            channel,
        })
    }

    pub(crate) fn ring(&self, is_solicited: bool) {
        self.words
            .word(READY + self.bit / 64)
            .fetch_or(1 << (self.bit % 64), SeqCst);
        self.words
            .word(SUMMARY)
            .fetch_or(1 << (self.bit / 64), SeqCst);
        if let Some(channel) = &self.channel {
            wake(&self.words, is_solicited, |request| {
                channel.write(self.queue, request)
            });
        }
    }
}

/// Sends an event if the queue is armed. It disarms last, so a process that dies in between loses no wake-up.
fn wake(doorbell: &Shared, is_solicited: bool, send: impl FnOnce(u32)) {
    let arming = doorbell.word(ARMING).load(SeqCst);
    if arming & ANY != 0 || (arming & SOLICITED != 0 && is_solicited) {
        send((arming >> 2) as u32);
        let _ = doorbell
            .word(ARMING)
            .compare_exchange(arming, arming & !3, SeqCst, SeqCst);
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}
