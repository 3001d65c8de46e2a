//! Reading and writing.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use super::{Io, Reactor, State, StreamId};

/// A non-blocking byte stream, borrowed from its [`Reactor`].
///
/// A write to a ring only places the bytes. They leave together at the next poll or flush, which
/// returns `WouldBlock` while some still wait for the peer to make room.
#[derive(Debug)]
pub struct Stream<'a> {
    reactor: &'a mut Reactor,
    id: StreamId,
}

impl<'a> Stream<'a> {
    pub(super) fn new(reactor: &'a mut Reactor, id: StreamId) -> Self {
        Self { reactor, id }
    }

    fn io(&mut self) -> io::Result<&mut Io> {
        let slot = self.reactor.slot(self.id).ok_or(ErrorKind::NotConnected)?;
        match (&slot.state, &mut slot.io) {
            (State::Failed(error), _) => Err((**error).clone().into()),
            (State::Open, Io::Lost(error)) => Err((**error).clone().into()),
            (State::Open, io) => Ok(io),
            (State::Connecting(_), _) => Err(ErrorKind::WouldBlock.into()),
            (State::Closing(_), _) => Err(ErrorKind::NotConnected.into()),
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.io()? {
            Io::Socket(socket) => socket.read(buffer),
            Io::Link(_, link) => {
                let count = link.read(buffer)?;
                // That may have freed a window.
                self.reactor.mark_dirty(self.id);
                Ok(count)
            }
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.io()? {
            Io::Socket(socket) => socket.write(slices),
            Io::Link(_, link) => {
                let count = link.write(slices)?;
                self.reactor.mark_dirty(self.id);
                Ok(count)
            }
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.reactor.flush();
        let Io::Link(_, link) = self.io()? else {
            return Ok(());
        };
        let counters = link.ring.counters();
        match link.end {
            _ if counters.tx_posted == counters.tx_offset => Ok(()),
            Some(_) => Err(ErrorKind::BrokenPipe.into()),
            None => {
                link.is_full = true;
                Err(ErrorKind::WouldBlock.into())
            }
        }
    }
}
