//! Which node of the model cluster has which slot, and what it says to a request for another's.

use std::collections::BTreeSet;

/// The hash tags that the clients use. Each has a slot of its own, and no other slot is modelled.
pub const TAGS: [&str; 3] = ["{b}", "{c}", "{a}"];

/// The port that a redirect gives for the first node. The others follow.
pub(crate) const FIRST_PORT: u16 = 7000;

#[derive(Clone, Debug)]
pub(crate) struct Slots([Slot; 3]);

#[derive(Clone, Debug)]
struct Slot {
    number: u16,
    owner: usize,
    importer: Option<usize>,
    /// The keys that are on the importer.
    moved: BTreeSet<(usize, Vec<u8>)>,
}

pub(crate) fn slot_of(key: &[u8]) -> u16 {
    redis_protocol::redis_keyslot(key)
}

impl Slots {
    /// Each of the first three nodes has one slot.
    pub(super) fn new() -> Self {
        Self([0, 1, 2].map(|owner| Slot {
            number: slot_of(TAGS[owner].as_bytes()),
            owner,
            importer: None,
            moved: BTreeSet::new(),
        }))
    }

    /// Each slot's number and its node.
    pub(crate) fn owners(&self) -> [(u16, usize); 3] {
        self.0.each_ref().map(|slot| (slot.number, slot.owner))
    }

    /// Starts to move a slot to a node, or ends the move that is under way.
    pub(crate) fn move_slot(&mut self, index: usize, to: usize) {
        let slot = &mut self.0[index];
        match slot.importer.take() {
            Some(importer) => (slot.owner, slot.moved) = (importer, BTreeSet::new()),
            None => slot.importer = Some(to).filter(|&to| to != slot.owner),
        }
    }

    pub(super) fn are_moving(&self) -> bool {
        self.0.iter().any(|it| it.importer.is_some())
    }

    pub(crate) fn finish_moves(&mut self) {
        for index in 0..self.0.len() {
            self.move_slot(index, self.0[index].owner);
        }
    }

    /// Gives a node's slots to another, as a failover does.
    pub(crate) fn replace(&mut self, old: usize, new: usize) {
        self.finish_moves();
        (self.0.iter_mut().filter(|slot| slot.owner == old)).for_each(|slot| slot.owner = new);
    }

    /// Puts a key on its slot's importer, if it has one.
    pub(super) fn migrate(&mut self, database: usize, key: &[u8]) {
        let mut slots = self.0.iter_mut().filter(|slot| slot.importer.is_some());
        if let Some(slot) = slots.find(|slot| slot.number == slot_of(key)) {
            slot.moved.insert((database, key.into()));
        }
    }

    fn find(&self, key: &[u8]) -> Option<&Slot> {
        let number = slot_of(key);
        self.0.iter().find(|slot| slot.number == number)
    }

    pub(super) fn is_owner(&self, node: usize, key: &[u8]) -> bool {
        self.find(key).is_none_or(|slot| slot.owner == node)
    }

    pub(super) fn is_importer(&self, node: usize, key: &[u8]) -> bool {
        self.find(key)
            .is_some_and(|slot| slot.importer == Some(node))
    }

    /// Whether a key, if it exists, is on this one of its slot's owner and importer.
    pub(super) fn is_on(&self, node: usize, database: usize, key: &[u8]) -> bool {
        let has_moved = |slot: &Slot| slot.moved.contains(&(database, key.to_vec()));
        (self.find(key)).is_none_or(|slot| has_moved(slot) == (node != slot.owner))
    }

    /// The error by which a node turns a request for these keys away, if it does.
    pub(super) fn refusal(
        &self,
        node: usize,
        database: usize,
        keys: &[&[u8]],
        is_asking: bool,
        exists: impl Fn(&[u8]) -> bool,
    ) -> Option<String> {
        const TRY_AGAIN: &str = "-TRYAGAIN Multiple keys request during rehashing of slot";
        let first = keys.first()?;
        if keys.iter().any(|key| slot_of(key) != slot_of(first)) {
            return Some("-CROSSSLOT Keys in request don't hash to the same slot".into());
        }
        let slot = self.find(first)?;
        let redirect =
            |kind, to| format!("-{kind} {} node:{}", slot.number, FIRST_PORT + to as u16);
        let is_here = |key: &&&[u8]| exists(key) && self.is_on(node, database, key);
        let is_complete = || keys.iter().filter(is_here).count() == keys.len();
        match slot.importer {
            Some(importer) if node == slot.owner => match keys.iter().find(is_here) {
                None => Some(redirect("ASK", importer)),
                Some(_) => (!is_complete()).then(|| TRY_AGAIN.into()),
            },
            Some(importer) if node == importer && is_asking => {
                (keys.iter().any(|key| key != first) && !is_complete()).then(|| TRY_AGAIN.into())
            }
            _ => (node != slot.owner).then(|| redirect("MOVED", slot.owner)),
        }
    }
}
