//! The errors by which a node says that a command has not run, and belongs elsewhere or later.

use std::time::Duration;

use crate::driver::{NodeId, SLOTS, Time, is_unnamed};
use crate::io::Io;
use crate::resp::{error_line, error_text};

/// How many redirects in a row a request follows. Nodes disagree for a moment when a slot changes
/// hands, and with the pauses this many take about a second.
const MAX_HOPS: u8 = 16;

/// How long a slot may take to move, while a command's keys are on both sides.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The first refusals are followed at once. Then the pause doubles, from 1 ms up to the longest.
const PROMPT_REFUSALS: u32 = 2;
const LONGEST_PAUSE: Duration = Duration::from_millis(128);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Redirect<'a> {
    /// `MOVED`, which is lasting, or `ASK`, which holds for this request only.
    To {
        slot: u16,
        host: &'a str,
        port: u16,
        is_lasting: bool,
    },
    /// Its keys are partly on each of two nodes, or its slot is busy in another way.
    TryAgain,
    /// It was blocked on a primary that has become a replica. The node is closing the link, and would
    /// say `MOVED` on another.
    Demoted,
}

impl<'a> Redirect<'a> {
    pub(crate) fn parse(reply: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.trim_end();
        let (kind, rest) = text.split_once(' ')?;
        if kind == "TRYAGAIN" {
            return Some(Self::TryAgain);
        } else if kind == "UNBLOCKED" && rest.contains("instance state changed") {
            return Some(Self::Demoted);
        }
        let (slot, place) = rest
            .split_once(' ')
            .filter(|_| kind == "MOVED" || kind == "ASK")?;
        let (host, port) = place.rsplit_once(':')?;
        Some(Self::To {
            slot: slot.parse().ok().filter(|&it| it < SLOTS as u16)?,
            host,
            port: port.parse().ok()?,
            is_lasting: kind == "MOVED",
        })
    }

    /// Whether it sends this slot to a known node other than `from`.
    pub(crate) fn leads_elsewhere(self, ours: u16, from: NodeId, io: &Io) -> bool {
        matches!(self, Self::To { slot, host, port, .. }
            if slot == ours && io.topology.find(host, port, from).is_some_and(|it| it != from))
    }

    /// Corrects the topology by a redirect from the node `from`. Returns where it leads.
    pub(crate) fn learn(self, from: NodeId, io: &mut Io) -> Option<Hop> {
        let Self::To {
            slot,
            host,
            port,
            is_lasting,
        } = self
        else {
            return None;
        };
        let mut node = io.topology.find(host, port, from);
        if is_lasting {
            io.topology.rule_out(from);
        }
        match node {
            Some(node) if is_lasting => io.topology.move_slot(slot, node),
            None if !is_lasting && is_unnamed(host) => {
                node = io.topology.guess_importer(port, from);
            }
            _ => {}
        }
        if is_lasting || node.is_none() {
            io.request_topology_refresh();
        }
        Some(Hop {
            node: node?,
            is_asking: !is_lasting,
        })
    }
}

/// Where a request goes next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hop {
    pub(crate) node: NodeId,
    /// The node is importing the slot, so `ASKING` must go first.
    pub(crate) is_asking: bool,
}

/// How often one request has been turned away, and when it is to be sent again.
#[derive(Debug)]
pub(crate) struct Redirects {
    next: Option<Hop>,
    /// Redirects since the last `TRYAGAIN`, and refusals of either kind in all.
    hops: u8,
    refusals: u32,
    since: Time,
    /// When it may be sent, and then when it was.
    not_before: Time,
}

impl Redirects {
    pub(crate) fn new(now: Time) -> Self {
        Self {
            next: None,
            hops: 0,
            refusals: 0,
            since: now,
            not_before: now,
        }
    }

    /// Counts a refusal. Returns false if the request has been turned away for too long.
    pub(crate) fn follow(&mut self, redirect: Redirect<'_>, next: Option<Hop>, now: Time) -> bool {
        self.hops = match redirect {
            Redirect::To { host, .. } if !is_unnamed(host) => self.hops + 1,
            // Finding an unnamed node takes as many guesses as there are nodes.
            _ => 0,
        };
        self.refusals += 1;
        let pause = match self.refusals.checked_sub(PROMPT_REFUSALS + 1) {
            Some(doublings) => LONGEST_PAUSE.min(Duration::from_millis(1 << doublings.min(16))),
            None => Duration::ZERO,
        };
        (self.next, self.not_before) = (next, now + pause);
        self.hops <= MAX_HOPS && now <= self.since + MAX_WAIT
    }

    pub(crate) fn next_hop(&self) -> Option<Hop> {
        self.next
    }

    /// When the pause ends, if it has yet to.
    pub(crate) fn pause(&self, now: Time) -> Option<Time> {
        (now < self.not_before).then_some(self.not_before)
    }

    pub(crate) fn note_sent(&mut self, now: Time) {
        self.not_before = now;
    }

    /// Whether the request was last sent so long ago that its node must have accepted it.
    pub(crate) fn has_settled(&self, now: Time) -> bool {
        now > self.not_before + LONGEST_PAUSE
    }
}

/// The reply for a request whose last refusal was `last`.
pub(crate) fn endless_redirects(last: &[u8]) -> Vec<u8> {
    error_line(&format!(
        "ERR rdmux has not run this command, since the nodes kept turning it away, last with \"{}\". \
         Check that the user may run ASKING, and see `redis-cli --cluster check`",
        error_text(last)
    ))
}
