//! `CLIENT TRACKING`, and the changes that come to a key from elsewhere than a request.
//!
//! A node reports only the changes to keys that it holds. It says nothing when it loses a slot.

use std::collections::BTreeMap;
use std::time::Duration;

use rdmux_engine::Time;

use super::keyspace::Key;
use super::resp::{array, bulk, line};
use super::{Connection, Model, is_shared};

/// What one connection tracks.
#[derive(Debug, Default)]
pub(super) struct Tracking {
    /// How many changes of each key had been reported when it was read.
    keys: BTreeMap<Key, usize>,
    /// The offset of the last flush that it has been told of.
    flushed: u64,
}

impl Model {
    /// Moves the clock on.
    pub(crate) fn advance(&mut self, now: Time) {
        if self.timeline.last().is_none_or(|it| it.1 < self.offset) {
            self.timeline.push((self.now, self.offset));
        }
        self.now = now;
        self.keyspace.expire(now, &mut self.offset);
    }

    /// The offset as it was this long ago.
    pub(crate) fn offset_before(&self, age: Duration) -> u64 {
        let mut earlier = self
            .timeline
            .iter()
            .rev()
            .filter(|it| it.0 + age < self.now);
        if age.is_zero() {
            self.offset
        } else {
            earlier.next().map_or(0, |it| it.1)
        }
    }

    pub(crate) fn expire_in(&mut self, key: &[u8], life: Duration) {
        self.keyspace.set_expiry((0, key.into()), self.now + life);
    }

    /// Flushes a node, which stands for one that holds only the shared keys.
    pub(crate) fn flush(&mut self, node: usize) {
        self.offset += 1;
        self.flushes.insert(node, self.offset);
        for key in self.keys() {
            if is_shared(&key.1) && self.holds(node, &key) {
                self.keyspace.write(key, (None, self.offset));
            }
        }
    }

    pub(super) fn holds(&self, node: usize, (database, name): &Key) -> bool {
        self.slots.as_ref().is_none_or(|it| {
            it.is_on(node, *database, name)
                && (it.is_owner(node, name) || it.is_importer(node, name))
        })
    }

    /// Notes that a connection reads a key.
    pub(super) fn look_up(&mut self, connection: &mut Connection, name: &[u8]) -> Key {
        let key = (connection.session.database, name.to_vec());
        self.keyspace.reap(&key);
        if let Some(tracking) = &mut connection.session.tracking {
            (tracking.keys.entry(key.clone())).or_insert(self.keyspace.reported(&key));
        }
        key
    }

    pub(super) fn start_tracking(&self, connection: &mut Connection) {
        let flushed = self.offset;
        connection.session.tracking = Some(Tracking {
            flushed,
            ..Tracking::default()
        });
    }

    /// Gives a connection the invalidations that it is due. They come before the reply to its next request.
    pub(super) fn invalidate(&self, connection: &mut Connection) {
        let (node, Some(tracking)) = (connection.node, &mut connection.session.tracking) else {
            return;
        };
        let mut push = |keys| {
            connection
                .output
                .extend([line(">2"), bulk("invalidate"), keys].concat())
        };
        if let Some(&flushed) = self.flushes.get(&node).filter(|it| **it > tracking.flushed) {
            *tracking = Tracking {
                flushed,
                ..Tracking::default()
            };
            push(line("_"));
        }
        tracking.keys.retain(|key, seen| {
            let has_changed = self.keyspace.reported(key) > *seen && self.holds(node, key);
            if has_changed {
                push(array([bulk(&key.1)]));
            }
            !has_changed
        });
    }
}
