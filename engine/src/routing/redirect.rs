//! Following redirects within the known topology.

use rdmux_protocol::cluster::{LONGEST_PAUSE, Redirect, Refusals, is_unnamed};

use crate::driver::{NodeId, Time};
use crate::io::Io;
use crate::resp::{error_line, error_text};

/// Whether a redirect sends this slot to a known node other than `from`.
pub(crate) fn leads_elsewhere(redirect: Redirect<'_>, ours: u16, from: NodeId, io: &Io) -> bool {
    matches!(redirect, Redirect::To { slot, host, port, .. }
            if slot == ours && io.topology.find(host, port, from).is_some_and(|it| it != from))
}

/// Corrects the topology by a redirect from the node `from`. Returns where it leads.
pub(crate) fn learn_from(redirect: Redirect<'_>, from: NodeId, io: &mut Io) -> Option<Hop> {
    let Redirect::To {
        slot,
        host,
        port,
        is_lasting,
    } = redirect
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
    refusals: Refusals,
    since: Time,
    /// When it may be sent, and then when it was.
    not_before: Time,
}

impl Redirects {
    pub(crate) fn new(now: Time) -> Self {
        Self {
            next: None,
            refusals: Refusals::default(),
            since: now,
            not_before: now,
        }
    }

    /// Counts a refusal. Returns false if the request has been turned away for too long.
    pub(crate) fn follow(&mut self, redirect: Redirect<'_>, next: Option<Hop>, now: Time) -> bool {
        let pause = self.refusals.count(redirect, now.since(self.since));
        (self.next, self.not_before) = (next, now + pause.unwrap_or_default());
        pause.is_some()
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
