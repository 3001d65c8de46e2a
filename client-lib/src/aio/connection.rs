//! The asynchronous connection for one task.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use super::{Stream, within};
use crate::decode::{decode, decode_reply, decode_transaction};
use crate::exchange::{Exchange, collect_pushes};
use crate::inbox::Inbox;
use crate::session::Session;
use crate::transfer::{Upload, frames, split_buffers};
use crate::{Command, Config, Error, Frame, IntoConfig, Pipeline, Result};

/// A connection for one task, for what a [`Client`](super::Client) cannot share: `WATCH`, pub/sub,
/// tracking, and changes of login or database. It behaves as the [blocking one](crate::Connection).
///
/// Dropping a call's future closes the link, which unblocks the command and ensures that its reply
/// is never taken for another's. Dropping the future of [`next_push`](Self::next_push) loses nothing.
#[derive(Debug)]
pub struct Connection {
    session: Session,
    link: Option<Link>,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) stream: Stream,
    pub(super) inbox: Inbox,
}

impl Connection {
    /// Connects, and logs in.
    pub async fn open(config: impl IntoConfig) -> Result<Self> {
        let mut session = Session::new(config.into_config()?);
        let link = Some(Link::open(&mut session).await?);
        Ok(Self { session, link })
    }

    /// Sends a command and waits for its reply. An error reply is [`Error::Server`].
    pub async fn call(&mut self, command: impl Into<Command>) -> Result<Frame> {
        let command = command.into();
        decode_reply(
            self.run(Exchange::new(command.as_bytes()))
                .await?
                .into_reply(),
        )
    }

    /// Sends a command whose reply is a value, such as `GET`, and reads that from the link straight into `buffer`.
    /// Returns its size, or `None` for a nil.
    pub async fn call_into(
        &mut self,
        command: impl Into<Command>,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        let command = command.into();
        self.run(Exchange::with_buffers(command.as_bytes(), [buffer]))
            .await?
            .into_size()
    }

    /// Sends a command with `value` as its last argument, which goes from where it is straight to the link.
    pub async fn call_from(&mut self, command: impl Into<Command>, value: &[u8]) -> Result<Frame> {
        let upload = Upload::new([(command, value)]);
        decode_reply(self.run(upload.exchange()).await?.into_reply())
    }

    /// Sends commands together, and returns what [`call_into`](Self::call_into) would for each.
    pub async fn pipeline_into<'a, C: Into<Command>>(
        &mut self,
        commands: impl IntoIterator<Item = (C, &'a mut [u8])>,
    ) -> Result<Vec<Result<Option<usize>>>> {
        let (pipeline, buffers) = split_buffers(commands);
        Ok(self
            .run(Exchange::with_buffers(pipeline.as_bytes(), buffers))
            .await?
            .into_sizes())
    }

    /// Sends commands together, each as [`call_from`](Self::call_from) would. Error replies are among the frames.
    pub async fn pipeline_from<'a, C: Into<Command>>(
        &mut self,
        commands: impl IntoIterator<Item = (C, &'a [u8])>,
    ) -> Result<Vec<Frame>> {
        let upload = Upload::new(commands);
        frames(self.run(upload.exchange()).await?.replies)
    }

    /// Sends commands together, and returns a frame for each. Error replies are among the frames.
    pub async fn pipeline(&mut self, pipeline: &Pipeline) -> Result<Vec<Frame>> {
        frames(self.call_raw(pipeline.as_bytes()).await?)
    }

    /// Runs commands between `MULTI` and `EXEC`. Returns `None` if a watched key has changed.
    pub async fn transaction(&mut self, pipeline: &Pipeline) -> Result<Option<Vec<Frame>>> {
        decode_transaction(self.call_raw(&pipeline.to_transaction()).await?)
    }

    /// The next pub/sub message or RESP3 push.
    pub async fn next_push(&mut self) -> Result<Frame> {
        loop {
            if let Some(push) = self.session.take_push() {
                return decode(push);
            }
            let link = match &mut self.link {
                Some(link) => link,
                link => link.insert(Link::reopen(&mut self.session).await?),
            };
            let result = poll_fn(|context| {
                let stream = &mut link.stream.with(context);
                pending_unless(collect_pushes(
                    &mut self.session,
                    &mut link.inbox,
                    stream,
                    false,
                ))
            });
            if let Err(error) = result.await {
                return Err(self.fail(error));
            }
        }
    }

    /// The settings that a new link would get.
    pub fn config(&self) -> &Config {
        &self.session.config
    }

    pub(crate) async fn call_raw(&mut self, batch: &[u8]) -> Result<Vec<Bytes>> {
        Ok(self.run(Exchange::new(batch)).await?.replies)
    }

    pub(super) async fn run<'a>(&mut self, mut exchange: Exchange<'a>) -> Result<Exchange<'a>> {
        let summary = self.session.summarize(exchange.batch())?;
        let timeout = self.session.timeout(&summary);
        if let Some(link) = &mut self.link {
            match link.check(&mut self.session).await {
                Err(Error::Forked) => return Err(Error::Forked),
                Err(_) => self.link = None,
                Ok(()) => {}
            }
        }
        // The future owns the link while a reply is owed on it.
        let mut link = match self.link.take() {
            Some(link) => link,
            None => Link::reopen(&mut self.session).await?,
        };
        if let Err(error) = self.session.check_wait(&summary) {
            self.link = Some(link);
            return Err(error);
        }
        let result = link.run(&mut exchange, &mut self.session, timeout).await;
        result.map_err(|error| self.fail(error))?;
        self.link = Some(link);
        Ok(exchange)
    }

    fn fail(&mut self, error: Error) -> Error {
        if error != Error::Forked {
            self.link = None;
        }
        error
    }
}

impl Link {
    pub(super) async fn open(session: &mut Session) -> Result<Self> {
        let mut link = Self {
            stream: Stream::connect(&session.config).await?,
            inbox: Inbox::new(&session.config),
        };
        let (setup, timeout) = (
            session.setup_commands(),
            session.config.link.connect_timeout,
        );
        let mut exchange = Exchange::new(setup.as_bytes());
        let result = link.run(&mut exchange, session, Some(timeout)).await;
        exchange.conclude_setup(result, timeout).map(|()| link)
    }

    async fn reopen(session: &mut Session) -> Result<Self> {
        match session.handle_loss() {
            true => Err(Error::StateLost),
            false => Self::open(session).await,
        }
    }

    /// Fails if the link has ended since it was last used.
    async fn check(&mut self, session: &mut Session) -> Result<()> {
        self.stream.refresh()?;
        let collected = poll_fn(|context| {
            Poll::Ready(collect_pushes(
                session,
                &mut self.inbox,
                &mut self.stream.with(context),
                true,
            ))
        });
        collected.await.map(drop)
    }

    async fn run(
        &mut self,
        exchange: &mut Exchange<'_>,
        session: &mut Session,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let future = poll_fn(|context| {
            pending_unless(exchange.advance(
                session,
                &mut self.inbox,
                &mut self.stream.with(context),
            ))
        });
        within(timeout, future).await
    }
}

fn pending_unless(is_done: Result<bool>) -> Poll<Result<()>> {
    match is_done {
        Ok(false) => Poll::Pending,
        result => Poll::Ready(result.map(drop)),
    }
}
