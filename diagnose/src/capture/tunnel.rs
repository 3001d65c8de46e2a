//! The headers of tunnels, in which switches send what they mirror and overlay networks carry their traffic.
//!
//! Each function returns `None` if its header was not captured whole.

use super::number;

/// How many tunnels within tunnels are opened. A mirror of an overlay has two.
pub(super) const MAX_DEPTH: usize = 4;

/// The EtherType that stands for a whole Ethernet frame.
pub(super) const ETHERNET: u64 = 0x6558;

const ERSPAN_1_OR_2: u64 = 0x88be;
const ERSPAN_3: u64 = 0x22eb;

/// GRE's flags that each add a field of four bytes.
const HAS_CHECKSUM: u64 = 0x8000;
const HAS_KEY: u64 = 0x2000;
const HAS_SEQUENCE: u64 = 0x1000;

/// What a tunnel carries.
#[derive(Debug)]
pub(super) struct Inner<'a> {
    pub(super) ether_type: u64,
    pub(super) bytes: &'a [u8],
    /// An overlay's packet has met congestion, and the tunnel's end will copy the mark inwards.
    pub(super) is_marked: bool,
}

/// A mark on a mirror's own packet says nothing of the traffic that is mirrored.
pub(super) fn gre(bytes: &[u8]) -> Option<Inner<'_>> {
    let flags = number::<2>(bytes, 0)?;
    let fields = (flags & (HAS_CHECKSUM | HAS_KEY | HAS_SEQUENCE)).count_ones() as usize;
    let rest = bytes.get(4 + 4 * fields..)?;
    let (ether_type, header) = match number::<2>(bytes, 2)? {
        // Type I has neither a sequence number nor a header of its own.
        ERSPAN_1_OR_2 if flags & HAS_SEQUENCE == 0 => (ETHERNET, 0),
        ERSPAN_1_OR_2 => (ETHERNET, 8),
        // Its last bit says that the platform has added eight bytes.
        ERSPAN_3 => (ETHERNET, 12 + 8 * usize::from(rest.get(11)? & 1)),
        other => (other, 0),
    };
    Some(Inner {
        ether_type,
        bytes: rest.get(header..)?,
        is_marked: false,
    })
}

pub(super) fn vxlan(bytes: &[u8], is_marked: bool) -> Option<Inner<'_>> {
    Some(Inner {
        ether_type: ETHERNET,
        bytes: bytes.get(8..)?,
        is_marked,
    })
}

pub(super) fn geneve(bytes: &[u8], is_marked: bool) -> Option<Inner<'_>> {
    let options = 4 * usize::from(bytes.first()? & 0x3f);
    Some(Inner {
        ether_type: number::<2>(bytes, 2)?,
        bytes: bytes.get(8 + options..)?,
        is_marked,
    })
}
