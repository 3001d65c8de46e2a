//! Every value that each key has had, and which of the changes a server has reported.

use std::collections::{BTreeMap, BTreeSet};

use rdmux_engine::Time;

/// A database and a name.
pub(super) type Key = (usize, Vec<u8>);

/// A value of a key or its absence, and the offset of the write that gave it.
pub(super) type Version = (Option<Vec<u8>>, u64);

#[derive(Debug, Default)]
pub(super) struct Keyspace {
    versions: BTreeMap<Key, Vec<Version>>,
    expiries: BTreeMap<Key, Time>,
    /// The keys that have expired. A server reports that only when a command meets the key.
    unreaped: BTreeSet<Key>,
}

impl Keyspace {
    /// Oldest first.
    pub(super) fn versions(&self, key: &Key) -> &[Version] {
        self.versions.get(key).map_or(&[], Vec::as_slice)
    }

    pub(super) fn value(&self, key: &Key) -> Option<&[u8]> {
        self.versions(key).last()?.0.as_deref()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.versions.keys().filter(|it| self.value(it).is_some())
    }

    pub(super) fn write(&mut self, key: Key, version: Version) {
        self.expiries.remove(&key);
        self.unreaped.remove(&key);
        self.versions.entry(key).or_default().push(version);
    }

    pub(super) fn expiry(&self, key: &Key) -> Option<Time> {
        self.expiries.get(key).copied()
    }

    pub(super) fn set_expiry(&mut self, key: Key, at: Time) {
        self.expiries.insert(key, at);
    }

    /// Ends the keys whose time has come, each as a write that follows `offset`.
    pub(super) fn expire(&mut self, now: Time, offset: &mut u64) {
        let due: Vec<_> = self
            .expiries
            .iter()
            .filter(|it| *it.1 <= now)
            .map(|it| it.0.clone())
            .collect();
        for key in due {
            *offset += 1;
            self.write(key.clone(), (None, *offset));
            self.unreaped.insert(key);
        }
    }

    pub(super) fn reap(&mut self, key: &Key) {
        self.unreaped.remove(key);
    }

    /// How many of a key's changes have been reported.
    pub(super) fn reported(&self, key: &Key) -> usize {
        self.versions(key).len() - usize::from(self.unreaped.contains(key))
    }
}
