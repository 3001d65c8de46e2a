//! Registered memory, and the tokens that open it.

use rustix::rand::{GetRandomFlags, getrandom};

use super::abi::*;
use super::context::{Context, Owned};
use crate::Error;
use crate::memory::Region;

#[derive(Debug)]
pub(super) struct Registered {
    pub(super) segment: Owned,
    pub(super) memory: Region,
    pub(super) token: Token,
}

#[derive(Clone, Copy)]
pub(super) struct Token(pub(super) u32);

impl Registered {
    pub(super) fn new(context: &Context, size: usize, access: u32) -> Result<Self, Error> {
        let (api, memory, token) = (context.api, Region::private(size)?, Token::random()?);
        let mut config = SegmentConfig {
            address: memory.pointer(0, size).addr().get() as u64,
            length: size as u64,
            token: token.0,
            flags: TOKEN_PLAIN_TEXT | access << REGISTER_ACCESS_SHIFT,
            ..SegmentConfig::default()
        };
        // SAFETY: The memory is mapped for as long as it is registered, and no reference points into it.
        let segment = unsafe {
            let register = || (api.register_seg)(context.handle.raw, &mut config);
            Owned::new("register memory", register, api.unregister_seg)
        }?;
        Ok(Self {
            segment,
            memory,
            token,
        })
    }

    pub(super) fn element(&self, offset: usize, length: u32) -> Element {
        let start = self.memory.pointer(offset, length as usize);
        Element {
            address: start.as_ptr().expose_provenance() as u64,
            length,
            segment: self.segment.raw,
            ..Element::default()
        }
    }
}

impl Drop for Registered {
    /// The device grants access by address. While the grant stands, that address must not be used again.
    fn drop(&mut self) {
        if !self.segment.release() {
            std::mem::forget(self.memory.clone());
        }
    }
}

impl Token {
    pub(super) fn random() -> Result<Self, Error> {
        let mut bytes = [0; 4];
        getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::at("make a token"))?;
        Ok(Self(u32::from_ne_bytes(bytes)))
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token")
    }
}
