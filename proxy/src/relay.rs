//! Passing bytes between a client and a link of its own, unchanged.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Instant;

use rdmux_transport::StreamId;
use rustix::io::Errno;

use crate::buffer::{Pool, Queue};
use crate::guard::Guard;
use crate::io::Io;
use crate::meter::Meter;
use crate::observe::Counters;
use crate::upstream::Upstream;

/// How many reads one direction gets in a turn.
const READS_PER_TURN: usize = 2;

/// How much of a client's replies to hold before making Valkey wait. It is what Redis lets a
/// subscriber fall behind by.
pub(crate) const DRAIN_LIMIT: usize = 32 << 20;

#[derive(Debug)]
pub(crate) struct Relay {
    requests: Pipe,
    replies: Pipe,
    pub(crate) route: Arc<Upstream>,
    meter: Meter,
    /// It reads no more requests, and ends when those that it has read are answered.
    is_winding_down: bool,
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
    pub(crate) fn new(client: StreamId, upstream: StreamId, route: Arc<Upstream>) -> Self {
        Self {
            requests: Pipe::new(client, upstream),
            replies: Pipe::new(upstream, client),
            route,
            meter: Meter::new(),
            is_winding_down: false,
            stall_deadline: None,
        }
    }

    /// Takes over a client and a link that have been in use, with what each has yet to be sent.
    pub(crate) fn resume(
        &mut self,
        replies: Queue,
        requests: Queue,
        meter: Meter,
        guard: Option<Guard>,
    ) {
        self.meter = meter;
        self.requests.backlog = requests;
        self.requests.guard = guard.map(Box::new);
        self.replies.backlog = replies;
        // The client has had replies, and may be in the middle of one.
        self.replies.moved = 1;
    }

    /// Queues input that was read before the relay began.
    pub(crate) fn take_requests(&mut self, bytes: &[u8], has_ended: bool, io: &mut Io) {
        io.counters.requests += self.meter.handle_requests(bytes);
        self.requests.queue(bytes, &mut io.pool);
        self.requests.end = has_ended.then_some(Ok(()));
    }

    pub(crate) fn streams(&self) -> [StreamId; 2] {
        [self.requests.source, self.requests.sink]
    }

    pub(crate) fn in_flight(&self) -> u64 {
        self.meter.owed()
    }

    /// Has it end once the requests that it has read are answered. Returns whether that is news.
    pub(crate) fn wind_down(&mut self) -> bool {
        !std::mem::replace(&mut self.is_winding_down, true)
    }

    /// Has it end as if the server had closed the link.
    pub(crate) fn cut_off(&mut self) {
        (self.replies.end, self.requests.end) = (Some(Ok(())), Some(Ok(())));
    }

    /// Moves what can be moved. Returns whether the relay goes on; if not, it has closed its streams.
    pub(crate) fn run(&mut self, io: &mut Io) -> bool {
        let (client, upstream) = (self.requests.source, self.requests.sink);
        let moved = self.requests.moved + self.replies.moved;
        let must_drain = io.reactor.must_drain(upstream);
        self.requests.flush(io);
        if self.is_winding_down && !self.meter.is_in_transaction() {
            // A blocked command must not take an element for a client that has left.
            if io.reactor.peer_has_ended(client) {
                self.requests.end.get_or_insert(Ok(()));
            }
        } else {
            self.requests.pump(0, io, |bytes, counters| {
                counters.request_bytes += bytes.len() as u64;
                counters.requests += self.meter.handle_requests(bytes);
            });
        }
        self.replies.flush(io);
        let limit = if must_drain { DRAIN_LIMIT } else { 0 };
        let is_full = self.replies.pump(limit, io, |bytes, counters| {
            counters.reply_bytes += bytes.len() as u64;
            self.meter.handle_replies(bytes);
        });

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
        let has_wound_down = self.is_winding_down
            && self.meter.is_settled()
            && self.requests.backlog.is_empty()
            && self.replies.backlog.is_empty();
        if self.stall_deadline.is_some_and(|deadline| deadline <= now) {
            tracing::warn!(
                "closing a client that has read none of its {} MiB of replies for {:?}, since \
                 Valkey spins while it waits (see --stall-timeout)",
                self.replies.backlog.len() >> 20,
                io.settings.stall_timeout,
            );
        } else if !(self.replies.is_done()
            || has_wound_down
            || is_client_gone && self.requests.is_done())
        {
            return true;
        }

        if let Some(error) = self.replies.fault() {
            let message = format!("lost a link to {}: {error}", self.route.address);
            self.route.note_error(&message);
            io.counters.links_lost += 1;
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

    fn flush(&mut self, io: &mut Io) {
        match (self.backlog).flush(&mut io.reactor.stream(self.sink), &mut io.pool) {
            Ok(count) => self.moved += count as u64,
            Err(_) => self.break_off(io),
        }
    }

    /// Reads while at most `limit` bytes are waiting. Returns whether that is what stopped it.
    fn pump(
        &mut self,
        limit: usize,
        io: &mut Io,
        mut see: impl FnMut(&[u8], &mut Counters),
    ) -> bool {
        for _ in 0..READS_PER_TURN {
            if self.end.is_some() {
                return false;
            }
            if self.backlog.len() > limit || !self.backlog.is_empty() && io.pool.is_exhausted() {
                return true;
            }
            match io.reactor.stream(self.source).read(&mut io.scratch) {
                Ok(0) => self.end = Some(Ok(())),
                Ok(count) => {
                    self.pass_on(count, io);
                    see(&io.scratch[..count], &mut io.counters);
                }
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
