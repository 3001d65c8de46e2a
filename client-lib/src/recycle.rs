//! Reusing the buffers of large requests. The allocator gives such a buffer back to the system when it is freed,
//! and fresh pages cost more than filling them does.

use std::cell::RefCell;
use std::ops::RangeInclusive;

/// The sizes that are reused, and how many bytes of them a thread keeps.
const SIZES: RangeInclusive<usize> = 64 << 10..=MAX_KEPT;
const MAX_KEPT: usize = 4 << 20;

thread_local! {
    static FREE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty buffer with room for `size` bytes.
pub(crate) fn take(size: usize) -> Vec<u8> {
    let free = SIZES
        .contains(&size)
        .then(|| FREE.try_with(|free| free.borrow_mut().pop()));
    let fit = free
        .and_then(Result::ok)
        .flatten()
        .filter(|it| it.capacity() >= size);
    fit.unwrap_or_else(|| Vec::with_capacity(size))
}

/// The buffer comes back when the bytes are dropped.
#[cfg(feature = "tokio")]
pub(crate) fn into_bytes(buffer: Vec<u8>) -> bytes::Bytes {
    struct Lent(Vec<u8>);

    impl AsRef<[u8]> for Lent {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Lent {
        fn drop(&mut self) {
            let mut buffer = std::mem::take(&mut self.0);
            buffer.clear();
            // A thread that is ending keeps nothing.
            let _ = FREE.try_with(|free| {
                let mut free = free.borrow_mut();
                if free
                    .iter()
                    .chain([&buffer])
                    .map(Vec::capacity)
                    .sum::<usize>()
                    <= MAX_KEPT
                {
                    free.push(buffer);
                }
            });
        }
    }

    match SIZES.contains(&buffer.capacity()) {
        true => bytes::Bytes::from_owner(Lent(buffer)),
        false => buffer.into(),
    }
}
