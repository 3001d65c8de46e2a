use super::endpoint::Endpoint;
use crate::fabric::Table;

/// A `wr_id`. From the top: 23 bits of generation, by which a closed link's late completions are
/// dropped; 24 of the link's index; one for receives; and 16 for the request's number.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkId(pub(super) u64);

const LINK_SHIFT: u32 = 17;
const INDEX_BITS: u32 = 24;
const RECEIVE: u64 = 1 << 16;

impl WorkId {
    /// What all of one link's requests share.
    pub(super) fn link(index: usize, generation: u32) -> Self {
        Self((u64::from(generation) << INDEX_BITS | index as u64) << LINK_SHIFT)
    }

    pub(super) fn send(self, number: u16) -> u64 {
        self.0 | u64::from(number)
    }

    pub(super) fn receive(self, slot: u16) -> u64 {
        self.0 | RECEIVE | u64::from(slot)
    }

    pub(super) fn index(self) -> usize {
        (self.0 >> LINK_SHIFT) as usize % (1 << INDEX_BITS)
    }

    /// The endpoint whose request this is, if that is still there.
    #[inline]
    pub(super) fn find(self, endpoints: &mut Table<Endpoint>) -> Option<&mut Endpoint> {
        endpoints
            .get(self.index())
            .filter(|it| it.work.tag() == self.tag())
    }

    /// What a queue pair's asynchronous events carry.
    pub(super) fn tag(self) -> usize {
        (self.0 >> LINK_SHIFT) as usize
    }

    pub(super) fn of_tag(tag: usize) -> Self {
        Self((tag as u64) << LINK_SHIFT)
    }

    pub(super) fn is_receive(self) -> bool {
        self.0 & RECEIVE != 0
    }

    pub(super) fn number(self) -> u16 {
        self.0 as u16
    }
}
