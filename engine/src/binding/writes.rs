//! Where one client's writes have gone, which is what `WAIT` and `WAITAOF` must know.
//!
//! They wait for the replication offset of the connection that they come on, which on a fresh one would report
//! durability at once. A link *covers* a client's writes on a shard if its offset is not before any of theirs. It does
//! if they all went on it, or once it has sent a [barrier](crate::binding::barrier).

use rdmux_protocol::command::Behaviour;

use crate::context::Context;
use crate::driver::{LinkId, NodeId};
use crate::links::{Lane, Link, Links, Role};

/// Why a `WAIT` is refused if a pause has moved its client since that last wrote. The new server may lack the write.
pub(crate) const LEFT_BEHIND: &str =
    "rdmux cannot wait for writes made before it reconnected. They may have been lost";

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

/// How many servers have acknowledged the writes: the primary's append-only file, which only
/// `WAITAOF` counts, and the replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) local: u32,
    pub(crate) replicas: u32,
}

/// The shards that a client has written to, in the order of their numbers.
#[derive(Debug, Default)]
pub(crate) struct Writes {
    shards: Vec<Shard>,
    /// There were writes on a server that the client has left.
    has_left: bool,
}

/// A client's writes on one shard.
#[derive(Debug)]
pub(crate) struct Shard {
    number: usize,
    node: NodeId,
    covered_by: Option<LinkId>,
    /// A link that covers them for `WAIT`, and perhaps not for `WAITAOF`.
    published_on: Option<LinkId>,
    /// A link that has been sent a barrier for the sake of scripts, whose outcome is not looked at.
    scripted_on: Option<LinkId>,
    /// The link of the last write, and how many links to the node had been lost by then.
    last: (LinkId, u32),
    /// Nothing has been done about them since the last.
    is_fresh: bool,
    /// The node may have restarted between two writes.
    has_gap: bool,
    /// What `WAIT` and `WAITAOF` have said since the last write.
    acknowledged: [Counts; 2],
}

impl Writes {
    #[inline]
    pub(crate) fn note(&mut self, link: LinkId, cx: &Context) {
        let is_noted =
            |it: &Shard| it.last.0 == link && it.is_fresh && it.last.1 == cx.links.losses(it.node);
        if !self.shards.iter().any(is_noted) {
            self.record(link, cx);
        }
    }

    fn record(&mut self, link: LinkId, cx: &Context) {
        let node = cx.links[link].node();
        let number = cx.io.topology.shard_of(node);
        let place = self.shards.partition_point(|it| it.number < number);
        if self.shards.get(place).is_none_or(|it| it.number != number) {
            let shard = Shard {
                number,
                node,
                covered_by: Some(link),
                published_on: None,
                scripted_on: None,
                last: (link, 0),
                is_fresh: true,
                has_gap: false,
                acknowledged: Default::default(),
            };
            self.shards.reserve_exact(1);
            self.shards.insert(place, shard);
        }
        let shard = &mut self.shards[place];
        if shard.last.0 != link {
            shard.has_gap =
                shard.is_unacknowledged() && (shard.node != node || shard.is_cut_off(&cx.links));
            shard.node = node;
        }
        shard.covered_by.take_if(|it| *it != link);
        shard.scripted_on.take_if(|it| *it != link);
        (shard.published_on, shard.acknowledged) = Default::default();
        (shard.last, shard.is_fresh) = ((link, cx.links.losses(node)), true);
    }

    /// The writes on a node's shard, if there are any.
    pub(crate) fn on(&mut self, node: NodeId, cx: &Context) -> Option<&mut Shard> {
        let number = cx.io.topology.shard_of(node);
        self.shards.iter_mut().find(|it| it.number == number)
    }

    pub(crate) fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// Forgets them, since the one server may be replaced.
    pub(crate) fn leave(&mut self) {
        self.has_left |= !std::mem::take(&mut self.shards).is_empty();
    }

    /// Whether the last write went to a server that the client has left.
    pub(crate) fn is_left_behind(&self) -> bool {
        self.has_left && self.shards.is_empty()
    }

    pub(crate) fn retain(&mut self, is_kept: impl FnMut(&Shard) -> bool) {
        self.shards.retain(is_kept);
    }

    pub(crate) fn cover_of(&mut self, link: LinkId, cx: &Context) -> Cover {
        match self.on(cx.links[link].node(), cx) {
            Some(shard) if shard.covered_by == Some(link) => Cover::WaitAndWaitAof,
            Some(shard) if shard.published_on == Some(link) => Cover::Wait,
            Some(_) => Cover::Neither,
            None => Cover::WaitAndWaitAof,
        }
    }

    /// Whether a script for this node can go on the script lane with no barrier. Only Valkey's scripts can call `WAIT`.
    pub(crate) fn may_use_script_lane(&mut self, node: NodeId, cx: &Context) -> bool {
        let is_script_lane = |link: &Link| matches!(link.role(), Role::Lane(_, Lane::Script));
        let link = |shard: &Shard| cx.links.get(shard.covered_by?);
        !cx.server.is_valkey()
            || self
                .on(node, cx)
                .is_none_or(|it| link(it).is_some_and(is_script_lane))
    }

    /// Whether a `WAIT` in a script on this link could miss some of the writes.
    pub(crate) fn exposes_script(&mut self, link: LinkId, cx: &Context) -> bool {
        let is_exposed =
            |it: &mut Shard| it.covered_by != Some(link) && it.scripted_on != Some(link);
        cx.server.is_valkey() && self.on(cx.links[link].node(), cx).is_some_and(is_exposed)
    }

    /// Notes that a link has sent a barrier with this effect, or with `None` one for the sake of scripts.
    pub(crate) fn note_barrier(&mut self, link: LinkId, cover: Option<Cover>, cx: &Context) {
        let Some(shard) = self.on(cx.links[link].node(), cx) else {
            return;
        };
        shard.is_fresh = false;
        match cover {
            Some(Cover::WaitAndWaitAof) => shard.covered_by = Some(link),
            Some(Cover::Wait) => shard.published_on = Some(link),
            Some(Cover::Neither) => {}
            None => shard.scripted_on = Some(link),
        }
    }
}

impl Shard {
    pub(crate) fn node(&self) -> NodeId {
        self.node
    }

    pub(crate) fn covered_by(&self) -> Option<LinkId> {
        self.covered_by
    }

    /// What `WAITAOF`, or else `WAIT`, has said since the last write.
    pub(crate) fn acknowledged(&self, is_aof: bool) -> Counts {
        self.acknowledged[usize::from(is_aof)]
    }

    pub(crate) fn acknowledge(&mut self, is_aof: bool, counts: Counts) {
        (self.acknowledged[usize::from(is_aof)], self.is_fresh) = (counts, false);
    }

    pub(crate) fn is_unacknowledged(&self) -> bool {
        self.acknowledged == [Counts::default(); 2]
    }

    /// Whether the node may have restarted since a write. It cannot have while the write's link lasts.
    pub(crate) fn is_cut_off(&self, links: &Links) -> bool {
        let (link, losses) = self.last;
        self.has_gap || links.get(link).is_none() && links.losses(self.node) != losses
    }
}
