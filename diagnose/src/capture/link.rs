//! From a record to the InfiniBand transport header, through whatever carries it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::file::Record;
use super::number;
use super::tunnel::{self, Inner};

const ROCE_V2_PORT: u64 = 4791;
const UDP: u8 = 17;
const GRE: u8 = 47;
/// The next header of a global route header, which is otherwise IPv6's.
const BTH: u8 = 0x1b;

#[derive(Debug)]
pub(super) enum Frame<'a> {
    Rdma(Envelope<'a>),
    Pause(Pause),
    /// [`decode`] looks inside it.
    Tunnel(Inner<'a>),
    Other,
    UnknownLink,
}

/// What the layers beneath the transport say.
#[derive(Debug)]
pub(super) struct Envelope<'a> {
    pub(super) carrier: &'static str,
    pub(super) source: Node,
    pub(super) destination: Node,
    /// It has met congestion, by IP's ECN bits.
    pub(super) is_marked: bool,
    /// The VLAN's priority, or else the top bits of the traffic class. On InfiniBand, the service level.
    pub(super) priority: u8,
    pub(super) interface: u32,
    /// From the base transport header on, as far as it was captured.
    pub(super) bytes: &'a [u8],
    /// How long that was on the wire, with the invariant CRC.
    pub(super) length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Node {
    Ip(IpAddr),
    Lid(u16),
}

#[derive(Debug)]
pub(super) struct Pause {
    pub(super) sender: u64,
    /// A bit for each priority that it stops. A frame that only resumes has none.
    pub(super) priorities: u8,
}

/// Returns `None` if the record was cut short before it showed what it is.
#[inline]
pub(super) fn decode<'a>(record: &Record<'a>) -> Option<Frame<'a>> {
    let bytes = record.bytes;
    let mut interface = record.interface;
    let mut frame = match record.link_type {
        1 => ethernet(bytes),
        113 => by_type(
            number::<2>(bytes, 14)?,
            bytes.get(16..)?,
            number::<6>(bytes, 6)?,
        ),
        276 => {
            interface = number::<4>(bytes, 4)? as u32;
            by_type(
                number::<2>(bytes, 0)?,
                bytes.get(20..)?,
                number::<6>(bytes, 12)?,
            )
        }
        197 => erf(bytes),
        247 => infiniband(bytes),
        101 | 228 | 229 if bytes.first()? >> 4 == 4 => ipv4(bytes),
        101 | 228 | 229 => ipv6(bytes),
        _ => Some(Frame::UnknownLink),
    }?;
    let mut is_marked = false;
    for _ in 0..tunnel::MAX_DEPTH {
        let Frame::Tunnel(inner) = frame else {
            break;
        };
        is_marked |= inner.is_marked;
        frame = match inner.ether_type {
            tunnel::ETHERNET => ethernet(inner.bytes),
            ether_type => by_type(ether_type, inner.bytes, 0),
        }?;
    }
    if let Frame::Rdma(envelope) = &mut frame {
        envelope.interface = interface;
        envelope.is_marked |= is_marked;
    }
    Some(frame)
}

/// As ibdump writes it. Each extension header says by its top bit whether another follows.
fn erf(bytes: &[u8]) -> Option<Frame<'_>> {
    let kind = *bytes.get(8)?;
    let (mut has_more, mut rest) = (kind & 0x80 != 0, bytes.get(16..)?);
    while has_more {
        (has_more, rest) = (rest.first()? & 0x80 != 0, rest.get(8..)?);
    }
    match kind & 0x7f {
        2 => ethernet(rest.get(2..)?),
        21 => infiniband(rest),
        _ => Some(Frame::Other),
    }
}

fn infiniband(bytes: &[u8]) -> Option<Frame<'_>> {
    let header: &[u8; 8] = bytes.first_chunk()?;
    let start = match header[1] & 3 {
        2 => 8,
        3 => 48,
        _ => return Some(Frame::Other),
    };
    let length = 4 * (number::<2>(header, 4)? & 0x7ff) as usize;
    Some(Frame::Rdma(Envelope {
        carrier: "InfiniBand",
        source: Node::Lid(number::<2>(header, 6)? as u16),
        destination: Node::Lid(number::<2>(header, 2)? as u16),
        is_marked: false,
        priority: header[1] >> 4,
        interface: 0,
        bytes: bytes.get(start..)?,
        length: length.saturating_sub(start),
    }))
}

#[inline]
fn ethernet(bytes: &[u8]) -> Option<Frame<'_>> {
    by_type(
        number::<2>(bytes, 12)?,
        bytes.get(14..)?,
        number::<6>(bytes, 6)?,
    )
}

#[inline]
fn by_type(mut ether_type: u64, mut bytes: &[u8], sender: u64) -> Option<Frame<'_>> {
    let mut priority = None;
    while let 0x8100 | 0x88a8 | 0x9100 = ether_type {
        priority = priority.or(Some(bytes.first()? >> 5));
        (ether_type, bytes) = (number::<2>(bytes, 2)?, bytes.get(4..)?);
    }
    let mut frame = match ether_type {
        0x0800 => ipv4(bytes),
        0x86dd | 0x8915 => ipv6(bytes),
        0x8808 => pause(bytes, sender),
        _ => Some(Frame::Other),
    }?;
    // A network that goes by DSCP leaves the VLAN's priority at zero.
    if let (Frame::Rdma(envelope), Some(priority @ 1..)) = (&mut frame, priority) {
        envelope.priority = priority;
    }
    Some(frame)
}

fn pause(bytes: &[u8], sender: u64) -> Option<Frame<'_>> {
    let priorities = match number::<2>(bytes, 0)? {
        0x0001 if number::<2>(bytes, 2)? > 0 => u8::MAX,
        0x0001 => 0,
        0x0101 => {
            let times = bytes.get(4..20)?.chunks(2).enumerate();
            bytes[3]
                & times
                    .map(|(priority, time)| u8::from(time != [0, 0]) << priority)
                    .sum::<u8>()
        }
        _ => return Some(Frame::Other),
    };
    Some(Frame::Pause(Pause { sender, priorities }))
}

#[inline]
fn ipv4(bytes: &[u8]) -> Option<Frame<'_>> {
    let header: &[u8; 20] = bytes.first_chunk()?;
    let is_later_fragment = number::<2>(header, 6)? & 0x1fff != 0;
    if !matches!(header[9], UDP | GRE) || is_later_fragment {
        return Some(Frame::Other);
    }
    let address = |at| Some(Ipv4Addr::from_bits(number::<4>(header, at)? as u32).into());
    let rest = bytes.get(4 * usize::from(header[0] & 15)..)?;
    match header[9] {
        UDP => udp([address(12)?, address(16)?], header[1], rest),
        _ => tunnel::gre(rest).map(Frame::Tunnel),
    }
}

fn ipv6(bytes: &[u8]) -> Option<Frame<'_>> {
    let (header, rest) = bytes.split_first_chunk::<40>()?;
    let address =
        |at: usize| Some(Ipv6Addr::from(*header[at..].first_chunk::<16>()?).to_canonical());
    let (ends, class) = (
        [address(8)?, address(24)?],
        (number::<2>(header, 0)? >> 4) as u8,
    );
    match header[6] {
        UDP => udp(ends, class, rest),
        GRE => tunnel::gre(rest).map(Frame::Tunnel),
        BTH => Some(roce(
            "RoCE v1",
            ends,
            class & !3,
            rest,
            number::<2>(header, 4)?,
        )),
        _ => Some(Frame::Other),
    }
}

#[inline]
fn udp(ends: [IpAddr; 2], class: u8, bytes: &[u8]) -> Option<Frame<'_>> {
    let is_marked = class & 3 == 3;
    match number::<2>(bytes, 2)? {
        ROCE_V2_PORT => {}
        // The second is Linux's default.
        4789 | 8472 => return tunnel::vxlan(bytes.get(8..)?, is_marked).map(Frame::Tunnel),
        6081 => return tunnel::geneve(bytes.get(8..)?, is_marked).map(Frame::Tunnel),
        _ => return Some(Frame::Other),
    }
    Some(roce(
        "RoCE v2",
        ends,
        class,
        bytes.get(8..)?,
        number::<2>(bytes, 4)?.saturating_sub(8),
    ))
}

#[inline]
fn roce<'a>(
    carrier: &'static str,
    ends: [IpAddr; 2],
    class: u8,
    bytes: &'a [u8],
    length: u64,
) -> Frame<'a> {
    Frame::Rdma(Envelope {
        carrier,
        source: Node::Ip(ends[0]),
        destination: Node::Ip(ends[1]),
        is_marked: class & 3 == 3,
        priority: class >> 5,
        interface: 0,
        bytes,
        length: length as usize,
    })
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Lid(lid) => write!(f, "LID {lid}"),
        }
    }
}
