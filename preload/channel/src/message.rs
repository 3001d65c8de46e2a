//! Messages with descriptors, on a control socket whose other end is not trusted.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, sockopt,
};

/// The most descriptors that Linux passes in a message.
const MAX_FILES: usize = 253;

/// Sends at most two descriptors, with no waiting.
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut attached, flags).map(drop)
}

/// Returns how many bytes have come, and their descriptors, with no waiting.
pub(crate) fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut attached, flags)?;
    let mut files = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            files.extend(more);
        }
    }
    Ok((received.bytes, files))
}

/// Closes descriptors that a stranger has passed. The last close of a lingering socket would block.
pub(crate) fn discard(files: Vec<OwnedFd>) {
    for file in files {
        let _ = sockopt::set_socket_linger(&file, None);
    }
}

/// Closes a connection to a control socket, along with any descriptors that its caller has sent.
pub fn hang_up(caller: OwnedFd) {
    let _ = net::shutdown(&caller, Shutdown::Both);
    while let Ok((1.., files)) = receive(caller.as_fd(), &mut [0; 4096]) {
        discard(files);
    }
}
