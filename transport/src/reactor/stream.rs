//! Reading and writing.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use rdmux_channel::span::{self, Source, Target};

use super::encryption::Layer;
use super::{Io, Reactor, State, StreamId};
use crate::splice::{Passed, Pipe};
use crate::valkey::Guard;

/// How much [`Stream::pass_to`] reads into its buffer while the sink is full.
const FALLBACK: usize = 16 << 10;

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

    /// Reads, but first offers `sink` up to `limit` bytes, without copying them to `buffer`. Between sockets they are
    /// spliced, and otherwise copied once, straight to or from a ring. Whatever else is read lands in `buffer`.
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
        match self.pass(sink, &mut buffer[..limit])? {
            Some(passed) => Ok(passed),
            // Little is read for a full sink. Its owner will now wait for room, and the rest can
            // then be passed without a copy.
            None => {
                let sink = self.reactor.slots.get(sink);
                let size = if sink.is_some_and(|slot| slot.io.is_full()) {
                    buffer.len().min(FALLBACK)
                } else {
                    buffer.len()
                };
                self.read(&mut buffer[..size])
                    .map(|kept| Passed { sent: 0, kept })
            }
        }
    }

    /// Moves bytes straight to `sink`. Returns `None`, and has taken nothing, if the caller must do
    /// an ordinary read instead.
    fn pass(&mut self, sink: StreamId, buffer: &mut [u8]) -> io::Result<Option<Passed>> {
        let (Reactor { slots, pipe, .. }, limit) = (&mut *self.reactor, buffer.len());
        let Some([from, to]) = slots.get_pair_mut([self.id, sink]) else {
            return Ok(None);
        };
        if from.tls.is_some()
            || to.tls.is_some()
            || to.guard().is_some()
            || !matches!((&from.state, &to.state), (State::Open, State::Open))
        {
            return Ok(None);
        }
        let sent = match (&mut from.io, &mut to.io) {
            (Io::Socket(source), Io::Socket(socket)) => {
                let Some(taken) = source
                    .is_readable()
                    .then(|| pipe.take().or_else(Pipe::open))
                    .flatten()
                else {
                    return Ok(None);
                };
                // After an error the pipe is dropped, since it may hold bytes, which must never
                // reach the next sink.
                let passed = taken.pass(source, socket, buffer)?;
                *pipe = Some(taken);
                return Ok(passed);
            }
            // The sink's error is ignored here, since its owner's next write will meet it.
            (Io::Link(_, link), to) if !link.unread().is_empty() => {
                let sent = to.write(&[link.unread().take(limit)]).unwrap_or(0);
                link.ring.consume(sent);
                Ok(sent)
            }
            (from, Io::Link(_, link)) if !link.room().take(limit).is_empty() => from
                .read(link.room().take(limit))
                .inspect(|&sent| link.ring.commit(sent)),
            (from, Io::Upgraded(listed)) => listed
                .stream
                .fill(|room| from.read(room.take(limit)))
                .unwrap_or(Ok(0)),
            _ => Ok(0),
        };
        self.reactor.note_use(self.id);
        self.reactor.note_use(sink);
        sent.map(|sent| (sent > 0).then_some(Passed { sent, kept: 0 }))
    }

    #[inline]
    fn transfer(
        &mut self,
        job: impl FnOnce(&mut Io, Option<&mut Layer>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let (io, layer) = self.io()?;
        let is_encrypted = layer.is_some();
        let result = job(io, layer);
        // A link that has moved nothing has nothing new to post. TLS may have moved part of a record.
        if result.is_ok() || is_encrypted || matches!(io, Io::Upgraded(_)) {
            self.reactor.note_use(self.id);
        }
        result
    }

    #[inline]
    fn guard(&mut self) -> Option<&mut Guard> {
        self.reactor.slots.get_mut(self.id)?.guard()
    }

    /// The open stream that carries the bytes, and the TLS above it.
    #[inline]
    fn io(&mut self) -> io::Result<(&mut Io, Option<&mut Layer>)> {
        let slot = self
            .reactor
            .slots
            .get_mut(self.id)
            .ok_or(ErrorKind::NotConnected)?;
        match (&slot.state, &mut slot.io) {
            (State::Failed(error), _) => Err((**error).clone().into()),
            (State::Open, Io::Lost(error)) => Err((**error).clone().into()),
            (State::Open, io) => Ok((io, slot.tls.as_deref_mut())),
            (State::Connecting(_), _) => Err(ErrorKind::WouldBlock.into()),
            (State::Closing(_) | State::Parked, _) => Err(ErrorKind::NotConnected.into()),
        }
    }
}

impl Io {
    /// Whether a write might find no room.
    fn is_full(&self) -> bool {
        match self {
            Self::Socket(socket) => !socket.is_writable(),
            Self::Link(_, link) => link.room().is_empty(),
            Self::Upgraded(listed) => listed.stream.is_full(),
            _ => false,
        }
    }

    pub(super) fn read(&mut self, target: Target<'_>) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket.read(target),
            Self::Upgraded(listed) => listed.stream.read(target),
            Self::Link(_, link) => link.read(target),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    pub(super) fn write(&mut self, sources: &[Source<'_>]) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket.write(sources),
            Self::Upgraded(listed) => listed.stream.write(sources),
            Self::Link(_, link) => link.write(sources),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer(|io, layer| match layer {
            None => io.read(buffer.into()),
            Some(layer) => layer.read(io, buffer),
        })
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.guard().is_some_and(|it| !it.allows(slices)) {
            self.reactor.divert_login(self.id);
        }
        let count = self.transfer(|io, layer| match layer {
            None => io.write(span::sources(slices)),
            Some(layer) => layer.write(io, slices),
        })?;
        if let Some(guard) = self.guard() {
            guard.note_written(count);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        if let (_, Some(_)) = self.io()? {
            self.write_vectored(&[])?;
        }
        self.reactor.flush();
        let (Io::Link(_, link), _) = self.io()? else {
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
