//! What processes share: mapped files, and pipes that wake their owner.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{self, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::port::{Name, Port};
use crate::threads::lock;

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapped file. Files never shrink, so the mapping outlives its owner safely.
#[derive(Debug)]
pub(crate) struct Shared {
    start: usize,
    length: usize,
    name: Mutex<Option<Name>>,
}

impl Shared {
    /// Makes a file of zeros in our folder.
    pub(crate) fn create(kind: &str, number: u32, length: usize) -> Result<(Self, OwnedFd)> {
        let name = Name::new(kind, number)?;
        let file = name.open(OFlags::CREATE | OFlags::EXCL)?;
        // A full file system is then an error here, and not a SIGBUS later.
        fs::fallocate(&file, fs::FallocateFlags::empty(), 0, length as u64)?;
        Ok((Self::map(&file, length, Some(name))?, file))
    }

    pub(crate) fn open(port: Port, kind: &str, number: u32) -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        let file = fs::open(port.path(kind, number), flags, Mode::empty())?;
        Self::map(&file, fs::fstat(&file)?.st_size as usize, None)
    }

    fn map(file: &OwnedFd, length: usize, name: Option<Name>) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: The kernel chooses an address that is not in use.
        let start = unsafe { mm::mmap(ptr::null_mut(), length, READ_WRITE, flags, file, 0) }?;
        Ok(Self {
            start: start.expose_provenance(),
            length,
            name: Mutex::new(name),
        })
    }

    /// Frees the name for another file, without waiting to be dropped.
    pub(crate) fn unlink(&self) {
        lock(&self.name).take();
    }

    pub(crate) fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: The word is aligned, inside a mapping that lives as long as `self`, and used only atomically.
        unsafe { AtomicU64::from_ptr(self.bytes(index * 8, 8).cast()) }
    }

    /// Panics unless all the bytes are inside.
    pub(crate) fn bytes(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.length);
        ptr::with_exposed_provenance_mut(self.start + offset)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.bytes(0, 0).cast(), self.length) };
    }
}

/// The reading end of a named pipe of events, each two numbers. The program waits on its descriptor.
#[derive(Debug)]
pub(crate) struct EventReader {
    pipe: OwnedFd,
    _name: Name,
}

impl EventReader {
    pub(crate) fn create(number: u32) -> Result<Self> {
        let name = Name::new("events", number)?;
        fs::mknodat(fs::CWD, name.path(), FileType::Fifo, Mode::RWXU, 0)?;
        let pipe = name.open(OFlags::empty())?;
        Ok(Self { pipe, _name: name })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.pipe.as_raw_fd()
    }

    /// Waits, unless the program has made the descriptor non-blocking.
    pub(crate) fn read(&self) -> Result<(u32, u32)> {
        let mut bytes = [0; 8];
        io::read(&self.pipe, &mut bytes)?;
        let event = u64::from_ne_bytes(bytes);
        Ok(((event >> 32) as u32, event as u32))
    }

    /// For the owner's own events. A pipe holds 8,192, so this does not wait for a program that reads them.
    pub(crate) fn write(&self, first: u32, second: u32) {
        write_event(&self.pipe, first, second);
    }
}

/// The writing end of a peer's [`EventReader`].
#[derive(Debug)]
pub(crate) struct EventWriter(OwnedFd);

impl EventWriter {
    /// Links to the same pipe share a descriptor.
    pub(crate) fn open(port: Port, number: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<PathBuf, Weak<EventWriter>>> = Mutex::new(BTreeMap::new());
        let (path, mut open) = (port.path("events", number), lock(&OPEN));
        if let Some(writer) = open.get(&path).and_then(Weak::upgrade) {
            return Ok(writer);
        }
        // Being a reader too spares us SIGPIPE when the owner has died.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let writer = Arc::new(Self(fs::open(&path, flags, Mode::empty())?));
        open.retain(|_, writer| writer.strong_count() > 0);
        open.insert(path, Arc::downgrade(&writer));
        Ok(writer)
    }

    pub(crate) fn write(&self, first: u32, second: u32) {
        write_event(&self.0, first, second);
    }
}

fn write_event(pipe: &OwnedFd, first: u32, second: u32) {
    let event = u64::from(first) << 32 | u64::from(second);
    if let Err(error) = io::write(pipe, &event.to_ne_bytes()) {
        eprintln!("software card: an event was lost: {error}");
    }
}
