//! Counting a Valkey's RDMA links among the processes of one host.
//!
//! A seat is a name in the abstract namespace of Unix sockets. The kernel frees it when its holder
//! dies, and it needs no folder that every user can write. "One host" is thus one network namespace.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::time::Duration;

use crate::Error;

/// It is given up when it is dropped.
#[derive(Debug)]
pub(super) struct Seat(#[expect(dead_code, reason = "it holds the name")] UnixListener);

impl Seat {
    /// One of the `budget` seats for links that stay open, if any is free.
    pub(super) fn for_link(server: SocketAddr, budget: usize) -> Result<Option<Self>, Error> {
        (0..budget)
            .find_map(|number| Self::take(server, &number.to_string()).transpose())
            .transpose()
    }

    /// The one seat for a scout, if it is free.
    pub(super) fn for_scout(server: SocketAddr) -> Result<Option<Self>, Error> {
        Self::take(server, SCOUT)
    }

    fn take(server: SocketAddr, seat: &str) -> Result<Option<Self>, Error> {
        match name(server, seat).and_then(|name| UnixListener::bind_addr(&name)) {
            Ok(listener) => Ok(Some(Self(listener))),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(Error::at("count this host's RDMA links")(error)),
        }
    }
}

/// A place among those who wait for the scout's seat.
#[derive(Debug)]
pub(super) struct Queue(UnixStream);

impl Queue {
    /// Returns `None` if the seat has just been given up.
    pub(super) fn join(server: SocketAddr) -> Option<Self> {
        UnixStream::connect_addr(&name(server, SCOUT).ok()?)
            .ok()
            .map(Self)
    }

    /// Returns whether the holder has left. It never accepts the connection, which is reset then.
    pub(super) fn wait(&mut self, timeout: Duration) -> bool {
        let read = (self.0.set_read_timeout(Some(timeout))).and_then(|()| self.0.read(&mut [0]));
        !read.is_err_and(|it| matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
    }
}

const SCOUT: &str = "scout";

pub(super) fn name(server: SocketAddr, seat: &str) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("rdmux-valkey/{server}/{seat}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seat_has_one_holder_whose_leaving_wakes_the_queue() {
        // The port is this test's own, so no other process asks for these seats.
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = port.local_addr().unwrap();
        let take = || Seat::for_link(server, 2).unwrap();
        let (first, second) = (take().unwrap(), take().unwrap());
        assert!(take().is_none());
        drop(first);
        assert!(take().is_some());
        drop(second);

        let scout = Seat::for_scout(server).unwrap();
        assert!(scout.is_some() && Seat::for_scout(server).unwrap().is_none());
        let mut queue = Queue::join(server).unwrap();
        assert!(!queue.wait(Duration::from_millis(1)));
        drop(scout);
        assert!(queue.wait(Duration::from_secs(60)));
    }
}
