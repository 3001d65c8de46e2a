//! Proving that one holds an end of a connection, without giving it away.
//!
//! A *witness* is an epoll in which that end is registered. Only a holder of a descriptor can register it or change the
//! registration, and the kernel shows both to whoever is passed the epoll. Unlike the descriptor itself, a witness lets
//! its receiver neither use the connection nor keep it open, so it can be sent to a process that is not yet trusted.
//!
//! The registration's data names the *call*: the inode of the library's end of the control connection. So a witness
//! that is relayed on another call proves nothing.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs;
use rustix::io::Errno;

use crate::text;

pub(crate) fn make(socket: BorrowedFd<'_>, call: u64) -> io::Result<OwnedFd> {
    let witness = epoll::create(CreateFlags::CLOEXEC)?;
    let data = EventData::new_u64(call);
    epoll::add(&witness, socket, data, EventFlags::empty())?;
    Ok(witness)
}

/// The inode of the socket that the witness's maker holds. `control` is the socket that it came by.
pub(crate) fn read(witness: BorrowedFd<'_>, control: BorrowedFd<'_>, call: u64) -> Option<u64> {
    // Only an epoll gives this answer. Another kind of file could have text of its maker's choice in its fdinfo.
    (epoll::delete(witness, control) == Err(Errno::NOENT)).then_some(())?;
    let path = format!("/proc/thread-self/fdinfo/{}", witness.as_raw_fd());
    let info = text::read(&path).ok()?;
    // As in "tfd: 5 events: 18 data: 2f1a pos:0 ino:2f19 sdev:9".
    let line = info.lines().find(|it| it.starts_with("tfd:"))?;
    let field = |name| {
        let digits = line.split_once(name)?.1.split_whitespace().next()?;
        u64::from_str_radix(digits, 16).ok()
    };
    // A file on another device could have any inode.
    let sockets = fs::fstat(control).ok()?.st_dev;
    let device = u64::from(fs::major(sockets) << 20 | fs::minor(sockets));
    (field("data:")? == call && field("sdev:")? == device).then_some(field("ino:")?)
}
