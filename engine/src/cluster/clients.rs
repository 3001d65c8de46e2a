//! The subcommands of `CLIENT` that name connections or give them state, in a cluster.

use rdmux_protocol::command::Merge;
use rdmux_protocol::resp::{Arguments, parse_integer};

use super::split::addresses;
use crate::binding::Binding;
use crate::context::Context;
use crate::driver::NodeId;
use crate::driver::directory::{Directory, narrow};
use crate::io::{Stop, unsupported};
use crate::replies::{Merger, Target, Task};
use crate::resp::command;
use crate::routing::ClientCommand;

/// An id that no connection has. It stands for those of other nodes, so that each node still judges the request.
const NOBODY: i64 = i64::MAX;

type Parts = Vec<(Task, Vec<u8>)>;

impl ClientCommand {
    /// Makes a job for each node that the request concerns, after pinning the client if it must be.
    pub(super) fn spread(
        self,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<(Parts, Merger), Stop> {
        let home = cx.io.topology.home();
        let others = cx.io.topology.live_primaries().filter(|&it| it != home);
        let mut nodes: Vec<_> = [home].into_iter().chain(others).collect();
        if matches!(self, Self::Identify | Self::SetMode | Self::Tracking) && !binding.is_pinned() {
            binding.feeds(nodes.iter().copied(), false, cx)?;
            let id = binding.own_feeds_mut().pin(cx);
            id.ok_or_else(|| unsupported(request, "a node's reply to HELLO has no id"))?;
        }
        let mut words: Vec<_> = Arguments::new(request).collect();
        if self == Self::Capability {
            // A node judges the request, and ignores a capability that it does not know, so its lane stays as it is.
            words[2..].fill(b"none");
            nodes.truncate(1);
        }
        let feeds = binding.own_feeds_mut();
        if matches!(self, Self::Identify | Self::DescribeTracking) {
            let first = feeds.links().first();
            nodes = vec![first.map_or(home, |&it| cx.links[it].node())];
        }
        let ids = self.ids(&words);
        if self == Self::Tracking {
            let is_on = words
                .get(2)
                .is_some_and(|it| it.eq_ignore_ascii_case(b"on"));
            let target = ids.first().map(|it| it.id).or(feeds.id());
            feeds.track(target.filter(|_| is_on), &cx.io);
        }
        let part = |&node: &NodeId| {
            let request = translate(&words, &ids, node, &cx.io.settings.commons.directory);
            let task = Task {
                target: Target::Node(node),
                needs_lease: request.len() > cx.io.settings.thresholds.shared_request,
                ..Task::default()
            };
            (task, request)
        };
        let parts = nodes.iter().map(part).collect();
        let by = |merge| Merger::By(merge, Vec::new());
        let merger = match self {
            Self::Identify | Self::List => Merger::Connections(nodes),
            Self::DescribeTracking => Merger::Tracking(feeds.tracking_target().unwrap_or(0)),
            // With an address alone, it fails on each node that lacks the connection.
            Self::Kill if words.len() == 3 => by(Merge::AnySuccess),
            Self::Kill => {
                let topology = &cx.io.topology;
                let find = |id: &NodeId| topology.node(*id);
                let missed = topology.primaries().iter().filter(|it| !nodes.contains(it));
                let missed: Vec<_> = missed.filter_map(find).collect();
                let asked: Vec<_> = nodes.iter().filter_map(find).collect();
                by(Merge::Sum).with_effect(addresses(&asked), addresses(&missed))
            }
            Self::Unblock => by(Merge::Sum),
            Self::SetMode | Self::Tracking | Self::Caching | Self::Capability => by(Merge::Same),
        };
        Ok((parts, merger))
    }

    /// Finds the cluster-wide ids among a request's words.
    fn ids(self, words: &[&[u8]]) -> Vec<Id> {
        let id_at = |place: usize, meaning| {
            let id = parse_integer(words.get(place)?).filter(|&id| id > 0)?;
            Some(Id { place, id, meaning })
        };
        let (mut ids, mut place) = (Vec::new(), if self == Self::Tracking { 3 } else { 2 });
        while let Some(word) = words.get(place) {
            let meaning = match (self, &*word.to_ascii_lowercase()) {
                (Self::Unblock, _) => return id_at(place, Meaning::AllLinks).into_iter().collect(),
                (Self::Tracking, b"redirect") => Some(Meaning::PinnedClient),
                (Self::Tracking, b"prefix") => None,
                (Self::Tracking, _) => {
                    place += 1;
                    continue;
                }
                (_, b"id") => Some(Meaning::OneLink),
                (_, b"not-id") => Some(Meaning::AllLinks),
                _ => None,
            };
            let before = ids.len();
            ids.extend((place + 1..).map_while(|place| id_at(place, meaning?)));
            place += 1 + (ids.len() - before).max(1);
        }
        ids
    }
}

#[derive(Clone, Copy, Debug)]
struct Id {
    /// Its index among the request's words.
    place: usize,
    id: i64,
    meaning: Meaning,
}

#[derive(Clone, Copy, Debug)]
enum Meaning {
    /// The one connection that has the id, so that a pinned client is listed or counted once.
    OneLink,
    /// That connection, and if it is a pinned client's, that client's others.
    AllLinks,
    /// The links of a pinned client. No other connection is on every primary.
    PinnedClient,
}

/// The request as one node must get it.
fn translate(words: &[&[u8]], ids: &[Id], node: NodeId, directory: &Directory) -> Vec<u8> {
    let local = |&Id { id, meaning, .. }: &Id| match meaning {
        Meaning::OneLink => narrow(id, node),
        Meaning::AllLinks => directory.id_on(node, id).or(narrow(id, node)),
        Meaning::PinnedClient => directory.id_on(node, id),
    };
    let local = ids.iter().map(|id| local(id).filter(|&it| it > 0));
    let texts: Vec<_> = local.map(|it| it.unwrap_or(NOBODY).to_string()).collect();
    let mut words = words.to_vec();
    for (id, text) in ids.iter().zip(&texts) {
        words[id.place] = text.as_bytes();
    }
    command(&words)
}

/// Whether `CLIENT CACHING` says yes or no.
pub(super) fn caching(request: &[u8]) -> Option<bool> {
    match &*Arguments::new(request).nth(2)?.to_ascii_lowercase() {
        b"yes" => Some(true),
        b"no" => Some(false),
        _ => None,
    }
}
