//! What the two ends tell each other over TCP, since URMA has no connection manager.
//!
//! The client sends a greeting. The server binds to it and sends its own. The client binds and sends
//! [`READY`], since neither may send until both are bound. After that, only the socket's close means
//! anything.

use std::mem::offset_of;

use super::abi::*;
use crate::{Error, RingSize};

/// It is a whole line, so that a Redis server at the wrong port answers at once.
const MAGIC: &[u8] = b"RDMUX-URMA 1\r\n";

/// Then come five big-endian words: the ring's size, the Jetty's token, the Segment's token, and the
/// lengths of their two descriptors, which follow.
const HEADER: usize = MAGIC.len() + 5 * 4;

/// A bonding device adds an entry for each of its members.
const MAX_DESCRIPTOR: usize = 16 << 10;

pub(super) const READY: u8 = b'R';

/// For a Redis client at the wrong port.
pub(super) const NOT_RESP: &[u8] =
    b"-ERR this port is for urma:// version 1; connect through rdmux proxy\r\n";

/// It has no `Debug`, since the tokens open a ring.
pub(super) struct Greeting {
    pub(super) ring_size: RingSize,
    pub(super) jetty_token: u32,
    pub(super) segment_token: u32,
    /// As the library made them, in its host's byte order.
    pub(super) jetty: Vec<u8>,
    pub(super) segment: Vec<u8>,
}

impl Greeting {
    pub(super) fn encode(&self) -> Vec<u8> {
        let lengths = [&self.jetty, &self.segment].map(|descriptor| descriptor.len() as u32);
        let words = [
            self.ring_size.bytes(),
            self.jetty_token,
            self.segment_token,
            lengths[0],
            lengths[1],
        ];
        [
            MAGIC,
            words.map(u32::to_be_bytes).as_flattened(),
            &self.jetty,
            &self.segment,
        ]
        .concat()
    }

    /// How many more bytes are needed, which is known once the header is there.
    pub(super) fn missing(bytes: &[u8]) -> Result<usize, Error> {
        if bytes
            .iter()
            .zip(MAGIC)
            .any(|(byte, expected)| byte != expected)
        {
            return Err(Error::BadUrmaPeer(
                "it speaks something else, or another version. Use urma:// at both ends",
            ));
        }
        match words(bytes) {
            None => Ok(HEADER - bytes.len()),
            Some([.., jetty, segment]) if jetty.max(segment) as usize > MAX_DESCRIPTOR => {
                Err(Error::BadUrmaPeer("its descriptors are too long"))
            }
            Some([.., jetty, segment]) => Ok(HEADER + (jetty + segment) as usize - bytes.len()),
        }
    }

    /// Reads a whole one. The library takes a descriptor's word for its own length, so that is checked here.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let read = || {
            let [ring_size, jetty_token, segment_token, jetty_length, _] = words(bytes)?;
            let (jetty, segment) = bytes[HEADER..].split_at_checked(jetty_length as usize)?;
            let is_sound = word(jetty, offset_of!(RemoteJetty, mode))? == MODE_RC
                && word(jetty, offset_of!(RemoteJetty, kind))? == TARGET_JETTY
                && is_whole(
                    jetty,
                    size_of::<RemoteJetty>(),
                    word(jetty, offset_of!(RemoteJetty, flags))?,
                    JETTY_HAS_MORE,
                )
                && is_whole(
                    segment,
                    size_of::<Segment>(),
                    word(segment, offset_of!(Segment, attributes))?,
                    SEGMENT_HAS_MORE,
                );
            Some(Self {
                ring_size: RingSize::new(ring_size.into()).filter(|_| is_sound)?,
                jetty_token,
                segment_token,
                jetty: jetty.into(),
                segment: segment.into(),
            })
        };
        read().ok_or(Error::BadUrmaPeer(
            "its descriptors are not those of a reliable Jetty and a ring, each with a token",
        ))
    }
}

fn words(bytes: &[u8]) -> Option<[u32; 5]> {
    let (words, _) = bytes.get(MAGIC.len()..HEADER)?.as_chunks();
    Some(std::array::from_fn(|at| u32::from_be_bytes(words[at])))
}

fn word(descriptor: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*descriptor.get(at..)?.first_chunk()?))
}

/// Both kinds have their token policy at the bottom of their flags.
fn is_whole(descriptor: &[u8], size: usize, flags: u32, has_more: u32) -> bool {
    let length = match flags & has_more {
        0 => Some(size),
        _ => word(descriptor, size).map(|more| size + 4 + more as usize),
    };
    length == Some(descriptor.len()) && flags & TOKEN_POLICY_MASK == TOKEN_PLAIN_TEXT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_cannot_claim_more_than_came() {
        let greeting = |flags: u32, more: &[u8]| {
            let (mut jetty, mut segment) = (
                vec![0; size_of::<RemoteJetty>()],
                vec![0; size_of::<Segment>()],
            );
            (
                jetty[offset_of!(RemoteJetty, mode)],
                jetty[offset_of!(RemoteJetty, kind)],
            ) = (2, 1);
            jetty[offset_of!(RemoteJetty, flags)..][..4].copy_from_slice(&flags.to_ne_bytes());
            jetty.extend(more);
            segment[offset_of!(Segment, attributes)] = 1;
            Greeting {
                ring_size: RingSize::MIN,
                jetty_token: 1,
                segment_token: 2,
                jetty,
                segment,
            }
            .encode()
        };
        let extended = TOKEN_PLAIN_TEXT | JETTY_HAS_MORE;
        for (flags, more, is_sound) in [
            (TOKEN_PLAIN_TEXT, &[][..], true),
            (extended, &[1, 0, 0, 0, 9], true),
            (extended, &[2, 0, 0, 0, 9], false),
            (extended, &[], false),
            (0, &[], false),
        ] {
            let bytes = greeting(flags, more);
            assert!((0..bytes.len()).all(|cut| {
                Greeting::missing(&bytes[..cut])
                    .is_ok_and(|missing| (1..=bytes.len() - cut).contains(&missing))
            }));
            assert_eq!(
                (Greeting::missing(&bytes), Greeting::decode(&bytes).is_ok()),
                (Ok(0), is_sound)
            );
        }
        assert!(Greeting::missing(&greeting(extended, &[0; MAX_DESCRIPTOR])[..HEADER]).is_err());
    }
}
