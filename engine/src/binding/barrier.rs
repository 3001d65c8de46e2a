//! Making a link [cover](crate::binding::writes) writes that went on other links, by the first of these ways that works:
//!
//! 1. Up to Redis 7.0, any command gives a connection the latest offset.
//! 2. The link sends a *barrier*, a command that moves the offset and that no other client notices.
//!    `SPUBLISH` touches no data and matches no pattern. Without a replica it moves nothing, so `WAITAOF`
//!    then needs `SWAPDB 0 0`, which only the append-only file sees. Neither works on a node of a cluster,
//!    where the barrier is `FUNCTION RESTORE` of no functions.
//! 3. The link sets and deletes a key.
//!
//! In Valkey a script can call `WAIT` too, unseen. So there a script follows its client's writes, and where it
//! cannot, `FUNCTION RESTORE` goes just ahead of it. A user who may run scripts may usually run that.
//!
//! If a barrier is held up, as by `CLIENT PAUSE`, the client takes the link that its writes went on as its
//! lease.

use std::time::Duration;

use super::{Binding, Cover};
use crate::context::Context;
use crate::driver::{ClientId, LinkId, NodeId, SLOTS, Time, Topology, slot_of};
use crate::io::{Io, Refusal, Stop, Wait};
use crate::links::{Link, Setup, Taker};
use crate::replies::{BarrierStep, Note};
use crate::resp::{OK, command, error_text, hello_field};

/// The reserved shard channel, and the reserved key.
const NAME: &[u8] = b"rdmux:barrier";

/// What `FUNCTION DUMP` gives when there are none: the version of the format, and a checksum.
const NO_FUNCTIONS: &[u8] = b"\x0a\x00\x5d\x9b\x5c\x40\x0f\x7f\xa2\xda";

/// A barrier that has had no reply for this long is taken to be paused.
const PAUSED_AFTER: Duration = Duration::from_millis(20);

/// How far covering has come for the client's next request.
#[derive(Debug)]
pub(crate) struct Barrier {
    link: LinkId,
    next: Next,
    has_replica: bool,
    /// When to look for another way, while a barrier is in flight.
    deadline: Option<Time>,
}

#[derive(Debug)]
enum Next {
    Ask,
    Publish,
    Swap,
    Restore,
    Write,
    /// The key could not be written, for this reason.
    GiveUp(String),
}

/// The barrier for scripts and for clusters. It must be outside any transaction.
fn restore_no_functions() -> Vec<u8> {
    command(&[b"FUNCTION", b"RESTORE", NO_FUNCTIONS])
}

impl Barrier {
    pub(crate) fn new(link: LinkId) -> Self {
        Self {
            link,
            next: Next::Ask,
            has_replica: false,
            deadline: None,
        }
    }

    pub(crate) fn link(&self) -> LinkId {
        self.link
    }

    /// The requests to send next on its link, which leads to `node`. If the cover that is `needed` is `Neither`, there
    /// are none once only a write could give more.
    pub(crate) fn next_step(
        &mut self,
        needed: Cover,
        node: NodeId,
        io: &Io,
    ) -> Result<Vec<(BarrierStep, Vec<u8>)>, Refusal> {
        use BarrierStep::*;
        let requests = match &self.next {
            Next::Ask => {
                let count = command(&[b"WAIT", b"0", b"0"]);
                return Ok(vec![(Hello, command(&[b"HELLO"])), (CountReplicas, count)]);
            }
            Next::Publish => vec![(Publish, command(&[b"SPUBLISH", NAME, b""]))],
            _ if needed == Cover::Neither => return Ok(Vec::new()),
            Next::Swap => vec![(Swap, command(&[b"SWAPDB", b"0", b"0"]))],
            Next::Restore => vec![(Restore, restore_no_functions())],
            Next::Write => {
                let key = key_on(node, &io.topology);
                let set = command(&[b"SET", &key, b"", b"PX", b"1000"]);
                vec![(Set, set), (Delete, command(&[b"DEL", &key]))]
            }
            Next::GiveUp(cause) => {
                let error = format!(
                    "ERR rdmux cannot wait for this client's writes: it must write the key \
                     rdmux:barrier to do so, and got \"{cause}\". Permit that, or use --mode dedicated"
                );
                return Err(Refusal::Unsupported(error.into()));
            }
        };
        self.deadline = Some(io.now + PAUSED_AFTER);
        Ok(requests)
    }

    /// Returns the cover that the reply has given to the link.
    pub(crate) fn handle_reply(&mut self, step: BarrierStep, reply: &[u8]) -> Cover {
        let is_number = reply.starts_with(b":");
        let mode = || hello_field(reply, b"mode");
        let (next, cover) = match step {
            BarrierStep::CountReplicas => {
                self.has_replica = is_number && reply != b":0\r\n";
                return Cover::Neither;
            }
            BarrierStep::Delete => return Cover::Neither,
            BarrierStep::Hello if is_redis_up_to_7_0(reply) => (Next::Ask, Cover::WaitAndWaitAof),
            BarrierStep::Hello if mode() == Some(b"standalone") => (Next::Publish, Cover::Neither),
            BarrierStep::Hello if mode() == Some(b"cluster") => (Next::Restore, Cover::Neither),
            BarrierStep::Publish if is_number && self.has_replica => {
                (Next::Ask, Cover::WaitAndWaitAof)
            }
            BarrierStep::Publish if is_number => (Next::Swap, Cover::Wait),
            BarrierStep::Publish if !self.has_replica => (Next::Swap, Cover::Neither),
            _ if reply == OK => (Next::Ask, Cover::WaitAndWaitAof),
            BarrierStep::Set => (Next::GiveUp(error_text(reply)), Cover::Neither),
            _ => (Next::Write, Cover::Neither),
        };
        (self.next, self.deadline) = (next, None);
        cover
    }

    /// Whether it seems to be held up. While it is in flight, the client is woken to ask again.
    pub(crate) fn is_held_up(&mut self, client: ClientId, io: &mut Io) -> bool {
        self.deadline.as_mut().is_some_and(|deadline| {
            let has_passed = io.now >= *deadline;
            if has_passed {
                *deadline = io.now + PAUSED_AFTER;
            }
            io.timers.wake_at(client, *deadline);
            has_passed
        })
    }
}

impl Binding {
    /// Returns the client's lease to `node`, once that has the cover that is `needed`. For `Neither`, it is given
    /// as much as it can have without a write.
    pub(crate) fn covered_lease(
        &mut self,
        needed: Cover,
        node: NodeId,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        let link = self.lease(node, cx)?;
        if self.writes.cover_of(link, cx) >= needed.max(Cover::Wait) {
            return Ok(link);
        }
        self.barrier.take_if(|it| it.link() != link);
        let barrier = self
            .barrier
            .get_or_insert_with(|| Box::new(Barrier::new(link)));
        let requests = barrier.next_step(needed, node, &cx.io)?;
        barrier.is_held_up(self.client, &mut cx.io);
        for (step, request) in &requests {
            self.send(link, request, Some(Note::Barrier(*step)), cx);
        }
        if requests.is_empty() {
            Ok(link)
        } else {
            Err(Wait::Answer.into())
        }
    }

    pub(crate) fn handle_barrier_reply(&mut self, step: BarrierStep, reply: &[u8], cx: &Context) {
        if let Some(barrier) = &mut self.barrier {
            let cover = barrier.handle_reply(step, reply);
            self.writes.note_barrier(barrier.link(), Some(cover), cx);
        }
    }

    /// If a barrier is held up, closes its lease and takes the link that has the writes, provided that this is idle and
    /// that the client has no state on its lease. Returns whether it has.
    pub(crate) fn bypass_barrier(&mut self, cx: &mut Context) -> bool {
        let (client, pool) = (self.client, self.pool());
        let barrier = self.barrier.as_mut();
        let stuck = barrier.and_then(|it| it.is_held_up(client, &mut cx.io).then(|| it.link()));
        let node = stuck.and_then(|it| cx.links.get(it)).map(Link::node);
        let Some(link) = node.and_then(|it| self.writes.on(it, cx)?.covered_by()) else {
            return false;
        };
        let is_had = !self.session.is_in_transaction()
            && !self.is_pinned()
            && (cx.links).lease_idle_link(link, client, pool, &mut cx.io);
        if is_had {
            self.close_lease(cx);
            (self.lease, self.has_used_lease) = (Some(link), false);
            self.barrier = None;
            while !self.replies.is_empty() {
                self.replies.take_note();
            }
            self.give_labels(link, cx);
        }
        is_had
    }

    /// Has a `WAIT` in the next script on a lane, or on a link that will not be pinned, cover the client's writes.
    pub(crate) fn cover_script(&mut self, link: LinkId, cx: &mut Context) {
        if self.writes.exposes_script(link, cx) {
            self.writes.note_barrier(link, None, cx);
            cx.links[link].send(&restore_no_functions(), Taker::Nobody, &mut cx.io);
        }
        cx.links[link].note_script();
    }

    /// The same for any link. A lease may become a pin, which must owe no reply to anybody else, so there the barrier
    /// is awaited.
    pub(crate) fn await_script_cover(
        &mut self,
        link: LinkId,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if self.lease != Some(link) {
            self.cover_script(link, cx);
        }
        if !self.writes.exposes_script(link, cx) || self.session.is_in_multi() {
            return Ok(());
        } else if !self.replies.is_empty() {
            // One of those replies may be to a `MULTI`.
            return Err(Wait::Replies.into());
        }
        self.writes.note_barrier(link, None, cx);
        cx.links[link].set_up(&restore_no_functions(), Setup::Label, &mut cx.io);
        Err(cx.links.await_change(self.client))
    }
}

/// The reserved key, or in a cluster the first of `rdmux:barrier:0`, `rdmux:barrier:1` and so on that the node has.
fn key_on(node: NodeId, topology: &Topology) -> Vec<u8> {
    let tries = if topology.is_cluster() { 16 * SLOTS } else { 0 };
    let mut keys = (0..tries).map(|it| [NAME, format!(":{it}").as_bytes()].concat());
    let key = keys.find(|key| topology.owner(slot_of(key)) == node);
    key.unwrap_or_else(|| NAME.into())
}

fn is_redis_up_to_7_0(hello: &[u8]) -> bool {
    let is_old = |version: &[u8]| version.starts_with(b"6.") || version.starts_with(b"7.0.");
    hello_field(hello, b"server") == Some(b"redis")
        && hello_field(hello, b"version").is_some_and(is_old)
}
