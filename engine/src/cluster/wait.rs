//! `WAIT` and `WAITAOF` in a cluster.
//!
//! A *round* asks each shard that the client has written to in turn, on the client's lease and behind a
//! [barrier](crate::binding::barrier). The reply is the lowest of their counts. A shard is left out once it has
//! acknowledged the client's writes as widely as is now asked, so a round usually has one shard.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, Elements, encode_header, parse_integer};

use crate::binding::{Binding, Counts, Cover, Writes};
use crate::context::Context;
use crate::driver::{Health, NodeId, Time};
use crate::io::{Outcome, Step, Wait};
use crate::replies::Note;
use crate::resp::{command, error_line, number};

/// When earlier shards have used up the timeout, a later one still gets this long to hear from its replicas.
const MIN_SHARD_TIMEOUT: Duration = Duration::from_millis(50);

const IN_DOUBT: &str = "ERR rdmux cannot wait for this client's writes, since a primary that took some of \
                        them has failed or been replaced. They may have been lost";

#[derive(Debug)]
pub(super) struct Round {
    is_aof: bool,
    /// `None` if the request is one that a node will refuse.
    asked: Option<(Counts, Duration)>,
    start: Time,
    /// The nodes that have yet to answer. The last of them is being asked.
    pending: Vec<NodeId>,
    lowest: Option<Counts>,
    error: Option<Vec<u8>>,
}

impl Round {
    pub(super) fn start(
        behaviour: Behaviour,
        request: &[u8],
        writes: &mut Writes,
        cx: &Context,
    ) -> Self {
        let is_aof = behaviour == Behaviour::WaitAof;
        let mut round = Self {
            is_aof,
            asked: parse(request, is_aof),
            start: cx.io.now,
            pending: Vec::new(),
            lowest: None,
            error: None,
        };
        let Some((asked, _)) = round.asked else {
            round.pending.push(cx.io.topology.home());
            return round;
        };
        let is_serving = |node| {
            let node = cx.io.topology.node(node);
            node.is_some_and(|it| it.is_primary && it.health != Health::Failed)
        };
        // The client is told once, as it would be by the end of a direct connection.
        writes.retain(|shard| {
            let is_sound = is_serving(shard.node()) && !shard.is_cut_off(&cx.links);
            if !is_sound && shard.is_unacknowledged() {
                round.error = Some(error_line(IN_DOUBT));
            }
            is_sound
        });
        for shard in writes.shards() {
            match shard.acknowledged(is_aof) {
                counts if counts != Counts::default() && least(counts, asked) == asked => {
                    round.note(counts)
                }
                _ => round.pending.push(shard.node()),
            }
        }
        // With no new writes, the client wants to know how things stand now.
        if round.pending.is_empty() {
            round.lowest = None;
            round
                .pending
                .extend(writes.shards().iter().map(|it| it.node()));
        }
        if round.pending.is_empty() {
            let primaries = cx.io.topology.primaries().iter().copied();
            round.pending.extend(primaries.filter(|&it| is_serving(it)));
        }
        round
    }

    /// Asks the next shard, or gives the reply.
    pub(super) fn dispatch(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        let Some(&node) = self.pending.last().filter(|_| self.error.is_none()) else {
            return Ok(Step::Reply(self.reply().into()));
        };
        let link = binding.covered_lease(Cover::needed_by(behaviour), node, cx)?;
        let question = self.question(cx.io.now);
        let question = question.as_deref().unwrap_or(request);
        binding.send(link, question, Some(Note::Acknowledged), cx);
        binding.replies_mut().mark_blocking();
        Err(Wait::Answer.into())
    }

    pub(super) fn handle_reply(&mut self, reply: &[u8], writes: &mut Writes, cx: &Context) {
        let shard = self.pending.pop().and_then(|it| writes.on(it, cx));
        let Some(counts) = parse_counts(reply) else {
            return self.error = Some(reply.into());
        };
        self.note(counts);
        if let Some(shard) = shard {
            shard.acknowledge(self.is_aof, counts);
        }
    }

    fn note(&mut self, counts: Counts) {
        self.lowest = Some(least(self.lowest.unwrap_or(counts), counts));
    }

    /// The request for a later shard. It need not wait for more than an earlier one had, or past the timeout.
    fn question(&self, now: Time) -> Option<Vec<u8>> {
        let (asked, timeout) = self.asked?;
        let asked = least(asked, self.lowest?);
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

fn parse_counts(reply: &[u8]) -> Option<Counts> {
    let count = |reply| number(reply)?.try_into().ok();
    let (local, replicas) = match Elements::of(reply) {
        Some(mut pair) => (count(pair.next()?)?, count(pair.next()?)?),
        None => (0, count(reply)?),
    };
    Some(Counts { local, replicas })
}

fn least(a: Counts, b: Counts) -> Counts {
    Counts {
        local: a.local.min(b.local),
        replicas: a.replicas.min(b.replicas),
    }
}
