use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rdmux_protocol::Violation;
use rustix::process::{Resource, getrlimit};

use crate::{RingSize, Shortage};

/// Why a stream or a listener failed. Each message is one line, with the cause and then the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This host has no RDMA device that the process can open.
    #[error(
        "no usable RDMA device: {0}. Check that `ibv_devices` lists one, that ibverbs-providers \
         is installed, and that /dev/infiniband/rdma_cm can be opened (`modprobe rdma_ucm`). \
         With no card, use shm:// on one host, or Soft-RoCE: \
         `rdma link add rxe0 type rxe netdev IFACE`"
    )]
    NoDevice(String),

    /// rdma-core's libraries are missing, or too old. The text is the loader's.
    #[error(
        "rdma:// needs rdma-core 28 or later, which cannot be loaded: {0}. Install it with \
         `apt-get install librdmacm1 ibverbs-providers` or `dnf install librdmacm libibverbs`"
    )]
    NoVerbsLibrary(String),

    /// This host has no liburma, one that is too old, or no device for it. The text says which.
    #[error("URMA cannot be used: {0}")]
    NoUrma(String),

    /// A local address belongs to no RDMA interface.
    #[error(
        "{0} is not the address of an RDMA interface of this host. Use the address of an \
         interface that `rdma link` lists"
    )]
    NotRdmaAddress(IpAddr),

    /// No RDMA interface reaches a remote address.
    #[error(
        "no RDMA interface reaches {0}. Use the server's address on the RDMA network, and check \
         that `ip route get {0}` names an interface that `rdma link` lists"
    )]
    NoRdmaRoute(IpAddr),

    /// A host name could not be looked up.
    #[error("cannot resolve {host}: {reason}. Check the name, or use an IP address")]
    Unresolved {
        /// The name.
        host: String,
        /// What the resolver said.
        reason: String,
    },

    /// Nothing listens at the address. The text says what should.
    #[error("nothing is listening there. {0}")]
    NothingListening(&'static str),

    /// The connection was not ready in time.
    #[error(
        "no answer within {0:?}. Check that the server is up, is not stalled, and listens on \
         this address with this transport"
    )]
    TimedOut(Duration),

    /// The server closed the connection as it opened, and gave no reason.
    #[error(
        "the server closed the connection as it opened. It may be at its client limit \
         (maxclients), in protected mode or out of locked memory (`ulimit -l`), or be a gateway whose \
         server is down; see its log"
    )]
    Refused,

    /// Registering a link's memory would pass the locked-memory limit.
    #[error(
        "locked memory is exhausted: a link needs {} KiB more, and the limit is {} KiB. Raise it \
         (`ulimit -l`, or LimitMEMLOCK= under systemd), or use smaller rings",
        .needed / 1024, .limit / 1024
    )]
    LockedMemory {
        /// The bytes that the link would have locked.
        needed: u64,
        /// The limit in bytes.
        limit: u64,
    },

    /// Valkey has no room for another RDMA link, and no TCP address is known to be the same server's.
    #[error(
        "{0}. Or let links go by TCP: have Valkey listen on TCP at the same address, with a login that \
         may run CLIENT LIST, or name its TCP address with --side-upstream"
    )]
    NoRoom(Shortage),

    /// Valkey has refused the login that its RDMA links are counted with, or demands one. The text is its own.
    #[error("{0}")]
    Login(String),

    /// A stream that had overflowed to this address was given a login, before a scout had shown the address to be Valkey's.
    #[error(
        "a login was not sent to {0}, which is not yet shown to be Valkey's TCP port. Connect again"
    )]
    Unproven(String),

    /// Something else listens at the address.
    #[error("the address is in use. Stop what holds it, or choose another")]
    AddressInUse,

    /// The peer broke the ring's protocol.
    #[error("the peer broke the protocol: {0}")]
    Violation(#[from] Violation),

    /// The peer's side of a shared-memory link is not valid.
    #[error("the peer is not a valid shm:// endpoint: {0}")]
    BadSharedMemory(&'static str),

    /// The peer's side of a URMA link is not valid.
    #[error("the peer is not a valid urma:// endpoint: {0}")]
    BadUrmaPeer(&'static str),

    /// A TLS handshake failed, the peer ended the session, or a certificate's file cannot be used.
    #[error("{0}")]
    Tls(String),

    /// An open link stopped working.
    #[error("{0}")]
    LinkLost(String),

    /// This build or this device cannot do what the address asks.
    #[error("{0}")]
    Unsupported(&'static str),

    /// A system call failed.
    #[error("cannot {step}: {}{}", io::Error::from_raw_os_error(*.code), cure(*.code))]
    Os {
        /// What was being done.
        step: &'static str,
        /// The value of `errno`.
        code: i32,
    },
}

impl Error {
    /// For `map_err`: names the step that a system call failed in.
    pub(crate) fn at<E: Into<io::Error>>(step: &'static str) -> impl Fn(E) -> Self {
        move |error| match error.into().raw_os_error() {
            Some(libc::EADDRINUSE) => Self::AddressInUse,
            code => Self::Os {
                step,
                code: code.unwrap_or(libc::EINVAL),
            },
        }
    }

    /// From an error reply.
    pub(crate) fn login(reply: &[u8]) -> Self {
        let text = String::from_utf8_lossy(reply);
        Self::Login(text.trim_start_matches('-').trim_end().into())
    }

    /// Turns a failure to set a link up into [`Self::LockedMemory`], if that limit is the likely
    /// cause. The kernel reports a passed limit only as ENOMEM, or as EPERM when the limit is zero.
    pub(crate) fn or_locked_memory(self, ring_size: RingSize) -> Self {
        match (self.code(), getrlimit(Resource::Memlock).current) {
            (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
                let needed = ring_size.locked_memory();
                Self::LockedMemory { needed, limit }
            }
            _ => self,
        }
    }

    /// The value of `errno`, if a system call failed.
    pub(crate) fn code(&self) -> Option<i32> {
        match self {
            Self::Os { code, .. } => Some(*code),
            _ => None,
        }
    }
}

fn cure(code: i32) -> &'static str {
    match code {
        libc::EMFILE | libc::ENFILE => ". Raise the limit on open files (`ulimit -n`)",
        libc::EACCES => ". Check the owner and mode of the socket or device, or the port's number",
        libc::ENOENT => ". Check that the path's folder exists",
        libc::EADDRNOTAVAIL => ". Use one of this host's addresses",
        _ => "",
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::NothingListening(_) | Error::Refused => io::ErrorKind::ConnectionRefused,
            Error::TimedOut(_) => io::ErrorKind::TimedOut,
            Error::AddressInUse => io::ErrorKind::AddrInUse,
            Error::Violation(_)
            | Error::BadSharedMemory(_)
            | Error::BadUrmaPeer(_)
            | Error::Tls(_) => io::ErrorKind::InvalidData,
            Error::LinkLost(_) => io::ErrorKind::ConnectionReset,
            Error::Unsupported(_) => io::ErrorKind::Unsupported,
            // A stream that has failed must not look like one to try again.
            Error::Os { code, .. } if !matches!(*code, libc::EAGAIN | libc::EINTR) => {
                io::Error::from_raw_os_error(*code).kind()
            }
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
