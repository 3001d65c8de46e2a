//! One job: where its request is, and how much of its reply has come.

use super::{KeyHash, Kind, Merger, Task};
use crate::buffers::Buffer;
use crate::driver::LinkId;
use crate::io::Io;
use crate::links::{Link, Piece, Taker};
use crate::metrics::Stamp;
use crate::routing::Redirects;

/// What a job costs besides its request and its reply: its place in a queue that grows by doubling, its
/// allocations, its chain, and its link's record of it.
pub(crate) const JOB_OVERHEAD: usize = 2 * size_of::<Job>() + 192;

#[derive(Debug)]
pub(crate) struct Job {
    task: Task,
    stamp: Stamp,
    state: State,
    /// The length of its request.
    length: usize,
    /// Its request while that waits to be sent, and then its reply.
    bytes: Buffer,
    ends_pipeline: bool,
    wrapping: Wrapping,
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Waiting,
    /// The link keeps its request, from this position of its output on.
    Sent(LinkId, u64),
    /// Its reply is going straight to the client.
    Streaming(LinkId),
    Done,
}

/// Whether a job was last sent in a run. A script can return any error, even the words of a redirect. In a run
/// there is no doubt, since the node's own refusal comes outside the reply to `EXEC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wrapping {
    Bare,
    InRun,
    /// Its run has been refused, and its reply is the node's reason.
    TurnedAway,
    /// Its run has been refused for something that may not hold outside a transaction, such as `maxmemory`.
    MustBeBare,
}

/// The state that few jobs need, boxed so that the rest stay small.
#[derive(Debug, Default)]
struct Extras {
    /// How many replies of the *preamble* are still to come. Those are a transaction's replies to
    /// `MULTI` and to the queueing of each command, which come before the reply that counts.
    preamble: u32,
    /// The first error among those.
    preamble_error: Option<Box<[u8]>>,
    /// It has come back from a node without having run.
    has_returned: bool,
    redirects: Option<Redirects>,
    part: Option<Part>,
}

/// A job's place among those of one request.
#[derive(Debug)]
pub(crate) enum Part {
    /// How to merge their replies, how many they are, and how many have ended.
    First(Merger, usize, usize),
    /// How many are before it.
    Later(u32),
}

impl Part {
    pub(crate) fn all(count: usize, merger: Merger) -> impl Iterator<Item = Self> {
        std::iter::once(Self::First(merger, count, 0)).chain((1..count as u32).map(Self::Later))
    }
}

/// What the end of its link has done to a job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loss {
    /// It may or may not have run.
    Unanswered,
    /// The client has had part of the reply.
    CutShort,
}

impl Job {
    /// A job that waits to be sent.
    #[inline]
    pub(crate) fn new(task: Task, stamp: Stamp, mut request: Buffer) -> Self {
        request.add_overhead(JOB_OVERHEAD);
        Self {
            task,
            stamp,
            state: State::Waiting,
            length: request.len(),
            bytes: request,
            ends_pipeline: false,
            wrapping: Wrapping::Bare,
            extras: None,
        }
    }

    pub(crate) fn with_part(mut self, part: Part) -> Self {
        self.extras().part = Some(part);
        self
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    fn part(&self) -> Option<&Part> {
        self.extras.as_ref()?.part.as_ref()
    }

    pub(crate) fn task(&self) -> &Task {
        &self.task
    }

    /// Its request, while it waits to be sent.
    pub(crate) fn request(&self) -> &[u8] {
        if self.is_waiting() { &self.bytes } else { &[] }
    }

    /// The node's last reply, unless that has gone straight to the client.
    pub(crate) fn reply(&self) -> &[u8] {
        if self.is_waiting() { &[] } else { &self.bytes }
    }

    /// For a transaction, the first error among the replies that came before that to `EXEC`.
    pub(crate) fn preamble_error(&self) -> Option<&[u8]> {
        self.extras.as_ref()?.preamble_error.as_deref()
    }

    pub(crate) fn redirects(&self) -> Option<&Redirects> {
        self.extras.as_ref()?.redirects.as_ref()
    }

    pub(crate) fn redirects_mut(&mut self) -> &mut Option<Redirects> {
        &mut self.extras().redirects
    }

    /// Whether it has come back from a node without having run. It is then in flight alone on its slot.
    pub(crate) fn has_returned(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.has_returned)
    }

    pub(crate) fn wrapping(&self) -> Wrapping {
        self.wrapping
    }

    pub(crate) fn set_wrapping(&mut self, wrapping: Wrapping) {
        self.wrapping = wrapping;
    }

    pub(crate) fn pipeline_key(&self) -> Option<KeyHash> {
        self.task.pipeline_key().filter(|_| !self.has_returned())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting)
    }

    pub(super) fn is_streaming(&self) -> bool {
        matches!(self.state, State::Streaming(_))
    }

    #[inline]
    pub(super) fn blocked_on(&self) -> Option<LinkId> {
        match (self.task.kind, &self.state) {
            (Kind::Blocking, &State::Sent(link, _)) => Some(link),
            _ => None,
        }
    }

    pub(super) fn may_need(&self, link: LinkId) -> bool {
        match self.state {
            State::Waiting => true,
            State::Sent(on, _) | State::Streaming(on) => on == link,
            State::Done => false,
        }
    }

    pub(super) fn loss(&self) -> Option<Loss> {
        match self.state {
            State::Sent(..) => Some(Loss::Unanswered),
            State::Streaming(_) => Some(Loss::CutShort),
            State::Waiting | State::Done => None,
        }
    }

    pub(super) fn ends_pipeline(&self) -> bool {
        self.ends_pipeline
    }

    pub(super) fn end_pipeline(&mut self) {
        self.ends_pipeline = true;
    }

    /// For the first job of a request, how many jobs that request has.
    #[inline]
    pub(super) fn parts(&self) -> usize {
        match self.part() {
            Some(&Part::First(_, count, _)) => count,
            _ => 1,
        }
    }

    #[inline]
    pub(super) fn parts_before(&self) -> Option<u32> {
        match *self.part()? {
            Part::First(..) => Some(0),
            Part::Later(before) => Some(before),
        }
    }

    #[inline]
    pub(super) fn merger(&self) -> Option<&Merger> {
        match self.part()? {
            Part::First(merger, ..) => Some(merger),
            Part::Later(_) => None,
        }
    }

    pub(super) fn count_ended_part(&mut self) {
        if let Some(Part::First(.., ended)) = self.extras.as_mut().and_then(|it| it.part.as_mut()) {
            *ended += 1;
        }
    }

    /// For the first job of a request, whether all of that request's jobs are done.
    #[inline]
    pub(super) fn is_answered(&self) -> bool {
        match self.part() {
            Some(Part::First(_, count, ended)) => ended == count,
            _ => matches!(self.state, State::Done),
        }
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Sends a request of which it needs no copy, since it has not had to wait.
    #[inline]
    pub(crate) fn send_at_once(
        &mut self,
        request: &[u8],
        taker: Taker,
        link: &mut Link,
        io: &mut Io,
    ) {
        link.expect(taker, self.stamp, io.now);
        self.state = State::Sent(link.id(), link.write_and_keep(request, io));
        self.length = request.len();
        self.bytes.set_held_elsewhere(self.length);
    }

    /// Sends it, on its own or as part of a run.
    pub(crate) fn send(&mut self, is_in_run: bool, taker: Taker, link: &mut Link, io: &mut Io) {
        if self.wrapping != Wrapping::MustBeBare {
            self.wrapping = if is_in_run {
                Wrapping::InRun
            } else {
                Wrapping::Bare
            };
        }
        let preamble = match self.task.kind {
            Kind::MultiCheck => 1,
            Kind::Exec { commands, .. } => 1 + commands,
            _ => 0,
        };
        if preamble > 0 {
            (self.extras().preamble, self.extras().preamble_error) = (preamble, None);
        }
        (0..preamble).for_each(|_| link.expect(taker, Stamp::default(), io.now));
        link.expect(taker, self.stamp, io.now);
        self.state = State::Sent(link.id(), link.write_and_keep(&self.bytes, io));
        self.bytes.clear();
        self.bytes.set_held_elsewhere(self.length);
    }

    /// Returns whether a piece of the reply can go straight to the client. One that could be a redirect cannot.
    #[inline]
    pub(super) fn try_stream(&mut self, piece: Piece<'_>) -> bool {
        if let State::Sent(link, _) = self.state
            && matches!(self.task.kind, Kind::Plain | Kind::Script | Kind::Blocking)
            && self.part().is_none()
            && piece.is_first()
            && piece.bytes[0] != b'-'
        {
            self.state = State::Streaming(link);
        }
        self.is_streaming()
    }

    /// Keeps a piece of a reply. Returns whether the last reply is whole.
    #[inline]
    pub(super) fn take_piece(&mut self, piece: Piece<'_>) -> bool {
        self.bytes.extend(piece.bytes);
        match &mut self.extras {
            Some(extras) if piece.is_last && extras.preamble > 0 => {
                extras.preamble -= 1;
                if self.bytes.starts_with(b"-") && extras.preamble_error.is_none() {
                    extras.preamble_error = Some(self.bytes[..].into());
                }
                self.bytes.clear();
                false
            }
            _ => piece.is_last,
        }
    }

    /// Takes its request back from the link that it went on, which keeps it until the reply has been taken.
    pub(crate) fn retry(&mut self, link: &Link) {
        if let State::Sent(_, start) = std::mem::replace(&mut self.state, State::Waiting) {
            self.bytes.clear();
            self.bytes.set_held_elsewhere(0);
            self.bytes
                .extend(&link.kept(start..start + self.length as u64));
        }
        self.extras().has_returned = true;
    }

    /// Ends it, with the node's reply or with this one. Returns whether it is known to have run.
    #[inline]
    pub(super) fn finish(&mut self, reply: Option<&[u8]>) -> bool {
        if let Some(reply) = reply {
            self.bytes.clear();
            self.bytes.extend(reply);
        }
        let was_sent = !self.is_waiting();
        self.state = State::Done;
        self.bytes.set_held_elsewhere(0);
        was_sent && !self.bytes.starts_with(b"-")
    }
}
