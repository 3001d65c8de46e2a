//! The ring over InfiniBand, RoCE and iWARP, as Valkey speaks it.
//!
//! - rdma_cm resolves and connects, but the queue pair is ours and we move it through its states, which is the only way
//!   to override the retry count that Valkey asks for.
//! - Each reactor opens the device for itself, so its locks, doorbells and asynchronous events are its own.
//! - Links share completion queues. Each reserves its full depth, since one overrun would ruin the queue for all, and a
//!   queue is added when they are full. A `wr_id` carries a generation, by which a closed link's late completions are
//!   dropped.
//! - Receives are reposted in chains of 16. Sends of up to 220 bytes go inline, except on Broadcom's cards
//!   (`--inline-sends`).
//! - Memory is registered with relaxed ordering where the card has it. That is safe, since bytes are read only after
//!   their completion.
//! - On a card, making or destroying a link takes about ten firmware calls and 2 to 3 ms. Those calls run on other
//!   threads, at a low priority, for eight links at a time (`verbs/builder.rs`).
//!
//! A link locks the memory of its two rings, and up to 36 KiB of message slots. A card locks its queues besides.

mod builder;
mod cm;
mod connect;
mod device;
mod endpoint;
mod ffi;
mod handle;
mod jobs;
mod library;
mod listener;
mod objects;
mod queue_pair;
mod requests;
mod work_id;

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use mio::{Registry, Token};
use rdma_sys::ibv_wc;
use rdmux_protocol::ring::Work;
use slab::Slab;

use super::{Events, Fabric, Kind, Ready, Table, key};
use crate::valkey::Claim;
use crate::{Error, StreamId};
use builder::Builder;
use cm::{CmId, EventChannel};
use device::Device;
use endpoint::{Cause, Endpoint, State};
use ffi::{check, created, mtu_bytes, set_nonblocking, sockaddr};
pub(crate) use listener::{Listener, Request};
use objects::AsyncEvent;
use queue_pair::QueuePair;
use work_id::WorkId;

/// How many completions one call takes.
const BATCH: usize = 32;

/// How many completions one queue may give in an ordinary poll.
const BUDGET: u32 = 1024;

#[derive(Debug, Default)]
pub(crate) struct Verbs {
    endpoints: Table<Endpoint>,
    /// The index of each endpoint, by the key of its rdma_cm identifier.
    by_cm: HashMap<usize, usize>,
    /// Endpoints whose end has yet to be reported.
    ending: Vec<StreamId>,
    /// Identifiers that have sent a disconnect. The kernel resends it only while they live. Valkey
    /// answers just before it frees a link's memory, so a claim on that is held until then.
    disconnecting: HashMap<usize, (Arc<CmId>, Option<Arc<Claim>>)>,
    /// Requests that we gave up on and the server has not answered, with where they went. See [`requests`].
    unanswered: HashMap<usize, (Arc<CmId>, SocketAddr)>,
    devices: Slab<Device>,
    channel: Option<Arc<EventChannel>>,
    /// The builder is made together with the channel.
    builder: Option<Builder>,
    generation: u32,
    space: CompletionSpace,
}

impl Fabric for Verbs {
    fn post(&mut self, id: StreamId, work: &[Work], _: &mut Events) {
        if let Some(endpoint) = self.endpoints.get(id.index())
            && let (State::Open, Some(queue_pair)) = (&endpoint.state, &endpoint.queue_pair)
        {
            endpoint.packets.note_posted(work);
            if let Err(error) = queue_pair.post(work) {
                self.stop(id.index(), error.into());
            }
        }
    }

    fn handle_ready(&mut self, ready: &Ready, registry: &Registry, events: &mut Events) {
        match Source::of(ready.token()) {
            Source::Cm => self.handle_cm_events(events),
            Source::Jobs => self.handle_jobs(registry, events),
            Source::Completions(key) => self
                .devices
                .get_mut(key)
                .map_or((), Device::handle_wake_ups),
            Source::Async(key) => self.handle_async_events(key, events),
        }
    }

    fn poll(&mut self, events: &mut Events) {
        if self.devices.is_empty() && self.ending.is_empty() {
            return;
        }
        self.poll_queues(BUDGET, events);
        while !self.ending.is_empty() {
            let ending = mem::take(&mut self.ending);
            // An asynchronous event gives a better cause than a flushed work request does.
            for key in 0..self.devices.capacity() {
                self.handle_async_events(key, events);
            }
            self.poll_queues(u32::MAX, events);
            for id in ending {
                if let Some(endpoint) = self.endpoints.get(id.index()).filter(|e| e.id == id) {
                    endpoint.report_end(events);
                }
            }
        }
    }

    fn arm(&mut self, events: &mut Events) {
        for (_, device) in &mut self.devices {
            for shared in device.queues.iter_mut().filter(|shared| !shared.is_armed) {
                // It fails only on a failed device, which has its own event.
                shared.is_armed = shared.queue.arm().is_ok();
            }
        }
        // Closed links' completions add no event, so a budget could hide a live link's behind them.
        self.poll_queues(u32::MAX, events);
        if !self.ending.is_empty() {
            self.poll(events);
        }
    }

    fn queue_number(&mut self, id: StreamId) -> Option<u32> {
        let endpoint = self.endpoints.get(id.index())?;
        endpoint.queue_pair.as_ref().map(QueuePair::number)
    }

    fn is_settled(&self) -> bool {
        self.unanswered.is_empty()
            && self.disconnecting.values().all(|it| it.1.is_none())
            && self.builder.as_ref().is_none_or(Builder::is_idle)
    }

    fn remove(&mut self, id: StreamId) {
        let Some(endpoint) = self.endpoints.remove(id.index()) else {
            return;
        };
        let key = endpoint.cm.key();
        self.by_cm.remove(&key);
        let has_asked = endpoint.queue_pair.is_some();
        if endpoint.state != State::Connecting {
            if endpoint.cm.disconnect().is_ok() && endpoint.state == State::Open {
                let claim = endpoint.claim.filter(|it| it.locks_valkey());
                self.disconnecting.insert(key, (endpoint.cm, claim));
            }
        } else if let (true, Some(target)) = (has_asked, endpoint.target) {
            self.unanswered.insert(key, (endpoint.cm, target));
        }
        // The disconnect has gone first, so the peer has begun to forget the queue pair's number.
        if let Some(builder) = self
            .builder
            .as_mut()
            .filter(|_| has_asked || !endpoint.rejected.is_empty())
        {
            let reservation = endpoint.queue_pair.as_ref().map(QueuePair::reservation);
            builder.destroy((endpoint.queue_pair, endpoint.rejected), reservation);
        }
    }
}

impl Verbs {
    /// Takes up to `budget` completions from each queue, and never more than it can hold.
    fn poll_queues(&mut self, budget: u32, events: &mut Events) {
        let mut failed = None;
        for (key, device) in &mut self.devices {
            for shared in &mut device.queues {
                for _ in 0..=budget.min(shared.capacity) / BATCH as u32 {
                    let Some(completions) = shared.queue.poll(&mut self.space.0) else {
                        failed = Some(key);
                        break;
                    };
                    for completion in completions {
                        let work = WorkId(completion.wr_id);
                        if let Some(endpoint) = work.find(&mut self.endpoints)
                            && let Err(cause) = endpoint.handle_completion(completion, events)
                        {
                            stop(endpoint, cause, &mut self.builder, &mut self.ending);
                        }
                    }
                    if completions.len() < BATCH {
                        shared.handle_empty();
                        break;
                    }
                }
            }
        }
        self.trim();
        if let Some(key) = failed {
            self.abandon(key, "a completion queue failed");
        }
    }

    /// Destroys the completion queues and closes the devices that no link uses.
    fn trim(&mut self) {
        let Some(builder) = self.builder.as_mut().filter(|it| !it.has_waiting()) else {
            return;
        };
        self.devices.retain(|_, device| {
            while let Some(queue) = device.trim() {
                builder.destroy(queue, None);
            }
            !device.queues.is_empty()
        });
    }

    fn handle_async_events(&mut self, key: usize, events: &mut Events) {
        while let Some(context) = self.devices.get(key).map(|device| &device.context)
            && let Some(event) = context.next_async_event()
        {
            match event {
                AsyncEvent::QueuePair(tag, why) => {
                    if let Some(endpoint) = WorkId::of_tag(tag).find(&mut self.endpoints) {
                        stop(
                            endpoint,
                            Error::LinkLost(why.into()).into(),
                            &mut self.builder,
                            &mut self.ending,
                        );
                    }
                }
                AsyncEvent::Fatal(why) => {
                    tracing::error!("RDMA device {}: {why}", context.name());
                    self.poll_queues(u32::MAX, events);
                    self.abandon(key, why);
                }
                AsyncEvent::PortUp => {
                    tracing::info!("RDMA device {}: a port is up", context.name())
                }
                // A link outlives a brief flap, so its retries decide.
                AsyncEvent::PortDown => {
                    tracing::warn!("RDMA device {}: a port is down", context.name());
                }
                AsyncEvent::Other => {}
            }
        }
    }

    /// Ends every link on a device. The next connection opens it afresh.
    fn abandon(&mut self, key: usize, why: &str) {
        let Some(device) = self.devices.try_remove(key) else {
            return;
        };
        let indices: Vec<usize> = self.by_cm.values().copied().collect();
        for index in indices {
            let queue_pair = self
                .endpoints
                .get(index)
                .and_then(|e| e.queue_pair.as_ref());
            if queue_pair.is_some_and(|qp| Arc::ptr_eq(qp.completions().context(), &device.context))
            {
                self.stop(index, Error::LinkLost(why.into()).into());
            }
        }
    }

    fn stop(&mut self, index: usize, cause: Cause) {
        if let Some(endpoint) = self.endpoints.get(index) {
            stop(endpoint, cause, &mut self.builder, &mut self.ending);
        }
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        let keys = self.by_cm.keys().chain(self.unanswered.keys());
        if self.channel.is_some() {
            requests::adopt(keys.copied().collect());
        }
    }
}

/// Has an endpoint's end reported once its queue pair has stopped.
fn stop(
    endpoint: &mut Endpoint,
    cause: Cause,
    builder: &mut Option<Builder>,
    ending: &mut Vec<StreamId>,
) {
    match (endpoint.stop(cause), &endpoint.queue_pair, builder) {
        (false, ..) => {}
        (true, Some(queue_pair), Some(builder)) => builder.stop(endpoint.work, queue_pair),
        (true, ..) => ending.push(endpoint.id),
    }
}

/// A descriptor of this fabric's. The number is a device's key.
#[derive(Clone, Copy, Debug)]
enum Source {
    Cm,
    Jobs,
    Completions(usize),
    Async(usize),
}

impl Source {
    fn token(self) -> Token {
        Kind::Verbs.token(match self {
            Self::Cm => 0,
            Self::Jobs => 1,
            Self::Completions(device) => 2 * device + 2,
            Self::Async(device) => 2 * device + 3,
        })
    }

    fn of(token: Token) -> Self {
        match key(token) {
            0 => Self::Cm,
            1 => Self::Jobs,
            key if key % 2 == 0 => Self::Completions(key / 2 - 1),
            key => Self::Async(key / 2 - 1),
        }
    }
}

struct CompletionSpace([ibv_wc; BATCH]);

impl Default for CompletionSpace {
    fn default() -> Self {
        // SAFETY: A completion is all integers.
        unsafe { mem::zeroed() }
    }
}

impl std::fmt::Debug for CompletionSpace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("CompletionSpace")
    }
}
