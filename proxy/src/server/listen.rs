//! One address that the process listens on, with its control socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use anyhow::Result;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rdmux_transport::{Address, Error, Listener};

use crate::control::{self, Predecessor};
use crate::permit::Permits;
use crate::settings::Settings;

/// The one token of all the main thread's sockets. There are few, so each is checked at any event.
pub(super) const TOKEN: Token = Token(0);

#[derive(Debug)]
pub(super) struct ListenSocket {
    pub(super) address: Address,
    /// `None` while an RDMA listener's device is gone, or a predecessor still has its port.
    pub(super) listener: Option<Listener>,
    pub(super) control: Option<UnixListener>,
    pub(super) predecessor: Option<Predecessor>,
    /// Counts the new processes that hold copies of its sockets for a take-over. While there is one, closing must leave
    /// the socket file in place.
    pub(super) loans: Permits,
    /// What was logged last.
    pub(super) last_error: Option<String>,
}

impl ListenSocket {
    pub(super) fn open(
        address: &Address,
        settings: &Settings,
        registry: &Registry,
    ) -> Result<Self> {
        let found = settings.take_over.then(|| Predecessor::find(address));
        let (address, listener, control, predecessor) = match found.transpose()?.flatten() {
            Some((predecessor, address, sockets)) => {
                let mut sockets = sockets.into_iter();
                let control = sockets.next().map(UnixListener::from);
                let listener = sockets.next().map(|fd| Listener::inherit(&address, fd));
                (address, listener, control, Some(predecessor))
            }
            None => {
                let listener = Listener::bind(address, settings.socket_mode)?;
                let address = listener.address().clone();
                let control = control::bind(&address).inspect_err(|error| {
                    tracing::warn!(
                        "`rdmux status` and --take-over will not find {address}: {error}"
                    );
                });
                (address, Some(listener), control.ok(), None)
            }
        };
        let socket = Self {
            address,
            listener,
            control,
            predecessor,
            loans: Permits::default(),
            last_error: None,
        };
        socket
            .descriptors()
            .try_for_each(|fd| watch(fd, registry))?;
        Ok(socket)
    }

    pub(super) fn dismiss_predecessor(&mut self, settings: &Settings) {
        let Some(predecessor) = self.predecessor.take() else {
            return;
        };
        predecessor.dismiss();
        if let Address::Unix(path) | Address::Shm(path) = self.address.carrier()
            && let Err(error) =
                fs::set_permissions(path, Permissions::from_mode(settings.socket_mode))
        {
            self.log_once(&format!("cannot set --socket-mode: {error}"));
        }
    }

    /// Binds again if it has to. Returns whether it is listening.
    pub(super) fn reopen(&mut self, settings: &Settings, registry: &Registry) -> bool {
        if self.listener.is_none() {
            match Listener::bind(&self.address, settings.socket_mode) {
                Ok(listener) if watch(listener.as_fd(), registry).is_ok() => {
                    tracing::info!("{} is bound again", self.address);
                    (self.listener, self.last_error) = (Some(listener), None);
                }
                Ok(_) => {}
                Err(error) => self.log_once(&error),
            }
        }
        self.listener.is_some()
    }

    pub(super) fn handle_accept_failure(&mut self, error: &Error) {
        self.log_once(error);
        if let Error::NoDevice(_) = error {
            self.listener = None;
        }
    }

    pub(super) fn log_once(&mut self, error: &impl ToString) {
        let message = error.to_string();
        if self.last_error.as_ref() != Some(&message) {
            tracing::error!("{}: {message}", self.address);
            self.last_error = Some(message);
        }
    }

    /// Copies of what a successor needs, in the order that it expects them.
    pub(super) fn sockets(&self) -> io::Result<Vec<OwnedFd>> {
        let control = self.control.as_ref().map(AsFd::as_fd);
        let listener = self.listener.as_ref().and_then(Listener::socket);
        (control
            .into_iter()
            .chain(listener)
            .map(|fd| fd.try_clone_to_owned()))
        .collect()
    }

    /// Deregisters before closing, since epoll keeps reporting a closed descriptor while another process has a copy.
    pub(super) fn close(self, registry: &Registry) {
        for fd in self.descriptors() {
            let _ = registry.deregister(&mut SourceFd(&fd.as_raw_fd()));
        }
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listener = self.listener.iter().map(AsFd::as_fd);
        listener.chain(self.control.iter().map(AsFd::as_fd))
    }
}

impl Drop for ListenSocket {
    fn drop(&mut self) {
        let is_shared = self.predecessor.is_some() || self.loans.taken() > 0;
        if let Some(listener) = self.listener.take().filter(|_| is_shared) {
            listener.close_keeping_file();
        }
    }
}

fn watch(fd: BorrowedFd<'_>, registry: &Registry) -> io::Result<()> {
    registry.register(&mut SourceFd(&fd.as_raw_fd()), TOKEN, Interest::READABLE)
}
