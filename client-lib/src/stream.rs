//! The blocking byte stream.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdmux_transport::Owner;

use crate::wire::{Wire, refuse_if_forked};
use crate::{Address, Error, IntoConfig, Result, background};

/// A link as a plain stream of bytes, for other clients to build on. It starts with no login, and
/// ignores the database and protocol in its URL. A login there serves only to count Valkey's RDMA links.
///
/// ```no_run
/// use std::io::{Read, Write};
///
/// let mut stream = rdmux_client::Stream::connect("rdma://192.0.2.1")?;
/// stream.write_all(b"PING\r\n")?;
/// let mut reply = [0; 7];
/// stream.read_exact(&mut reply)?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// Writes leave together at the next read or flush. Dropping the stream closes it in the background;
/// to be sure that the server has everything, [`shutdown`](Self::shutdown) and read to the end.
#[derive(Debug)]
pub struct Stream {
    wire: Arc<Mutex<Wire>>,
    owner: Owner,
    timeout: Option<Duration>,
}

impl Stream {
    /// Opens a link. Its reads and writes time out after the configuration's `reply_timeout`.
    pub fn connect(config: impl IntoConfig) -> Result<Self> {
        let config = config.into_config()?;
        let mut wire = Wire::new(&config)?;
        while !wire.is_open()? {
            wire.wait(None)?;
        }
        let (owner, wire) = (wire.owner, Arc::new(Mutex::new(wire)));
        background::keep_alive(&wire, &config.address);
        let timeout = config.reply_timeout;
        Ok(Self {
            wire,
            owner,
            timeout,
        })
    }

    /// Sets how long a read, a write or a flush may wait before it fails with `TimedOut`.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// The address that it goes to in place of Valkey's RDMA port, if that had no room for it.
    pub fn overflow_address(&self) -> Option<Address> {
        self.lock().ok()?.overflow_address()
    }

    /// When the server's certificate expires. It is for rdmux's own use.
    #[doc(hidden)]
    pub fn peer_expires_at(&self) -> Option<std::time::SystemTime> {
        self.lock().ok()?.peer_expires_at()
    }

    /// Ends our half of the stream. Replies to what was written can still be read.
    pub fn shutdown(&mut self) -> io::Result<()> {
        self.lock()?.shutdown();
        Ok(())
    }

    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Wire>> {
        // The background thread may have held the lock at the fork.
        refuse_if_forked(self.owner)?;
        Ok(self.wire.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn retry<T>(&mut self, mut step: impl FnMut(&mut Wire) -> io::Result<T>) -> io::Result<T> {
        let mut wire = self.lock()?;
        let deadline = deadline(self.timeout);
        let mut is_in_time = true;
        loop {
            match step(&mut wire) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if is_in_time => is_in_time = wire.wait(deadline)?,
                Err(_) => return Err(Error::Timeout(self.timeout.unwrap_or_default()).into()),
                Ok(value) => return Ok(value),
            }
        }
    }
}

/// A timeout too long to add is as good as none.
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|wire| {
            let count = wire.read(buffer)?;
            // That may have freed a window, which the peer should not have to wait for.
            wire.reactor().flush();
            Ok(count)
        })
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|wire| wire.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(Wire::flush)
    }
}
