//! Passing bytes between a client and a link of its own, unread.

use std::io::{self, ErrorKind, Read};
use std::time::Instant;

use rdmux_transport::StreamId;
use rustix::io::Errno;

use crate::buffer::{Pool, Queue};
use crate::guard::Guard;
use crate::io::Io;

/// How many reads one direction gets in a turn.
const READS_PER_TURN: usize = 2;

/// How much of a client's replies to hold before making Valkey wait. It is what Redis lets a
/// subscriber fall behind by.
pub(crate) const DRAIN_LIMIT: usize = 32 << 20;

#[derive(Debug)]
pub(crate) struct Relay {
    requests: Pipe,
    replies: Pipe,
    /// When to give up on a client that is keeping Valkey waiting.
    stall_deadline: Option<Instant>,
}

/// One direction.
#[derive(Debug)]
struct Pipe {
    source: StreamId,
    sink: StreamId,
    /// What the sink has not taken. Until it does, the source waits.
    backlog: Queue,
    /// How many bytes have been read, and written.
    moved: u64,
    /// Why the source has no more.
    end: Option<io::Result<()>>,
    /// The sink has failed, so what comes is discarded.
    is_broken: bool,
    is_shut: bool,
    guard: Option<Box<Guard>>,
}

impl Relay {
    pub(crate) fn new(client: StreamId, upstream: StreamId) -> Self {
        Self {
            requests: Pipe::new(client, upstream),
            replies: Pipe::new(upstream, client),
            stall_deadline: None,
        }
    }

    /// Takes over a client and a link that have been in use, with what each has yet to be sent.
    pub(crate) fn resume(
        client: StreamId,
        replies: Queue,
        upstream: StreamId,
        requests: Queue,
        guard: Option<Guard>,
    ) -> Self {
        let mut relay = Self::new(client, upstream);
        relay.requests.backlog = requests;
        relay.requests.guard = guard.map(Box::new);
        relay.replies.backlog = replies;
        // The client has had replies, and may be in the middle of one.
        relay.replies.moved = 1;
        relay
    }

    /// Queues input that was read before the relay began.
    pub(crate) fn take_requests(&mut self, bytes: &[u8], has_ended: bool, io: &mut Io) {
        self.requests.queue(bytes, &mut io.pool);
        self.requests.end = has_ended.then_some(Ok(()));
    }

    pub(crate) fn streams(&self) -> [StreamId; 2] {
        [self.requests.source, self.requests.sink]
    }

    /// Moves what can be moved. Returns whether the relay goes on; if not, it has closed its streams.
    pub(crate) fn run(&mut self, io: &mut Io) -> bool {
        let (client, upstream) = (self.requests.source, self.requests.sink);
        let moved = self.requests.moved + self.replies.moved;
        let must_drain = io.reactor.must_drain(upstream);
        self.requests.pump(0, io);
        let is_full = self
            .replies
            .pump(if must_drain { DRAIN_LIMIT } else { 0 }, io);

        let now = io.reactor.now();
        let has_moved = moved != self.requests.moved + self.replies.moved;
        self.stall_deadline = (must_drain && is_full).then(|| {
            let deadline = self.stall_deadline.filter(|_| !has_moved);
            deadline.unwrap_or(now + io.settings.stall_timeout)
        });

        if self.requests.is_done() && !std::mem::replace(&mut self.requests.is_shut, true) {
            io.reactor.shutdown(upstream);
        }
        let is_client_gone = self.replies.is_broken || matches!(self.requests.end, Some(Err(_)));
        if self.stall_deadline.is_some_and(|deadline| deadline <= now) {
            tracing::warn!(
                "closing a client that has read none of its {} MiB of replies for {:?}, since \
                 Valkey spins while it waits (see --stall-timeout)",
                self.replies.backlog.len() >> 20,
                io.settings.stall_timeout,
            );
        } else if !(self.replies.is_done() || is_client_gone && self.requests.is_done()) {
            return true;
        }

        if let Some(error) = self.replies.fault() {
            let message = format!("lost a link to {}: {error}", io.settings.upstream.address);
            tracing::warn!("{message}");
            // Later, an error could land in the middle of a reply.
            if self.replies.moved == 0 {
                io.write_error(client, &format!("ERR rdmux {message}"));
            }
        }
        if let Some(error) = self.requests.fault() {
            tracing::warn!("lost a client: {error}");
        }
        for pipe in [&mut self.requests, &mut self.replies] {
            pipe.backlog.clear(&mut io.pool);
            io.reactor.close(pipe.source);
        }
        false
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.stall_deadline
    }
}

impl Pipe {
    fn new(source: StreamId, sink: StreamId) -> Self {
        Self {
            source,
            sink,
            backlog: Queue::default(),
            moved: 0,
            end: None,
            is_broken: false,
            is_shut: false,
            guard: None,
        }
    }

    /// Reads while at most `limit` bytes are waiting. Returns whether that is what stopped it.
    fn pump(&mut self, limit: usize, io: &mut Io) -> bool {
        match (self.backlog).flush(&mut io.reactor.stream(self.sink), &mut io.pool) {
            Ok(count) => self.moved += count as u64,
            Err(_) => self.break_off(io),
        }
        for _ in 0..READS_PER_TURN {
            if self.end.is_some() {
                return false;
            }
            if self.backlog.len() > limit || !self.backlog.is_empty() && io.pool.is_exhausted() {
                return true;
            }
            match io.reactor.stream(self.source).read(&mut io.scratch) {
                Ok(0) => self.end = Some(Ok(())),
                Ok(count) => self.pass_on(count, io),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => self.end = Some(Err(error)),
            }
        }
        io.reactor.requeue(self.source);
        false
    }

    fn pass_on(&mut self, count: usize, io: &mut Io) {
        self.moved += count as u64;
        let (bytes, sink) = (&io.scratch[..count], &mut io.reactor.stream(self.sink));
        let result = match self.guard {
            _ if self.is_broken => Ok(()),
            None => self.backlog.write_through(bytes, sink, &mut io.pool),
            Some(_) => {
                self.queue(bytes, &mut io.pool);
                self.backlog.flush(sink, &mut io.pool).map(drop)
            }
        };
        if result.is_err() {
            self.break_off(io);
        }
    }

    fn queue(&mut self, bytes: &[u8], pool: &mut Pool) {
        let Some(guard) = &mut self.guard else {
            return self.backlog.push(bytes, pool);
        };
        if !guard.filter(bytes, |part| self.backlog.push(part, pool)) {
            self.guard = None;
        }
    }

    fn break_off(&mut self, io: &mut Io) {
        self.is_broken = true;
        self.backlog.clear(&mut io.pool);
    }

    /// How the source failed, unless it was by the reset that a hasty close causes.
    fn fault(&self) -> Option<&io::Error> {
        let error = self.end.as_ref()?.as_ref().err()?;
        (Errno::from_io_error(error) != Some(Errno::CONNRESET)).then_some(error)
    }

    fn is_done(&self) -> bool {
        self.end.is_some() && self.backlog.is_empty()
    }
}
