//! The hash slots of a cluster: which one a key is in, and which node has it.

use crc::{CRC_16_XMODEM, Crc, Table};
use memchr::memchr;

/// How many hash slots a cluster has.
pub const SLOTS: usize = 16384;

static CHECKSUM: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// The slot that a key is in.
#[inline]
pub fn slot_of(key: &[u8]) -> u16 {
    CHECKSUM.checksum(hash_tag(key).unwrap_or(key)) % SLOTS as u16
}

fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr(b'{', key)? + 1..];
    Some(&rest[..memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

/// For each slot, the index of its node. It is kept as ranges, since a table of every slot would cost each
/// request a cache miss.
#[derive(Clone, Debug)]
pub struct Owners {
    /// The first slot of each range, in order, and its owner. The first range starts at 0.
    ranges: Vec<(u16, Option<u16>)>,
}

impl Owners {
    /// Takes the owner of each slot in turn.
    pub fn new(owners: impl IntoIterator<Item = Option<u16>>) -> Self {
        let mut ranges: Vec<_> = (0..SLOTS as u16).zip(owners).collect();
        ranges.dedup_by_key(|&mut (_, owner)| owner);
        ranges.shrink_to_fit();
        Self { ranges }
    }

    /// The owner of a slot, if it has one.
    #[inline]
    pub fn get(&self, slot: u16) -> Option<u16> {
        self.ranges[..self.count_up_to(slot)].last()?.1
    }

    /// Gives a slot to another owner.
    pub fn set(&mut self, slot: u16, owner: u16) {
        let next = (slot + 1, self.get(slot + 1));
        let replaced = self.ranges.partition_point(|it| it.0 < slot)..self.count_up_to(next.0);
        self.ranges.splice(replaced, [(slot, Some(owner)), next]);
        self.ranges.dedup_by_key(|&mut (_, owner)| owner);
    }

    /// How many ranges start at or before a slot.
    fn count_up_to(&self, slot: u16) -> usize {
        self.ranges.partition_point(|it| it.0 <= slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_in_the_slot_that_another_implementation_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let letters = 0..rng.usize(..40);
            let key: Vec<_> = letters
                .map(|_| b"{}abcdefgh:\xff"[rng.usize(..12)])
                .collect();
            assert_eq!(
                slot_of(&key),
                redis_protocol::redis_keyslot(&key),
                "{key:?}"
            );
        }
    }

    #[test]
    fn ranges_say_what_a_table_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut table: Vec<_> = (0..SLOTS as u16)
            .map(|it| (it > 2).then_some(it / 8192))
            .collect();
        let mut owners = Owners::new(table.clone());
        let edges = [0..6, 8189..8195, 16378..16384].into_iter().flatten();
        let edges: Vec<u16> = edges.collect();
        for _ in 0..1000 {
            let (slot, owner) = (edges[rng.usize(..edges.len())], rng.u16(..3));
            owners.set(slot, owner);
            table[usize::from(slot)] = Some(owner);
            for &slot in edges.iter().chain(&[6, 8188, 8195, 16377]) {
                assert_eq!(owners.get(slot), table[usize::from(slot)]);
            }
        }
    }
}
