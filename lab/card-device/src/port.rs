//! A process's place on the fabric: a folder with a file for each object that peers use.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::{Errno, Result};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::per_process::PerProcess;
use crate::settings::SETTINGS;

/// Names a process, as a GID names a card's port. Process ids would clash between namespaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Port(pub(crate) u64);

/// Our port, and the lock on its folder that shows us to be alive.
static OURS: PerProcess<OnceLock<(Port, File)>> = PerProcess::new();

impl Port {
    /// Joins the fabric, if this process has not yet.
    pub(crate) fn ours() -> Result<Self> {
        if let Some((port, _)) = OURS.get() {
            return Ok(*port);
        }
        sweep();
        let joined = Self::join().map_err(|error| Errno::from_io_error(&error));
        let joined = joined.map_err(|errno| errno.unwrap_or(Errno::NODEV))?;
        // A thread that loses the race drops its lock, and a sweep removes its folder.
        Ok(OURS.get_or_init(|| joined).0)
    }

    fn join() -> std::io::Result<(Self, File)> {
        let port = Self(random());
        // A sweep must not see the folder before it is locked.
        let hidden = SETTINGS.folder.join(format!(".{:x}", port.0));
        fs::create_dir(&hidden)?;
        fs::set_permissions(&hidden, Permissions::from_mode(0o777))?;
        let lock = File::open(&hidden)?;
        flock(&lock, FlockOperation::LockExclusive)?;
        fs::rename(hidden, port.folder())?;
        Ok((port, lock))
    }

    pub(crate) fn path(self, kind: &str, number: u32) -> PathBuf {
        self.folder().join(format!("{kind}-{number}"))
    }

    fn folder(self) -> PathBuf {
        SETTINGS.folder.join(format!("{:x}", self.0))
    }
}

/// The name of one of our files, which goes when this is dropped.
#[derive(Debug)]
pub(crate) struct Name(PathBuf);

impl Name {
    pub(crate) fn new(kind: &str, number: u32) -> Result<Self> {
        Ok(Self(Port::ours()?.path(kind, number)))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Opens the file, and lets the processes of other users do so.
    pub(crate) fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let mode = Mode::from_raw_mode(0o666);
        let file = rustix::fs::open(&self.0, flags | OFlags::RDWR | OFlags::CLOEXEC, mode)?;
        rustix::fs::fchmod(&file, mode)?;
        Ok(file)
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Frees the files of processes that have ended.
pub(crate) fn sweep() {
    for entry in fs::read_dir(&SETTINGS.folder)
        .into_iter()
        .flatten()
        .flatten()
    {
        if !entry.file_name().as_encoded_bytes().starts_with(b".")
            && let Ok(folder) = File::open(entry.path())
            && flock(&folder, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            // Another sweep may be at it too.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// A number, never 0, that no other object of this process has had.
pub(crate) fn fresh_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn random() -> u64 {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel has random bytes");
    u64::from_ne_bytes(bytes)
}
