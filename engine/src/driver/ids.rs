//! Typed ids, and the tables that they index.
//!
//! An id is an index and a generation. An index is reused, but never with the same generation, so a
//! late reply or event cannot reach whatever has taken the place of its owner.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use slab::Slab;

pub(crate) trait Id: Copy + Eq {
    fn from_parts(index: usize, generation: u32) -> Self;
    fn table_index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $visibility:vis $name:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name {
            index: u32,
            generation: u32,
        }

        impl $name {
            /// A small number that no other living one has, for indexing a table.
            #[inline]
            $visibility fn index(self) -> usize {
                self.index as usize
            }
        }

        impl Id for $name {
            fn from_parts(index: usize, generation: u32) -> Self {
                let index = index as u32;
                Self { index, generation }
            }

            fn table_index(self) -> usize {
                self.index()
            }
        }
    )+};
}

ids! {
    /// A client's connection to rdmux.
    pub ClientId;
    /// A connection from rdmux to a server.
    pub LinkId;
    /// One server at one address.
    pub NodeId;
    pub(crate) PoolId;
}

impl NodeId {
    /// The driver numbers the nodes. When another server or address takes over an index, it must
    /// have another generation.
    pub fn new(index: usize, generation: u32) -> Self {
        Self::from_parts(index, generation)
    }
}

/// Indexing by an id that has been removed is a bug, and panics.
#[derive(Debug)]
pub(crate) struct Arena<I, T> {
    slots: Slab<(I, T)>,
    generation: u32,
}

impl<I, T> Default for Arena<I, T> {
    fn default() -> Self {
        Self {
            slots: Slab::new(),
            generation: 0,
        }
    }
}

impl<I: Id, T> Arena<I, T> {
    pub(crate) fn insert_with(&mut self, make: impl FnOnce(I) -> T) -> I {
        self.generation = self.generation.wrapping_add(1);
        let id = I::from_parts(self.slots.vacant_key(), self.generation);
        self.slots.insert((id, make(id)));
        id
    }

    pub(crate) fn remove(&mut self, id: I) -> Option<T> {
        self.get(id)?;
        Some(self.slots.remove(id.table_index()).1)
    }

    pub(crate) fn get(&self, id: I) -> Option<&T> {
        let (owner, value) = self.slots.get(id.table_index())?;
        (*owner == id).then_some(value)
    }

    pub(crate) fn get_mut(&mut self, id: I) -> Option<&mut T> {
        let (owner, value) = self.slots.get_mut(id.table_index())?;
        (*owner == id).then_some(value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().map(|(_, (_, value))| value)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().map(|(_, (_, value))| value)
    }

    /// A copy of the ids, for a loop that may change the table.
    pub(crate) fn ids(&self) -> Vec<I> {
        self.slots.iter().map(|(_, (id, _))| *id).collect()
    }
}

impl<I: Id, T> Index<I> for Arena<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        self.get(id).expect("the id is in use")
    }
}

impl<I: Id, T> IndexMut<I> for Arena<I, T> {
    fn index_mut(&mut self, id: I) -> &mut T {
        self.get_mut(id).expect("the id is in use")
    }
}

/// A queue that holds each id at most once.
#[derive(Debug)]
pub(crate) struct WorkList<I> {
    queue: VecDeque<I>,
    /// By index, the id that is queued.
    members: Vec<Option<I>>,
}

impl<I> Default for WorkList<I> {
    fn default() -> Self {
        Self {
            queue: VecDeque::new(),
            members: Vec::new(),
        }
    }
}

impl<I: Id> WorkList<I> {
    #[inline]
    pub(crate) fn push(&mut self, id: I) {
        if !self.contains(id) {
            self.add(id);
        }
    }

    #[inline(never)]
    fn add(&mut self, id: I) {
        if self.members.len() <= id.table_index() {
            self.members.resize(id.table_index() + 1, None);
        }
        self.members[id.table_index()] = Some(id);
        self.queue.push_back(id);
    }

    pub(crate) fn pop(&mut self) -> Option<I> {
        let id = self.queue.pop_front()?;
        self.members[id.table_index()].take_if(|member| *member == id);
        Some(id)
    }

    pub(crate) fn contains(&self, id: I) -> bool {
        self.members.get(id.table_index()) == Some(&Some(id))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_is_never_taken_for_its_successor() {
        let (mut arena, mut list) = (Arena::<ClientId, _>::default(), WorkList::default());
        let old = arena.insert_with(|_| "old");
        list.push(old);
        arena.remove(old);
        let new = arena.insert_with(|_| "new");
        assert_eq!(old.index(), new.index());
        assert_eq!((arena.get(old), arena.get(new)), (None, Some(&"new")));
        list.push(new);
        assert_eq!(list.pop(), Some(old));
        list.push(new);
        assert_eq!((list.pop(), list.pop()), (Some(new), None));
    }
}
