//! The handle that many tasks share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use rdmux_transport::Owner;
use tokio::sync::{mpsc, oneshot};

use super::connection::Link;
use super::pipe::{self, Job, Replies};
use super::transfers::Transfers;
use super::{Connection, within};
use crate::decode::{decode_reply, decode_transaction};
use crate::exchange::Exchange;
use crate::session::{Session, Summary};
use crate::transfer::{Upload, frames, split_buffers};
use crate::wire::refuse_if_forked;
use crate::{Command, Config, Error, Frame, IntoConfig, Pipeline, Result, RingSize};

/// How many calls may wait to be sent before callers wait too.
const QUEUE: usize = 1024;

/// How many links for blocking commands are kept once idle, and the size of their rings.
const MAX_SPARES: usize = 8;
const SPARE_RING: Option<RingSize> = RingSize::new(32 << 10);

/// A cheap, cloneable handle that pipelines all its tasks' requests over one link. Requests that are
/// made together leave as one work request.
///
/// - Dropping a call's future is safe: its reply is discarded when it comes.
/// - A blocking command gets a link of its own while it runs, and holds up nobody. So does a command
///   that the client does not know, such as a third-party module's. If that one leaves state on its
///   connection, use a [`Connection`].
/// - The methods that end in `_into` and `_from` each have a link to themselves while they run, of up to
///   [`Config::max_links`]. So large values overlap, and hold up no small request.
/// - A command that would leave state on the shared link is refused with [`Error::Misuse`]. So is a
///   `WAIT`, unless it is in one pipeline with the writes that it is to wait for.
/// - After a failure, the next call opens a new link. No request is ever sent twice.
#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: Config,
    jobs: mpsc::Sender<Job>,
    spares: Mutex<Vec<Connection>>,
    transfers: Transfers,
    owner: Owner,
}

impl Client {
    /// Connects, and logs in. The link closes when the last clone is dropped.
    pub async fn open(config: impl IntoConfig) -> Result<Self> {
        let config = config.into_config()?;
        let mut session = Session::new(config.clone());
        let link = Link::open(&mut session).await?;
        let (jobs, receiver) = mpsc::channel(QUEUE);
        tokio::spawn(pipe::run(session, link, receiver));
        Ok(Self(Arc::new(Shared {
            transfers: Transfers::new(&config),
            config,
            jobs,
            spares: Mutex::default(),
            owner: Owner::current(),
        })))
    }

    /// Sends a command and waits for its reply. An error reply is [`Error::Server`].
    pub async fn call(&self, command: impl Into<Command>) -> Result<Frame> {
        decode_reply(self.call_raw(command.into().into_bytes()).await?.last)
    }

    /// Sends commands together, with no other task's between them, and returns a frame for each.
    /// Error replies are among the frames.
    pub async fn pipeline(&self, pipeline: &Pipeline) -> Result<Vec<Frame>> {
        let replies = self
            .call_raw(Bytes::copy_from_slice(pipeline.as_bytes()))
            .await?;
        frames(replies.into_vec())
    }

    /// Sends a command whose reply is a value, such as `GET`, and reads that from the link straight into `buffer`.
    /// Returns its size, or `None` for a nil.
    pub async fn call_into(
        &self,
        command: impl Into<Command>,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        let command = command.into();
        self.transfer(Exchange::with_buffers(command.as_bytes(), [buffer]))
            .await?
            .into_size()
    }

    /// Sends a command with `value` as its last argument, which goes from where it is straight to the link.
    pub async fn call_from(&self, command: impl Into<Command>, value: &[u8]) -> Result<Frame> {
        let upload = Upload::new([(command, value)]);
        decode_reply(self.transfer(upload.exchange()).await?.into_reply())
    }

    /// Sends commands together, and returns what [`call_into`](Self::call_into) would for each.
    pub async fn pipeline_into<'a, C: Into<Command>>(
        &self,
        commands: impl IntoIterator<Item = (C, &'a mut [u8])>,
    ) -> Result<Vec<Result<Option<usize>>>> {
        let (pipeline, buffers) = split_buffers(commands);
        Ok(self
            .transfer(Exchange::with_buffers(pipeline.as_bytes(), buffers))
            .await?
            .into_sizes())
    }

    /// Sends commands together, each as [`call_from`](Self::call_from) would. Error replies are among the frames.
    pub async fn pipeline_from<'a, C: Into<Command>>(
        &self,
        commands: impl IntoIterator<Item = (C, &'a [u8])>,
    ) -> Result<Vec<Frame>> {
        let upload = Upload::new(commands);
        frames(self.transfer(upload.exchange()).await?.replies)
    }

    /// Runs commands between `MULTI` and `EXEC`.
    pub async fn transaction(&self, pipeline: &Pipeline) -> Result<Vec<Frame>> {
        let replies = self.call_raw(pipeline.to_transaction().into()).await?;
        Ok(decode_transaction(replies.into_vec())?.unwrap_or_default())
    }

    /// Opens a connection with the same settings, for one task's own use.
    pub async fn connection(&self) -> Result<Connection> {
        Connection::open(&self.0.config).await
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) async fn call_raw(&self, batch: Bytes) -> Result<Replies> {
        refuse_if_forked(self.0.owner)?;
        let summary = Summary::of_shared(&batch)?;
        if summary.count == 0 {
            return Ok(Replies::default());
        }
        if summary.is_urgent && summary.count == 1 {
            // A server that is running a script refuses SELECT.
            let mut connection = Box::pin(self.open_spare(0)).await?;
            return Box::pin(connection.call_raw(&batch))
                .await
                .map(Replies::from);
        }
        if summary.may_block || summary.has_unknown {
            // Boxed, to keep the future of an ordinary call small.
            return Box::pin(self.call_on_spare(&batch)).await;
        }
        let stopped = || Error::Lost("its runtime has shut down".into());
        let (sender, receiver) = oneshot::channel();
        let call = async {
            let job = Job::new(batch, summary.count, sender);
            self.0.jobs.send(job).await.map_err(|_| stopped())?;
            receiver.await.map_err(|_| stopped())?
        };
        within(self.0.config.reply_timeout, call).await
    }

    async fn transfer<'a>(&self, exchange: Exchange<'a>) -> Result<Exchange<'a>> {
        refuse_if_forked(self.0.owner)?;
        Summary::of_shared(exchange.batch())?;
        self.0.transfers.run(exchange, &self.0.config).await
    }

    async fn call_on_spare(&self, batch: &[u8]) -> Result<Replies> {
        let spare = self.spares().pop();
        let mut connection = match spare {
            Some(connection) => connection,
            None => self.open_spare(self.0.config.database).await?,
        };
        let replies = connection.call_raw(batch).await?;
        let mut spares = self.spares();
        if spares.len() < MAX_SPARES {
            spares.push(connection);
        }
        Ok(replies.into())
    }

    async fn open_spare(&self, database: u32) -> Result<Connection> {
        let mut config = self.0.config.clone();
        config.database = database;
        config.link.ring_size = config
            .link
            .ring_size
            .min(SPARE_RING.unwrap_or(RingSize::MIN));
        Connection::open(config).await
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.0.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
