//! Making `WAIT` and `WAITAOF` take account of writes that went on other links.
//!
//! They wait for the replication offset of the connection that they come on, which on a fresh one
//! would report durability at once. So the client's lease must first *cover* its writes: get an offset
//! that is not before any of theirs. It does so by the first of these ways that works:
//!
//! 1. The writes all went on that link.
//! 2. Up to Redis 7.0, any command gives a connection the latest offset.
//! 3. The link sends a *barrier*, a command that moves the offset and that no other client notices.
//!    `SPUBLISH` touches no data and matches no pattern. Without a replica it moves nothing, so `WAITAOF`
//!    then needs `SWAPDB 0 0`, which only the append-only file sees. Neither works on a node of a cluster,
//!    where the barrier is `FUNCTION RESTORE` of no functions.
//! 4. The link sets and deletes a key.
//!
//! In Valkey a script can call `WAIT` too, unseen. So there a script follows its client's writes, and where it
//! cannot, `FUNCTION RESTORE` goes just ahead of it. A user who may run scripts may usually run that.
//!
//! If a barrier is held up, as by `CLIENT PAUSE`, the client takes the link that its writes went on as its
//! lease.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;

use crate::binding::Binding;
use crate::context::Context;
use crate::link::{Lane, Link, Role};
use crate::order::{BarrierStep, Note};
use crate::outcome::{Refusal, Stop, Wait};
use crate::resp::{OK, command, error_text, hello_field};
use crate::slots::slot_of;
use crate::{LinkId, NodeId, SLOTS, Time, Topology};

/// The reserved shard channel, and the reserved key.
const NAME: &[u8] = b"rdmux:barrier";

/// What `FUNCTION DUMP` gives when there are none: the version of the format, and a checksum.
const NO_FUNCTIONS: &[u8] = b"\x0a\x00\x5d\x9b\x5c\x40\x0f\x7f\xa2\xda";

/// A barrier that has had no reply for this long is taken to be paused.
const PAUSED_AFTER: Duration = Duration::from_millis(20);

/// Which of `WAIT` and `WAITAOF`, if sent on a link, would wait for all of a client's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cover {
    Neither,
    Wait,
    WaitAndWaitAof,
}

impl Cover {
    /// What a command needs.
    pub(crate) fn needed_by(behaviour: Behaviour) -> Self {
        match behaviour {
            Behaviour::Wait => Self::Wait,
            Behaviour::WaitAof => Self::WaitAndWaitAof,
            _ => Self::Neither,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Barrier {
    writes: Writes,
    /// A link that covers the writes for `WAIT`, and perhaps not for `WAITAOF`.
    published_on: Option<LinkId>,
    /// A link that has been sent a barrier for the sake of scripts, whose outcome is not looked at.
    scripted_on: Option<LinkId>,
    attempt: Option<Box<Attempt>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Writes {
    #[default]
    None,
    CoveredBy(LinkId),
    /// No one link is known to cover them.
    Scattered,
}

/// How far covering has come for the client's next request.
#[derive(Debug)]
struct Attempt {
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

impl Barrier {
    #[inline]
    pub(crate) fn note_write(&mut self, link: LinkId) {
        self.published_on = None;
        self.scripted_on.take_if(|it| *it != link);
        self.writes = match self.cover_of(link) {
            Cover::WaitAndWaitAof => Writes::CoveredBy(link),
            _ => Writes::Scattered,
        };
    }

    #[inline]
    pub(crate) fn cover_of(&self, link: LinkId) -> Cover {
        match self.writes {
            Writes::None => Cover::WaitAndWaitAof,
            Writes::CoveredBy(it) if it == link => Cover::WaitAndWaitAof,
            _ if self.published_on == Some(link) => Cover::Wait,
            _ => Cover::Neither,
        }
    }

    /// Whether a script can go on the script lane with no barrier.
    pub(crate) fn may_use_script_lane(&self, cx: &Context) -> bool {
        let is_script_lane = |link: &Link| matches!(link.role(), Role::Lane(_, Lane::Script));
        match self.writes {
            Writes::None => true,
            _ if !cx.server.is_valkey() => true,
            Writes::CoveredBy(link) => cx.links.get(link).is_some_and(is_script_lane),
            Writes::Scattered => false,
        }
    }

    /// Whether a script on this link needs the barrier that [`cover_script`](Self::cover_script) gives.
    pub(crate) fn exposes_script(&self, link: LinkId, cx: &Context) -> bool {
        cx.server.is_valkey()
            && self.cover_of(link) < Cover::WaitAndWaitAof
            && self.scripted_on != Some(link)
    }

    /// Returns the barrier, which must be the link's next request and outside any transaction.
    pub(crate) fn cover_script(&mut self, link: LinkId) -> Vec<u8> {
        self.scripted_on = Some(link);
        command(&[b"FUNCTION", b"RESTORE", NO_FUNCTIONS])
    }

    /// Forgets the attempt for a request that is done with.
    #[inline]
    pub(crate) fn end_request(&mut self) {
        self.attempt = None;
    }

    /// Returns the client's lease to `node`, once that has the cover that is `needed`. For `Neither`, it is given
    /// as much as it can have without a write.
    pub(crate) fn cover(
        &mut self,
        needed: Cover,
        node: NodeId,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        let link = binding.lease(node, cx)?;
        if self.cover_of(link) >= needed.max(Cover::Wait) {
            return Ok(link);
        }
        self.attempt.take_if(|attempt| attempt.link != link);
        let fresh = || {
            Box::new(Attempt {
                link,
                next: Next::Ask,
                has_replica: false,
                deadline: None,
            })
        };
        let attempt = self.attempt.get_or_insert_with(fresh);
        let key = matches!(attempt.next, Next::Write).then(|| key_on(node, &cx.io.topology));
        let mut send = |step, words: &[&[u8]]| {
            binding.send(link, &command(words), Some(Note::Barrier(step)), cx);
        };
        match &attempt.next {
            Next::Ask => {
                send(BarrierStep::Hello, &[b"HELLO"]);
                send(BarrierStep::CountReplicas, &[b"WAIT", b"0", b"0"]);
            }
            Next::Publish => send(BarrierStep::Publish, &[b"SPUBLISH", NAME, b""]),
            _ if needed == Cover::Neither => return Ok(link),
            Next::Swap => send(BarrierStep::Swap, &[b"SWAPDB", b"0", b"0"]),
            Next::Restore => send(
                BarrierStep::Restore,
                &[b"FUNCTION", b"RESTORE", NO_FUNCTIONS],
            ),
            Next::Write => {
                let key = key.unwrap_or_default();
                send(BarrierStep::Set, &[b"SET", &key, b"", b"PX", b"1000"]);
                send(BarrierStep::Delete, &[b"DEL", &key]);
            }
            Next::GiveUp(cause) => {
                let error = format!(
                    "ERR rdmux cannot wait for this client's writes: it must write the key \
                     rdmux:barrier to do so, and got \"{cause}\". Permit that, or use --mode dedicated"
                );
                return Err(Refusal::Unsupported(error.into()).into());
            }
        }
        if !matches!(attempt.next, Next::Ask) {
            let deadline = *attempt.deadline.insert(cx.io.now + PAUSED_AFTER);
            cx.io.timers.wake_at(binding.client(), deadline);
        }
        Err(Wait::Answer.into())
    }

    pub(crate) fn handle_reply(&mut self, step: BarrierStep, link: LinkId, reply: &[u8]) {
        let Some(attempt) = &mut self.attempt else {
            return;
        };
        let is_number = reply.starts_with(b":");
        let next = match step {
            BarrierStep::Hello if is_redis_up_to_7_0(reply) => None,
            BarrierStep::Hello if hello_field(reply, b"mode") == Some(b"standalone") => {
                Some(Next::Publish)
            }
            BarrierStep::Hello if hello_field(reply, b"mode") == Some(b"cluster") => {
                Some(Next::Restore)
            }
            BarrierStep::CountReplicas => {
                return attempt.has_replica = is_number && reply != b":0\r\n";
            }
            BarrierStep::Publish if is_number && attempt.has_replica => None,
            BarrierStep::Publish if !attempt.has_replica => {
                self.published_on = is_number.then_some(link);
                Some(Next::Swap)
            }
            BarrierStep::Swap | BarrierStep::Restore | BarrierStep::Set if reply == OK => None,
            BarrierStep::Hello
            | BarrierStep::Publish
            | BarrierStep::Swap
            | BarrierStep::Restore => Some(Next::Write),
            BarrierStep::Set => Some(Next::GiveUp(error_text(reply))),
            BarrierStep::Delete => return,
        };
        attempt.deadline = None;
        match next {
            Some(next) => attempt.next = next,
            None => self.writes = Writes::CoveredBy(link),
        }
    }

    /// If the barrier is held up, tries to lease the link that has the writes. Returns whether it has.
    pub(crate) fn take_over(&mut self, binding: &mut Binding, cx: &mut Context) -> bool {
        let deadline = self.attempt.as_mut().and_then(|it| it.deadline.as_mut());
        let (Some(deadline), Writes::CoveredBy(link)) = (deadline, self.writes) else {
            return false;
        };
        if cx.io.now >= *deadline {
            if binding.exchange_lease(link, cx) {
                return true;
            }
            *deadline = cx.io.now + PAUSED_AFTER;
        }
        cx.io.timers.wake_at(binding.client(), *deadline);
        false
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
