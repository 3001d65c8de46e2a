//! The table of a reactor's streams, and the queue of those that the next poll will report.

use std::mem;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slab::Slab;

use super::admission::Tenancy;
use super::encryption::Layer;
use super::{Io, State, StreamId};

#[derive(Debug, Default)]
pub(super) struct Slots {
    slab: Slab<Slot>,
    generation: u32,
    ready: Vec<StreamId>,
}

/// One stream.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) id: StreamId,
    pub(super) tag: u64,
    pub(super) io: Io,
    pub(super) state: State,
    /// TLS, above the stream that `io` and `state` describe.
    pub(super) tls: Option<Box<Layer>>,
    /// Only a stream that was opened to an RDMA address has one.
    pub(super) tenancy: Option<Box<Tenancy>>,
    pub(super) timer: Option<Instant>,
    /// Whether the stream is on the reactor's list of links to flush.
    pub(super) is_dirty: bool,
    is_ready: bool,
}

impl Slots {
    pub(super) fn insert(&mut self, tag: u64, state: State) -> StreamId {
        self.generation = self.generation.wrapping_add(1);
        let id = StreamId {
            index: self.slab.vacant_key() as u32,
            generation: self.generation,
        };
        self.slab.insert(Slot {
            id,
            tag,
            io: Io::None,
            state,
            tls: None,
            tenancy: None,
            timer: None,
            is_dirty: false,
            is_ready: false,
        });
        id
    }

    /// The caller must know that the stream has not been freed.
    pub(super) fn remove(&mut self, id: StreamId) {
        self.slab.remove(id.index());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slab.is_empty()
    }

    /// Returns `None` if the stream has been freed, even if another has taken its index.
    #[inline]
    pub(super) fn get(&self, id: StreamId) -> Option<&Slot> {
        self.slab.get(id.index()).filter(|slot| slot.id == id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: StreamId) -> Option<&mut Slot> {
        self.slab.get_mut(id.index()).filter(|slot| slot.id == id)
    }

    /// Returns `None` if either stream has been freed, or if they are the same.
    #[inline]
    pub(super) fn get_pair_mut(&mut self, ids: [StreamId; 2]) -> Option<[&mut Slot; 2]> {
        let pair = self.slab.get_disjoint_mut(ids.map(StreamId::index)).ok()?;
        ([pair[0].id, pair[1].id] == ids).then_some(pair)
    }

    /// The stream that has this index now. A socket's token holds only the index.
    #[inline]
    pub(super) fn at_index(&mut self, index: usize) -> Option<&mut Slot> {
        self.slab.get_mut(index)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slab.iter().map(|(_, slot)| slot)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.slab.iter_mut().map(|(_, slot)| slot)
    }

    /// Queues a stream to be reported, unless it is queued already.
    #[inline]
    pub(super) fn mark_ready(&mut self, id: StreamId) {
        if let Some(slot) = self.get_mut(id)
            && !mem::replace(&mut slot.is_ready, true)
        {
            self.ready.push(id);
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Empties the queue, and gives `report` each stream in it that has not been freed.
    #[inline]
    pub(super) fn drain_ready(&mut self, mut report: impl FnMut(&Slot)) {
        for id in self.ready.drain(..) {
            if let Some(slot) = self.slab.get_mut(id.index()).filter(|slot| slot.id == id) {
                slot.is_ready = false;
                report(slot);
            }
        }
    }
}

/// For a stream that is known not to have been freed. Its generation is not checked.
impl Index<StreamId> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, id: StreamId) -> &Slot {
        &self.slab[id.index()]
    }
}

impl IndexMut<StreamId> for Slots {
    #[inline]
    fn index_mut(&mut self, id: StreamId) -> &mut Slot {
        &mut self.slab[id.index()]
    }
}
