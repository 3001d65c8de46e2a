//! The memory of one upgraded connection: a page of headers, the ring of requests, and the ring of replies.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::Ring;
use crate::ring::Header;
use crate::span::Target;

const HEADERS: usize = 4096;

static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// A mapping of that memory. A forked child inherits it.
#[derive(Debug)]
pub struct Segment(*mut u8);

// SAFETY: A mapping belongs to the process, and is reached only through atomics and spans.
unsafe impl Send for Segment {}
// SAFETY: As above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Its size in bytes. Only the pages that have been used take memory.
    const SIZE: usize = HEADERS + 2 * Ring::SIZE;

    /// Makes a segment, in which both rings' readers are away.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        // Growing the file past `ulimit -f` would kill the program, by SIGXFSZ.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|it| it < Self::SIZE as u64)
        {
            return Err(io::Error::other(
                "`ulimit -f` is too low for its shared memory",
            ));
        }
        let file = fs::memfd_create("rdmux-run", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, Self::SIZE as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file)?, file))
    }

    pub(crate) fn open(file: &OwnedFd) -> io::Result<Self> {
        // Touching a page that has left the file raises SIGBUS. The seal stops truncation, and ordinary pages,
        // unlike huge ones, come back as zeroes if they are punched out.
        let is_safe = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord
            && fs::fstat(file)?.st_size as u64 == Self::SIZE as u64;
        if !is_safe {
            return Err(io::Error::other("it has the wrong size, or could shrink"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses an address that is not in use.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                Self::SIZE,
                access,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        MAPPED.fetch_add(1, Ordering::Relaxed);
        Ok(Self(start.cast()))
    }

    /// How many this process has mapped.
    pub(crate) fn count() -> usize {
        MAPPED.load(Ordering::Relaxed)
    }

    /// The ring from the program to rdmux.
    pub fn requests(&self) -> Ring<'_> {
        self.ring(0)
    }

    /// The ring from rdmux to the program.
    pub fn replies(&self) -> Ring<'_> {
        self.ring(1)
    }

    /// Whether the program's socket lacked `TCP_NODELAY` when it made the offer.
    pub fn uses_nagle(&self) -> bool {
        self.requests().header.uses_nagle.load(Ordering::Relaxed) != 0
    }

    /// Sets [`uses_nagle`](Self::uses_nagle). The program's library calls this before it makes the
    /// offer.
    pub fn set_uses_nagle(&self, uses_nagle: bool) {
        self.requests()
            .header
            .uses_nagle
            .store(uses_nagle.into(), Ordering::Relaxed);
    }

    fn ring(&self, index: usize) -> Ring<'_> {
        // SAFETY: Both parts are inside the mapping. A header is aligned, and any bits are valid for its atomics.
        unsafe {
            Ring {
                header: &*self.0.cast::<Header>().add(index),
                bytes: Target::from_raw(self.0.add(HEADERS + index * Ring::SIZE), Ring::SIZE),
            }
        }
    }

    /// Puts zeroes that are this process's own in place of the shared memory.
    pub fn detach(&self) {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
        );
        // SAFETY: The addresses stay mapped, and any bits are valid there.
        let _ = unsafe { mm::mmap_anonymous(self.0.cast(), Self::SIZE, access, flags) };
    }

    /// Sends the connection back to its socket for good. What is in the rings is still delivered.
    pub fn end(&self) {
        for ring in [self.requests(), self.replies()] {
            ring.update(|state| !std::mem::replace(&mut state.is_ended, true));
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        MAPPED.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: Every ring borrows the segment, so none is left.
        let _ = unsafe { mm::munmap(self.0.cast(), Self::SIZE) };
    }
}
