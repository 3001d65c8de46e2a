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

const DESCRIPTORS: [u32; 2] = [size_of::<RemoteJetty>() as u32, size_of::<Segment>() as u32];

pub(super) const READY: u8 = b'R';

/// For a Redis client at the wrong port.
pub(super) const NOT_RESP: &[u8] =
    b"-ERR this port is for urma:// version 1; connect through rdmux proxy\r\n";

/// One end's description of its Jetty and its ring. It has no `Debug`, since the tokens give access
/// to the ring.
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
            Some([.., jetty, segment]) if [jetty, segment] != DESCRIPTORS => {
                Err(Error::BadUrmaPeer(
                    "its descriptors have another layout. Use one release of UMDK at both ends",
                ))
            }
            Some([.., jetty, segment]) => Ok(HEADER + (jetty + segment) as usize - bytes.len()),
        }
    }

    /// Reads a whole one. Some flags would make the library read past a descriptor's end, or choose a
    /// protocol that is not reliable.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let read = || {
            let [ring_size, jetty_token, segment_token, jetty_length, _] = words(bytes)?;
            let (jetty, segment) = bytes[HEADER..].split_at_checked(jetty_length as usize)?;
            let is_sound = word(jetty, offset_of!(RemoteJetty, mode))? == MODE_RC
                && word(jetty, offset_of!(RemoteJetty, kind))? == TARGET_JETTY
                && word(jetty, offset_of!(RemoteJetty, policy))? == 0
                && word(jetty, offset_of!(RemoteJetty, protocol))? == 0
                && word(jetty, offset_of!(RemoteJetty, flags))? & !ORDER_TYPE_MASK
                    == TOKEN_PLAIN_TEXT
                && word(segment, offset_of!(Segment, attributes))?
                    & (TOKEN_POLICY_MASK | SEGMENT_HAS_MORE)
                    == TOKEN_PLAIN_TEXT;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn sound() -> Greeting {
        let [mut jetty, mut segment] = DESCRIPTORS.map(|length| vec![0; length as usize]);
        set(&mut jetty, offset_of!(RemoteJetty, mode), MODE_RC);
        set(&mut jetty, offset_of!(RemoteJetty, kind), TARGET_JETTY);
        set(
            &mut jetty,
            offset_of!(RemoteJetty, flags),
            TOKEN_PLAIN_TEXT | 3 << 3,
        );
        set(
            &mut segment,
            offset_of!(Segment, attributes),
            TOKEN_PLAIN_TEXT,
        );
        Greeting {
            ring_size: RingSize::MIN,
            jetty_token: 1,
            segment_token: 2,
            jetty,
            segment,
        }
    }

    fn set(descriptor: &mut [u8], at: usize, value: u32) {
        descriptor[at..][..4].copy_from_slice(&value.to_ne_bytes());
    }

    #[test]
    fn no_more_than_a_greeting_is_asked_for() {
        let bytes = sound().encode();
        for cut in 0..bytes.len() {
            assert!((1..=bytes.len() - cut).contains(&Greeting::missing(&bytes[..cut]).unwrap()));
        }
        assert_eq!(Greeting::missing(&bytes), Ok(0));
        assert_eq!(Greeting::decode(&bytes).unwrap().encode(), bytes);
        let mut longer = sound();
        longer.jetty.push(0);
        assert!(Greeting::missing(&longer.encode()[..HEADER]).is_err());
    }

    #[test]
    fn a_descriptor_that_would_mislead_the_library_is_refused() {
        let flags = offset_of!(RemoteJetty, flags);
        let changes = [
            (flags, 0),
            (flags, 1 | 1 << 12),
            (flags, 1 | 1 << 13),
            (offset_of!(RemoteJetty, protocol), 1),
        ];
        for (at, value) in changes {
            let mut greeting = sound();
            set(&mut greeting.jetty, at, value);
            assert!(
                Greeting::decode(&greeting.encode()).is_err(),
                "{value} at {at}"
            );
        }
        let mut greeting = sound();
        set(
            &mut greeting.segment,
            offset_of!(Segment, attributes),
            1 | SEGMENT_HAS_MORE,
        );
        assert!(Greeting::decode(&greeting.encode()).is_err());
    }
}
