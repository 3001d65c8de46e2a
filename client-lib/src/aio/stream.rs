//! The asynchronous byte stream.
//!
//! A task of its own waits on the reactor. So the two halves can be used from different tasks, and an
//! idle link still answers its peer.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use rdmux_transport::Owner;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::time::{Instant, sleep};

use super::spin::Spinner;
use crate::wire::{Wire, os_error, refuse_if_forked};
use crate::{Error, IntoConfig, Result, background};

/// A link as a plain stream of bytes, for other clients to build on. It starts with no login, and
/// ignores the database and protocol in its URL. A login there serves only to count Valkey's RDMA links.
///
/// What is written before the writing task next yields leaves as one work request. Dropping the
/// stream closes it in the background.
#[derive(Debug)]
pub struct Stream {
    shared: Arc<Mutex<Shared>>,
    owner: Owner,
}

#[derive(Debug)]
struct Shared {
    wire: Wire,
    reader: Option<Waker>,
    writer: Option<Waker>,
    driver: Option<Waker>,
    /// The stream has been dropped, or its driver has.
    is_over: bool,
}

impl AsMut<Wire> for Shared {
    fn as_mut(&mut self) -> &mut Wire {
        &mut self.wire
    }
}

impl Stream {
    /// Opens a link.
    pub async fn connect(config: impl IntoConfig) -> Result<Self> {
        let config = config.into_config()?;
        let mut wire = Wire::new(&config)?;
        #[allow(
            deprecated,
            reason = "it is sound for an OwnedFd, and its successor is unsafe"
        )]
        let readiness = (wire.reactor().as_fd().try_clone_to_owned())
            .and_then(|fd| AsyncFd::with_interest(fd, Interest::READABLE))
            .map_err(|error| os_error("watch a descriptor", &error))?;
        let owner = wire.owner;
        let shared = Arc::new(Mutex::new(Shared {
            wire,
            reader: None,
            writer: None,
            driver: None,
            is_over: false,
        }));
        // The runtime may stop running for a long time.
        background::keep_alive(&shared, &config.address);
        let stream = Self { shared, owner };
        tokio::spawn(drive(stream.twin(), readiness));
        poll_fn(|context| {
            let mut shared = stream.lock()?;
            shared.reader = Some(context.waker().clone());
            match shared.wire.is_open()? {
                true => Poll::Ready(Ok::<_, Error>(())),
                false => Poll::Pending,
            }
        })
        .await?;
        Ok(stream)
    }

    /// Dropping either of the two ends the other.
    fn twin(&self) -> Self {
        let (shared, owner) = (Arc::clone(&self.shared), self.owner);
        Self { shared, owner }
    }

    fn lock(&self) -> Result<MutexGuard<'_, Shared>> {
        refuse_if_forked(self.owner)?;
        let shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        match shared.is_over {
            true => Err(Error::Lost("its runtime has shut down".into())),
            false => Ok(shared),
        }
    }

    fn attempt<T>(
        &self,
        context: &Context<'_>,
        waker: fn(&mut Shared) -> &mut Option<Waker>,
        step: impl FnOnce(&mut Wire) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let mut shared = self.lock()?;
        let result = step(&mut shared.wire);
        // There may be bytes to post, a window to grant, or a wake-up to ask for again.
        if shared.wire.reactor().needs_poll() {
            wake(&mut shared.driver);
        }
        match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                *waker(&mut shared) = Some(context.waker().clone());
                Poll::Pending
            }
            result => Poll::Ready(result),
        }
    }

    /// The stream as one that returns `WouldBlock`, having arranged to wake this task.
    pub(super) fn with<'a, 'b>(&'a self, context: &'a Context<'b>) -> NonBlocking<'a, 'b> {
        NonBlocking(self, context)
    }

    /// Posts what has been written, without waiting for the driver's turn.
    pub(super) fn post(&self) {
        if let Ok(mut shared) = self.lock() {
            shared.wire.reactor().flush();
        }
    }

    /// Takes in what has arrived, without waiting for the driver's turn.
    pub(super) fn refresh(&self) -> Result<()> {
        let mut shared = self.lock()?;
        wake(&mut shared.driver);
        shared.wire.poll(Some(Duration::ZERO)).map(drop)
    }
}

async fn drive(stream: Stream, readiness: AsyncFd<OwnedFd>) {
    let mut timer = pin!(sleep(Duration::ZERO));
    let mut spinner = Spinner::new();
    let _: Result<()> = poll_fn(|context| {
        let mut shared = stream.lock()?;
        shared.driver = Some(context.waker().clone());
        while let Poll::Ready(mut guard) =
            readiness.poll_read_ready(context).map_err(Error::lost)?
        {
            guard.clear_ready();
        }
        let has_news = shared.wire.poll(Some(Duration::ZERO))?;
        if has_news {
            wake(&mut shared.reader);
            wake(&mut shared.writer);
        }
        if spinner.should_spin(shared.wire.reactor().statistics().work_requests, has_news) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(deadline) = shared.wire.reactor().park().map(Instant::from_std) {
            if deadline != timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            if deadline <= Instant::now() || timer.as_mut().poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await;
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(mut guard) = self.lock() {
            let shared = &mut *guard;
            shared.is_over = true;
            shared.wire.close();
            let wakers =
                [&mut shared.reader, &mut shared.writer, &mut shared.driver].map(Option::take);
            // Waking a task of a runtime that is shutting down may drop its stream here and now.
            drop(guard);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Room must be zeroed before it is offered, so offer no more than is likely to be filled.
        let room = buffer.initialize_unfilled_to(buffer.remaining().min(256 << 10));
        let count =
            ready!(self.attempt(context, |shared| &mut shared.reader, |wire| wire.read(room)))?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.attempt(
            context,
            |shared| &mut shared.writer,
            |wire| wire.write(bytes),
        )
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.attempt(context, |shared| &mut shared.writer, Wire::flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let step = |wire: &mut Wire| {
            wire.shutdown();
            wire.flush()
        };
        self.attempt(context, |shared| &mut shared.writer, step)
    }
}

pub(super) struct NonBlocking<'a, 'b>(&'a Stream, &'a Context<'b>);

fn would_block<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

impl Read for NonBlocking<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        would_block((self.0).attempt(
            self.1,
            |shared| &mut shared.reader,
            |wire| wire.read(buffer),
        ))
    }
}

impl Write for NonBlocking<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        would_block((self.0).attempt(
            self.1,
            |shared| &mut shared.writer,
            |wire| wire.write(bytes),
        ))
    }

    fn flush(&mut self) -> io::Result<()> {
        would_block((self.0).attempt(self.1, |shared| &mut shared.writer, Wire::flush))
    }
}
