//! A client's stream: how far its life has come, and the replies that wait to be written to it.

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use crate::buffers::{Buffer, Queue};
use crate::driver::{ClientId, LinkId, Spliced, Stream};
use crate::io::{Io, Splicer, Timer};
use crate::metrics::Stamp;
use crate::resp::error_line;

/// How long a reply may wait for the replies to the requests that arrived with its own.
const GATHER_TIME: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Connection {
    id: ClientId,
    life: Life,
    output: Queue,
    /// While a reply is being passed on in pieces, the messages that must wait for its end.
    interrupted: Option<Buffer>,
    write_state: WriteState,
    read_state: ReadState,
    splicer: Splicer,
}

/// How the last reading of the stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReadState {
    /// It would have blocked.
    Drained,
    /// It stopped before that, so no event will restart it.
    Throttled,
    /// It is to go on in the next turn.
    Flowing,
}

/// A client only ever moves down this list, and may skip any state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Life {
    Open,
    /// The process is stopping. The client is read no further than it takes to end a transaction.
    Draining,
    /// It has ended its input. What it has sent still runs, and is answered.
    InputEnded,
    /// None of its remaining requests will run. It is closed as soon as its output has gone.
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WriteState {
    Open,
    /// The stream holds back the end of a spliced value until the next write.
    Corked,
    /// The stream cannot be written to, so replies are dropped.
    Broken,
}

impl Connection {
    pub(crate) fn new(id: ClientId, io: &Io) -> Self {
        Self {
            id,
            life: Life::Open,
            output: Queue::new(io.budget.account()),
            interrupted: None,
            write_state: WriteState::Open,
            read_state: ReadState::Flowing,
            splicer: Splicer::default(),
        }
    }

    pub(crate) fn id(&self) -> ClientId {
        self.id
    }

    pub(crate) fn life(&self) -> Life {
        self.life
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.life == Life::Closing
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.write_state == WriteState::Broken
    }

    /// How many bytes of its replies wait to be written.
    pub(crate) fn unread(&self) -> usize {
        self.output.len()
    }

    /// Moves its life on to `life`, unless it is further already.
    pub(crate) fn advance(&mut self, life: Life, io: &mut Io) {
        self.life = self.life.max(life);
        io.woken.push(self.id);
    }

    /// Has the client closed once the replies that have already come are written to it.
    pub(crate) fn close_after_flush(&mut self, io: &mut Io) {
        self.advance(Life::Closing, io);
    }

    /// Like [`close_after_flush`](Self::close_after_flush), with an error as the last reply. The
    /// client must await no other reply.
    pub(crate) fn close_with_error(&mut self, error: &str, io: &mut Io) {
        self.answer(Stamp::default(), &error_line(error), io);
        self.close_after_flush(io);
    }

    /// Has it closed without the replies that it has yet to read.
    pub(crate) fn abort(&mut self, io: &mut Io) {
        self.discard_output();
        self.close_after_flush(io);
    }

    /// Reads once. Returns `None` if the stream would block or has ended. `value` is a link that has been written
    /// all that came before, and how much of a large value can be spliced to it.
    #[inline]
    pub(crate) fn read(
        &mut self,
        value: Option<(LinkId, usize)>,
        buffer: &mut [u8],
        io: &mut Io,
    ) -> Option<Spliced> {
        let value = value.map(|(link, rest)| (Stream::Link(link), rest));
        let room = io.read_room(self.id, buffer);
        match self.splicer.read(Stream::Client(self.id), value, room, io) {
            Ok(Spliced { sent: 0, kept: 0 }) => self.advance(Life::InputEnded, io),
            Ok(spliced) => {
                io.counters.request_bytes += (spliced.sent + spliced.kept) as u64;
                self.read_state = ReadState::Flowing;
                return Some(spliced);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.read_state = ReadState::Drained
            }
            Err(error) => {
                self.discard_output();
                self.advance(Life::InputEnded, io);
                if !is_reset(&error) {
                    tracing::warn!("lost a client: {error}");
                }
            }
        }
        None
    }

    /// Notes that it is not being read, although it may have sent more.
    pub(crate) fn throttle(&mut self) {
        self.read_state = ReadState::Throttled;
    }

    pub(crate) fn is_throttled(&self) -> bool {
        self.read_state == ReadState::Throttled
    }

    /// Whether it has sent nothing that has yet to be read.
    pub(crate) fn is_drained(&self) -> bool {
        self.read_state == ReadState::Drained || self.life >= Life::InputEnded
    }

    /// Has it read again in the next turn, if it was throttled.
    pub(crate) fn unthrottle(&mut self, io: &mut Io) {
        if self.is_throttled() {
            self.read_state = ReadState::Flowing;
            io.streams.requeue(Stream::Client(self.id));
        }
    }

    /// Adds to its output, which is written before the turn ends.
    #[inline]
    pub(crate) fn reply(&mut self, bytes: &[u8], io: &mut Io) {
        if bytes.len() < io.settings.thresholds.write_through
            && self.write_state == WriteState::Open
        {
            io.counters.reply_bytes += bytes.len() as u64;
            self.output.push(bytes);
        } else {
            self.write_now(bytes, io);
        }
        io.woken.push(self.id);
    }

    /// Adds a whole reply, and counts it in the metrics if it is an error. It is for replies that
    /// no link has counted.
    pub(crate) fn answer(&mut self, stamp: Stamp, reply: &[u8], io: &mut Io) {
        io.tally.count_if_error(stamp, reply);
        self.reply(reply, io);
    }

    /// Adds a piece of a reply to its output. Messages wait until the last.
    #[inline]
    pub(crate) fn pass_on(&mut self, piece: &[u8], is_last: bool, io: &mut Io) {
        self.reply(piece, io);
        if !is_last {
            self.interrupted
                .get_or_insert_with(|| Buffer::new(io.budget.account()));
        } else if let Some(messages) = self.interrupted.take() {
            self.reply(&messages, io);
        }
    }

    /// Adds a whole frame that no request has asked for, such as a message, to its output.
    pub(crate) fn notify(&mut self, frame: &[u8], io: &mut Io) {
        match &mut self.interrupted {
            Some(messages) => messages.extend(frame),
            None => self.reply(frame, io),
        }
    }

    /// Like [`notify`](Self::notify), for a frame that other clients get too.
    pub(crate) fn notify_shared(&mut self, frame: &Rc<Buffer>, io: &mut Io) {
        if self.interrupted.is_some() || self.write_state != WriteState::Open {
            return self.notify(frame, io);
        }
        io.counters.reply_bytes += frame.len() as u64;
        self.output.push_shared(frame);
        io.woken.push(self.id);
    }

    /// How many bytes wait for the client: its output, and the messages that are held until a reply
    /// ends.
    pub(crate) fn backlog(&self) -> usize {
        self.unread() + self.interrupted.as_ref().map_or(0, |it| it.len())
    }

    /// Writes its output and then `bytes`, and keeps what the stream does not take.
    pub(crate) fn write_now(&mut self, bytes: &[u8], io: &mut Io) {
        io.counters.reply_bytes += bytes.len() as u64;
        if self.write_state == WriteState::Corked && !bytes.is_empty() {
            self.write_state = WriteState::Open;
        }
        let stream = Stream::Client(self.id);
        if !self.is_broken() && io.write(&mut self.output, bytes, stream).is_err() {
            self.discard_output();
        }
    }

    pub(crate) fn flush(&mut self, io: &mut Io) {
        if !self.output.is_empty() {
            self.write_now(&[], io);
        }
    }

    /// Writes its output within [`GATHER_TIME`], in the hope that more comes first.
    ///
    /// The replies to one pipeline come from several nodes of a cluster, and writing each node's as they come
    /// would double the proxy's work.
    #[inline]
    pub(crate) fn flush_soon(&mut self, io: &mut Io) {
        if self.unread() >= io.settings.thresholds.write_through || io.budget.is_under_pressure() {
            self.flush(io);
        } else if self.unread() > 0 {
            io.gathering.push(self.id);
            io.timers.set(Timer::Gather, io.now + GATHER_TIME);
        }
    }

    /// Writes its output. Returns whether all has gone, so that a value can be spliced behind it.
    pub(crate) fn prepare_splice(&mut self, io: &mut Io) -> bool {
        self.flush(io);
        io.woken.push(self.id);
        self.is_clear()
    }

    /// Whether a value can be spliced to it.
    pub(crate) fn is_clear(&self) -> bool {
        self.output.is_empty() && !self.is_broken() && !self.is_closing()
    }

    pub(crate) fn note_spliced(&mut self, count: usize, io: &mut Io) {
        io.counters.reply_bytes += count as u64;
        if count > 0 {
            self.write_state = WriteState::Corked;
        }
    }

    fn discard_output(&mut self) {
        self.write_state = WriteState::Broken;
        self.output.discard();
        self.interrupted = None;
    }

    pub(crate) fn close(&mut self, io: &mut Io) {
        self.discard_output();
        io.timers.cancel(self.id);
        io.streams.close(Stream::Client(self.id));
    }
}

/// Whether it is the reset that a hasty close causes, which is not worth a line in the log.
pub(crate) fn is_reset(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ConnectionReset && error.raw_os_error().is_some()
}
