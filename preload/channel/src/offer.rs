//! Offering a segment to the rdmux that has the other end of a connection.
//!
//! The offer goes to the control socket of rdmux's listener, and never on the connection. Any user can bind that
//! socket's name, or call it, so each side checks that the other is the user who has the other end of the connection.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Segment;
use crate::peer::{Peer, user_of};

/// The first byte of an offer. Then come `VERSION`, and the inode of rdmux's end of the connection.
pub const OFFER: u8 = b'u';
const VERSION: u8 = 1;

/// The answer to an offer that has been taken. Any other says why it has not.
const TAKEN: &str = "upgraded";

const FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// The abstract name of the control socket beside the listener at this URL.
pub fn control_name(url: &str) -> String {
    // What fits in a socket's address, after the prefix.
    let start = (url.len().saturating_sub(100)..).find(|&at| url.is_char_boundary(at));
    format!("rdmux/{}", &url[start.unwrap_or(0)..])
}

/// The rdmux at the other end of a connection.
#[derive(Debug)]
pub struct Recipient {
    control: OwnedFd,
    inode: u64,
}

impl Recipient {
    /// Finds the rdmux at the other end of `socket`, with no waiting. An error says why the
    /// connection is not to be upgraded.
    pub fn find(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut calls = listeners(socket)?.into_iter().map(|url| call(&url));
        let control = calls.find(|it| !matches!(it, Err(Errno::CONNREFUSED)));
        let control = control.ok_or_else(|| {
            io::Error::other("no rdmux on this host listens there, or the connection is encrypted")
        })??;
        let peer = Peer::of(socket).map_err(|error| {
            io::Error::other(format!(
                "the kernel does not show its other end here: {error}"
            ))
        })?;
        match peer.belongs_to(user_of(control.as_fd())?) {
            true => Ok(Self {
                control,
                inode: peer.inode,
            }),
            false => Err(io::Error::other(
                "its other end belongs to a different user than the control socket does",
            )),
        }
    }

    /// Offers the segment in `file`. rdmux takes it by becoming the reader of its requests.
    pub fn offer(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        let (files, mut space) = (
            [file],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&files));
        let message = [&[OFFER, VERSION][..], &self.inode.to_ne_bytes()].concat();
        net::sendmsg(
            &self.control,
            &[IoSlice::new(&message)],
            &mut attached,
            FLAGS,
        )?;
        Ok(())
    }

    /// Waits for the answer. An error says why the offer was not taken.
    pub fn await_answer(self, timeout: Duration) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&self.control, false)?;
        sockopt::set_socket_timeout(&self.control, Timeout::Recv, Some(timeout))?;
        let mut answer = [0; 256];
        let reason = match net::recv(&self.control, &mut answer, RecvFlags::empty()) {
            Ok((length @ 1.., _)) => String::from_utf8_lossy(&answer[..length]),
            Err(Errno::AGAIN | Errno::INTR) => "rdmux has yet to answer".into(),
            _ => "that rdmux is too old, or is being replaced".into(),
        };
        match reason == TAKEN {
            true => Ok(()),
            false => Err(io::Error::other(reason.replace(char::is_control, " "))),
        }
    }
}

/// The URLs that the listener which accepted this connection may have.
fn listeners(socket: BorrowedFd<'_>) -> io::Result<Vec<String>> {
    let peer = net::getpeername(socket)?.ok_or(ErrorKind::NotConnected)?;
    if let Ok(peer) = SocketAddrUnix::try_from(peer.clone()) {
        let path = peer.path_bytes().map(String::from_utf8_lossy);
        return Ok(path.iter().map(|path| format!("unix://{path}")).collect());
    }
    let peer = SocketAddr::try_from(peer)?;
    let ip = peer.ip().to_canonical();
    let any: IpAddr = if ip.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    Ok([ip, any]
        .map(|ip| format!("tcp://{}", SocketAddr::new(ip, peer.port())))
        .into())
}

fn call(url: &str) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let control = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(
        &control,
        &SocketAddrUnix::new_abstract_name(control_name(url).as_bytes())?,
    )?;
    Ok(control)
}

/// An offer that has come. It can be shown to several threads, and is refused when it is dropped.
#[derive(Debug)]
pub struct Offer {
    caller: OwnedFd,
    inode: u64,
    segment: Mutex<Option<Segment>>,
}

impl Offer {
    /// Reads an offer from a caller of the control socket. The offer is refused if the process has
    /// `limit` segments already.
    pub fn receive(caller: OwnedFd, limit: usize) -> Option<Self> {
        let (mut message, mut space) = (
            [0; 10],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(
            &caller,
            &mut [IoSliceMut::new(&mut message)],
            &mut attached,
            flags,
        )
        .ok()?;
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let [_, version, inode @ ..] = message;
        let segment = match file {
            _ if version != VERSION => {
                Err("the library and rdmux are of different releases".into())
            }
            None => Err("rdmux has no descriptor to spare".into()),
            Some(file) => Segment::open(&file)
                .map_err(|error| format!("rdmux cannot map the memory: {error}")),
        };
        let offer = Self {
            segment: Mutex::new(Some(
                segment
                    .inspect_err(|reason: &String| answer(&caller, reason))
                    .ok()?,
            )),
            inode: u64::from_ne_bytes(inode),
            caller,
        };
        if Segment::count() > limit {
            offer.refuse("rdmux has as many upgraded clients as --max-upgraded-clients allows");
            return None;
        }
        Some(offer)
    }

    /// The inode of the socket that it is for.
    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// Accepts the offer for `socket`, unless the caller is not the user at that socket's other
    /// end.
    pub fn accept(&self, socket: BorrowedFd<'_>) -> Option<Segment> {
        let is_owner = |user| Peer::of(socket).is_ok_and(|peer| peer.belongs_to(user));
        if !user_of(self.caller.as_fd()).is_ok_and(is_owner) {
            self.refuse("rdmux cannot tell that the connection is this user's");
        }
        let segment = self.segment.lock().ok()?.take()?;
        answer(&self.caller, TAKEN);
        Some(segment)
    }

    fn refuse(&self, reason: &str) {
        if let Some(segment) = self.segment.lock().ok().and_then(|mut it| it.take()) {
            segment.end();
            answer(&self.caller, reason);
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.refuse("that rdmux does not have the connection, or is stopping");
    }
}

/// Sends the answer to an offer. Only a verbose library waits for it, so a failure is ignored.
fn answer(caller: &OwnedFd, text: &str) {
    let _ = net::send(caller, text.as_bytes(), FLAGS);
}
