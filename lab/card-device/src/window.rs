//! Registered memory that a peer can write, kept in a shared file.
//!
//! The pages that lie wholly inside the region are *direct*: the file is mapped over them, so a peer's one
//! copy lands in the program's own memory. A partial page at either end also holds other data, such as the
//! allocator's, which other threads and a forked child go on using. Its bytes are *staged*: a peer writes them
//! to the file and marks them, and the owner copies them into place before it reports the next receive. That is
//! as early as verbs promises them. Memory that is not private and anonymous is staged throughout.
//!
//! `process_vm_writev` would cost a system call for each write, and fails towards a more privileged process.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, MremapFlags};
use rustix::param::page_size;

use crate::port::Port;
use crate::shared::{READ_WRITE, Shared};

/// The file's first page has a word that is 1 while the region is registered, and then its layout.
const IS_REGISTERED: usize = 0;

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) domain: u32,
    pub(crate) access: u32,
    /// The address by which requests name the first byte.
    pub(crate) base: u64,
    pub(crate) length: usize,
}

impl Bounds {
    /// Where these bytes start in the region, if they are all inside it.
    pub(crate) fn offset(&self, address: u64, length: usize) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(self.base)?).ok()?;
        (offset.checked_add(length)? <= self.length).then_some(offset)
    }
}

#[derive(Debug)]
pub(crate) struct Window {
    file: Shared,
    bounds: Bounds,
    /// Where the region's first byte is in the file.
    data: usize,
    /// Offsets in the region.
    direct: Range<usize>,
}

impl Window {
    /// Shares the memory at `start`.
    ///
    /// # Safety
    ///
    /// The memory must be writable, stay mapped until [`Self::withdraw`], and not be written during this call.
    pub(crate) unsafe fn share(key: u32, start: *mut u8, bounds: Bounds) -> Result<Self> {
        let page = page_size();
        let first = start.addr().next_multiple_of(page) - start.addr();
        let whole = bounds.length.saturating_sub(first) / page * page;
        // SAFETY: Those pages are inside the region.
        let is_direct = whole > 0 && unsafe { is_private(start.add(first), whole) };
        let direct = if is_direct {
            first..first + whole
        } else {
            0..0
        };
        let data = page + start.addr() % page;
        let marks = (bounds.length - direct.len()).div_ceil(64);
        let words = (data + bounds.length).div_ceil(8) + marks;
        let (file, fd) = Shared::create("memory", key, words * 8)?;
        let window = Self {
            file,
            bounds,
            data,
            direct,
        };
        if is_direct {
            // SAFETY: The caller's promise.
            unsafe { window.take_over(start, &fd) }?;
        }
        let Bounds {
            domain,
            access,
            base,
            length,
        } = bounds;
        let sizes = [length, data, window.direct.start, window.direct.end].map(|size| size as u64);
        let layout = [domain.into(), access.into(), base]
            .into_iter()
            .chain(sizes);
        for (index, value) in (1..).zip(layout) {
            window.file.word(index).store(value, Relaxed);
        }
        window.file.word(IS_REGISTERED).store(1, Release);
        Ok(window)
    }

    /// # Safety
    ///
    /// As for [`Self::share`].
    unsafe fn take_over(&self, start: *mut u8, fd: &OwnedFd) -> Result<()> {
        let (offset, length) = (self.data + self.direct.start, self.direct.len());
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: The pages hold nothing but the region, and are replaced by an exact copy. A child would
        // share them, so it does not get them, as after `ibv_fork_init`.
        unsafe {
            let pages = start.add(self.direct.start);
            ptr::copy_nonoverlapping(pages, self.file.bytes(offset, length), length);
            mm::mmap(pages.cast(), length, READ_WRITE, flags, fd, offset as u64)?;
            mm::madvise(pages.cast(), length, Advice::LinuxDontFork)
        }
    }

    /// Makes the memory private again, so that not even a write under way can reach it.
    ///
    /// # Safety
    ///
    /// `start` must be what was shared, and the memory must not be written during this call.
    pub(crate) unsafe fn withdraw(&self, start: *mut u8) -> Result<()> {
        self.file.word(IS_REGISTERED).store(0, Release);
        let length = self.direct.len();
        if length == 0 {
            return Ok(());
        }
        let source = self.file.bytes(self.data + self.direct.start, length);
        let flags = MapFlags::PRIVATE | MapFlags::POPULATE;
        // SAFETY: The pages hold nothing but the region, and are replaced by an exact copy.
        unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), length, READ_WRITE, flags)?;
            ptr::copy_nonoverlapping(source, copy.cast(), length);
            let pages = start.add(self.direct.start).cast();
            mm::mremap_fixed(copy, length, length, MremapFlags::MAYMOVE, pages).map(drop)
        }
    }

    /// Opens a peer's region.
    pub(crate) fn open(port: Port, key: u32) -> Result<Self> {
        let file = Shared::open(port, "memory", key)?;
        let [domain, access, base, length, data, start, end] =
            std::array::from_fn(|index| file.word(1 + index).load(Acquire));
        let bounds = Bounds {
            domain: domain as u32,
            access: access as u32,
            base,
            length: length as usize,
        };
        let (data, direct) = (data as usize, start as usize..end as usize);
        Ok(Self {
            file,
            bounds,
            data,
            direct,
        })
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.file.word(IS_REGISTERED).load(Acquire) == 1
    }

    pub(crate) fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    /// Copies bytes in. Returns whether any were staged.
    ///
    /// # Safety
    ///
    /// `source` must be readable for `length` bytes.
    pub(crate) unsafe fn write(&self, offset: usize, source: *const u8, length: usize) -> bool {
        // SAFETY: The caller vouches for the source, and `bytes` for the target.
        unsafe { ptr::copy(source, self.file.bytes(self.data + offset, length), length) };
        let end = offset + length;
        let head = offset..end.min(self.direct.start);
        let gap = self.direct.len();
        let tail = offset.max(self.direct.end) - gap..end.saturating_sub(gap);
        let is_staged = !head.is_empty() || !tail.is_empty();
        for Range { mut start, end } in [head, tail] {
            while start < end {
                let count = (64 - start % 64).min(end - start);
                let bits = u64::MAX >> (64 - count) << (start % 64);
                self.file
                    .word(self.marks() + start / 64)
                    .fetch_or(bits, Release);
                start += count;
            }
        }
        is_staged
    }

    /// Copies staged bytes into place.
    ///
    /// # Safety
    ///
    /// `start` must be what was shared, and not yet withdrawn.
    pub(crate) unsafe fn settle(&self, start: *mut u8) {
        for index in 0..(self.bounds.length - self.direct.len()).div_ceil(64) {
            let word = self.file.word(self.marks() + index);
            let mut bits = if word.load(Relaxed) == 0 {
                0
            } else {
                word.swap(0, Acquire)
            };
            while bits != 0 {
                let mark = index * 64 + bits.trailing_zeros() as usize;
                let is_head = mark < self.direct.start;
                let offset = if is_head {
                    mark
                } else {
                    mark + self.direct.len()
                };
                // A run of marks may go on from the head's last byte to the tail's first.
                let run = (bits >> bits.trailing_zeros()).trailing_ones() as usize;
                let count = if is_head {
                    run.min(self.direct.start - mark)
                } else {
                    run
                };
                let source = self.file.bytes(self.data + offset, count);
                // SAFETY: Only bytes inside the region are marked, and the program lent it to the card.
                unsafe { ptr::copy_nonoverlapping(source, start.add(offset), count) };
                bits &= !(u64::MAX >> (64 - count) << (mark % 64));
            }
        }
    }

    /// The first of the words that have a bit for each staged byte.
    fn marks(&self) -> usize {
        (self.data + self.bounds.length).div_ceil(8)
    }
}

/// Whether these pages are private and anonymous, which is the only kind that can be wiped on a fork. Pages
/// that are already registered are not.
///
/// # Safety
///
/// A child that is forked meanwhile must not need them.
unsafe fn is_private(pages: *mut u8, length: usize) -> bool {
    // SAFETY: Neither advice changes this process's memory.
    unsafe {
        let result = mm::madvise(pages.cast(), length, Advice::LinuxWipeOnFork);
        let _ = mm::madvise(pages.cast(), length, Advice::LinuxKeepOnFork);
        result.is_ok()
    }
}
