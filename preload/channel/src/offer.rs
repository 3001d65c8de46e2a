//! Offering a segment to the rdmux that has the other end of a connection.
//!
//! The offer goes to the control socket of rdmux's listener, and never on the connection. Anyone can bind that
//! socket's name, or call it, so each side proves by a [witness](crate::witness) that it holds its end of the connection.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::peer::{Peer, user_of};
use crate::{Segment, message, witness};

/// The first byte of an offer. Then come `VERSION`, and the inode of rdmux's end of the connection.
pub const OFFER: u8 = b'u';
const VERSION: u8 = 2;

/// The answer to an offer that has been taken, which comes with a witness. Any other says why it has not.
const TAKEN: &str = "upgraded";

const UNPROVEN: &str = "the offer does not prove that its sender holds the connection";

/// The abstract name of the control socket beside the listener at this URL.
pub fn control_name(url: &str) -> String {
    // What fits in a socket's address, after the prefix.
    let start = (url.len().saturating_sub(100)..).find(|&at| url.is_char_boundary(at));
    format!("rdmux/{}", &url[start.unwrap_or(0)..])
}

/// What claims to be the rdmux at the other end of a connection.
#[derive(Debug)]
pub struct Recipient<'a> {
    socket: BorrowedFd<'a>,
    control: OwnedFd,
    inode: u64,
}

impl<'a> Recipient<'a> {
    /// Finds the rdmux at the other end of `socket`, with no waiting. An error says why the
    /// connection is not to be upgraded.
    pub fn find(socket: BorrowedFd<'a>) -> io::Result<Self> {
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
        // So another user cannot even make the program wait for an answer.
        match peer.user == user_of(control.as_fd())? {
            true => Ok(Self {
                socket,
                control,
                inode: peer.inode,
            }),
            false => Err(io::Error::other(
                "its other end belongs to a different user than the control socket does",
            )),
        }
    }

    /// Offers the segment in `file`, and waits for the answer for as long as `time_left` says. The segment may be used
    /// only if this succeeds, since it may have gone to an impostor.
    pub fn offer(self, file: BorrowedFd<'_>, time_left: impl Fn() -> Duration) -> io::Result<()> {
        let control = self.control.as_fd();
        let call = rustix::fs::fstat(control)?.st_ino;
        let offer = [&[OFFER, VERSION][..], &self.inode.to_ne_bytes()].concat();
        let ours = witness::make(self.socket, call)?;
        message::send(control, &offer, &[ours.as_fd(), file])?;
        drop(ours);
        let wait = || {
            let left = Timespec::try_from(time_left()).unwrap_or_default();
            poll(&mut [PollFd::new(&control, PollFlags::IN)], Some(&left))
        };
        while wait() == Err(Errno::INTR) {}
        let mut answer = [0; 256];
        let reason = match message::receive(control, &mut answer) {
            Ok((_, files)) if !files.is_empty() => {
                if witness::read(files[0].as_fd(), control, call) == Some(self.inode) {
                    return Ok(());
                }
                "the answer does not prove that its sender holds the other end".into()
            }
            Ok((length @ 1.., _)) => {
                let said = String::from_utf8_lossy(&answer[..length]);
                format!("refused: {}", said.replace(char::is_control, " "))
            }
            Err(Errno::AGAIN) => "rdmux has not answered in time".into(),
            _ => "that rdmux is too old, or is being replaced".into(),
        };
        Err(io::Error::other(reason))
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

/// An offer that has come. It can be shown to several threads, and is refused when it is dropped. It holds none of the
/// caller's descriptors, so nothing that is done with it can block.
#[derive(Debug)]
pub struct Offer {
    inode: u64,
    call: u64,
    /// The socket that the caller has proved to hold, and the caller's user.
    held: Peer,
    segment: Mutex<Option<Segment>>,
    verdict: mpsc::Sender<Result<OwnedFd, String>>,
}

impl Offer {
    /// Reads an offer from a caller of the control socket, gives it to `show`, and answers once it has been accepted or
    /// dropped. It is refused if the process has `limit` segments already.
    ///
    /// This needs a thread of its own, since a caller can pass a descriptor that is slow to examine or to close.
    pub fn serve(caller: OwnedFd, limit: usize, show: impl FnOnce(Self)) {
        let (mut bytes, (verdict, verdicts)) = ([0; 10], mpsc::channel());
        let (_, files) = message::receive(caller.as_fd(), &mut bytes).unwrap_or_default();
        let offer = Self::read(caller.as_fd(), bytes, &files, limit, verdict);
        message::discard(files);
        let verdict = offer.map(show).and_then(|()| {
            let absent = || Err("that rdmux does not have the connection, or is stopping".into());
            verdicts.recv().unwrap_or_else(|_| absent())
        });
        // If the caller has gone, it has ended the segment.
        let _ = match &verdict {
            Ok(ours) => message::send(caller.as_fd(), TAKEN.as_bytes(), &[ours.as_fd()]),
            Err(reason) => message::send(caller.as_fd(), reason.as_bytes(), &[]),
        };
        message::hang_up(caller);
    }

    fn read(
        caller: BorrowedFd<'_>,
        [_, version, inode @ ..]: [u8; 10],
        files: &[OwnedFd],
        limit: usize,
        verdict: mpsc::Sender<Result<OwnedFd, String>>,
    ) -> Result<Self, String> {
        if version != VERSION {
            return Err("the library and rdmux are of different releases".into());
        }
        let [theirs, file] = files else {
            return Err("rdmux has no descriptor to spare, or the offer has too few".into());
        };
        let Peer { inode: call, user } =
            Peer::of(caller).map_err(|error| format!("rdmux cannot tell who calls: {error}"))?;
        let held = witness::read(theirs.as_fd(), caller, call).ok_or(UNPROVEN)?;
        let segment =
            Segment::open(file).map_err(|error| format!("rdmux cannot map the memory: {error}"))?;
        if Segment::count() > limit {
            return Err(
                "rdmux has as many upgraded clients as --max-upgraded-clients allows".into(),
            );
        }
        Ok(Self {
            inode: u64::from_ne_bytes(inode),
            call,
            held: Peer { inode: held, user },
            segment: Mutex::new(Some(segment)),
            verdict,
        })
    }

    /// The inode of the socket that it is for.
    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// Accepts the offer for `socket`, if the caller holds that socket's other end.
    pub fn accept(&self, socket: BorrowedFd<'_>) -> Option<Segment> {
        let segment = self.segment.lock().ok()?.take()?;
        // The users are compared too, since the kernel uses an inode's number again after 2^32 others.
        let verdict = match Peer::of(socket) {
            Ok(peer) if peer == self.held => witness::make(socket, self.call)
                .map_err(|error| format!("rdmux cannot make its proof: {error}")),
            _ => Err(UNPROVEN.into()),
        };
        let is_taken = verdict.is_ok();
        (self.verdict.send(verdict).is_ok() && is_taken).then_some(segment)
    }
}
