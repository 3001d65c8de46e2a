//! Control messages: one SEND of 32 big-endian bytes each.

use crate::Violation;

/// The size of every control message.
pub const MESSAGE_SIZE: usize = 32;

/// The `select` value under which two rdmux ends negotiate. Valkey answers it with no features.
pub const EXTENSIONS: u16 = u16::from_be_bytes(*b"RX");

/// Feature bit: this end queues the grants it receives, so it may be given several at once.
pub const SEVERAL_GRANTS: u64 = 1 << 0;

/// Feature bit: this end understands [`Message::EndOfStream`].
pub const HALF_CLOSE: u64 = 1 << 1;

const GET_SERVER_FEATURE: u16 = 0;
const SET_CLIENT_FEATURE: u16 = 1;
const KEEPALIVE: u16 = 2;
const REGISTER_XFER_MEMORY: u16 = 3;
// Far from Valkey's opcodes, which count up from zero.
const END_OF_STREAM: u16 = EXTENSIONS;

/// A control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// From a client, asks which features the server has. From a server, answers.
    GetServerFeature(Features),
    /// Turns on some of the features that the server offered. It has no answer.
    SetClientFeature(Features),
    /// Does nothing. Its completion shows that the peer's device is still there.
    Keepalive,
    /// Grants a window of the sender's receive ring.
    RegisterXferMemory(Grant),
    /// No more data will follow. Sent only once [`HALF_CLOSE`] is agreed.
    EndOfStream,
}

/// One page of 64 feature bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// Which page.
    pub select: u16,
    /// The bits on that page.
    pub bits: u64,
}

/// Memory that its owner lets the other end fill, once, from the first byte to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// Where it starts, in the owner's terms.
    pub address: u64,
    /// Its size in bytes.
    pub length: u32,
    /// The remote key that opens it.
    pub key: u32,
}

impl Message {
    /// Reads a message. Unused bytes are ignored, as Valkey ignores them.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let bytes: &[u8; MESSAGE_SIZE] = bytes
            .try_into()
            .map_err(|_| Violation::MessageLength(bytes.len()))?;
        let features = Features {
            select: u16::from_be_bytes(field(bytes, 2)),
            bits: u64::from_be_bytes(field(bytes, 24)),
        };
        Ok(match u16::from_be_bytes(field(bytes, 0)) {
            GET_SERVER_FEATURE => Self::GetServerFeature(features),
            SET_CLIENT_FEATURE => Self::SetClientFeature(features),
            KEEPALIVE => Self::Keepalive,
            REGISTER_XFER_MEMORY => Self::RegisterXferMemory(Grant {
                address: u64::from_be_bytes(field(bytes, 16)),
                length: u32::from_be_bytes(field(bytes, 24)),
                key: u32::from_be_bytes(field(bytes, 28)),
            }),
            END_OF_STREAM => Self::EndOfStream,
            opcode => return Err(Violation::UnknownOpcode(opcode)),
        })
    }

    /// Writes the message, with unused bytes zero.
    pub fn encode(&self) -> [u8; MESSAGE_SIZE] {
        let mut bytes = [0; MESSAGE_SIZE];
        bytes[..2].copy_from_slice(&self.opcode().to_be_bytes());
        match self {
            Self::GetServerFeature(features) | Self::SetClientFeature(features) => {
                bytes[2..4].copy_from_slice(&features.select.to_be_bytes());
                bytes[24..].copy_from_slice(&features.bits.to_be_bytes());
            }
            Self::RegisterXferMemory(grant) => {
                bytes[16..24].copy_from_slice(&grant.address.to_be_bytes());
                bytes[24..28].copy_from_slice(&grant.length.to_be_bytes());
                bytes[28..].copy_from_slice(&grant.key.to_be_bytes());
            }
            Self::Keepalive | Self::EndOfStream => {}
        }
        bytes
    }

    fn opcode(&self) -> u16 {
        match self {
            Self::GetServerFeature(_) => GET_SERVER_FEATURE,
            Self::SetClientFeature(_) => SET_CLIENT_FEATURE,
            Self::Keepalive => KEEPALIVE,
            Self::RegisterXferMemory(_) => REGISTER_XFER_MEMORY,
            Self::EndOfStream => END_OF_STREAM,
        }
    }
}

fn field<const N: usize>(bytes: &[u8; MESSAGE_SIZE], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_specified_layout() {
        let features = Features {
            select: 0x0102,
            bits: 0x1112_1314_1516_1718,
        };
        let grant = Grant {
            address: 0x2122_2324_2526_2728,
            length: 0x3132_3334,
            key: 0x4142_4344,
        };
        let cases: [(Message, [u64; 4]); 5] = [
            (
                Message::GetServerFeature(features),
                [0x0000_0102 << 32, 0, 0, 0x1112_1314_1516_1718],
            ),
            (
                Message::SetClientFeature(features),
                [0x0001_0102 << 32, 0, 0, 0x1112_1314_1516_1718],
            ),
            (Message::Keepalive, [2 << 48, 0, 0, 0]),
            (
                Message::RegisterXferMemory(grant),
                [3 << 48, 0, 0x2122_2324_2526_2728, 0x3132_3334_4142_4344],
            ),
            (Message::EndOfStream, [0x5258 << 48, 0, 0, 0]),
        ];
        for (message, words) in cases {
            let bytes = words.map(u64::to_be_bytes).concat();
            assert_eq!(message.encode(), bytes[..], "{message:?}");
            assert_eq!(Message::decode(&bytes), Ok(message));
        }
    }

    #[test]
    fn malformed_messages_are_refused() {
        for length in [0, 31, 33] {
            let result = Message::decode(&vec![0; length]);
            assert_eq!(result, Err(Violation::MessageLength(length)));
        }
        let result = Message::decode(&[0xff; MESSAGE_SIZE]);
        assert_eq!(result, Err(Violation::UnknownOpcode(0xffff)));
    }
}
