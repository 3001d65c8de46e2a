//! The InfiniBand transport headers, which RoCE uses too.

use super::link::Envelope;
use super::number;

const BASE_HEADER: usize = 12;
const CRC: usize = 4;

#[derive(Debug)]
pub(super) struct Packet<'a> {
    pub(super) opcode: u8,
    pub(super) service: Service,
    pub(super) role: Role,
    pub(super) has_fecn: bool,
    pub(super) has_becn: bool,
    /// At the destination. The packet does not name the one at its source.
    pub(super) queue_pair: u32,
    pub(super) psn: u32,
    /// What it says of the other direction's requests, if that was captured.
    pub(super) answer: Option<Answer>,
    /// On the first packet of a WRITE, the address just past the whole message.
    pub(super) write_end: Option<u64>,
    /// As far as it was captured, and its length on the wire.
    pub(super) payload: &'a [u8],
    pub(super) payload_length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Service {
    Reliable,
    Unreliable,
    Datagram,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A SEND that fits in one packet.
    WholeSend,
    /// The last packet of a WRITE.
    WriteEnd,
    /// It takes a sequence number for each packet of its answer.
    ReadRequest,
    OtherRequest,
    ReadResponse,
    Acknowledgement,
    /// A congestion notification.
    Cnp,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Ack,
    /// The receiver had no receive posted.
    NotReady,
    /// A packet was missing.
    OutOfSequence,
    /// The request was invalid or not allowed.
    Refused,
}

/// Returns `None` if the base header was not captured whole.
#[inline]
pub(super) fn decode<'a>(envelope: &Envelope<'a>) -> Option<Packet<'a>> {
    let bytes = &envelope.bytes[..envelope.bytes.len().min(envelope.length)];
    let header: &[u8; BASE_HEADER] = bytes.first_chunk()?;
    let (opcode, operation) = (header[0], header[0] & 0x1f);
    let role = match (opcode, operation) {
        (0x80 | 0x81, _) => Role::Cnp,
        (0x40..0x60 | 0x82..0xa0 | 0xc0.., _) | (_, 21 | 24..) => Role::Unknown,
        (_, 4 | 5 | 23) => Role::WholeSend,
        (_, 8..=11) => Role::WriteEnd,
        (_, 12) => Role::ReadRequest,
        (_, 13..=16) => Role::ReadResponse,
        (_, 17 | 18) => Role::Acknowledgement,
        _ => Role::OtherRequest,
    };
    // Datagrams have a header of their own first, and so do the requests of the extended service.
    let (service, start) = match (opcode >> 5, role) {
        (1, _) => (Service::Unreliable, BASE_HEADER),
        (3, _) => (Service::Datagram, BASE_HEADER + 8),
        (5, Role::ReadResponse | Role::Acknowledgement) => (Service::Reliable, BASE_HEADER),
        (5, _) => (Service::Reliable, BASE_HEADER + 4),
        _ => (Service::Reliable, BASE_HEADER),
    };
    let operation = Some(operation).filter(|_| !matches!(role, Role::Cnp | Role::Unknown));
    let end = start + operation.map_or(envelope.length, extension_length);
    let payload_length = envelope
        .length
        .saturating_sub(end + usize::from(header[1] >> 4 & 3) + CRC);
    let payload = bytes.get(end..).unwrap_or_default();
    let syndrome = bytes
        .get(start)
        .filter(|_| matches!(operation, Some(13 | 15..=18)));
    let write_end = || number::<8>(bytes, start)?.checked_add(number::<4>(bytes, start + 12)?);
    Some(Packet {
        opcode,
        service,
        role,
        has_fecn: header[4] & 0x80 != 0,
        has_becn: header[4] & 0x40 != 0,
        queue_pair: number::<3>(header, 5)? as u32,
        psn: number::<3>(header, 9)? as u32,
        answer: syndrome.map(|syndrome| match syndrome & 0x7f {
            0x20..0x40 => Answer::NotReady,
            0x60 => Answer::OutOfSequence,
            0x61.. => Answer::Refused,
            _ => Answer::Ack,
        }),
        write_end: matches!(operation, Some(6 | 10 | 11))
            .then(write_end)
            .flatten(),
        payload: &payload[..payload.len().min(payload_length)],
        payload_length,
    })
}

fn extension_length(operation: u8) -> usize {
    match operation {
        // An immediate, an acknowledgement, or a key to invalidate.
        3 | 5 | 9 | 13 | 15..=17 | 22 | 23 => 4,
        18 => 12,
        6 | 10 | 12 => 16,
        11 => 20,
        19 | 20 => 28,
        _ => 0,
    }
}
