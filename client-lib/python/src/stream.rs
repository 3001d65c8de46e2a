//! A link as a stream of bytes, beneath redis-py's connections. It fails as a socket does.
//!
//! redis-py lets one thread wait for a message while another subscribes or closes. A link has one reactor, so the
//! threads take turns: whoever arrives wakes the one that is polling, which then sleeps until there is news.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyBlockingIOError, PyConnectionError, PyPermissionError, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rdmux_client::internal::{Wire, keep_alive};
use rdmux_client::{Error, TransportError};
use rdmux_protocol::session::Login;
use rdmux_transport::{Owner, Waker};

use crate::buffer::Buffer;
use crate::errors::with_our_options;
use crate::settings::{Settings, duration};

/// How often a thread that waits lets the handlers of signals run.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// No event says that a close has been delivered, so it is looked for this often.
const CLOSE_CHECK: Duration = Duration::from_millis(1);

/// redis-py looks at the `errno` of a `BlockingIOError`, and prints that of a failure to connect.
const EAGAIN: i32 = 11;
const ECONNREFUSED: i32 = 111;

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Stream {
    wire: Arc<Mutex<Wire>>,
    waker: Waker,
    /// How many threads are waiting for the lock, and how many for `news`.
    arrivals: AtomicUsize,
    sleepers: AtomicUsize,
    news: Condvar,
    is_closed: AtomicBool,
    owner: Owner,
}

#[pymethods]
impl Stream {
    /// Starts to connect. The login is only for counting Valkey's RDMA links, and the server's refusal of it
    /// is a `PermissionError`.
    #[new]
    fn new(
        py: Python<'_>,
        url: &str,
        settings: &Settings,
        connect_timeout: Option<f64>,
        user: Option<PyBackedBytes>,
        password: Option<PyBackedBytes>,
    ) -> PyResult<Self> {
        let mut config = settings.config(url, connect_timeout)?;
        config.link.claimant.login = password.map(|it| Login::new(user.as_deref(), &it));
        let mut wire = py
            .detach(|| Wire::new(&config))
            .map_err(|it| os_error(it.into()))?;
        let (waker, wire) = (wire.reactor().waker(), Arc::new(Mutex::new(wire)));
        keep_alive(&wire, &config.address);
        Ok(Self {
            waker,
            wire,
            arrivals: 0.into(),
            sleepers: 0.into(),
            news: Condvar::new(),
            is_closed: false.into(),
            owner: Owner::current(),
        })
    }

    fn await_open(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.retry(py, timeout, |wire| match wire.is_open()? {
            true => Ok(()),
            false => Err(ErrorKind::WouldBlock.into()),
        })
    }

    fn read_into(
        &self,
        py: Python<'_>,
        buffer: Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        let mut buffer = Buffer::borrow_all_mut(py, [&buffer])?;
        let room = buffer[0].as_mut();
        self.retry(py, timeout, |wire| wire.read(room))
    }

    /// Writes as much as there is room for, once there is any.
    fn write(
        &self,
        py: Python<'_>,
        buffer: Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        let buffer = Buffer::borrow(&buffer)?;
        let bytes = buffer.as_ref();
        self.retry(py, timeout, |wire| wire.write(bytes))
    }

    /// Returns when the peer has been sent it all.
    fn write_all(
        &self,
        py: Python<'_>,
        buffer: Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let buffer = Buffer::borrow(&buffer)?;
        let mut rest = buffer.as_ref();
        self.retry(py, timeout, |wire| {
            while !rest.is_empty() {
                rest = &rest[wire.write(rest)?..];
            }
            wire.flush()
        })
    }

    /// Takes in what has arrived, which a call with a timeout of zero does not do.
    fn poll(&self, py: Python<'_>) -> PyResult<()> {
        self.retry(py, None, |wire| {
            Ok(wire.poll(Some(Duration::ZERO)).map(drop)?)
        })
    }

    /// For an event loop: the descriptor to watch.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.retry(py, None, |wire| Ok(wire.reactor().as_fd().as_raw_fd()))
    }

    /// For an event loop: arranges for the descriptor to become readable at the next event. Returns in how many seconds
    /// to try the stream again even if it does not.
    fn park(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        self.retry(py, None, |wire| {
            let deadline = wire.reactor().park();
            Ok(deadline.map(|it| it.saturating_duration_since(Instant::now()).as_secs_f64()))
        })
    }

    /// Ends every call, those of other threads too, and waits this many seconds at most for the server to have the
    /// close. Returns whether it has. If not, the close goes on in the background once the object is freed.
    fn close(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        self.is_closed.store(true, SeqCst);
        // A forked child shares its descriptors with its parent.
        if !self.owner.is_current() {
            return Ok(true);
        }
        let (start, timeout) = (Instant::now(), duration(Some(timeout))?.unwrap_or_default());
        Ok(py.detach(|| {
            let mut wire = self.lock();
            self.news.notify_all();
            wire.close();
            while !wire.reactor().has_delivered() {
                let left = timeout.saturating_sub(start.elapsed());
                if wire.poll(Some(left.min(CLOSE_CHECK))).is_err() || left.is_zero() {
                    break;
                }
            }
            wire.reactor().has_delivered()
        }))
    }
}

impl Stream {
    /// Repeats `step` while it would block. A timeout of zero gives `BlockingIOError`, as on a socket.
    fn retry<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        mut step: impl FnMut(&mut Wire) -> io::Result<T> + Send,
    ) -> PyResult<T> {
        let timeout = duration(timeout)?;
        let deadline = timeout.and_then(|it| Instant::now().checked_add(it));
        loop {
            let pause = Instant::now() + SIGNAL_CHECK;
            let until = deadline.map_or(pause, |it| it.min(pause));
            match py.detach(|| self.retry_until(until, &mut step)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result.map_err(os_error),
            }
            match timeout {
                Some(Duration::ZERO) => {
                    return Err(PyBlockingIOError::new_err((EAGAIN, "it would block")));
                }
                _ if until < pause => return Err(PyTimeoutError::new_err("timed out")),
                _ => py.check_signals()?,
            }
        }
    }

    fn retry_until<T>(
        &self,
        until: Instant,
        step: &mut impl FnMut(&mut Wire) -> io::Result<T>,
    ) -> io::Result<T> {
        if !self.owner.is_current() {
            return Err(Error::Forked.into());
        }
        let (mut wire, mut has_time) = (self.lock(), Instant::now() < until);
        let result = loop {
            if self.is_closed.load(SeqCst) {
                break Err(io::Error::other("the connection has been closed"));
            }
            match step(&mut wire) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && has_time => {}
                result => break result,
            }
            let left = until.saturating_duration_since(Instant::now());
            has_time = !left.is_zero();
            let is_wanted = self.arrivals.load(SeqCst) > 0;
            if !is_wanted {
                let has_news = wire.poll(Some(left))?;
                if !has_news || self.sleepers.load(SeqCst) == 0 {
                    continue;
                }
                // The news may be a sleeper's, so this thread gives way unless it can finish.
                self.news.notify_all();
                match step(&mut wire) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => break result,
                }
            }
            self.sleepers.fetch_add(1, SeqCst);
            wire = self
                .news
                .wait_timeout(wire, left)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
            self.sleepers.fetch_sub(1, SeqCst);
        };
        // A read may have freed a window, which the peer should not have to wait for.
        wire.reactor().flush();
        if self.sleepers.load(SeqCst) > 0 {
            self.news.notify_all();
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, Wire> {
        match self.wire.try_lock() {
            Ok(wire) => wire,
            Err(TryLockError::Poisoned(wire)) => wire.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.arrivals.fetch_add(1, SeqCst);
                self.waker.wake();
                let wire = self.wire.lock().unwrap_or_else(PoisonError::into_inner);
                self.arrivals.fetch_sub(1, SeqCst);
                wire
            }
        }
    }
}

fn os_error(error: io::Error) -> PyErr {
    let text = with_our_options(&error);
    match error.downcast() {
        Ok(Error::Connect(TransportError::TimedOut(_))) => PyTimeoutError::new_err(text),
        Ok(Error::Connect(cause)) => {
            PyConnectionError::new_err((ECONNREFUSED, with_our_options(&cause)))
        }
        Ok(Error::Setup(reply)) => PyPermissionError::new_err(reply),
        _ => PyConnectionError::new_err(text),
    }
}
