//! Which nodes a request is for.

use rdmux_protocol::command::Command;
use rdmux_protocol::resp::{Arguments, encode_bulk, encode_header, parse_integer};

use super::commands::Keys;
use super::topology::SLOTS;
use super::{Facade, Merge, Topology};

/// How a command is routed, where its keys do not say.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Policy {
    #[default]
    ByKey,
    Home,
    /// Its third argument is a slot.
    BySlot,
    /// Its keys are this many arguments apart.
    Split(usize, fn(Vec<u32>) -> Merge),
    Spread(Reach, fn() -> Merge),
    Scan,
    Facade(Facade),
    Refuse(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Primaries,
    /// Replicas too, for what is not replicated.
    Nodes,
}

/// The server's table marks only some of these, and only since Redis 7.
pub(super) const POLICIES: &[(Policy, &str)] = &[
    (Policy::Split(1, Merge::Values), "mget"),
    (Policy::Split(2, |_| Merge::Same), "mset"),
    (Policy::Split(1, |_| Merge::Sum), "del unlink exists touch"),
    (
        Policy::Spread(Reach::Primaries, || Merge::Sum),
        "dbsize pubsub|numpat",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::Tallies),
        "pubsub|numsub pubsub|shardnumsub",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::Union),
        "keys pubsub|channels pubsub|shardchannels",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::Least),
        "script|exists",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::AnyValue),
        "randomkey",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::AnySuccess),
        "script|kill function|kill",
    ),
    (
        Policy::Spread(Reach::Primaries, || Merge::Same),
        "flushall flushdb script|load script|flush function|load function|delete function|flush \
         function|restore save bgsave bgrewriteaof",
    ),
    (
        Policy::Spread(Reach::Nodes, || Merge::Same),
        "config|set config|resetstat config|rewrite acl|setuser acl|deluser acl|load acl|save",
    ),
    (Policy::Scan, "scan"),
    (Policy::Facade(Facade::Slots), "cluster|slots"),
    (Policy::Facade(Facade::Shards), "cluster|shards"),
    (Policy::Facade(Facade::Nodes), "cluster|nodes"),
    (Policy::Facade(Facade::Id), "cluster|myid cluster|myshardid"),
    (Policy::Facade(Facade::Agree), "asking readonly readwrite"),
    (
        Policy::BySlot,
        "cluster|countkeysinslot cluster|getkeysinslot",
    ),
    (
        Policy::Home,
        "ping info publish client|setinfo cluster|info cluster|keyslot cluster|help",
    ),
    (
        Policy::Refuse("it is for one node. Connect to that node"),
        "cluster debug failover migrate monitor replicaof shutdown slaveof slowlog module|load \
         module|loadex module|unload client|kill client|list client|pause client|unblock client|unpause",
    ),
    (
        Policy::Refuse("a client's writes are spread over shared links to several nodes"),
        "wait waitaof",
    ),
];

#[derive(Debug)]
pub(crate) enum Plan<'a> {
    /// The key is given if there is no other.
    Slot(u16, Option<&'a [u8]>),
    /// Its keys are in several slots, and it cannot be split. Not every node checks for that.
    CrossSlot,
    /// Any node will do.
    Home,
    /// A node will say where it belongs.
    Unknown,
    /// Its keys are in several slots, and this many arguments apart.
    Split(usize, fn(Vec<u32>) -> Merge),
    Spread(Reach, Merge),
    Scan,
    Facade(Facade),
    /// It cannot be done, for this reason.
    Refuse(&'static str),
}

impl Topology {
    pub(crate) fn is_refused_in_multi(&self, request: &[u8]) -> bool {
        self.commands
            .find(request)
            .is_some_and(|command| command.is_refused_in_multi)
    }

    #[inline]
    pub(crate) fn plan<'a>(&self, request: &'a [u8]) -> Plan<'a> {
        let Some(command) = self.commands.find(request) else {
            return Plan::Unknown;
        };
        match command.policy {
            Policy::Split(step, merge) if spans_slots(request, step) => Plan::Split(step, merge),
            Policy::ByKey | Policy::Split(..) => match command.keys(request) {
                Keys::Sole(key) => Plan::Slot(slot_of(key), Some(key)),
                Keys::First(key)
                    if (Command::of(request).keys(request))
                        .any(|other| slot_of(other) != slot_of(key)) =>
                {
                    Plan::CrossSlot
                }
                Keys::First(key) => Plan::Slot(slot_of(key), None),
                // With the command's name in front, it is like no key.
                Keys::Channel(name) => {
                    let end = name.as_ptr_range().end.addr() - request.as_ptr().addr();
                    Plan::Slot(slot_of(name), Some(&request[..end]))
                }
                Keys::None => Plan::Home,
                Keys::Unknown => Plan::Unknown,
            },
            Policy::BySlot => match Arguments::new(request).nth(2).and_then(parse_integer) {
                Some(slot) if (0..SLOTS as i64).contains(&slot) => Plan::Slot(slot as u16, None),
                _ => Plan::Home,
            },
            Policy::Home => Plan::Home,
            Policy::Spread(reach, merge) => Plan::Spread(reach, merge()),
            Policy::Scan => Plan::Scan,
            Policy::Facade(facade) => Plan::Facade(facade),
            Policy::Refuse(reason) => Plan::Refuse(reason),
        }
    }
}

#[inline]
pub(crate) fn slot_of(key: &[u8]) -> u16 {
    redis_protocol::redis_keyslot(key)
}

/// A request with a value missing is left whole, for a node to refuse.
fn spans_slots(request: &[u8], step: usize) -> bool {
    let arguments = Arguments::new(request);
    let is_whole = arguments.remaining() % step == 1 % step;
    let mut slots = arguments.skip(1).step_by(step).map(slot_of);
    let first = slots.next();
    is_whole && slots.any(|slot| Some(slot) != first)
}

/// One request for each slot, with its keys in their order. Also says which part each key is in.
pub(crate) fn split(request: &[u8], step: usize) -> (Vec<(u16, Vec<u8>)>, Vec<u32>) {
    let mut arguments = Arguments::new(request);
    let name = arguments.next().unwrap_or_default();
    let arguments: Vec<&[u8]> = arguments.collect();
    let slots = arguments.iter().step_by(step).map(|key| slot_of(key));
    let mut keys: Vec<(u16, usize)> = slots.zip(0..).collect();
    keys.sort_unstable();
    let (mut parts, mut part_of_key) = (Vec::new(), vec![0; keys.len()]);
    for group in keys.chunk_by(|a, b| a.0 == b.0) {
        let mut part = Vec::new();
        encode_header(b'*', 1 + group.len() * step, &mut part);
        encode_bulk(name, &mut part);
        for &(_, key) in group {
            part_of_key[key] = parts.len() as u32;
            (arguments[key * step..][..step].iter()).for_each(|word| encode_bulk(word, &mut part));
        }
        parts.push((group[0].0, part));
    }
    (parts, part_of_key)
}
