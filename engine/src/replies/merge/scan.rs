//! One `SCAN` cursor for all the primaries of a cluster.

use rdmux_protocol::resp::{Arguments, Elements, encode_bulk, encode_header};

use crate::driver::{NodeId, Topology};
use crate::resp::command;

const FINGERPRINTS: u64 = 1 << 12;

/// Which primary a `SCAN` has come to.
///
/// A client's cursor is `(own * primaries + primary) * 4096 + fingerprint`, where `own` is the node's cursor.
/// It takes no more bits than it must, since JavaScript rounds a number of more than 53. When slots have
/// moved, the topology has another fingerprint and the scan starts again. That may repeat keys, as `SCAN` is
/// allowed to, and misses none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanPlace {
    primary: u64,
    primaries: u64,
    fingerprint: u64,
}

impl ScanPlace {
    /// The place, its node, and the request for that node. `None` if the request is malformed.
    pub(crate) fn of(request: &[u8], topology: &Topology) -> Option<(Self, NodeId, Vec<u8>)> {
        let mut arguments: Vec<&[u8]> = Arguments::new(request).collect();
        let cursor = parse_cursor(arguments.get(1)?)?;
        let fingerprint = topology.fingerprint() % FINGERPRINTS;
        let primaries = topology.primaries().len() as u64;
        let position = match cursor % FINGERPRINTS == fingerprint {
            true => cursor / FINGERPRINTS,
            false => 0,
        };
        let (primary, own) = (position % primaries, (position / primaries).to_string());
        arguments[1] = own.as_bytes();
        let request = command(&arguments);
        let place = Self {
            primary,
            primaries,
            fingerprint,
        };
        Some((place, topology.primaries()[primary as usize], request))
    }

    /// Gives the node's reply the client's cursor in place of its own.
    pub(super) fn rewrite(self, reply: &[u8], output: &mut Vec<u8>) -> Option<()> {
        let own = parse_cursor(Arguments::new(reply).next()?)?;
        encode_header(b'*', 2, output);
        encode_bulk(self.next_cursor(own)?.to_string().as_bytes(), output);
        output.extend_from_slice(Elements::of(reply)?.nth(1)?);
        Some(())
    }

    fn next_cursor(self, own: u64) -> Option<u64> {
        let primary = match own {
            0 if self.primary + 1 == self.primaries => return Some(0),
            0 => self.primary + 1,
            _ => self.primary,
        };
        let position = own.checked_mul(self.primaries)?.checked_add(primary)?;
        Some(position.checked_mul(FINGERPRINTS)? + self.fingerprint)
    }
}

fn parse_cursor(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}
