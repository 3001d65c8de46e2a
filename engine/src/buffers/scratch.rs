//! Where the engine's reads land.

use std::ops::{Deref, DerefMut};

const PAGE: usize = 4096;

/// A buffer that starts in the middle of a page.
///
/// The kernel copies with `rep movsb`, which on AMD's Zen 3 is 20 times slower if the target's offset
/// in its page is 1 to 31 bytes past the source's. Socket buffers tend to start a page, and malloc
/// puts a large block 16 bytes into one.
#[derive(Debug)]
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    start: usize,
}

impl Scratch {
    pub(crate) fn allocate(size: usize) -> Self {
        let mut bytes = vec![0; size + PAGE];
        let start = (PAGE / 2).wrapping_sub(bytes.as_ptr().addr()) % PAGE;
        bytes.truncate(start + size);
        Self { bytes, start }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_in_the_middle_of_a_page() {
        let scratch = Scratch::allocate(512 << 10);
        assert_eq!(scratch.as_ptr().addr() % PAGE, PAGE / 2);
        assert_eq!(scratch.len(), 512 << 10);
    }
}
