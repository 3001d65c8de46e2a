//! Asking the kernel who has the other end of a connection on this host. See sock_diag(7).

use std::io::{self, ErrorKind};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const UDIAG_SHOW_PEER: u32 = 4;
const UNIX_DIAG_PEER: u16 = 2;
const TCP_LISTEN: u8 = 10;
const ANY_STATE: [u8; 4] = [0xff; 4];
const NO_COOKIE: [u8; 8] = [0xff; 8];
const NETLINK_HEADER: usize = 16;

/// The other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) inode: u64,
    pub(crate) user: u32,
}

impl Peer {
    pub(crate) fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let ours = net::getsockname(socket)?;
        if ours.address_family() == AddressFamily::UNIX {
            return Self::of_unix(socket);
        }
        let theirs = net::getpeername(socket)?.ok_or(ErrorKind::NotConnected)?;
        Self::of_tcp(ours.try_into()?, theirs.try_into()?)
    }

    fn of_tcp(ours: SocketAddr, theirs: SocketAddr) -> io::Result<Self> {
        let octets = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let family = match theirs.ip().to_canonical() {
            IpAddr::V4(_) => libc::AF_INET,
            IpAddr::V6(_) => libc::AF_INET6,
        };
        // An inet_diag_req_v2, answered by an inet_diag_msg.
        let answer = ask(&[
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
            &ANY_STATE,
            &theirs.port().to_be_bytes(),
            &ours.port().to_be_bytes(),
            &octets(theirs),
            &octets(ours),
            &[0; 4],
            &NO_COOKIE,
        ])?;
        // The kernel falls back to a listener on that port, when the peer is on another host.
        if answer[1] == TCP_LISTEN {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(Self {
            user: word(&answer, 64),
            inode: word(&answer, 68).into(),
        })
    }

    fn of_unix(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let inode = rustix::fs::fstat(socket)?.st_ino as u32;
        // A unix_diag_req, answered by a unix_diag_msg and the attribute that was asked for.
        let answer = ask(&[
            &[libc::AF_UNIX as u8, 0, 0, 0],
            &ANY_STATE,
            &inode.to_ne_bytes(),
            &UDIAG_SHOW_PEER.to_ne_bytes(),
            &NO_COOKIE,
        ])?;
        if answer[18..20] != UNIX_DIAG_PEER.to_ne_bytes() {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(Self {
            user: user_of(socket)?,
            inode: word(&answer, 20).into(),
        })
    }
}

/// The user who has the other end of a connection on this host. Once that end is closed, the kernel may say root.
pub fn peer_user(socket: BorrowedFd<'_>) -> Option<u32> {
    let peer = Peer::of(socket).ok()?;
    (peer.inode != 0 || peer.user != 0).then_some(peer.user)
}

/// The user at the other end of a Unix socket.
pub(crate) fn user_of(socket: BorrowedFd<'_>) -> io::Result<u32> {
    // rustix's form of this call cannot hold process id 0, which a peer in another container has.
    // SAFETY: The structure is all integers, and the kernel writes at most `size` bytes.
    unsafe {
        let mut peer: libc::ucred = mem::zeroed();
        let (place, mut size) = (
            (&raw mut peer).cast(),
            size_of_val(&peer) as libc::socklen_t,
        );
        match libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            place,
            &mut size,
        ) {
            0 => Ok(peer.uid),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Returns the start of the answer's body.
fn ask(body: &[&[u8]]) -> io::Result<[u8; 72]> {
    let body = body.concat();
    let request = [
        &((NETLINK_HEADER + body.len()) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &body,
    ];
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    // The kernel has answered by the time that the send returns.
    let mut answer = [0; NETLINK_HEADER + 72];
    net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    match answer.last_chunk() {
        Some(body) if answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() => Ok(*body),
        _ => Err(io::Error::from_raw_os_error(
            word(&answer, NETLINK_HEADER).cast_signed().wrapping_neg(),
        )),
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    bytes[at..]
        .first_chunk()
        .map_or(0, |it| u32::from_ne_bytes(*it))
}
