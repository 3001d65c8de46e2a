//! Splitting a request such as `MGET` by the slots of its keys, or one such as `DBSIZE` over the nodes.

use rdmux_protocol::command::Merge;
use rdmux_protocol::resp::{Arguments, encode_bulk, encode_header};

use crate::merge::Merger;
use crate::order::Target;
use crate::slots::slot_of;
use crate::{Health, Node, Topology};

/// One request for each slot, with its keys in their order. Also says which part each key is in.
/// The keys are `step` arguments apart.
pub(super) fn by_slot(request: &[u8], step: usize) -> (Vec<(Target, Vec<u8>)>, Vec<u32>) {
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
    (parts, part_of_key)
}

/// Makes a part for every primary, with the home node first, and for the replicas too if they are asked for.
pub(super) fn over_nodes(
    request: &[u8],
    merge: Merge,
    has_replicas: bool,
    topology: &Topology,
) -> (Vec<(Target, Vec<u8>)>, Merger) {
    let merger = Merger::of(merge, request, topology);
    // A replica that has failed is always left out, since its error would fail the whole request.
    let is_asked = |node: &&Node| match node.is_primary {
        true => {
            topology.primaries().contains(&node.id)
                && (node.health != Health::Failed || merger.needs_every_shard())
        }
        false => has_replicas && node.health == Health::Well,
    };
    let others = topology.nodes().filter(is_asked).map(|node| node.id);
    let home = topology.home();
    let nodes = [home].into_iter().chain(others.filter(|&it| it != home));
    let parts = nodes.map(|it| (Target::Node(it), request.into())).collect();
    (parts, merger)
}
