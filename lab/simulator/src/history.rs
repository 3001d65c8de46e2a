//! Checking that one client's reads and writes are linearizable.
//!
//! The server numbers all writes in the order in which it runs them, those that go round the proxy too. A number is
//! an *offset*. A client's requests are linearizable if each can be given an offset that lies between its sending and
//! its reply, at which the keys that it read had the values that it got, and that is not before that of the client's
//! previous request. A cluster orders only the requests of one slot. With `--cache-staleness`, a read counts as sent
//! that much earlier.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Model, SHARED, bulk, reply_length, slot_of};
use crate::trace::show;

#[derive(Debug)]
pub(crate) struct History {
    is_cluster: bool,
    staleness: Duration,
    /// For each request, the server's offset when it was sent.
    sent_at: Vec<u64>,
    /// By slot, or under 0 with one server: the lowest offset that the requests so far can have ended at.
    reached: BTreeMap<u16, u64>,
    /// The same before the request that is being checked, whose own reads and writes are one step.
    before: BTreeMap<u16, u64>,
    reads: u64,
}

impl History {
    pub(crate) fn new(is_cluster: bool, staleness: Duration) -> Self {
        Self {
            is_cluster,
            staleness,
            sent_at: Vec::new(),
            reached: BTreeMap::new(),
            before: BTreeMap::new(),
            reads: 0,
        }
    }

    /// How many reads have been checked.
    pub(crate) fn reads(&self) -> u64 {
        self.reads
    }

    pub(crate) fn note_sent(&mut self, server: &Model) {
        self.sent_at.push(server.offset_before(self.staleness));
    }

    /// Starts on the reply to another request.
    pub(crate) fn begin_reply(&mut self) {
        self.before.clone_from(&self.reached);
    }

    /// Takes an answered write, which ran at this offset. Returns whether it kept its place.
    pub(crate) fn check_write(&mut self, key: &[u8], offset: u64) -> bool {
        self.reached.insert(self.chain(key), offset) < Some(offset)
    }

    /// Compares a reply with the direct connection's, in which each read of a [shared](SHARED) key stands for
    /// whatever that key may have held. Returns whether the rest of the two is the same.
    pub(crate) fn check_reply(
        &mut self,
        request: usize,
        got: &[u8],
        due: &[u8],
        server: &Model,
    ) -> Result<bool, String> {
        let (got, due) = (leaves(got), leaves(due));
        for (got, due) in got.iter().zip(&due) {
            match due.strip_prefix(SHARED.as_bytes()) {
                Some([database, key @ .., b'\r', b'\n']) => {
                    self.check_read(request, usize::from(database - b'0'), key, got, server)?;
                }
                _ if got == due => {}
                _ => return Ok(false),
            }
        }
        Ok(got.len() == due.len())
    }

    fn check_read(
        &mut self,
        request: usize,
        database: usize,
        key: &[u8],
        got: &[u8],
        server: &Model,
    ) -> Result<(), String> {
        let (chain, name) = (self.chain(key), key.escape_ascii());
        let earliest = self.sent_at[request].max(self.before.get(&chain).copied().unwrap_or(0));
        let versions = [&[(None, 0)], server.versions(database, key)].concat();
        // The first of these is what the key held at the earliest.
        let current = &versions[versions.partition_point(|it| it.1 <= earliest) - 1..];
        let is_got = |value: &Option<Vec<u8>>| {
            value
                .as_ref()
                .map_or(matches!(got, b"$-1\r\n" | b"_\r\n"), |it| bulk(it) == got)
        };
        let Some(&(_, written)) = current.iter().find(|it| is_got(&it.0)) else {
            let (got, value) = (show(got), show(current[0].0.as_deref().unwrap_or(b"nil")));
            return Err(format!(
                "read {got} from {name}, which it has not held since it became {value}"
            ));
        };
        let reached = self.reached.entry(chain).or_default();
        *reached = written.max(earliest).max(*reached);
        self.reads += 1;
        Ok(())
    }

    fn chain(&self, key: &[u8]) -> u16 {
        if self.is_cluster { slot_of(key) } else { 0 }
    }
}

/// Cuts a reply into its strings, its numbers and the first lines of its arrays.
fn leaves(mut reply: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let length = match reply.first()? {
            b'*' => reply.iter().position(|&byte| byte == b'\n')? + 1,
            _ => reply_length(reply)?,
        };
        reply.split_off(..length)
    };
    std::iter::from_fn(next).collect()
}
