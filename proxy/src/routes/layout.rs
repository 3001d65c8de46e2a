//! A cluster's nodes and slots, as one node saw them at one time.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rdmux_engine::{self as engine, Health, MAX_NODES, Owners, SLOTS, Shards};
use rdmux_protocol::command::Table;

use crate::mapping::Mapping;
use crate::upstream::{Fitness, Upstream};

#[derive(Debug)]
pub(crate) struct Layout {
    /// A node keeps its place for as long as it keeps its address.
    nodes: Vec<Option<Node>>,
    /// The node of each slot.
    owners: Vec<Option<u16>>,
    /// In the order of their lowest slots, which every proxy agrees on.
    pub(crate) primaries: Vec<usize>,
    /// It changes when a slot changes hands.
    pub(crate) fingerprint: u64,
    commands: Arc<Table>,
    is_down: bool,
}

#[derive(Debug)]
pub(crate) struct Node {
    id: String,
    /// What a redirect may call it. The first is what the cluster prefers.
    names: Vec<String>,
    port: u16,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) is_primary: bool,
    pub(crate) health: Health,
    /// The id of its primary, if it is a replica.
    primary: String,
    lowest_slot: Option<usize>,
}

/// What is needed, besides the text, to read one node's reply to `CLUSTER NODES`.
#[derive(Debug)]
pub(crate) struct Viewpoint<'a> {
    pub(crate) mapping: &'a Mapping,
    /// A node that has met no other does not know its own address.
    pub(crate) own_host: &'a str,
    pub(crate) prefers_names: bool,
    /// The node says that the cluster serves no slot, as it does without full coverage if that is required.
    pub(crate) is_down: bool,
    pub(crate) commands: &'a Arc<Table>,
}

impl Layout {
    /// Reads the reply to `CLUSTER NODES`.
    pub(crate) fn parse(
        text: &str,
        from: &Viewpoint<'_>,
        old: Option<&Self>,
    ) -> Result<Self, String> {
        let mut layout = Self {
            nodes: Vec::new(),
            owners: vec![None; SLOTS],
            primaries: Vec::new(),
            fingerprint: 0,
            is_down: from.is_down,
            commands: Arc::clone(from.commands),
        };
        let lines: Vec<Line<'_>> = text.lines().filter_map(Line::parse).collect();
        if lines.len() > MAX_NODES {
            return Err(format!("it has more than {MAX_NODES} nodes"));
        }
        for line in lines {
            let mut node = line.to_node(from)?;
            let is_same = |known: &Node| {
                known.id == node.id && known.upstream.address == node.upstream.address
            };
            let known = old.and_then(|old| old.nodes().find(|(_, known)| is_same(known)));
            // A new node gets an index that is free in the old layout too.
            let is_free = |&at: &usize| {
                layout
                    .node(at)
                    .or(old.and_then(|old| old.node(at)))
                    .is_none()
            };
            let place = known.map(|(at, _)| at).or((0..).find(is_free)).unwrap_or(0);
            if let Some((_, known)) = known {
                node.upstream = Arc::clone(&known.upstream);
            }
            for slot in line.slots() {
                layout.owners[slot] = Some(place as u16);
            }
            if layout.nodes.len() <= place {
                layout.nodes.resize_with(place + 1, || None);
            }
            layout.nodes[place] = Some(node);
        }
        if layout.owners.iter().all(Option::is_none) {
            return Err("it knows of no slots. Finish `redis-cli --cluster create`".into());
        }
        layout.list_primaries();
        Ok(layout)
    }

    /// A primary with no slots may be taking in its first keys, unless it has failed.
    fn list_primaries(&mut self) {
        let counts = |node: &Node| {
            node.lowest_slot.is_some() || node.is_primary && node.health == Health::Well
        };
        let mut primaries: Vec<_> = self.nodes().filter(|(_, node)| counts(node)).collect();
        primaries.sort_by_key(|&(_, node)| (node.lowest_slot.unwrap_or(SLOTS), &node.id));
        let mut hasher = DefaultHasher::new();
        primaries
            .iter()
            .for_each(|(_, node)| node.id.hash(&mut hasher));
        for run in self.owners.chunk_by(PartialEq::eq) {
            let owner = run[0].and_then(|at| self.node(at.into()));
            (run.len(), owner.map(|node| &node.id)).hash(&mut hasher);
        }
        self.primaries = primaries.into_iter().map(|(at, _)| at).collect();
        self.fingerprint = hasher.finish();
    }

    #[inline]
    pub(crate) fn node(&self, at: usize) -> Option<&Node> {
        self.nodes.get(at)?.as_ref()
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = (usize, &Node)> {
        let places = self.nodes.iter().enumerate();
        places.filter_map(|(at, node)| Some((at, node.as_ref()?)))
    }

    pub(crate) fn to_topology(&self) -> engine::Topology {
        let nodes = self.nodes().map(|(at, node)| engine::Node {
            id: node.upstream.node_id(at),
            address: node.upstream.address.to_string().into(),
            names: node.names.clone(),
            port: node.port,
            is_primary: node.is_primary,
            reads_for: self.reads_for(node).map(|(at, it)| it.upstream.node_id(at)),
            is_cut_off: !node.upstream.is_fit(),
            health: node.health,
            // A large request has been buffered whole, so it need not queue for a link.
            has_rings: false,
            has_just_failed: node.upstream.has_just_failed(),
        });
        let id = |&at: &usize| Some(self.node(at)?.upstream.node_id(at));
        let shards = Shards {
            owners: Owners::new(self.owners.iter().copied()),
            primaries: self.primaries.iter().filter_map(id).collect(),
            fingerprint: self.fingerprint,
            commands: Arc::clone(&self.commands),
        };
        engine::Topology::cluster(nodes.collect(), shards)
    }

    /// A replica's primary, if the replica is in step with it or was a moment ago.
    fn reads_for(&self, replica: &Node) -> Option<(usize, &Node)> {
        let is_fit = !replica.is_primary
            && replica.health == Health::Well
            && replica.upstream.fitness() != Fitness::Unfit;
        is_fit.then(|| self.nodes().find(|(_, it)| it.id == replica.primary))?
    }

    pub(crate) fn serves_reads(&self, replica: &Node) -> bool {
        (self.reads_for(replica)).is_some_and(|(_, it)| replica.upstream.is_fit() || !it.is_well())
    }

    pub(crate) fn shares_a_node(&self, other: &Self) -> bool {
        (self.nodes()).any(|(_, ours)| other.nodes().any(|(_, theirs)| ours.id == theirs.id))
    }

    pub(crate) fn is_down(&self) -> bool {
        self.is_down
    }

    /// The slots whose requests would fail now: those with no primary or with one that is not well, or all if
    /// the cluster is down.
    pub(crate) fn unserved_slots(&self) -> Vec<RangeInclusive<u16>> {
        let (mut ranges, mut start) = (Vec::<RangeInclusive<u16>>::new(), 0);
        for run in self.owners.chunk_by(PartialEq::eq) {
            let (owner, end) = (
                run[0].and_then(|at| self.node(at.into())),
                start + run.len() as u16,
            );
            if self.is_down || !owner.is_some_and(Node::is_well) {
                let before = ranges.pop_if(|it| it.end() + 1 == start);
                ranges.push(before.map_or(start, |it| *it.start())..=end - 1);
            }
            start = end;
        }
        ranges
    }

    /// The primary that takes logins, pub/sub and commands with no key: the first that is well.
    pub(crate) fn home(&self) -> Option<&Arc<Upstream>> {
        let primaries = || self.primaries.iter().filter_map(|&at| self.node(at));
        (primaries()
            .find(|node| node.is_well())
            .or(primaries().next()))
        .map(|node| &node.upstream)
    }

    /// How many primaries the cluster suspects or has failed, or rdmux has just failed to use.
    pub(crate) fn unwell_primaries(&self) -> usize {
        let primaries = self.primaries.iter().filter_map(|&at| self.node(at));
        primaries.filter(|node| !node.is_well()).count()
    }
}

impl Node {
    pub(crate) fn is_well(&self) -> bool {
        self.health == Health::Well && !self.upstream.has_just_failed()
    }

    pub(crate) fn host(&self) -> &str {
        self.names.last().map_or("", String::as_str)
    }
}

/// `ID IP:PORT@BUS[,HOSTNAME…] FLAGS PRIMARY PING PONG EPOCH LINK SLOTS…`
struct Line<'a> {
    words: Vec<&'a str>,
    ip: &'a str,
    port: u16,
    hostname: &'a str,
}

impl<'a> Line<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let words: Vec<&str> = text.split(' ').collect();
        let mut parts = words.get(..8)?[1].split(',');
        let (ip, port) = parts.next()?.split('@').next()?.rsplit_once(':')?;
        let line = Self {
            ip,
            port: port.parse().ok()?,
            hostname: parts
                .next()
                .filter(|name| !name.contains('='))
                .unwrap_or(""),
            words,
        };
        (!line.has("handshake") && !line.has("noaddr")).then_some(line)
    }

    fn has(&self, flag: &str) -> bool {
        self.words[2].split(',').any(|given| given == flag)
    }

    /// Slots on the move are listed again in brackets, which are passed over.
    fn slots(&self) -> impl Iterator<Item = usize> {
        let range = |word: &&str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(SLOTS - 1))
        };
        self.words[8..].iter().filter_map(range).flatten()
    }

    fn to_node(&self, from: &Viewpoint<'_>) -> Result<Node, String> {
        let ip = if self.ip.is_empty() {
            from.own_host
        } else {
            self.ip
        };
        let mut names = match from.prefers_names {
            true => vec![self.hostname, ip],
            false => vec![ip, self.hostname],
        };
        names.retain(|name| !name.is_empty());
        Ok(Node {
            id: self.words[0].into(),
            upstream: Upstream::new(from.mapping.apply(&names, self.port)?),
            names: names.into_iter().map(Into::into).collect(),
            port: self.port,
            is_primary: self.has("master"),
            health: match (self.has("fail"), self.has("fail?")) {
                (true, _) => Health::Failed,
                (_, true) => Health::Suspected,
                _ => Health::Well,
            },
            primary: self.words[3].into(),
            lowest_slot: self.slots().min(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, old: Option<&Layout>) -> Layout {
        let from = Viewpoint {
            is_down: false,
            mapping: &Mapping {
                scheme: "rdma",
                rules: Vec::new(),
            },
            own_host: "seed",
            prefers_names: true,
            commands: &Arc::default(),
        };
        Layout::parse(text, &from, old).unwrap()
    }

    #[test]
    fn nodes_keep_their_places_through_a_failover() {
        let before = parse(
            "b ::1:2@12,two,shard-id=x master - 0 0 2 connected 5 100-99999 [7-<-a]\n\
             a :1@11 myself,master - 0 0 1 connected 0-4\n\
             c 10.0.0.3:3@13,,tls-port=0 slave a 0 0 1 connected\n\
             d :0@0 master,noaddr - 0 0 0 disconnected\n\
             cut short\n",
            None,
        );
        let addresses: Vec<_> = before
            .nodes()
            .map(|(_, node)| node.upstream.address.to_string())
            .collect();
        assert_eq!(
            addresses,
            ["rdma://two:2", "rdma://seed:1", "rdma://10.0.0.3:3"]
        );
        assert_eq!(
            [4, 5, 7, 16383].map(|slot| before.owners[slot]),
            [Some(1), Some(0), None, Some(0)]
        );
        assert_eq!(before.primaries, [1, 0]);

        let after = parse(
            "e 10.0.0.5:5@15 slave c 0 0 3 connected\n\
             c 10.0.0.3:3@13 master - 0 0 3 connected 0-4\n\
             a :1@11 master,fail - 0 0 1 disconnected\n",
            Some(&before),
        );
        assert_eq!(
            after.nodes().map(|(at, _)| at).collect::<Vec<_>>(),
            [1, 2, 3]
        );
        assert!(Arc::ptr_eq(
            after.home().unwrap(),
            &before.node(2).unwrap().upstream
        ));
        assert_eq!(after.primaries, [2]);
        assert_ne!(after.fingerprint, before.fingerprint);
    }
}
