//! `WAIT` and `WAITAOF` in a cluster.
//!
//! A *round* asks each shard that the client has written to in turn, on the client's lease and behind a
//! [barrier](crate::barrier). The reply is the lowest of their counts. A shard is left out once it has
//! acknowledged the client's writes as widely as is now asked, so a round usually has one shard.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, Elements, encode_header, parse_integer};

use crate::barrier::{Barrier, Cover};
use crate::binding::Binding;
use crate::context::Context;
use crate::link::{Links, Taker};
use crate::order::Note;
use crate::outcome::{Outcome, Step, Wait};
use crate::resp::{command, error_line, number};
use crate::{Health, LinkId, NodeId, Time};

/// When earlier shards have used up the timeout, a later one still gets this long to hear from its replicas.
const MIN_SHARD_TIMEOUT: Duration = Duration::from_millis(50);

const IN_DOUBT: &str = "ERR rdmux cannot wait for this client's writes, since a primary that took some of \
                        them has failed or been replaced. They may have been lost";

#[derive(Debug, Default)]
pub(crate) struct Durability {
    /// In the order of their nodes' indexes.
    shards: Vec<Shard>,
    round: Option<Box<Round>>,
}

/// A client's writes on one primary.
#[derive(Debug)]
struct Shard {
    node: NodeId,
    barrier: Barrier,
    /// The link of the last write, and how many links to the node had been lost by then.
    last: (LinkId, u32),
    /// The node may have restarted between two writes.
    has_gap: bool,
    /// What `WAIT` and `WAITAOF` have said since the last write.
    acknowledged: [Counts; 2],
}

/// How many servers have acknowledged the writes: the primary's append-only file, which only
/// `WAITAOF` counts, and the replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    local: u32,
    replicas: u32,
}

#[derive(Debug)]
struct Round {
    is_aof: bool,
    /// `None` if the request is one that a node will refuse.
    asked: Option<(Counts, Duration)>,
    start: Time,
    /// The nodes that have yet to answer. The last of them is being asked.
    pending: Vec<NodeId>,
    lowest: Option<Counts>,
    error: Option<Vec<u8>>,
}

impl Durability {
    #[inline]
    pub(super) fn note_write(&mut self, link: LinkId, links: &Links) {
        let node = links[link].node();
        let index = match (self.shards).binary_search_by_key(&node.index(), |it| it.node.index()) {
            Ok(index) => index,
            Err(index) => {
                self.shards.insert(index, Shard::new(link, links));
                index
            }
        };
        let shard = &mut self.shards[index];
        if shard.last.0 != link {
            let has_gap =
                shard.is_unacknowledged() && (shard.node != node || shard.is_cut_off(links));
            (shard.node, shard.has_gap) = (node, has_gap);
        }
        (shard.last, shard.acknowledged) = ((link, links.losses(node)), Default::default());
        shard.barrier.note_write(link);
    }

    pub(super) fn may_use_script_lane(&self, node: NodeId, cx: &Context) -> bool {
        let shard = self.shards.iter().find(|it| it.node == node);
        shard.is_none_or(|it| it.barrier.may_use_script_lane(cx))
    }

    /// Has a `WAIT` in the next script on this link cover the client's writes on its node.
    pub(super) fn cover_script(&mut self, link: LinkId, cx: &mut Context) {
        let node = cx.links[link].node();
        if let Some(Shard { barrier, .. }) = self.shards.iter_mut().find(|it| it.node == node)
            && barrier.exposes_script(link, cx)
        {
            cx.links[link].send(&barrier.cover_script(link), Taker::Nobody, &mut cx.io);
        }
    }

    /// Asks the next shard, or gives the reply.
    pub(super) fn dispatch(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        let round = match self.round.take() {
            Some(round) => round,
            None => self.start(behaviour == Behaviour::WaitAof, request, cx),
        };
        let round = self.round.insert(round);
        let Some(&node) = round.pending.last().filter(|_| round.error.is_none()) else {
            return Ok(Step::Reply(round.reply().into()));
        };
        let link = match self.shards.iter_mut().find(|it| it.node == node) {
            Some(shard) => (shard.barrier).cover(Cover::needed_by(behaviour), node, binding, cx)?,
            None => binding.lease(node, cx)?,
        };
        let question = round.question(cx.io.now);
        let question = question.as_deref().unwrap_or(request);
        binding.send(link, question, Some(Note::Acknowledged), cx);
        binding.mark_blocking();
        Err(Wait::Answer.into())
    }

    fn start(&mut self, is_aof: bool, request: &[u8], cx: &Context) -> Box<Round> {
        let mut round = Box::new(Round {
            is_aof,
            asked: parse(request, is_aof),
            start: cx.io.now,
            pending: Vec::new(),
            lowest: None,
            error: None,
        });
        let Some((asked, _)) = round.asked else {
            round.pending.push(cx.io.topology.home());
            return round;
        };
        let is_serving = |node| {
            let node = cx.io.topology.node(node);
            node.is_some_and(|it| it.is_primary && it.health != Health::Failed)
        };
        // The client is told once, as it would be by the end of a direct connection.
        self.shards.retain(|shard| {
            let is_sound = is_serving(shard.node) && !shard.is_cut_off(&cx.links);
            if !is_sound && shard.is_unacknowledged() {
                round.error = Some(error_line(IN_DOUBT));
            }
            is_sound
        });
        for shard in &self.shards {
            match shard.acknowledged[usize::from(is_aof)] {
                counts if counts != Counts::default() && counts.min(asked) == asked => {
                    round.note(counts);
                }
                _ => round.pending.push(shard.node),
            }
        }
        // With no new writes, the client wants to know how things stand now.
        if round.pending.is_empty() {
            round.lowest = None;
            round.pending.extend(self.shards.iter().map(|it| it.node));
        }
        if round.pending.is_empty() {
            let primaries = cx.io.topology.primaries().iter().copied();
            round.pending.extend(primaries.filter(|&it| is_serving(it)));
        }
        round
    }

    /// The barrier of the shard that is being asked.
    pub(crate) fn barrier(&mut self) -> Option<&mut Barrier> {
        Some(&mut self.asked_shard()?.barrier)
    }

    fn asked_shard(&mut self) -> Option<&mut Shard> {
        let node = *self.round.as_ref()?.pending.last()?;
        self.shards.iter_mut().find(|it| it.node == node)
    }

    pub(crate) fn handle_reply(&mut self, reply: &[u8]) {
        let Some(is_aof) = self.round.as_ref().map(|it| it.is_aof) else {
            return;
        };
        let counts = Counts::parse(reply);
        if let (Some(shard), Some(counts)) = (self.asked_shard(), counts) {
            shard.acknowledged[usize::from(is_aof)] = counts;
            shard.barrier.end_request();
        }
        if let Some(round) = &mut self.round {
            round.pending.pop();
            match counts {
                Some(counts) => round.note(counts),
                None => round.error = Some(reply.into()),
            }
        }
    }

    #[inline]
    pub(crate) fn end_request(&mut self) {
        if self.round.take().is_some() {
            (self.shards.iter_mut()).for_each(|it| it.barrier.end_request());
        }
    }
}

impl Shard {
    fn new(link: LinkId, links: &Links) -> Self {
        Self {
            node: links[link].node(),
            barrier: Barrier::default(),
            last: (link, 0),
            has_gap: false,
            acknowledged: Default::default(),
        }
    }

    fn is_unacknowledged(&self) -> bool {
        self.acknowledged == [Counts::default(); 2]
    }

    /// Whether the node may have restarted since a write. It cannot have while the write's link lasts.
    fn is_cut_off(&self, links: &Links) -> bool {
        let (link, losses) = self.last;
        self.has_gap || links.get(link).is_none() && links.losses(self.node) != losses
    }
}

impl Counts {
    fn parse(reply: &[u8]) -> Option<Self> {
        let count = |reply| number(reply)?.try_into().ok();
        let (local, replicas) = match Elements::of(reply) {
            Some(mut pair) => (count(pair.next()?)?, count(pair.next()?)?),
            None => (0, count(reply)?),
        };
        Some(Self { local, replicas })
    }

    fn min(self, other: Self) -> Self {
        Self {
            local: self.local.min(other.local),
            replicas: self.replicas.min(other.replicas),
        }
    }
}

impl Round {
    fn note(&mut self, counts: Counts) {
        self.lowest = Some(self.lowest.unwrap_or(counts).min(counts));
    }

    /// The request for a later shard. It need not wait for more than an earlier one had, or past the timeout.
    fn question(&self, now: Time) -> Option<Vec<u8>> {
        let (asked, timeout) = self.asked?;
        let asked = asked.min(self.lowest?);
        let spent = now.since(self.start);
        let left = timeout
            .saturating_sub(spent)
            .max(MIN_SHARD_TIMEOUT)
            .min(timeout);
        let [local, replicas, left] =
            [asked.local.into(), asked.replicas.into(), left.as_millis()].map(|it| it.to_string());
        let words: &[&str] = match self.is_aof {
            true => &["WAITAOF", &local, &replicas, &left],
            false => &["WAIT", &replicas, &left],
        };
        Some(command(
            &words.iter().map(|it| it.as_bytes()).collect::<Vec<_>>(),
        ))
    }

    fn reply(&mut self) -> Vec<u8> {
        self.error.take().unwrap_or_else(|| {
            let (counts, mut reply) = (self.lowest.unwrap_or_default(), Vec::new());
            if self.is_aof {
                encode_header(b'*', 2, &mut reply);
                encode_header(b':', counts.local as usize, &mut reply);
            }
            encode_header(b':', counts.replicas as usize, &mut reply);
            reply
        })
    }
}

/// The counts that a request asks for, and its timeout. Returns `None` if it is malformed.
fn parse(request: &[u8], is_aof: bool) -> Option<(Counts, Duration)> {
    let numbers = Arguments::new(request).skip(1).map(parse_integer);
    let (local, replicas, timeout) = match (is_aof, &numbers.collect::<Option<Vec<_>>>()?[..]) {
        (false, &[replicas, timeout]) => (0, replicas, timeout),
        (true, &[local @ 0..=1, replicas, timeout]) if replicas >= 0 => {
            (local as u32, replicas, timeout)
        }
        _ => return None,
    };
    let replicas = replicas.clamp(0, i32::MAX.into()) as u32;
    let timeout = Duration::from_millis(timeout.try_into().ok()?);
    Some((Counts { local, replicas }, timeout))
}
