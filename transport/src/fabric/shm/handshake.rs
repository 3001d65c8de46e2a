//! Exchanging segments. The client speaks first; each greeting carries one sealed memfd.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rdmux_protocol::ring::Role;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::channel::HEADER_SIZE;
use crate::memory::Region;
use crate::{Error, RingSize};

/// It is a whole line, so that a Redis server at the wrong path answers at once.
const GREETING: &[u8] = b"RDMUX-SHM 1\r\n";

/// For a Redis client at the wrong path.
const NOT_RESP: &[u8] =
    b"-ERR this socket is for shm:// version 1; connect through rdmux proxy\r\n";

pub(super) const FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// Makes our segment and sends it.
pub(super) fn send(socket: &OwnedFd, ring_size: RingSize) -> Result<Region, Error> {
    let size = HEADER_SIZE + ring_size.bytes() as usize;
    let create = || {
        let file = fs::memfd_create("rdmux", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok::<_, Errno>(file)
    };
    let file = create().map_err(Error::at("create shared memory"))?;
    // SAFETY: The file was just given this size, and sealed.
    let segment = unsafe { Region::shared(file.as_fd(), size) }?;
    greet(socket.as_fd(), file.as_fd())?;
    Ok(segment)
}

pub(crate) fn greet(socket: BorrowedFd<'_>, file: BorrowedFd<'_>) -> Result<(), Error> {
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    match net::sendmsg(socket, &[IoSlice::new(GREETING)], &mut ancillary, FLAGS) {
        Ok(_) => Ok(()),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(Error::Refused),
        Err(error) => Err(Error::at("send shared memory")(error)),
    }
}

/// Maps the peer's segment, if it has come, and gives the size of its ring.
pub(super) fn receive(socket: &OwnedFd, role: Role) -> Result<Option<(Region, RingSize)>, Error> {
    let file = receive_file(socket.as_fd());
    if role == Role::Server && matches!(file, Err(Error::BadSharedMemory(_))) {
        let _ = net::send(socket, NOT_RESP, FLAGS);
    }
    file?.as_ref().map(map).transpose()
}

pub(crate) fn receive_file(socket: BorrowedFd<'_>) -> Result<Option<OwnedFd>, Error> {
    let mut greeting = [0; GREETING.len()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let slices = &mut [IoSliceMut::new(&mut greeting)];
    let message = match net::recvmsg(socket, slices, &mut ancillary, flags) {
        Ok(message) if message.bytes > 0 => message,
        Err(Errno::AGAIN) => return Ok(None),
        _ => return Err(Error::Refused),
    };
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match file {
        Some(file) if greeting == GREETING => Ok(Some(file)),
        None if message.flags.contains(ReturnFlags::CTRUNC) => {
            Err(Error::at("receive shared memory")(Errno::MFILE))
        }
        _ => Err(Error::BadSharedMemory(
            "it speaks something else. Use shm:// at both ends, or unix:// at both",
        )),
    }
}

fn map(file: &OwnedFd) -> Result<(Region, RingSize), Error> {
    // Touching a page that has left the file raises SIGBUS. Seals stop truncation, and ordinary
    // pages, unlike huge ones, come back as zeroes if the peer punches them out.
    let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let is_tmpfs =
        fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC as fs::FsWord);
    if !is_sealed || !is_tmpfs {
        return Err(Error::BadSharedMemory("its memory could shrink"));
    }
    let size = fs::fstat(file).map_or(0, |status| status.st_size as u64);
    let ring_bytes = size.saturating_sub(HEADER_SIZE as u64);
    let ring_size = RingSize::new(ring_bytes)
        .filter(|ring| u64::from(ring.bytes()) == ring_bytes)
        .ok_or(Error::BadSharedMemory("its ring has an impossible size"))?;
    // SAFETY: The seal was seen before the size, so the file stays at least this long.
    let segment = unsafe { Region::shared(file.as_fd(), size as usize) }?;
    Ok((segment, ring_size))
}
