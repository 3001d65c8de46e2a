//! One cache lane: what the cache has asked on it, what that has proved, and who waits for it.

use std::collections::VecDeque;
use std::time::Duration;

use rdmux_protocol::resp::{Elements, parse_integer};

use super::admission::Admission;
use super::reads::{Kind, Read, to_resp2};
use super::store::{Entry, MAX_AGE, Store};
use super::{Proof, Round, support};
use crate::driver::{ClientId, LinkId, Time};
use crate::io::Io;
use crate::links::{Link, Piece, Taker};
use crate::resp::{PING, bulk_text, command, is_error};

/// A round that has been unanswered for this long is no longer waited for.
const PATIENCE: Duration = Duration::from_millis(250);

/// For how long a reply that is too large to keep is not fetched again.
const OVERSIZE_PAUSE: Duration = Duration::from_secs(60);

/// How much is read of any other reply than a value.
const MAX_ANSWER: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Tracker {
    link: LinkId,
    state: State,
    /// The server is a node of a cluster, so a `PING` does not show that it still serves a key.
    is_sharded: bool,
    /// The fields of the server's hashes may expire.
    has_field_expiry: bool,
    is_for_resp3: bool,
    /// Each request that awaits its reply, and its round.
    questions: VecDeque<(Question, Proof)>,
    /// The entries that the next round is to fill or test.
    queued: Vec<u64>,
    /// The last round that has been asked for, the last that has ended, and the last that has succeeded.
    asked: Proof,
    ended: Round,
    proved: Proof,
    /// The first round whose fills follow the server's last flush.
    flushed: Round,
    /// Each client, and the round whose end it awaits.
    waiters: Vec<(ClientId, Round)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Starting,
    Tracking,
    /// The server cannot support the cache. The lane is left idle, and another is tried when it has been let go.
    Refused,
}

#[derive(Clone, Copy, Debug)]
enum Question {
    Hello,
    FieldExpiry,
    Tracking,
    /// The `PING` that ends a round.
    Check,
    /// For the entry of this hash that is filled in this round.
    For(u64, Round, Part),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    /// When a key or some fields expire. It is asked before the read, so what is missing then is missing in the read.
    Expiry,
    Value,
    /// When the fields in the value expire. One that is missing by now has expired already.
    LateExpiry,
    Routing,
}

impl Tracker {
    /// Turns tracking on. The lane uses RESP3 whatever its clients do, since only that has invalidations and replies
    /// in one stream.
    pub(super) fn start(link: &mut Link, is_for_resp3: bool, io: &mut Io) -> Self {
        let mut tracker = Self {
            link: link.id(),
            state: State::Starting,
            is_sharded: true,
            has_field_expiry: true,
            is_for_resp3,
            questions: VecDeque::new(),
            queued: Vec::new(),
            asked: Proof::default(),
            ended: 0,
            proved: Proof::default(),
            flushed: 0,
            waiters: Vec::new(),
        };
        let greeting: [(_, &[&[u8]]); 3] = [
            (Question::Hello, &[b"HELLO", b"3"]),
            (
                Question::FieldExpiry,
                &[b"COMMAND", b"INFO", b"hexpire", b"hpttl"],
            ),
            (Question::Tracking, &[b"CLIENT", b"TRACKING", b"ON"]),
        ];
        for (question, words) in greeting {
            tracker.send(question, &command(words), Proof::default(), link, io);
        }
        tracker
    }

    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.is_sharded
    }

    /// The entry for a read, if it still holds as far as this lane has said.
    #[inline]
    pub(super) fn find<'a>(
        &self,
        hash: u64,
        read: Read<'_>,
        store: &'a Store,
        now: Time,
    ) -> Option<&'a Entry> {
        let entry = store.find(hash, self.link, read, now);
        entry.filter(|it| it.filled() >= self.flushed && self.state == State::Tracking)
    }

    /// The last round that has shown an entry to be current, and the last that has been asked to.
    #[inline]
    pub(super) fn proofs(&self, entry: &Entry) -> (Proof, Proof) {
        match self.is_sharded {
            true => (entry.tested(), entry.asked()),
            false => (self.proved, self.asked),
        }
    }

    pub(super) fn can_fill(&self, read: Read<'_>) -> bool {
        read.kind() != Kind::Summary || !self.has_field_expiry
    }

    /// Whether a round is worth waiting for.
    #[inline]
    pub(super) fn is_prompt(&self, io: &Io) -> bool {
        let patience = io
            .settings
            .request_timeout
            .map_or(PATIENCE, |it| PATIENCE.min(it / 2));
        let oldest = self.questions.front();
        self.state == State::Tracking && oldest.is_none_or(|(_, it)| io.now < it.at + patience)
    }

    pub(super) fn has_ended(&self, round: Round) -> bool {
        self.ended >= round
    }

    pub(super) fn has_asked(&self, round: Round) -> bool {
        self.asked.round >= round
    }

    /// Has it take part in a round. Returns false if it does already.
    pub(super) fn join(&mut self, round: Proof) -> bool {
        std::mem::replace(&mut self.asked, round).round != round.round
    }

    pub(super) fn queue(&mut self, hash: u64) {
        self.queued.push(hash);
    }

    pub(super) fn add_waiter(&mut self, client: ClientId, round: Round) {
        self.waiters.push((client, round));
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub(super) fn will_wake(&self, client: ClientId) -> bool {
        self.waiters.iter().any(|it| it.0 == client)
    }

    /// Wakes the clients that await this round or an earlier one.
    pub(super) fn wake(&mut self, round: Round, io: &mut Io) {
        for (client, _) in self.waiters.extract_if(.., |it| it.1 <= round) {
            io.woken.push(client);
        }
    }

    /// Sends the round that it has joined. Returns how many requests that has for entries.
    pub(super) fn send_round(&mut self, store: &mut Store, link: &mut Link, io: &mut Io) -> usize {
        let (round, before) = (self.asked, self.questions.len());
        let mut tests = 0;
        // An entry that has been given up and made again is there twice.
        self.queued.sort_unstable();
        self.queued.dedup();
        for hash in std::mem::take(&mut self.queued) {
            let Some(entry) = store.get_mut(hash, self.link) else {
                continue;
            };
            let (request, filled) = (entry.request().to_vec(), entry.filled());
            let Some(read) = Read::parse(&request) else {
                continue;
            };
            let question = |part| Question::For(hash, filled, part);
            if filled != round.round {
                self.send(
                    question(Part::Routing),
                    &read.routing_test(),
                    round,
                    link,
                    io,
                );
                tests += 1;
                continue;
            }
            let has_fields = read.kind() == Kind::Fields && self.has_field_expiry;
            let of_keys = read.keys().map(|key| command(&[b"PTTL", key]));
            for expiry in of_keys.chain(has_fields.then(|| read.expiry_of_named_fields())) {
                entry.await_expiry();
                self.send(question(Part::Expiry), &expiry, round, link, io);
            }
            self.send(question(Part::Value), &request, round, link, io);
        }
        let count = self.questions.len() - before - tests;
        self.send(Question::Check, PING, round, link, io);
        count
    }

    fn send(
        &mut self,
        question: Question,
        request: &[u8],
        round: Proof,
        link: &mut Link,
        io: &mut Io,
    ) {
        self.questions.push_back((question, round));
        link.send(request, Taker::Cache, io);
    }

    /// Takes a piece of an invalidation. `next` is the first round that has yet to be sent.
    pub(super) fn take_push(
        &mut self,
        piece: Piece<'_>,
        next: Round,
        store: &mut Store,
        link: &mut Link,
    ) {
        let Some(push) = link.incoming().gather(piece, MAX_ANSWER) else {
            return;
        };
        let keys = Elements::of(&push)
            .and_then(|mut it| it.nth(1))
            .and_then(Elements::of);
        match keys {
            Some(keys) => keys
                .filter_map(bulk_text)
                .for_each(|it| store.invalidate(it, next)),
            // A flush names no keys, and a list that is too long to read is taken for one.
            None => self.flushed = next,
        }
    }

    /// Takes a piece of a reply. An error says why the server cannot support the cache.
    pub(super) fn take_reply(
        &mut self,
        piece: Piece<'_>,
        (store, admission): (&mut Store, &mut Admission),
        link: &mut Link,
        io: &mut Io,
    ) -> Result<(), String> {
        let limit = match self.questions.front() {
            Some((Question::For(.., Part::Value), _)) => {
                store.longest_reply().min(store.room_left())
            }
            _ => MAX_ANSWER,
        };
        let Some(reply) = link.incoming().gather(piece, limit) else {
            return Ok(());
        };
        let Some((question, round)) = self
            .questions
            .pop_front()
            .filter(|_| self.state != State::Refused)
        else {
            return Ok(());
        };
        let is_denied = reply.starts_with(b"-NOPERM");
        let outcome = match question {
            Question::Hello => support::judge_hello(&reply).map(|it| self.is_sharded = it),
            Question::FieldExpiry => {
                self.has_field_expiry = support::may_have_any(&reply);
                Ok(())
            }
            Question::Tracking => {
                support::require("CLIENT TRACKING", &reply).map(|()| self.state = State::Tracking)
            }
            Question::Check if is_denied => support::require("PING", &reply),
            Question::Check => {
                self.ended = round.round;
                if !is_error(&reply) {
                    self.proved = round;
                }
                self.wake(round.round, io);
                Ok(())
            }
            Question::For(hash, filled, _)
                if store
                    .get_mut(hash, self.link)
                    .is_none_or(|it| it.filled() != filled) =>
            {
                Ok(())
            }
            Question::For(hash, _, part) => {
                let is_whole = reply.len() == piece.length && !is_error(&reply);
                // A denial of a key says nothing of other keys.
                let denial = (is_denied && part != Part::Value && reply.ends_with(b"command\r\n"))
                    .then(|| support::require("PTTL, HPTTL or EXISTS", &reply));
                if !is_whole
                    || self
                        .take_part(hash, part, round, reply.into_owned(), store, link, io)
                        .is_none()
                {
                    let is_oversize = piece.length > store.longest_reply();
                    store.remove(hash);
                    admission.shun(
                        hash,
                        if is_oversize { OVERSIZE_PAUSE } else { MAX_AGE },
                        io.now,
                    );
                }
                denial.unwrap_or(Ok(()))
            }
        };
        outcome.inspect_err(|_| {
            self.state = State::Refused;
            self.wake(Round::MAX, io);
        })
    }

    /// Returns `None` if the entry must be given up.
    #[expect(
        clippy::too_many_arguments,
        reason = "the fill of a hash asks a further question"
    )]
    fn take_part(
        &mut self,
        hash: u64,
        part: Part,
        round: Proof,
        reply: Vec<u8>,
        store: &mut Store,
        link: &mut Link,
        io: &mut Io,
    ) -> Option<()> {
        let entry = store.get_mut(hash, self.link)?;
        match part {
            Part::Routing => entry.note_tested(round),
            Part::Expiry | Part::LateExpiry => {
                entry.note_expiry(least_life(&reply, part == Part::LateExpiry)?)
            }
            Part::Value => {
                let read = Read::parse(entry.request())?;
                if let (Kind::Listing(step), true) = (read.kind(), self.has_field_expiry)
                    && Elements::of(&reply)?.remaining() > 0
                {
                    let request = read.expiry_of_listed_fields(&reply, step)?;
                    self.send(
                        Question::For(hash, round.round, Part::LateExpiry),
                        &request,
                        round,
                        link,
                        io,
                    );
                    entry.await_expiry();
                }
                let reply = store.keep(if self.is_for_resp3 {
                    reply
                } else {
                    to_resp2(reply)
                })?;
                store.get_mut(hash, self.link)?.note_reply(reply);
            }
        }
        Some(())
    }
}

/// The shortest time to live in a reply to `PTTL` or `HPTTL`, if any thing there expires. Returns `None` if the reply
/// is of another form, or a thing is missing that `must_exist`.
fn least_life(reply: &[u8], must_exist: bool) -> Option<Option<Duration>> {
    let list = Elements::of(reply);
    let alone = list.is_none().then_some(reply);
    let mut least = None;
    for answer in list.into_iter().flatten().chain(alone) {
        match parse_integer(answer.strip_prefix(b":")?.trim_ascii_end())? {
            -2 if must_exist => return None,
            ..0 => {}
            millis => least = Some(millis.min(least.unwrap_or(millis))),
        }
    }
    Some(least.map(|it| Duration::from_millis(it.unsigned_abs())))
}
