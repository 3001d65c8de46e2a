//! The task behind a [`Client`](super::Client): it writes requests in order, and deals replies out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use tokio::sync::{mpsc, oneshot};

use super::connection::Link;
use crate::exchange::write;
use crate::session::Session;
use crate::{Error, Result};

/// How many bytes of small requests are gathered for one write. A larger request goes as it is.
const BATCH: usize = 64 << 10;

/// How many replies, or bytes of them, one turn deals out before it lets their tasks run. The server then works on
/// those tasks' next requests while the other replies are dealt out.
const REPLIES_PER_TURN: usize = 128;
const BYTES_PER_TURN: usize = 64 << 10;

/// How many reads one turn makes for a reply that is larger than that.
const READS_PER_TURN: usize = 16;

#[derive(Debug)]
pub(super) struct Job {
    batch: Bytes,
    missing: usize,
    replies: Replies,
    caller: oneshot::Sender<Result<Replies>>,
}

/// A batch's replies, kept so that a single one needs no vector.
#[derive(Debug, Default)]
pub(crate) struct Replies {
    pub(crate) earlier: Vec<Bytes>,
    /// Empty if there are none.
    pub(crate) last: Bytes,
}

impl Job {
    pub(super) fn new(
        batch: Bytes,
        count: usize,
        caller: oneshot::Sender<Result<Replies>>,
    ) -> Self {
        Self {
            batch,
            missing: count,
            replies: Replies::default(),
            caller,
        }
    }

    fn finish(self, result: Result<()>) {
        // A caller that has gone needs no reply.
        let _ = self.caller.send(result.map(|()| self.replies));
    }
}

impl From<Vec<Bytes>> for Replies {
    fn from(mut earlier: Vec<Bytes>) -> Self {
        let last = earlier.pop().unwrap_or_default();
        Self { earlier, last }
    }
}

impl Replies {
    pub(crate) fn into_vec(mut self) -> Vec<Bytes> {
        self.earlier
            .extend(Some(self.last).filter(|last| !last.is_empty()));
        self.earlier
    }
}

#[derive(Debug)]
struct Pipe {
    jobs: mpsc::Receiver<Job>,
    /// A job that has been taken from the channel, and of which nothing has been written.
    next: Option<Job>,
    gathered: BytesMut,
    unsent: Bytes,
    in_flight: VecDeque<Job>,
}

pub(super) async fn run(mut session: Session, mut link: Link, jobs: mpsc::Receiver<Job>) {
    let mut pipe = Pipe {
        jobs,
        next: None,
        gathered: BytesMut::new(),
        unsent: Bytes::new(),
        in_flight: VecDeque::new(),
    };
    while let Err(error) = poll_fn(|context| pipe.poll(&mut link, context)).await {
        drop(link);
        pipe.unsent.clear();
        // A server that turns links away as they open must not be dialled for ever.
        if let Some(job) = pipe.next.take_if(|_| pipe.in_flight.is_empty()) {
            job.finish(Err(Error::Setup(error.to_string())));
        }
        (pipe.in_flight.drain(..)).for_each(|job| job.finish(Err(error.clone())));
        match pipe.reconnect(&mut session).await {
            Some(new) => link = new,
            None => return,
        }
    }
}

impl Pipe {
    /// Opens a link when one is next needed. Returns `None` once every handle has gone.
    async fn reconnect(&mut self, session: &mut Session) -> Option<Link> {
        loop {
            if self.next.is_none() {
                self.next = Some(self.jobs.recv().await?);
            }
            match Link::open(session).await {
                Ok(link) => return Some(link),
                // Those that have queued meanwhile share the failure, and do not each wait again.
                Err(error) => {
                    let queued = (0..self.jobs.len()).map_while(|_| self.jobs.try_recv().ok());
                    (self.next.take().into_iter().chain(queued))
                        .for_each(|job| job.finish(Err(error.clone())));
                }
            }
        }
    }

    /// Ready when every handle has gone, or the link has failed.
    fn poll(&mut self, link: &mut Link, context: &mut Context<'_>) -> Poll<Result<()>> {
        // Reading first keeps requests off a link that is known to have ended.
        self.read(link, context)?;
        loop {
            let is_over = self.unsent.is_empty() && !self.gather(context);
            if is_over {
                return Poll::Ready(Ok(()));
            }
            let mut rest = &self.unsent[..];
            // If the link has ended, the next read says how.
            let _ = write(&mut link.stream.with(context), &mut rest);
            let count = self.unsent.len() - rest.len();
            self.unsent.advance(count);
            if count > 0 {
                link.stream.post();
            }
            if count == 0 || !self.unsent.is_empty() {
                return Poll::Pending;
            }
        }
    }

    /// Makes the next write of the jobs that are waiting. Returns whether more may come.
    fn gather(&mut self, context: &mut Context<'_>) -> bool {
        loop {
            let mut job = match self.next.take().map_or_else(
                || self.jobs.poll_recv(context),
                |job| Poll::Ready(Some(job)),
            ) {
                Poll::Ready(Some(job)) if job.caller.is_closed() => continue,
                Poll::Ready(Some(job)) => job,
                Poll::Ready(None) => return false,
                Poll::Pending => break,
            };
            if self.gathered.len() + job.batch.len() <= BATCH {
                self.gathered
                    .extend_from_slice(&std::mem::take(&mut job.batch));
                self.in_flight.push_back(job);
            } else if self.gathered.is_empty() {
                self.unsent = std::mem::take(&mut job.batch);
                self.in_flight.push_back(job);
                return true;
            } else {
                self.next = Some(job);
                break;
            }
        }
        self.unsent = self.gathered.split().freeze();
        true
    }

    fn read(&mut self, link: &mut Link, context: &Context<'_>) -> Result<()> {
        let (mut replies, mut bytes, mut reads) = (0, 0, 0);
        while replies < REPLIES_PER_TURN && bytes < BYTES_PER_TURN && reads < READS_PER_TURN {
            let Some(reply) = link.inbox.next()? else {
                if !link.inbox.fill(&mut link.stream.with(context))? {
                    return Ok(());
                }
                reads += 1;
                continue;
            };
            (replies, bytes) = (replies + 1, bytes + reply.len());
            if reply.starts_with(b">") {
                continue;
            }
            let Some(job) = self.in_flight.front_mut() else {
                return Err(Error::unasked(&reply));
            };
            job.missing -= 1;
            if job.missing > 0 {
                job.replies.earlier.reserve(job.missing + 1);
                job.replies.earlier.push(reply);
            } else if let Some(mut job) = self.in_flight.pop_front() {
                job.replies.last = reply;
                job.finish(Ok(()));
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }
}
