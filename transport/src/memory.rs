//! Memory that a device or another process may touch.
//!
//! No reference to its bytes is ever formed, since a peer can change them at any time. They are
//! copied through raw pointers, within checked bounds, and only the copy is looked at.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rdmux_channel::span::Target;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Error;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A part of a mapping, which it keeps alive.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    start: NonNull<u8>,
    length: usize,
    _mapping: Arc<Mapping>,
}

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: A mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: A shared `Mapping` gives access to nothing.
unsafe impl Sync for Mapping {}
// SAFETY: The regions of one mapping belong to one reactor, and change threads only with it.
unsafe impl Send for Region {}

impl Region {
    /// Zeroed pages of this process's own.
    pub(crate) fn private(length: usize) -> Result<Self, Error> {
        // SAFETY: The kernel chooses an address that is not in use.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, READ_WRITE, MapFlags::PRIVATE) };
        Self::adopt(start, length)
    }

    /// The first `length` bytes of `file`.
    ///
    /// # Safety
    ///
    /// The file must be at least that long, and sealed against shrinking.
    pub(crate) unsafe fn shared(file: BorrowedFd<'_>, length: usize) -> Result<Self, Error> {
        // SAFETY: The kernel chooses an address that is not in use.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                length,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        };
        Self::adopt(start, length)
    }

    fn adopt(start: rustix::io::Result<*mut libc::c_void>, length: usize) -> Result<Self, Error> {
        let start = start.map_err(Error::at("map a ring"))?;
        let start = NonNull::new(start.cast()).expect("mmap never chooses address zero");
        let mapping = Arc::new(Mapping { start, length });
        // After a fork, copy-on-write would give the parent new pages while its device still used
        // the old.
        // SAFETY: The range is the mapping just made, and the advice changes none of its bytes.
        unsafe { mm::madvise(start.as_ptr().cast(), length, Advice::LinuxDontFork) }
            .map_err(Error::at("hide a ring from child processes"))?;
        Ok(Self {
            start,
            length,
            _mapping: mapping,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self {
            start: self.pointer(range.start, range.len()),
            length: range.len(),
            _mapping: Arc::clone(&self._mapping),
        }
    }

    /// The address of `length` bytes at `offset`. Panics unless they are all inside.
    pub(crate) fn pointer(&self, offset: usize, length: usize) -> NonNull<u8> {
        assert!(offset <= self.length && length <= self.length - offset);
        // SAFETY: Just checked to be within the mapping.
        unsafe { self.start.add(offset) }
    }

    pub(crate) fn span(&self, range: Range<usize>) -> Target<'_> {
        // SAFETY: In bounds, and no reference points into a mapping.
        unsafe { Target::from_raw(self.pointer(range.start, range.len()).as_ptr(), range.len()) }
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.span(offset..offset + bytes.len()).as_source();
        Target::from(bytes).copy_from(source);
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        self.span(offset..offset + bytes.len())
            .copy_from(bytes.into());
    }

    /// The word at `offset`, which must be used through this method alone.
    pub(crate) fn atomic(&self, offset: usize) -> &AtomicU32 {
        let word = self.pointer(offset, size_of::<u32>()).cast::<AtomicU32>();
        assert!(word.is_aligned());
        // SAFETY: In bounds and aligned. Any bits are a valid atomic, and others may change them.
        unsafe { word.as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: The last region is gone, and with it every pointer into the mapping.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}
