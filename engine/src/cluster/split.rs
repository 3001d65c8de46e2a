//! Splitting a request such as `MGET` by the slots of its keys, or one such as `DBSIZE` over the nodes.

use rdmux_protocol::command::{Behaviour, Merge};
use rdmux_protocol::resp::{Arguments, encode_bulk, encode_header};

use crate::driver::{Health, Node, Topology, slot_of};
use crate::replies::{Merger, Target};

/// One request for each slot, with its keys in their order. The keys are `step` arguments apart.
pub(super) fn by_slot(
    request: &[u8],
    step: usize,
    merge: Merge,
    behaviour: Behaviour,
) -> (Vec<(Target, Vec<u8>)>, Merger) {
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
        parts.push((Target::Slot(group[0].0), part));
    }
    let merger = Merger::By(merge, part_of_key);
    if behaviour == Behaviour::Read {
        return (parts, merger);
    }
    let places = parts.iter().map(|&(target, _)| name_of(target)).collect();
    (parts, merger.with_effect(places, Vec::new()))
}

/// What an error calls the part for a slot.
pub(super) fn name_of(target: Target) -> String {
    match target {
        Target::Slot(slot) => format!("slot {slot}"),
        _ => "its node".into(),
    }
}

/// Makes a part for every primary, with the home node first, and for the replicas too if they are asked for.
pub(super) fn over_nodes(
    request: &[u8],
    merge: Merge,
    has_replicas: bool,
    topology: &Topology,
) -> (Vec<(Target, Vec<u8>)>, Merger) {
    let merger = Merger::of(merge, request, topology);
    let is_meant = |node: &&Node| match node.is_primary {
        true => has_replicas || topology.primaries().contains(&node.id),
        false => has_replicas,
    };
    // A primary with slots is tried even if it has failed, so that a request for all the data fails with it.
    let is_asked = |node: &&Node| match topology.primaries().contains(&node.id) {
        true => node.health != Health::Failed || merger.needs_every_shard(),
        false => node.health == Health::Well,
    };
    let (mut asked, missed): (Vec<_>, Vec<_>) = (topology.nodes().filter(is_meant))
        .partition(|node| node.id == topology.home() || is_asked(node));
    asked.sort_by_key(|node| node.id != topology.home());
    let parts = asked.iter().map(|it| (Target::Node(it.id), request.into()));
    let merger = match merge {
        _ if merge == Merge::Same || has_replicas && merger.needs_every_shard() => {
            merger.with_effect(addresses(&asked), addresses(&missed))
        }
        _ => merger,
    };
    (parts.collect(), merger)
}

pub(super) fn addresses(nodes: &[&Node]) -> Vec<String> {
    nodes.iter().map(|it| it.address.to_string()).collect()
}
