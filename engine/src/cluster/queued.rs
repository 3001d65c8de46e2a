//! The commands that a client has queued behind `MULTI` in a cluster, and the jobs that they become.

use std::collections::BTreeMap;

use rdmux_protocol::command::{Behaviour, Merge};

use super::split;
use crate::buffers::{Account, Buffer};
use crate::replies::{Kind, Merger, Target, Task};
use crate::resp::{EXEC, MULTI};
use crate::routing::Placement;

#[derive(Debug, Default)]
pub(super) struct Queued {
    bytes: Option<Buffer>,
    commands: Vec<Command>,
    /// The slot of the first command that has one.
    slot: Option<u16>,
    is_across_slots: bool,
    /// Were `MULTI` refused after all, one of the commands would hold a lane up.
    may_block: bool,
    has_script: bool,
    may_write: bool,
}

#[derive(Clone, Copy, Debug)]
struct Command {
    length: usize,
    behaviour: Behaviour,
    keys: Keys,
}

#[derive(Clone, Copy, Debug)]
enum Keys {
    None,
    InSlot(u16),
    /// They are in several slots, and this many arguments apart.
    Split(usize, Merge),
}

impl Queued {
    pub(super) fn slot(&self) -> Option<u16> {
        self.slot
    }

    pub(super) fn is_across_slots(&self) -> bool {
        self.is_across_slots
    }

    pub(super) fn push(
        &mut self,
        request: &[u8],
        behaviour: Behaviour,
        placement: Placement<'_>,
        account: &Account,
    ) {
        let keys = match placement {
            Placement::Slot(slot, _) => Keys::InSlot(slot),
            Placement::Split(step, merge) => Keys::Split(step, merge),
            _ => Keys::None,
        };
        self.is_across_slots |= match keys {
            Keys::None => false,
            Keys::InSlot(slot) => *self.slot.get_or_insert(slot) != slot,
            Keys::Split(..) => true,
        };
        self.may_block |= behaviour == Behaviour::Block;
        self.has_script |= behaviour == Behaviour::Script;
        self.may_write |= behaviour != Behaviour::Read;
        let bytes = self.bytes.get_or_insert_with(|| Buffer::new(account));
        bytes.extend(request);
        bytes.add_overhead(size_of::<Command>());
        self.commands.push(Command {
            length: request.len(),
            behaviour,
            keys,
        });
    }

    /// One job, which ends with the client's own `exec`. A longer request than `largest` needs a lease.
    pub(super) fn into_job(
        self,
        target: Target,
        exec: &[u8],
        is_watched: bool,
        largest: usize,
    ) -> (Task, Vec<u8>) {
        let request = [MULTI, self.bytes.as_deref().unwrap_or_default(), exec].concat();
        let needs_lease = is_watched || request.len() > largest;
        let count = self.commands.len() as u32;
        (self.task(target, count, is_watched, needs_lease), request)
    }

    /// One transaction for each slot. The commands with no key go with the first key.
    pub(super) fn into_parts(self, largest: usize) -> (Vec<(Task, Vec<u8>)>, Merger) {
        let (mut parts, mut part_of_slot) = (Vec::<(Target, u32, Vec<u8>)>::new(), BTreeMap::new());
        let mut add = |target, piece: &[u8]| {
            let slot = match target {
                Target::Slot(slot) => slot,
                _ => self.slot.unwrap_or_default(),
            };
            let index = *part_of_slot.entry(slot).or_insert_with(|| {
                parts.push((Target::Slot(slot), 0, MULTI.into()));
                parts.len() - 1
            });
            parts[index].1 += 1;
            parts[index].2.extend_from_slice(piece);
            index as u32
        };
        let (mut rest, mut commands) = (self.bytes.as_deref().unwrap_or_default(), Vec::new());
        for command in &self.commands {
            let request;
            (request, rest) = rest.split_at(command.length);
            commands.push(match command.keys {
                Keys::None => (vec![add(Target::Home, request)], None),
                Keys::InSlot(slot) => (vec![add(Target::Slot(slot), request)], None),
                Keys::Split(step, merge) => {
                    let (pieces, merger) = split::by_slot(request, step, merge, command.behaviour);
                    let pieces = pieces.iter().map(|(target, piece)| add(*target, piece));
                    (pieces.collect(), Some(merger))
                }
            });
        }
        let mut merger = Merger::Transaction(commands);
        if self.may_write {
            let places = parts.iter().map(|it| split::name_of(it.0)).collect();
            merger = merger.with_effect(places, Vec::new());
        }
        let jobs = parts.into_iter().map(|(target, count, mut request)| {
            request.extend_from_slice(EXEC);
            (
                self.task(target, count, false, request.len() > largest),
                request,
            )
        });
        (jobs.collect(), merger)
    }

    fn task(&self, target: Target, commands: u32, is_watched: bool, needs_lease: bool) -> Task {
        Task {
            target,
            kind: Kind::Exec {
                commands,
                is_watched,
            },
            needs_lease: needs_lease || self.may_block,
            has_script: self.has_script,
            may_write: self.may_write,
            ..Task::default()
        }
    }
}
