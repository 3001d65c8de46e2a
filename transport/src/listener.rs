//! Taking in connections, to be handed to a [`Reactor`](crate::Reactor) on any thread.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use crate::fabric;
use crate::{Address, Error, socket};

/// The listen backlog, which is twice Redis's. Commands that a client writes while it waits in the
/// backlog run when it is accepted, however long ago it gave up. So the backlog must not be much
/// larger.
const BACKLOG: i32 = 1024;

/// A bound address. Its descriptor becomes readable when [`accept`](Self::accept) has work.
#[derive(Debug)]
pub struct Listener {
    address: Address,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Tcp(OwnedFd),
    Path {
        fd: OwnedFd,
        file: SocketFile,
    },
    #[cfg(feature = "verbs")]
    Verbs(fabric::verbs::Listener),
}

/// A connection that has not been set up yet. Dropping it turns the client away.
#[derive(Debug)]
pub struct Incoming {
    pub(crate) request: Request,
    pub(crate) is_encrypted: bool,
    peer: Peer,
}

#[derive(Debug)]
pub(crate) enum Request {
    Socket(OwnedFd),
    Ring(fabric::Request),
}

/// Who is connecting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its address, unless it came through a socket file.
    pub address: Option<SocketAddr>,
    /// Whether it came through a socket file, or by TCP from loopback.
    pub is_local: bool,
}

impl Listener {
    /// Starts listening. A host name is looked up here, blocking, and its first usable address is
    /// taken, IPv4 before IPv6. A socket file gets `file_mode`, and is removed on drop.
    pub fn bind(address: &Address, file_mode: u32) -> Result<Self, Error> {
        let (host_port, bind): (_, fn(_) -> _) = match address {
            Address::Tcp(host_port) => (host_port, Self::bind_tcp),
            Address::Urma(host_port) => (host_port, Self::bind_urma),
            Address::Rdma(host_port) => (host_port, Self::bind_verbs),
            Address::Unix(path) | Address::Shm(path) => {
                let (kind, address) = (bind_path(path, file_mode)?, address.clone());
                return Ok(Self { address, kind });
            }
            Address::Tls(carrier) => {
                let Self { address, kind } = Self::bind(carrier, file_mode)?;
                let address = Address::Tls(Box::new(address));
                return Ok(Self { address, kind });
            }
        };
        let mut candidates = host_port.resolve()?;
        candidates.sort_by_key(SocketAddr::is_ipv6);
        let mut result = bind(candidates[0]);
        for &candidate in &candidates[1..] {
            if result.as_ref().is_err_and(|e| *e != Error::AddressInUse) {
                result = bind(candidate);
            }
        }
        result
    }

    fn bind_tcp(address: SocketAddr) -> Result<Self, Error> {
        let fd = socket::open(socket::family(address))?;
        let bind = || {
            sockopt::set_socket_reuseaddr(&fd, true)?;
            if address.is_ipv6() {
                sockopt::set_ipv6_v6only(&fd, true)?;
            }
            socket::tune_listener(&fd)?;
            net::bind(&fd, &address)?;
            net::listen(&fd, BACKLOG)?;
            SocketAddr::try_from(net::getsockname(&fd)?)
        };
        Ok(Self {
            address: Address::Tcp(bind().map_err(Error::at("listen"))?.into()),
            kind: Kind::Tcp(fd),
        })
    }

    fn bind_urma(address: SocketAddr) -> Result<Self, Error> {
        crate::urma_devices()?;
        let mut listener = Self::bind_tcp(address)?;
        if let Address::Tcp(place) = &listener.address {
            listener.address = Address::Urma(place.clone());
        }
        Ok(listener)
    }

    #[cfg(feature = "verbs")]
    fn bind_verbs(address: SocketAddr) -> Result<Self, Error> {
        let (listener, bound) = fabric::verbs::Listener::bind(address)?;
        Ok(Self {
            address: Address::Rdma(bound.into()),
            kind: Kind::Verbs(listener),
        })
    }

    #[cfg(not(feature = "verbs"))]
    fn bind_verbs(_: SocketAddr) -> Result<Self, Error> {
        Err(fabric::NO_VERBS)
    }

    /// Listens on another process's [`socket`](Self::socket), which was bound to `address`.
    pub fn inherit(address: &Address, fd: OwnedFd) -> Self {
        let kind = match address.carrier() {
            Address::Unix(path) | Address::Shm(path) => {
                let file = SocketFile::new(path);
                Kind::Path { fd, file }
            }
            _ => Kind::Tcp(fd),
        };
        let address = address.clone();
        Self { address, kind }
    }

    /// The socket, which another process can [`inherit`](Self::inherit). RDMA has none.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.kind {
            Kind::Tcp(fd) | Kind::Path { fd, .. } => Some(fd.as_fd()),
            #[cfg(feature = "verbs")]
            Kind::Verbs(_) => None,
        }
    }

    /// Stops listening without unlinking the socket file, which is left to the process that has
    /// inherited the socket.
    pub fn close_keeping_file(mut self) {
        if let Kind::Path { file, .. } = &mut self.kind {
            file.identity = None;
        }
    }

    /// The address in use, with the port that was chosen for port 0.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The next connection, if one is waiting. After an error, such as having no descriptor to
    /// spare, others may still be waiting, and no new event will say so. After
    /// [`Error::NoDevice`] none will ever come: bind again.
    pub fn accept(&mut self) -> Result<Option<Incoming>, Error> {
        let is_encrypted = self.address.is_encrypted();
        let fd = match &mut self.kind {
            Kind::Tcp(fd) | Kind::Path { fd, .. } => fd,
            #[cfg(feature = "verbs")]
            Kind::Verbs(listener) => {
                return Ok(listener.accept()?.map(|request| Incoming {
                    peer: request.peer(),
                    request: Request::Ring(fabric::Request::Verbs(request)),
                    is_encrypted,
                }));
            }
        };
        let (fd, from) = loop {
            match net::acceptfrom_with(&*fd, socket::FLAGS) {
                Ok(accepted) => break accepted,
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error) => return Err(Error::at("accept a connection")(error)),
            }
        };
        let address = from.and_then(|from| SocketAddr::try_from(from).ok());
        let is_local = match self.kind {
            Kind::Path { .. } => true,
            _ => address.is_some_and(|address| address.ip().to_canonical().is_loopback()),
        };
        let request = match self.address.carrier() {
            Address::Shm(_) => Request::Ring(fabric::Request::Shm(fd)),
            Address::Urma(_) => Request::Ring(fabric::Request::Urma(fd)),
            _ => Request::Socket(fd),
        };
        let peer = Peer { address, is_local };
        Ok(Some(Incoming {
            request,
            is_encrypted,
            peer,
        }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.kind {
            Kind::Tcp(fd) | Kind::Path { fd, .. } => fd.as_fd(),
            #[cfg(feature = "verbs")]
            Kind::Verbs(listener) => listener.as_fd(),
        }
    }
}

impl Incoming {
    /// Who is connecting.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The socket that it came on. RDMA has none.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.request {
            Request::Socket(fd)
            | Request::Ring(fabric::Request::Shm(fd) | fabric::Request::Urma(fd)) => {
                Some(fd.as_fd())
            }
            #[cfg(feature = "verbs")]
            Request::Ring(fabric::Request::Verbs(_)) => None,
        }
    }
}

fn bind_path(path: &Path, mode: u32) -> Result<Kind, Error> {
    // A process that was killed leaves its socket file behind.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && matches!(socket::connect_unix(path), Err(Error::NothingListening(_))) {
        fs::remove_file(path).map_err(Error::at("remove a stale socket file"))?;
    }
    let fd = socket::open(AddressFamily::UNIX)?;
    net::SocketAddrUnix::new(path)
        .and_then(|address| net::bind(&fd, &address))
        .map_err(Error::at("create the socket file"))?;
    let file = SocketFile::new(path);
    // Nobody can connect before `listen`, so the mode is in force for the first client.
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
        .map_err(Error::at("set the socket file's mode"))?;
    net::listen(&fd, BACKLOG).map_err(Error::at("listen"))?;
    Ok(Kind::Path { fd, file })
}

/// Removes a socket file, unless another has taken its place.
#[derive(Debug)]
struct SocketFile {
    path: PathBuf,
    identity: Option<(u64, u64)>,
}

impl SocketFile {
    fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            identity: identity(path),
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.identity.is_some() && identity(&self.path) == self.identity {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    let file = fs::symlink_metadata(path).ok()?;
    Some((file.dev(), file.ino()))
}
