//! The blocking connection.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::decode::{decode, decode_reply, decode_transaction};
use crate::exchange::{Exchange, collect_pushes};
use crate::inbox::Inbox;
use crate::session::Session;
use crate::stream::deadline;
use crate::transfer::{Upload, frames, split_buffers};
use crate::wire::Wire;
use crate::{Command, Config, Error, Frame, IntoConfig, Pipeline, Result, Stream};

/// A link that has been idle this long is looked at before it is used. If it has ended meanwhile,
/// the request goes on a new one, and does not fail as one that may have run.
const IDLE: Duration = Duration::from_millis(1);

/// A connection for one thread at a time.
///
/// After a failure, the next call opens a new link with the same login, database and protocol,
/// including any change made with `AUTH`, `SELECT` or `HELLO`. No request is ever sent twice.
#[derive(Debug)]
pub struct Connection {
    session: Session,
    link: Option<Link>,
}

#[derive(Debug)]
struct Link {
    stream: Stream,
    inbox: Inbox,
    used_at: Instant,
}

impl Connection {
    /// Connects, and logs in.
    pub fn open(config: impl IntoConfig) -> Result<Self> {
        let mut session = Session::new(config.into_config()?);
        let link = Some(Link::open(&mut session)?);
        Ok(Self { session, link })
    }

    /// Sends a command and waits for its reply. An error reply is [`Error::Server`].
    ///
    /// The reply to `SUBSCRIBE` and its kin is the last confirmation. Messages come from
    /// [`next_push`](Self::next_push).
    pub fn call(&mut self, command: impl Into<Command>) -> Result<Frame> {
        let command = command.into();
        decode_reply(self.run(Exchange::new(command.as_bytes()))?.into_reply())
    }

    /// Sends a command whose reply is a value, such as `GET`, and reads that from the link straight into `buffer`.
    /// Returns its size, or `None` for a nil.
    pub fn call_into(
        &mut self,
        command: impl Into<Command>,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        let command = command.into();
        self.run(Exchange::with_buffers(command.as_bytes(), [buffer]))?
            .into_size()
    }

    /// Sends a command with `value` as its last argument, which goes from where it is straight to the link.
    pub fn call_from(&mut self, command: impl Into<Command>, value: &[u8]) -> Result<Frame> {
        let upload = Upload::new([(command, value)]);
        decode_reply(self.run(upload.exchange())?.into_reply())
    }

    /// Sends commands together, and returns what [`call_into`](Self::call_into) would for each.
    pub fn pipeline_into<'a, C: Into<Command>>(
        &mut self,
        commands: impl IntoIterator<Item = (C, &'a mut [u8])>,
    ) -> Result<Vec<Result<Option<usize>>>> {
        let (pipeline, buffers) = split_buffers(commands);
        Ok(self
            .run(Exchange::with_buffers(pipeline.as_bytes(), buffers))?
            .into_sizes())
    }

    /// Sends commands together, each as [`call_from`](Self::call_from) would. Error replies are among the frames.
    pub fn pipeline_from<'a, C: Into<Command>>(
        &mut self,
        commands: impl IntoIterator<Item = (C, &'a [u8])>,
    ) -> Result<Vec<Frame>> {
        let upload = Upload::new(commands);
        frames(self.run(upload.exchange())?.replies)
    }

    /// Sends commands together, and returns a frame for each. Error replies are among the frames.
    pub fn pipeline(&mut self, pipeline: &Pipeline) -> Result<Vec<Frame>> {
        frames(self.call_raw(pipeline.as_bytes())?)
    }

    /// Runs commands between `MULTI` and `EXEC`. Returns `None` if a key that was watched, by an
    /// earlier call of `WATCH`, has changed.
    pub fn transaction(&mut self, pipeline: &Pipeline) -> Result<Option<Vec<Frame>>> {
        decode_transaction(self.call_raw(&pipeline.to_transaction())?)
    }

    /// The next pub/sub message or RESP3 push, or `None` once `timeout` has passed. Those that arrive
    /// during other calls are kept until they are read here.
    pub fn next_push(&mut self, timeout: Option<Duration>) -> Result<Option<Frame>> {
        if !self.session.has_push() {
            let mut link = self.take_link()?;
            let result = match self.session.has_push() {
                true => Ok(()),
                false => link.await_push(&mut self.session, deadline(timeout)),
            };
            self.keep_if_ok(link, result)?;
        }
        self.session.take_push().map(decode).transpose()
    }

    /// The settings that a new link would get.
    pub fn config(&self) -> &Config {
        &self.session.config
    }

    /// The address that its present link goes to in place of Valkey's RDMA port, if that had no room for it.
    pub fn overflow_address(&self) -> Option<crate::Address> {
        self.link.as_ref()?.stream.overflow_address()
    }

    /// Changes how long a call may take.
    pub fn set_reply_timeout(&mut self, timeout: Option<Duration>) {
        self.session.config.reply_timeout = timeout;
    }

    pub(crate) fn call_raw(&mut self, batch: &[u8]) -> Result<Vec<Bytes>> {
        Ok(self.run(Exchange::new(batch))?.replies)
    }

    pub(crate) fn has_link(&self) -> bool {
        self.link.is_some()
    }

    pub(crate) fn run<'a>(&mut self, mut exchange: Exchange<'a>) -> Result<Exchange<'a>> {
        let summary = self.session.summarize(exchange.batch())?;
        let timeout = self.session.timeout(&summary);
        let mut link = self.take_link()?;
        if let Err(error) = self.session.check_wait(&summary) {
            self.link = Some(link);
            return Err(error);
        }
        let result = link.run(&mut exchange, &mut self.session, timeout);
        self.keep_if_ok(link, result).map(|()| exchange)
    }

    /// Lends its link to a job that leaves no state there. The link is dropped if the job fails.
    pub(crate) fn lend(
        &mut self,
        job: impl FnOnce(&mut Wire, &mut Inbox) -> Result<()>,
    ) -> Result<()> {
        let mut link = self.take_link()?;
        let result = link.stream.lock().and_then(|mut wire| {
            job(&mut wire, &mut link.inbox)?;
            wire.reactor().flush();
            link.used_at = wire.reactor().now();
            Ok(())
        });
        self.keep_if_ok(link, result)
    }

    fn take_link(&mut self) -> Result<Link> {
        if let Some(link) = &mut self.link {
            match link.check(&mut self.session) {
                Err(Error::Forked) => return Err(Error::Forked),
                Err(_) => self.link = None,
                Ok(()) => {}
            }
        }
        match self.link.take() {
            Some(link) => Ok(link),
            None if self.session.handle_loss() => Err(Error::StateLost),
            None => Link::open(&mut self.session),
        }
    }

    /// A link that has failed is dropped, so that no late reply is ever read.
    fn keep_if_ok(&mut self, link: Link, result: Result<()>) -> Result<()> {
        result.map(|()| self.link = Some(link))
    }
}

impl Link {
    fn open(session: &mut Session) -> Result<Self> {
        let mut link = Self {
            stream: Stream::connect(&session.config)?,
            inbox: Inbox::new(&session.config),
            used_at: Instant::now(),
        };
        let (setup, timeout) = (
            session.setup_commands(),
            session.config.link.connect_timeout,
        );
        let mut exchange = Exchange::new(setup.as_bytes());
        let result = link.run(&mut exchange, session, Some(timeout));
        exchange.conclude_setup(result, timeout).map(|()| link)
    }

    fn check(&mut self, session: &mut Session) -> Result<()> {
        let mut wire = self.stream.lock()?;
        if self.used_at.elapsed() >= IDLE {
            wire.poll(Some(Duration::ZERO))?;
            collect_pushes(session, &mut self.inbox, &mut *wire, true)?;
        }
        Ok(())
    }

    fn run(
        &mut self,
        exchange: &mut Exchange<'_>,
        session: &mut Session,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut wire = self.stream.lock()?;
        let (deadline, mut is_in_time) = (deadline(timeout), true);
        while !exchange.advance(session, &mut self.inbox, &mut *wire)? {
            if !is_in_time {
                return Err(Error::Timeout(timeout.unwrap_or_default()));
            }
            is_in_time = wire.wait(deadline)?;
        }
        wire.reactor().flush();
        self.used_at = wire.reactor().now();
        Ok(())
    }

    fn await_push(&mut self, session: &mut Session, deadline: Option<Instant>) -> Result<()> {
        let (mut wire, mut is_in_time) = (self.stream.lock()?, true);
        while !collect_pushes(session, &mut self.inbox, &mut *wire, false)? && is_in_time {
            is_in_time = wire.wait(deadline)?;
        }
        wire.reactor().flush();
        self.used_at = wire.reactor().now();
        Ok(())
    }
}
