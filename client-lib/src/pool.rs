//! The handle that many threads share.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rdmux_transport::Owner;

use crate::decode::decode_reply;
use crate::exchange::Exchange;
use crate::session::Summary;
use crate::stream::deadline;
use crate::transfer::{Upload, frames, split_buffers};
use crate::wire::{INTERRUPT_CHECK, refuse_if_forked};
use crate::{Command, Config, Connection, Error, Frame, IntoConfig, Pipeline, Result};

/// When one more link cannot be had, a handle makes do with the others for this long.
pub(crate) const SHORTAGE_PAUSE: Duration = Duration::from_secs(10);

/// A cheap, cloneable handle for many threads. Each call has a link to itself, so large values overlap.
///
/// Links are opened as they are needed, up to [`Config::max_links`] or as many as the locked memory of both ends
/// allows. Further calls wait their turn. A command that would leave state on its link is refused with
/// [`Error::Misuse`], and no request is ever sent twice.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: Config,
    links: Mutex<Links>,
    changed: Condvar,
    owner: Owner,
}

#[derive(Debug, Default)]
struct Links {
    idle: Vec<Connection>,
    /// How many are in use, or being opened.
    busy: usize,
    opening: usize,
    /// The threads that want one, in order.
    queue: VecDeque<ThreadId>,
    short_until: Option<Instant>,
}

impl Pool {
    /// Opens the first link, and logs in.
    pub fn open(config: impl IntoConfig) -> Result<Self> {
        let pool = Self::new(config.into_config()?);
        pool.lend(|_| Ok(()))?;
        Ok(pool)
    }

    /// Makes one with no link yet.
    pub(crate) fn new(config: Config) -> Self {
        Self(Arc::new(Shared {
            config,
            links: Mutex::default(),
            changed: Condvar::new(),
            owner: Owner::current(),
        }))
    }

    /// Sends a command and waits for its reply. An error reply is [`Error::Server`].
    pub fn call(&self, command: impl Into<Command>) -> Result<Frame> {
        decode_reply(
            self.run(Exchange::new(command.into().as_bytes()))?
                .into_reply(),
        )
    }

    /// Sends commands together, and returns a frame for each. Error replies are among the frames.
    pub fn pipeline(&self, pipeline: &Pipeline) -> Result<Vec<Frame>> {
        frames(self.run(Exchange::new(pipeline.as_bytes()))?.replies)
    }

    /// Sends a command whose reply is a value, such as `GET`, and reads that from the link straight into `buffer`.
    /// Returns its size, or `None` for a nil.
    pub fn call_into(
        &self,
        command: impl Into<Command>,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        let command = command.into();
        self.run(Exchange::with_buffers(command.as_bytes(), [buffer]))?
            .into_size()
    }

    /// Sends a command with `value` as its last argument, which goes from where it is straight to the link.
    pub fn call_from(&self, command: impl Into<Command>, value: &[u8]) -> Result<Frame> {
        let upload = Upload::new([(command, value)]);
        decode_reply(self.run(upload.exchange())?.into_reply())
    }

    /// Sends commands together, and returns what [`call_into`](Self::call_into) would for each.
    pub fn pipeline_into<'a, C: Into<Command>>(
        &self,
        commands: impl IntoIterator<Item = (C, &'a mut [u8])>,
    ) -> Result<Vec<Result<Option<usize>>>> {
        let (pipeline, buffers) = split_buffers(commands);
        Ok(self
            .run(Exchange::with_buffers(pipeline.as_bytes(), buffers))?
            .into_sizes())
    }

    /// Sends commands together, each as [`call_from`](Self::call_from) would. Error replies are among the frames.
    pub fn pipeline_from<'a, C: Into<Command>>(
        &self,
        commands: impl IntoIterator<Item = (C, &'a [u8])>,
    ) -> Result<Vec<Frame>> {
        let upload = Upload::new(commands);
        frames(self.run(upload.exchange())?.replies)
    }

    fn run<'a>(&self, exchange: Exchange<'a>) -> Result<Exchange<'a>> {
        refuse_if_forked(self.0.owner)?;
        Summary::of_shared(exchange.batch())?;
        self.lend(|connection| connection.run(exchange))
    }

    pub(crate) fn lend<T>(&self, job: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut connection = self.0.take()?;
        let result = job(&mut connection);
        let has_overflowed = connection.overflow_address().is_some();
        self.0.release(|links| match connection.has_link() {
            // The last is used first, and a link that has overflowed to TCP is the slower.
            true if has_overflowed => links.idle.insert(0, connection),
            true => links.idle.push(connection),
            false => {}
        });
        result
    }

    pub(crate) fn close_idle(&self) {
        let idle = std::mem::take(&mut self.0.links().idle);
        drop(idle);
    }
}

impl Shared {
    fn take(&self) -> Result<Connection> {
        let deadline = deadline(self.config.reply_timeout);
        loop {
            if let Some(connection) = self.await_turn(deadline)? {
                return Ok(connection);
            }
            let opened = Connection::open(&self.config);
            self.links().opening -= 1;
            let error = match opened {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            let mut may_wait = false;
            self.release(|links| {
                // A link that is open may serve, and one that is opening may be what has caused a shortage.
                let others = links.busy + links.idle.len();
                may_wait = error != Error::Interrupted
                    && others
                        > if error.is_shortage() {
                            0
                        } else {
                            links.opening
                        };
                links.short_until = may_wait.then(|| Instant::now() + SHORTAGE_PAUSE);
            });
            if !may_wait {
                return Err(error);
            }
        }
    }

    /// Returns an idle connection, or `None` if the caller is to open one.
    fn await_turn(&self, deadline: Option<Instant>) -> Result<Option<Connection>> {
        let (mut links, own) = (self.links(), thread::current().id());
        links.queue.push_back(own);
        let outcome = loop {
            let now = Instant::now();
            let may_open =
                links.busy < self.config.max_links && links.short_until.is_none_or(|it| now >= it);
            if links.queue.front() == Some(&own)
                && (may_open || links.busy == 0 || !links.idle.is_empty())
            {
                links.busy += 1;
                links.opening += usize::from(links.idle.is_empty());
                break Ok(links.idle.pop());
            }
            let left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(now));
            if left.is_zero() {
                break Err(Error::Timeout(
                    self.config.reply_timeout.unwrap_or_default(),
                ));
            }
            let waited;
            (links, waited) = (self.changed.wait_timeout(links, left.min(INTERRUPT_CHECK)))
                .unwrap_or_else(PoisonError::into_inner);
            if waited.timed_out() {
                drop(links);
                let is_interrupted = self.config.interrupt.is_raised();
                links = self.links();
                if is_interrupted {
                    break Err(Error::Interrupted);
                }
            }
        };
        links.queue.retain(|&it| it != own);
        self.wake_next(&links);
        outcome
    }

    fn release(&self, change: impl FnOnce(&mut Links)) {
        let mut links = self.links();
        links.busy -= 1;
        change(&mut links);
        self.wake_next(&links);
    }

    fn wake_next(&self, links: &Links) {
        if !links.queue.is_empty() {
            self.changed.notify_all();
        }
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
