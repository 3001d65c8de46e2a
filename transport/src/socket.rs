//! Non-blocking TCP and Unix sockets that remember whether they are ready.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rdmux_channel::span::{self, Source, Target};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::Error;

pub(crate) const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// Towards a server, keepalives start early enough to notice a cut link within 15 s.
const SERVER_IDLE: Duration = Duration::from_secs(3);
/// Towards a client they start when Redis's do.
const CLIENT_IDLE: Duration = Duration::from_secs(300);
const SERVER_PROBES: u32 = 3;

/// How long a server's kernel may leave data unacknowledged. A busy server's still acknowledges.
const SERVER_SILENCE: Duration = Duration::from_secs(11);

const NOT_LISTENING: &str = "Start the server, or correct the address";

#[derive(Debug)]
pub(crate) struct Socket {
    fd: OwnedFd,
    /// Readiness is edge-triggered. These two flags save the system calls that would only return
    /// `EAGAIN`.
    readable: bool,
    writable: bool,
    /// The end of the stream is queued, so a short read is not the last.
    hung_up: bool,
    /// Nothing more can be read.
    ended: bool,
    /// How many bytes have been read and written, and the inode if the socket was accepted. An
    /// [upgrade](crate::upgraded) needs them.
    received: u64,
    sent: u64,
    inode: Option<u64>,
}

impl Socket {
    pub(crate) fn new(fd: OwnedFd, registry: &Registry, token: Token) -> Result<Self, Error> {
        watch(
            registry,
            fd.as_fd(),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(Self {
            fd,
            readable: false,
            writable: true,
            hung_up: false,
            ended: false,
            received: 0,
            sent: 0,
            inode: None,
        })
    }

    pub(crate) fn accepted(fd: OwnedFd, registry: &Registry, token: Token) -> Result<Self, Error> {
        let inode = rustix::fs::fstat(&fd).ok().map(|it| it.st_ino);
        Self::new(fd, registry, token).map(|socket| Self { inode, ..socket })
    }

    pub(crate) fn inode(&self) -> Option<u64> {
        self.inode
    }

    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    /// Counts bytes that a splice has moved.
    pub(crate) fn count(&mut self, received: usize, sent: usize) {
        self.received += received as u64;
        self.sent += sent as u64;
    }

    pub(crate) fn handle_event(&mut self, event: &mio::event::Event) {
        let is_over = event.is_read_closed() || event.is_error();
        self.hung_up |= is_over;
        self.readable |= event.is_readable() || is_over;
        self.writable |= event.is_writable() || event.is_write_closed() || event.is_error();
    }

    pub(crate) fn is_connected(&self) -> Result<bool, Error> {
        is_connected(self.fd.as_fd())
    }

    pub(crate) fn read(&mut self, target: Target<'_>) -> io::Result<usize> {
        if !self.readable {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let (wanted, result) = (target.len(), target.receive(self.fd.as_fd()));
        self.count(result.unwrap_or(0), 0);
        match result {
            Ok(0) => self.ended = wanted > 0,
            Ok(count) => self.readable = count == wanted || self.hung_up,
            Err(Errno::AGAIN) => self.readable = false,
            Err(_) => self.ended = true,
        }
        Ok(result?)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.readable
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// Records that an error has ended the input, and returns that error.
    pub(crate) fn fail(&mut self, error: Errno) -> io::Error {
        self.ended = true;
        error.into()
    }

    pub(crate) fn write(&mut self, sources: &[Source<'_>]) -> io::Result<usize> {
        if !self.writable {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let result = span::send(self.fd.as_fd(), sources);
        self.count(0, result.unwrap_or(0));
        self.writable = result != Err(Errno::AGAIN);
        Ok(result?)
    }

    pub(crate) fn shutdown(&self) {
        // It fails only on a connection that has already ended.
        let _ = net::shutdown(&self.fd, net::Shutdown::Write);
    }

    /// Throws away some input, and returns whether the input has ended. Closing a socket that has
    /// unread input resets it, which can destroy what we last wrote.
    pub(crate) fn discard_input(&mut self) -> bool {
        let mut buffer = [0; 16 << 10];
        for _ in 0..256 {
            if self.ended || self.read((&mut buffer[..]).into()).is_err() {
                break;
            }
        }
        self.ended
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.hung_up
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(&self.fd).ok()?.try_into().ok()
    }

    /// Whether the peer's kernel has all that was written.
    pub(crate) fn has_delivered(&self) -> bool {
        let mut unsent: libc::c_int = 0;
        // SAFETY: The kernel writes one integer, and none if it fails.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut unsent) };
        // A write to a Unix socket goes straight to the peer's queue, and counts until it is read.
        unsent == 0 || sockopt::socket_domain(&self.fd) == Ok(AddressFamily::UNIX)
    }

    /// Whether TCP has been retransmitting into silence. Keepalives do not run meanwhile, and
    /// `TCP_USER_TIMEOUT` would also end the connection to a server that is only slow to read.
    pub(crate) fn is_cut_off(&self) -> bool {
        // SAFETY: `tcp_info` is all integers, so zeroes are valid.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut size = size_of_val(&info) as libc::socklen_t;
        // SAFETY: The kernel writes at most `size` bytes, and none if it fails.
        unsafe {
            let (fd, info) = (self.fd.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info, &mut size)
        };
        let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
        info.tcpi_retransmits > 1 && silence >= SERVER_SILENCE
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether a connection that was under way has been made.
pub(crate) fn is_connected(fd: BorrowedFd<'_>) -> Result<bool, Error> {
    sockopt::socket_error(fd)
        .and_then(|pending| pending)
        .map_err(connect_error)?;
    Ok(net::getpeername(fd).is_ok())
}

/// Starts a TCP connection.
pub(crate) fn connect_tcp(address: SocketAddr) -> Result<OwnedFd, Error> {
    let fd = open(family(address))?;
    tune_tcp(&fd, SERVER_IDLE)
        .and_then(|()| sockopt::set_tcp_keepintvl(&fd, SERVER_IDLE))
        .and_then(|()| sockopt::set_tcp_keepcnt(&fd, SERVER_PROBES))
        .map_err(Error::at("set TCP options"))?;
    match net::connect(&fd, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(fd),
        Err(error) => Err(connect_error(error)),
    }
}

/// Connects at once, or fails with `EAGAIN` while the listener's backlog is full.
pub(crate) fn connect_unix(path: &Path) -> Result<OwnedFd, Error> {
    let fd = open(AddressFamily::UNIX)?;
    net::SocketAddrUnix::new(path)
        .and_then(|address| net::connect(&fd, &address))
        .map_err(connect_error)?;
    Ok(fd)
}

/// Sets the options that connections accepted from this listener inherit.
pub(crate) fn tune_listener(fd: &OwnedFd) -> rustix::io::Result<()> {
    tune_tcp(fd, CLIENT_IDLE)
}

fn tune_tcp(fd: &OwnedFd, idle: Duration) -> rustix::io::Result<()> {
    sockopt::set_tcp_nodelay(fd, true)?;
    sockopt::set_socket_keepalive(fd, true)?;
    sockopt::set_tcp_keepidle(fd, idle)
}

fn connect_error(error: Errno) -> Error {
    match error {
        Errno::CONNREFUSED | Errno::NOENT => Error::NothingListening(NOT_LISTENING),
        _ => Error::at("connect")(error),
    }
}

pub(crate) fn open(family: AddressFamily) -> Result<OwnedFd, Error> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None).map_err(Error::at("open a socket"))
}

pub(crate) fn family(address: SocketAddr) -> AddressFamily {
    match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    }
}

/// Whether the peer has really closed, when an event says so. The event may be for an earlier
/// descriptor with the same token, which a forked child was still holding.
pub(crate) fn has_hung_up(fd: BorrowedFd<'_>) -> bool {
    let mut fds = [PollFd::new(&fd, PollFlags::RDHUP)];
    rustix::event::poll(&mut fds, Some(&Default::default())) != Ok(0)
}

/// Adds a descriptor to the loop. Closing it takes it out again.
pub(crate) fn watch(
    registry: &Registry,
    fd: BorrowedFd<'_>,
    token: Token,
    interest: Interest,
) -> Result<(), Error> {
    registry
        .register(&mut SourceFd(&fd.as_raw_fd()), token, interest)
        .map_err(Error::at("watch a descriptor"))
}
