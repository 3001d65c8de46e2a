//! A reliable-connected queue pair: its life, its states and its receive queue.

pub(crate) mod attributes;
mod inbox;
mod numbers;
mod peer;
mod send;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rdma_sys::ibv_qp_state::*;
use rdma_sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR;
use rdma_sys::{ibv_qp_attr, ibv_qp_cap, ibv_sge};
use rustix::io::{Errno, Result};

use crate::completion::{Completion, CompletionQueue, Entry};
use crate::domain::Domain;
use crate::locked::Locked;
use crate::port::{Port, fresh_number};
use crate::settings::SETTINGS;
use crate::threads::{Unacknowledged, after, lock};
use attributes::{Attributes, STATE};
use inbox::{Field, Inbox};
use peer::Peer;
pub(crate) use send::Request;
use send::SendQueue;

pub(crate) const MAX_DEPTH: u32 = 32768;
pub(crate) const MAX_ELEMENTS: u32 = 30;
pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
const MAX_INLINE: u32 = 512;

pub(crate) struct QueuePair {
    number: u32,
    capacity: ibv_qp_cap,
    signals_all: bool,
    domain: Arc<Domain>,
    send_queue: Arc<CompletionQueue>,
    receive_queue: Arc<CompletionQueue>,
    inbox: Inbox,
    /// Slots in use. A request keeps its slot until its completion, or a later one, is polled.
    sends_held: Arc<AtomicU32>,
    receives_held: Arc<AtomicU32>,
    inner: Mutex<Inner>,
    pub(crate) unacknowledged: Unacknowledged,
    /// The address of the program's `ibv_qp`.
    pub(crate) handle: AtomicUsize,
}

#[derive(Default)]
struct Inner {
    state: u32,
    attributes: Attributes,
    peer: Option<Peer>,
    sends: SendQueue,
    /// The ids of the receives that have not been collected, and the number of the first.
    receives: VecDeque<u64>,
    collected: u64,
    /// Given back by `destroy` itself, since a poll or a timer may hold the queue pair a little longer.
    claims: Option<(Locked, Arc<()>)>,
}

impl QueuePair {
    pub(crate) fn new(
        domain: Arc<Domain>,
        [send_queue, receive_queue]: [Arc<CompletionQueue>; 2],
        mut capacity: ibv_qp_cap,
        signals_all: bool,
    ) -> Result<Arc<Self>> {
        let is_foreign = |queue: &CompletionQueue| !Arc::ptr_eq(queue.context(), domain.context());
        if capacity.max_send_wr.max(capacity.max_recv_wr) > MAX_DEPTH
            || capacity.max_send_sge.max(capacity.max_recv_sge) > MAX_ELEMENTS
            || capacity.max_inline_data > MAX_INLINE
            || is_foreign(&send_queue)
            || is_foreign(&receive_queue)
        {
            return Err(Errno::INVAL);
        }
        let locked = Locked::queue(size_queues(&mut capacity))?;
        numbers::assign(|number| {
            let inbox = Inbox::create(number, capacity.max_recv_wr, capacity.max_recv_sge)?;
            inbox.set(Field::Serial, fresh_number());
            inbox.set(Field::Context, domain.context().number());
            inbox.set(Field::Domain, domain.number());
            inbox.set(Field::CompletionQueue, receive_queue.number());
            inbox.set(Field::PortMtu, SETTINGS.mtu);
            let claims = Some((locked, domain.add_user()));
            let pair = Arc::new(Self {
                number,
                capacity,
                signals_all,
                domain,
                send_queue,
                receive_queue,
                inbox,
                sends_held: Arc::default(),
                receives_held: Arc::default(),
                inner: Mutex::new(Inner {
                    claims,
                    ..Inner::default()
                }),
                unacknowledged: Unacknowledged::default(),
                handle: AtomicUsize::new(0),
            });
            let bit = pair.receive_queue.join(&pair)?;
            pair.inbox.set(Field::DoorbellBit, bit as u64);
            if !Arc::ptr_eq(&pair.send_queue, &pair.receive_queue) {
                (pair.send_queue.join(&pair)).inspect_err(|_| pair.receive_queue.leave(&pair))?;
            }
            Ok(pair)
        })
    }

    pub(crate) fn destroy(&self) {
        numbers::hide(self.number);
        self.unacknowledged.await_none();
        let inner = &mut *lock(&self.inner);
        self.reset(inner);
        inner.claims = None;
        self.send_queue.leave(self);
        self.receive_queue.leave(self);
        self.inbox.unlink();
        numbers::release(self.number);
    }

    pub(crate) fn find(number: u32) -> Option<Arc<Self>> {
        numbers::find(number)
    }

    /// The queue pair that an asynchronous event names, which now awaits its acknowledgement. Every such
    /// event is fatal.
    pub(crate) fn take_event(serial: u32) -> Option<Arc<Self>> {
        numbers::take_event(serial).inspect(|pair| pair.fail())
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// Unlike the number, this is never used again.
    pub(crate) fn serial(&self) -> u32 {
        self.inbox.get(Field::Serial) as u32
    }

    pub(crate) fn capacity(&self) -> ibv_qp_cap {
        self.capacity
    }

    pub(crate) fn signals_all(&self) -> bool {
        self.signals_all
    }

    pub(crate) fn query(&self) -> (u32, Attributes) {
        let inner = self.lock_current();
        (inner.state, inner.attributes)
    }

    pub(crate) fn modify(&self, new: &ibv_qp_attr, mask: u32) -> Result<()> {
        let inner = &mut *self.lock_current();
        let to = if mask & STATE != 0 {
            new.qp_state
        } else {
            inner.state
        };
        let attributes = inner.attributes.changed(inner.state, to, new, mask)?;
        match to {
            IBV_QPS_RESET => self.reset(inner),
            IBV_QPS_ERR => self.enter_error(inner),
            _ => self.advance(inner, to, attributes)?,
        }
        Ok(())
    }

    /// Goes straight to RTS, as iWARP's connection manager has it do.
    pub(crate) fn connect(&self, attributes: Attributes) -> Result<()> {
        let inner = &mut *self.lock_current();
        if inner.state > IBV_QPS_RTR {
            return Err(Errno::INVAL);
        }
        self.advance(inner, IBV_QPS_RTR, attributes)?;
        self.advance(inner, IBV_QPS_RTS, attributes)
    }

    fn advance(&self, inner: &mut Inner, to: u32, attributes: Attributes) -> Result<()> {
        self.inbox.set(Field::Access, attributes.access);
        self.inbox.set(Field::RnrTimer, attributes.rnr_timer);
        if to == IBV_QPS_RTR {
            inner.peer = Peer::open(attributes.peer_port, attributes.peer_number, self.number)?;
            self.inbox.set(Field::PeerPort, attributes.peer_port.0);
            self.inbox.set(Field::PeerNumber, attributes.peer_number);
            self.inbox.set(Field::PathMtu, attributes.path_mtu());
            self.inbox
                .set(Field::FirstSequence, attributes.receive_sequence);
            self.inbox.start();
        }
        (inner.state, inner.attributes) = (to, attributes);
        Ok(())
    }

    pub(crate) fn fail(&self) {
        let inner = &mut *lock(&self.inner);
        if inner.state != IBV_QPS_RESET {
            self.enter_error(inner);
        }
    }

    /// Stops taking requests without any lock. The next use enters the error state. Returns whether this is news.
    pub(crate) fn close_inbox(&self) -> bool {
        self.inbox.close()
    }

    /// Call when a process has died. Its inbox is still open, and would go on acknowledging requests.
    pub(crate) fn forget(&self, dead: Port) {
        lock(&self.inner).peer.take_if(|peer| peer.port() == dead);
    }

    pub(crate) fn post_receive(&self, id: u64, elements: &[ibv_sge]) -> Result<()> {
        let inner = &mut *lock(&self.inner);
        if inner.state == IBV_QPS_RESET || elements.len() > self.capacity.max_recv_sge as usize {
            return Err(Errno::INVAL);
        }
        if self.receives_held.load(Relaxed) >= self.capacity.max_recv_wr {
            return Err(Errno::NOMEM);
        }
        self.receives_held.fetch_add(1, Relaxed);
        inner.receives.push_back(id);
        match inner.state {
            IBV_QPS_ERR => self.flush_receives(inner),
            _ => self.inbox.post(elements),
        }
        Ok(())
    }

    /// Moves the receives that the peer has completed to the completion queue.
    pub(crate) fn collect(&self) {
        let inner = &mut *self.lock_current();
        self.collect_receives(inner);
    }

    fn lock_current(&self) -> MutexGuard<'_, Inner> {
        let mut inner = lock(&self.inner);
        self.catch_up(&mut inner);
        inner
    }

    /// Enters the error state if someone else has closed the inbox.
    fn catch_up(&self, inner: &mut Inner) {
        if matches!(inner.state, IBV_QPS_RTR | IBV_QPS_RTS) && !self.inbox.progress().1 {
            self.enter_error(inner);
        }
    }

    fn collect_receives(&self, inner: &mut Inner) {
        let (used, _) = self.inbox.progress();
        if self.inbox.take_staged() {
            self.domain.regions().settle();
        }
        while inner.collected < used
            && let Some(id) = inner.receives.pop_front()
        {
            let result = self.inbox.result(inner.collected);
            self.receive_queue.add(self.receive_entry(id, result));
            inner.collected += 1;
        }
    }

    fn enter_error(&self, inner: &mut Inner) {
        if SETTINGS.is_iwarp && inner.state == IBV_QPS_RTS {
            let serial = self.serial();
            after(Duration::ZERO, move || crate::cm::manager().hang_up(serial));
        }
        inner.state = IBV_QPS_ERR;
        self.inbox.close();
        self.collect_receives(inner);
        self.flush_sends(inner);
        self.flush_receives(inner);
    }

    fn flush_receives(&self, inner: &mut Inner) {
        let flushed = Completion {
            status: IBV_WC_WR_FLUSH_ERR,
            ..Completion::default()
        };
        for id in inner.receives.drain(..) {
            self.receive_queue.complete(self.receive_entry(id, flushed));
        }
    }

    fn receive_entry(&self, id: u64, result: Completion) -> Entry {
        Entry {
            completion: Completion {
                id,
                queue_pair: self.number,
                ..result
            },
            held: Arc::clone(&self.receives_held),
            frees: 1,
        }
    }

    /// Forgets all work. Completions that have not been polled go too, as on mlx5.
    fn reset(&self, inner: &mut Inner) {
        self.inbox.close();
        self.inbox.retract();
        *inner = Inner {
            collected: self.inbox.progress().0,
            claims: inner.claims.take(),
            ..Inner::default()
        };
        self.send_queue.purge(&self.sends_held);
        self.receive_queue.purge(&self.receives_held);
        self.sends_held.store(0, Relaxed);
        self.receives_held.store(0, Relaxed);
    }
}

/// Returns the bytes that the work queues take, roughly as on mlx5, where a queue's size is a power of two.
///
/// What rounding adds to a send queue with many elements is usable. Valkey relies on it: it asks for 1,024
/// slots, and signals only every 1,024th write. Other queues get exactly what they ask for.
fn size_queues(capacity: &mut ibv_qp_cap) -> usize {
    let entry = |payload: u32| (48 + payload).next_multiple_of(64);
    let gather = 16 * capacity.max_send_sge;
    let sends =
        (capacity.max_send_wr * entry(gather.max(capacity.max_inline_data))).next_power_of_two();
    if capacity.max_send_sge > 1 {
        capacity.max_send_wr = sends / entry(gather.max(capacity.max_inline_data));
    }
    (sends + (capacity.max_recv_wr * 16 * capacity.max_recv_sge).next_power_of_two()) as usize
}
