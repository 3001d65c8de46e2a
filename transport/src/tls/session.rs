//! Moving bytes between a rustls connection and its carrier.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::panic::AssertUnwindSafe;
use std::time::{Duration, SystemTime};

use rustls::Connection;

use super::explain::Peer;
use super::verifier::expires_at;
use crate::Error;
use crate::reactor::{Carrier, Session};

/// How much is read from the carrier at once. rustls itself would ask for 4 KiB at a time.
const READ_SIZE: usize = 64 << 10;

/// The first byte of an alert's record, and of a handshake's.
const OPENING_RECORDS: [u8; 2] = [21, 22];

/// What a Redis client that connects without TLS is told, in the clear.
const PLAIN_REPLY: &[u8] =
    b"-ERR this port speaks TLS. Connect with TLS, as with redis-cli --tls or a rediss:// URL. If you came through an rdmux proxy, it is its --upstream that lacks TLS\r\n";

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

#[derive(Debug)]
pub(super) struct Rustls {
    /// No code of the stream's owner runs inside rustls, so the owner's panics cannot leave the
    /// connection half changed.
    connection: AssertUnwindSafe<Connection>,
    peer: Peer,
    /// Records that were read and that the reader had no room for, from `start` on. At most [`READ_SIZE`].
    unread: (Vec<u8>, usize),
    has_received: bool,
    /// How the input ended. The reader learns of it after the bytes that came before.
    end: Option<Result<(), Failure>>,
}

#[derive(Clone, Debug)]
enum Failure {
    Transport(Error),
    Os(ErrorKind, Option<i32>),
}

impl Rustls {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            peer: match connection {
                Connection::Client(_) => Peer::Server,
                Connection::Server(_) => Peer::Client,
            },
            connection: AssertUnwindSafe(connection),
            unread: Default::default(),
            has_received: false,
            end: None,
        }
    }

    /// Reads from the carrier once, unless records are left from the last time, and decrypts into `buffer`.
    /// Returns `None` if the carrier has nothing for now.
    fn receive(&mut self, carrier: &mut Carrier<'_>, buffer: &mut [u8]) -> Option<usize> {
        if !self.unread.0.is_empty() {
            let (records, start) = std::mem::take(&mut self.unread);
            let mut rest = &records[start..];
            let count = self.decrypt(&mut rest, buffer);
            if !rest.is_empty() {
                let start = records.len() - rest.len();
                self.unread = (records, start);
            }
            return Some(count);
        }
        SCRATCH.with_borrow_mut(|scratch| {
            match carrier.read(scratch) {
                // Most Redis clients close without ending the session. RESP shows for itself if it was cut short.
                Ok(0) => self.end = Some(Ok(())),
                Ok(_)
                    if !std::mem::replace(&mut self.has_received, true)
                        && !OPENING_RECORDS.contains(&scratch[0]) =>
                {
                    if self.peer == Peer::Client {
                        // The carrier is new, so it has room, unless the client has left.
                        let _ = carrier.write(PLAIN_REPLY);
                    }
                    self.end = Some(Err(Failure::Transport(self.peer.speaks_no_tls())));
                }
                Ok(length) => {
                    let mut rest = &scratch[..length];
                    let count = self.decrypt(&mut rest, buffer);
                    self.unread = (rest.to_vec(), 0);
                    return Some(count);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) => self.end = Some(Err(error.into())),
            }
            Some(0)
        })
    }

    /// Decrypts `records` until they or the room in `buffer` run out. A handshake's records need no
    /// room.
    fn decrypt(&mut self, records: &mut &[u8], buffer: &mut [u8]) -> usize {
        let mut count = 0;
        while !records.is_empty()
            && self.end.is_none()
            && (count < buffer.len() || self.connection.is_handshaking())
        {
            let taken = self.connection.read_tls(records);
            let taken = taken.map_err(|error| rustls::Error::General(error.to_string()));
            match taken.and_then(|_| self.connection.process_new_packets()) {
                Ok(state) if state.peer_has_closed() => self.end = Some(Ok(())),
                Ok(_) => {}
                Err(error) => self.end = Some(Err(Failure::Transport(self.peer.explain(&error)))),
            }
            count += self.take_plaintext(&mut buffer[count..]);
        }
        count
    }

    fn take_plaintext(&mut self, buffer: &mut [u8]) -> usize {
        self.connection.reader().read(buffer).unwrap_or(0)
    }
}

impl Session for Rustls {
    fn handshake(&mut self, carrier: &mut Carrier<'_>) -> Result<bool, Error> {
        while self.connection.is_handshaking()
            && self.end.is_none()
            && self.receive(carrier, &mut []).is_some()
        {}
        let sent = self.send(carrier);
        match &self.end {
            Some(Err(Failure::Transport(error))) if self.connection.is_handshaking() => {
                Err(error.clone())
            }
            _ if !self.connection.is_handshaking() => Ok(true),
            None if !sent.is_err_and(|error| error.kind() != ErrorKind::WouldBlock) => Ok(false),
            _ => Err(self.peer.hung_up()),
        }
    }

    fn timeout_error(&self, timeout: Duration) -> Error {
        self.peer.timed_out(timeout)
    }

    fn read(&mut self, carrier: &mut Carrier<'_>, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.take_plaintext(buffer);
        while count < buffer.len()
            && self.end.is_none()
            && let Some(more) = self.receive(carrier, &mut buffer[count..])
        {
            count += more;
        }
        // What was read may call for an answer, such as an alert. An error is ignored here, since
        // the next write will meet it.
        let _ = self.send(carrier);
        match &self.end {
            _ if count > 0 || buffer.is_empty() => Ok(count),
            None => Err(ErrorKind::WouldBlock.into()),
            Some(end) => end.clone().map(|()| 0).map_err(Into::into),
        }
    }

    fn write(&mut self, carrier: &mut Carrier<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if let Some(Err(failure)) = &self.end {
            return Err(failure.clone().into());
        }
        let (mut count, mut slices, mut offset) = (0, slices, 0);
        loop {
            match self.send(carrier) {
                Ok(()) => {}
                Err(error) if count > 0 && error.kind() == ErrorKind::WouldBlock => {
                    return Ok(count);
                }
                Err(error) => return Err(error),
            }
            while let [first, rest @ ..] = slices
                && offset >= first.len()
            {
                (offset, slices) = (offset - first.len(), rest);
            }
            // Whole slices go together, so that small ones share a record.
            let taken = match slices {
                [] => return Ok(count),
                _ if offset == 0 => self.connection.writer().write_vectored(slices)?,
                [first, ..] => self.connection.writer().write(&first[offset..])?,
            };
            if taken == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            (count, offset) = (count + taken, offset + taken);
        }
    }

    fn send(&mut self, carrier: &mut Carrier<'_>) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(carrier)?;
        }
        Ok(())
    }

    fn end(&mut self) {
        self.connection.send_close_notify();
    }

    fn peer_expires_at(&self) -> Option<SystemTime> {
        expires_at(self.connection.peer_certificates()?)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.downcast().map_or_else(
            |error| Self::Os(error.kind(), error.raw_os_error()),
            Self::Transport,
        )
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Transport(error) => error.into(),
            Failure::Os(kind, code) => code.map_or(kind.into(), Self::from_raw_os_error),
        }
    }
}
