//! Reading and writing.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use super::{Io, Reactor, State, StreamId};
use crate::splice::{Passed, Pipe};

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

    /// Reads, but between sockets first offers `sink` up to `limit` bytes, without copying them.
    /// Whatever else is read lands in `buffer`.
    ///
    /// The sink may hold the last bytes back until it is next written to. The process must ignore
    /// `SIGPIPE`, as Rust programs do.
    pub fn pass_to(
        &mut self,
        sink: StreamId,
        limit: usize,
        buffer: &mut [u8],
    ) -> io::Result<Passed> {
        let limit = limit.min(buffer.len());
        match self.splice(sink, &mut buffer[..limit])? {
            Some(passed) => Ok(passed),
            None => self.read(buffer).map(|kept| Passed { sent: 0, kept }),
        }
    }

    fn splice(&mut self, sink: StreamId, buffer: &mut [u8]) -> io::Result<Option<Passed>> {
        let Reactor { slots, pipe, .. } = &mut *self.reactor;
        let Ok(ends) = slots.get_disjoint_mut([self.id.index(), sink.index()]) else {
            return Ok(None);
        };
        let is_open = ends.iter().all(|slot| matches!(slot.state, State::Open));
        match ends.map(|slot| (slot.id, &mut slot.io)) {
            [(from, Io::Socket(source)), (to, Io::Socket(socket))]
                if is_open && (from, to) == (self.id, sink) && source.is_readable() =>
            {
                let Some(taken) = pipe.take().or_else(Pipe::open) else {
                    return Ok(None);
                };
                // After an error it may hold bytes, which must never reach the next sink.
                let passed = taken.pass(source, socket, buffer)?;
                *pipe = Some(taken);
                Ok(passed)
            }
            _ => Ok(None),
        }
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
