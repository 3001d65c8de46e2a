//! Which node has which key. The first server has every key, until it turns out to be part of a cluster.

use std::collections::HashMap;
use std::iter;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rdmux_protocol::capacity::Usage;
use rdmux_protocol::cluster::{Owners, SLOTS, is_unnamed};
use rdmux_transport::HostPort;
use rustix::process::{Resource, getrlimit};

use super::batch::Task;
use super::lock;
use super::node::Node;
use crate::{Address, Config, Connection, Error, Frame, Options, Resp3Frame, Result, RingSize};

/// A survey asks this many nodes at most, and gives each this long to connect and again to reply.
const SURVEY_TRIES: usize = 3;
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

const SMALL_RING: RingSize = RingSize::new(64 << 10).unwrap();

#[derive(Debug)]
pub(super) struct Router {
    config: Config,
    table: Mutex<Table>,
    /// When the last survey ended, and how many nodes have failed one. It is locked throughout a survey.
    surveys: Mutex<(Option<Instant>, usize)>,
}

#[derive(Debug, Default)]
struct Table {
    map: Option<SlotMap>,
    nodes: HashMap<Address, Arc<Node>>,
}

#[derive(Debug)]
pub(super) struct SlotMap {
    /// Indexes into `primaries`.
    owners: Owners,
    primaries: Vec<Address>,
    replicas: Vec<Address>,
}

impl Router {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            table: Mutex::default(),
            surveys: Mutex::default(),
        }
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.config.reply_timeout
    }

    /// Groups tasks by the node that each is for.
    pub(super) fn route(&self, tasks: Vec<Task>) -> Vec<(Arc<Node>, Vec<Task>)> {
        let Table { map, nodes } = &mut *lock(&self.table);
        let mut groups: Vec<(Arc<Node>, Vec<Task>)> = Vec::new();
        for task in tasks {
            let address = self.address_for(&task, map.as_ref());
            match groups.iter_mut().find(|it| it.0.address() == address) {
                Some((_, group)) => group.push(task),
                None => {
                    let new = || {
                        let is_primary = map
                            .as_ref()
                            .is_some_and(|it| it.primaries.contains(address));
                        Arc::new(Node::new(
                            self.node_config(address, map.as_ref()),
                            is_primary,
                        ))
                    };
                    let node = nodes.entry(address.clone()).or_insert_with(new);
                    groups.push((Arc::clone(node), vec![task]));
                }
            }
        }
        groups
    }

    /// Removes the tasks that are no longer for this node, and returns them.
    pub(super) fn take_strays(&self, tasks: &mut Vec<Task>, node: &Node) -> Vec<Task> {
        let table = lock(&self.table);
        let is_stray =
            |task: &mut Task| self.address_for(task, table.map.as_ref()) != node.address();
        tasks.extract_if(.., is_stray).collect()
    }

    /// Whether this task's node has lost all its slots to others.
    pub(super) fn has_replaced(&self, task: &Task, node: &Node) -> bool {
        node.is_retired()
            && match task.importer() {
                Some(_) => node.was_primary(),
                None => self.address_for(task, lock(&self.table).map.as_ref()) != node.address(),
            }
    }

    /// A slot with no known owner goes to the first server, which knows better.
    fn address_for<'a>(&'a self, task: &'a Task, map: Option<&'a SlotMap>) -> &'a Address {
        let owner = || {
            map?.primaries
                .get(usize::from(map?.owners.get(task.slot())?))
        };
        task.importer()
            .or_else(owner)
            .unwrap_or(&self.config.address)
    }

    fn node_config(&self, address: &Address, map: Option<&SlotMap>) -> Config {
        let mut config = self.config.clone();
        if *address != config.address {
            (config.address, config.link.side_address) = (address.clone(), None);
        }
        if let Some((map, limit)) = map.zip(getrlimit(Resource::Memlock).current)
            && address.is_rdma()
        {
            // The other half is for a card's queues, for surveys, and for links that are closing.
            share_locked_memory(&mut config, limit / 2 / map.primaries.len().max(1) as u64);
        }
        config
    }

    /// Takes the word of a `MOVED`.
    pub(super) fn move_slot(&self, slot: u16, to: &Address) {
        let mut table = lock(&self.table);
        let map = table.map.get_or_insert_with(|| SlotMap {
            owners: Owners::new([None]),
            primaries: Vec::new(),
            replicas: Vec::new(),
        });
        if let Some(index) = index_of(to, &mut map.primaries) {
            map.owners.set(slot, index);
        }
    }

    /// Adopts a slot map, and retires the nodes that have no slots.
    pub(super) fn install(&self, map: SlotMap) {
        let mut table = lock(&self.table);
        // The first server's links were sized for it alone.
        let is_first = table.map.is_none();
        let is_gone = |address: &Address, _: &mut _| is_first || !map.primaries.contains(address);
        let gone: Vec<_> = table.nodes.extract_if(is_gone).collect();
        table.map = Some(map);
        drop(table);
        gone.iter().for_each(|(_, node)| node.retire());
    }

    pub(super) fn retire_nodes(&self) {
        let nodes = std::mem::take(&mut lock(&self.table).nodes);
        nodes.values().for_each(|node| node.retire());
    }

    /// In a cluster, asks a node other than `suspect` for the slot map, unless that was done within `interval`.
    pub(super) fn survey(&self, suspect: &Address, interval: Duration) {
        let (ended_at, failures) = &mut *lock(&self.surveys);
        if ended_at.is_some_and(|it| it.elapsed() < interval) {
            return;
        }
        let mut known: Vec<Address> = match &lock(&self.table).map {
            Some(map) => [&map.primaries[..], &map.replicas].concat(),
            None => return,
        };
        index_of(&self.config.address, &mut known);
        known.retain(|it| it != suspect);
        for _ in 0..known.len().min(SURVEY_TRIES) {
            let mut config = self.node_config(&known[*failures % known.len()], None);
            config.link.claimant.usage = Usage::Control;
            config.link.ring_size = SMALL_RING;
            config.link.connect_timeout = config.link.connect_timeout.min(SURVEY_PATIENCE);
            config.reply_timeout = Some(SURVEY_PATIENCE);
            match Connection::open(config).and_then(|mut it| SlotMap::ask(&mut it)) {
                Ok(Some(map)) => {
                    self.install(map);
                    break;
                }
                _ => *failures += 1,
            }
        }
        *ended_at = Some(Instant::now());
    }
}

/// Makes one node's links fit in `bytes` of locked memory, so that it cannot leave another node with none.
fn share_locked_memory(config: &mut Config, bytes: u64) {
    if config.link.ring_size == Options::default().ring_size {
        let halve =
            |it: &RingSize| RingSize::new(u64::from(it.bytes()) / 2).filter(|it| *it >= SMALL_RING);
        let fits =
            |it: &RingSize| it.locked_memory().saturating_mul(config.max_links as u64) <= bytes;
        let mut sizes = iter::successors(Some(config.link.ring_size), halve);
        config.link.ring_size = sizes.find(fits).unwrap_or(SMALL_RING);
    }
    let room = bytes / config.link.ring_size.locked_memory();
    config.max_links = config.max_links.min(room.max(1) as usize);
}

/// Adds an address if it is new. Returns its place, unless there are more nodes than any cluster has.
fn index_of(address: &Address, known: &mut Vec<Address>) -> Option<u16> {
    let index = known
        .iter()
        .position(|it| it == address)
        .unwrap_or(known.len());
    if index == known.len() && index < SLOTS {
        known.push(address.clone());
    }
    (index < SLOTS).then_some(index as u16)
}

/// The address of a node that the node at `from` has named, by the same transport. There is none if that is a path.
pub(super) fn neighbour(from: &Address, host: &str, port: u16) -> Option<Address> {
    let own = from.host_port()?;
    let host = if is_unnamed(host) {
        &own.host
    } else {
        host.trim_matches(['[', ']'])
    };
    let place = HostPort {
        host: host.into(),
        port,
    };
    let carrier = match from.carrier() {
        Address::Rdma(_) => Address::Rdma(place),
        Address::Urma(_) => Address::Urma(place),
        _ => Address::Tcp(place),
    };
    Some(if from.is_encrypted() {
        Address::Tls(Box::new(carrier))
    } else {
        carrier
    })
}

impl SlotMap {
    /// Returns `None` if the server is no cluster. `HELLO` needs no permission, and a server that is none has no error
    /// to count.
    pub(super) fn probe(connection: &mut Connection) -> Result<Option<Self>> {
        let cluster = |it: &Frame| it.as_str() == Some("cluster");
        let is_mode = |name: &Frame, value| name.as_str() == Some("mode") && cluster(value);
        let is_cluster = match connection.call(["HELLO"]) {
            Ok(Frame::Array { data, .. }) => data.windows(2).any(|it| is_mode(&it[0], &it[1])),
            Ok(Frame::Map { data, .. }) => data.iter().any(|(name, value)| is_mode(name, value)),
            Ok(_) | Err(Error::Server(_)) => false,
            Err(error) => return Err(error),
        };
        if is_cluster {
            Self::ask(connection)
        } else {
            Ok(None)
        }
    }

    /// Returns `None` if the node knows of no slots, or may not tell. Redirects then show the way.
    fn ask(connection: &mut Connection) -> Result<Option<Self>> {
        match connection.call(["CLUSTER", "SLOTS"]) {
            Ok(reply) => Ok(Self::parse(&reply, &connection.config().address)),
            Err(Error::Server(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn parse(reply: &Frame, from: &Address) -> Option<Self> {
        fn items(frame: &Frame) -> &[Frame] {
            match frame {
                Frame::Array { data, .. } => data,
                _ => &[],
            }
        }
        let number = |frame: &Frame| match frame {
            Frame::Number { data, .. } => u16::try_from(*data).ok(),
            _ => None,
        };
        let address = |node: &Frame| match items(node) {
            [host, port, ..] => neighbour(from, host.as_str().unwrap_or_default(), number(port)?),
            _ => None,
        };
        let (mut owners, mut primaries, mut replicas) = (vec![None; SLOTS], Vec::new(), Vec::new());
        for range in items(reply) {
            let [first, last, primary, others @ ..] = items(range) else {
                return None;
            };
            let slots = usize::from(number(first)?)..=usize::from(number(last)?);
            owners
                .get_mut(slots)?
                .fill(index_of(&address(primary)?, &mut primaries));
            for replica in others.iter().filter_map(address) {
                index_of(&replica, &mut replicas);
            }
        }
        let owners = Owners::new(owners);
        (!primaries.is_empty()).then_some(Self {
            owners,
            primaries,
            replicas,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_gets_a_share_of_locked_memory() {
        let share = |ring_size, bytes| {
            let mut config: Config = "rdma://db".parse().unwrap();
            config.link.ring_size = RingSize::new(ring_size).unwrap();
            share_locked_memory(&mut config, bytes);
            (config.link.ring_size.bytes() >> 10, config.max_links)
        };
        assert_eq!(share(1 << 20, 1 << 30), (1024, 4));
        assert_eq!(share(1 << 20, (4 << 20) / 3), (128, 4));
        assert_eq!(share(1 << 20, (4 << 20) / 30), (64, 1));
        assert_eq!(share(512 << 10, 3 << 20), (512, 2));
    }
}
