//! A model client: when it writes, when it reads, and how it leaves.

use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{Admission, Time};

use crate::model::{Model, reply_length};
use crate::network::Wire;
use crate::oracle::{Circumstances, Oracle};
use crate::scenario::{MIN_EVICTABLE, Scenario};
use crate::script::{self, Request};
use crate::trace::{event, show};
use crate::troubles::{REST, Scope};

/// What the proxy holds for the shortest request. It rewrites an inline one, and in a cluster keeps a record of each.
const LEAST_HELD: usize = 32;

#[derive(Debug)]
pub(crate) struct Client {
    number: usize,
    script: Vec<Request>,
    oracle: Oracle,
    /// How many requests it sends before it waits for a reply.
    depth: usize,
    /// It writes all that it has begun to before it reads, as many libraries do.
    writes_first: bool,
    /// It sends nothing while it awaits a reply, and then a whole pipeline.
    sends_batches: bool,
    ending: Ending,
    state: State,
    /// How many requests it has begun to send, and the bytes of those that the stream has not taken.
    sent: usize,
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// It does nothing until then.
    asleep_until: Time,
    /// It takes a long rest once it has sent this many requests.
    rests_after: Option<usize>,
    /// When it stops waiting for a command that may block for ever.
    gives_up_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    /// It closes when it has had all its replies.
    Tidy,
    /// It ends its input after its last request, and reads on.
    HalfClose,
    /// It closes once it has begun this many requests.
    CloseAfter(usize),
    /// The same, but with a reset, which loses what is on the way.
    ResetAfter(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Active,
    HalfClosed,
    /// It has closed its socket, which is still sending what was written.
    Leaving,
    Gone,
}

impl Client {
    pub(crate) fn new(number: usize, scenario: &Scenario, rng: &mut Rng) -> Self {
        let case = scenario.case;
        let script = match case.and_then(|it| it.scripts.get(number)) {
            Some(lines) => script::spell(number, lines, scenario.script, rng),
            None => script::generate(number, scenario.script, rng),
        };
        let admission = match rng.u8(..8) {
            0 | 1 => Admission::Allowed,
            2 | 3 if scenario.script.demands_password => Admission::IfPasswordIsDemanded,
            2 if rng.u8(..8) == 0 => Admission::IfPasswordIsDemanded,
            _ => Admission::Local,
        };
        let client = Self {
            number,
            oracle: Oracle::new(scenario, admission, &script),
            depth: [1, 3, usize::MAX][rng.usize(..3)],
            writes_first: rng.u8(..4) == 0,
            sends_batches: scenario.has_cache() && rng.u8(..4) > 0,
            ending: match rng.u8(..8) {
                0 => Ending::HalfClose,
                1..4 if case.is_some() => Ending::HalfClose,
                1 => Ending::CloseAfter(rng.usize(..=script.len())),
                2 => Ending::ResetAfter(rng.usize(..=script.len())),
                _ => Ending::Tidy,
            },
            rests_after: (rng.u8(..4) == 0).then(|| rng.usize(..script.len())),
            script,
            state: State::Active,
            sent: 0,
            unsent: Vec::new(),
            received: Vec::new(),
            asleep_until: Time::default() + REST * u32::from(rng.u8(..8) == 0),
            gives_up_at: None,
        };
        event!(
            "client {number} is {admission:?}, has depth {} and ends by {:?}",
            client.depth,
            client.ending
        );
        client
    }

    pub(crate) fn oracle(&mut self) -> &mut Oracle {
        &mut self.oracle
    }

    /// Whether it awaits nothing, and is known to have had a connection as this user.
    pub(crate) fn is_idle_as(&self, user: usize) -> bool {
        !self.is_gone() && self.oracle.has_just_written_as(user, self.sent)
    }

    /// Whether a fault of this scope could touch it. Every client starts as the default user.
    pub(crate) fn is_in(&self, scope: Scope) -> bool {
        match scope {
            Scope::Everyone | Scope::User(0) => true,
            Scope::User(user) => self.script.iter().any(|it| it.logs_in_as(user)),
            Scope::Client(number) => number == self.number,
        }
    }

    /// Whether it has begun to send nothing that could leave it with state at the server, or with a dedicated link
    /// whose state the proxy is unsure of.
    pub(crate) fn is_stateless(&self, is_dedicated: bool) -> bool {
        self.script
            .iter()
            .take(self.sent + 1)
            .all(|it| match it.name() {
                "GET" | "SET" | "MGET" | "MSET" | "ECHO" | "PING" | "EVAL" | "EVALSHA"
                | "SCRIPT" => true,
                "MULTI" | "EXEC" | "DISCARD" | "AUTH" | "HELLO" | "SELECT" => !is_dedicated,
                _ => false,
            })
    }

    pub(crate) fn touch(&mut self) {
        self.oracle.touch(self.sent);
    }

    pub(crate) fn is_awake(&self, now: Time) -> bool {
        now >= self.asleep_until
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.state == State::Gone
    }

    /// False if it is pinned, it may leave in the middle of a large request, or it makes the server
    /// close a link.
    pub(crate) fn spares_rdma_links(&self) -> bool {
        let is_costly = |it: &Request| {
            [
                "blind",
                "DEBUG",
                "*x",
                "QUIT",
                "M.IMPORT",
                "M.FOLLOW",
                "SELECT 9",
                "NOSUCH",
                "CLIENT ID",
                "CLIENT UNBLOCK",
                "queue 0",
                "\"",
            ]
            .iter()
            .any(|word| it.text.contains(word) || it.bytes.contains(&0))
        };
        self.ending == Ending::Tidy && !self.script.iter().any(is_costly)
    }

    /// When it will next act of its own accord.
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let times = [Some(self.asleep_until), self.gives_up_at]
            .into_iter()
            .flatten();
        times.filter(|&at| at > now && !self.is_gone()).min()
    }

    /// What it is waiting for, for the report of a run that hangs.
    pub(crate) fn describe(&self) -> String {
        let request = self.script.get(self.oracle.settled()).map(|it| &it.text);
        format!(
            "client {} is {:?}, and awaits {request:?}",
            self.number, self.state
        )
    }

    /// Does some of what it can. Returns whether there was anything to do.
    pub(crate) fn step(
        &mut self,
        wire: &mut Wire,
        surroundings: Surroundings<'_>,
        rng: &mut Rng,
    ) -> Result<bool, String> {
        let now = surroundings.now;
        if self.is_gone() || !self.is_awake(now) {
            return Ok(false);
        }
        let mut has_acted = self.oracle.pass_over_silence(&self.script[..self.sent]);
        has_acted |= self.write(wire, surroundings, rng);
        if self.state != State::Leaving && (!self.writes_first || self.unsent.is_empty()) {
            has_acted |= self.read(wire, surroundings, rng)?;
        }
        // The proxy cannot tell when a client that skips replies, or sends no RESP, has had them all. At shutdown it
        // leaves such a client to --shutdown-timeout, which is the driver's to enforce.
        let is_uncounted = || {
            self.script[..self.sent]
                .iter()
                .any(|it| it.skips_replies() || it.text == "*x")
        };
        let may_wait =
            self.oracle.may_block(&self.script) || surroundings.is_stopping && is_uncounted();
        if !may_wait || self.sent <= self.oracle.settled() {
            self.gives_up_at = None;
        } else if self.gives_up_at.is_none() {
            self.gives_up_at = Some(now + Duration::from_millis(rng.u64(1..300)));
        }
        if has_acted && rng.u8(..60) == 0 {
            self.asleep_until = now + Duration::from_millis(1 << rng.u8(..12));
            event!(
                "client {} sleeps for {:?}",
                self.number,
                self.asleep_until.since(now)
            );
        }
        if (self
            .rests_after
            .take_if(|it| self.sent >= *it && self.unsent.is_empty()))
        .is_some()
        {
            self.asleep_until = now + REST;
        }
        Ok(self.leave(wire, now) || has_acted)
    }

    fn write(&mut self, wire: &mut Wire, surroundings: Surroundings<'_>, rng: &mut Rng) -> bool {
        let last = match self.ending {
            Ending::CloseAfter(count) | Ending::ResetAfter(count) => count,
            _ => self.script.len(),
        };
        let (before, batch) = (self.sent, rng.usize(1..12));
        let is_held = self.sends_batches && self.oracle.settled() < self.sent;
        while self.state == State::Active
            && !is_held
            && self.sent < last.min(before + batch)
            && self.sent.saturating_sub(self.oracle.settled()) < self.depth
        {
            event!(
                "client {} sends {}: {}",
                self.number,
                self.sent,
                self.script[self.sent].text.escape_debug()
            );
            self.unsent
                .extend(self.script[self.sent].naming(surroundings.latest_id));
            self.sent += 1;
            (self.oracle.history()).note_sent(surroundings.circumstances.server);
        }
        let size = if rng.u8(..4) == 0 {
            rng.usize(..=self.unsent.len())
        } else {
            self.unsent.len()
        };
        let count = wire.send(&self.unsent[..size], surroundings.capacity);
        let is_holding_back = count == size && size < self.unsent.len();
        self.unsent.drain(..count);
        self.sent > before || count > 0 || is_holding_back
    }

    fn read(
        &mut self,
        wire: &mut Wire,
        surroundings: Surroundings<'_>,
        rng: &mut Rng,
    ) -> Result<bool, String> {
        let bytes = wire.receive(if rng.u8(..4) == 0 {
            rng.usize(1..200)
        } else {
            usize::MAX
        });
        self.received.extend(&bytes);
        while let Some(length) = reply_length(&self.received) {
            let frame: Vec<_> = self.received.drain(..length).collect();
            event!("client {} gets {}", self.number, show(&frame));
            let sent = &self.script[..self.sent];
            self.oracle
                .handle_frame(&frame, sent, surroundings.circumstances)?;
            self.oracle.pass_over_silence(sent);
        }
        if wire.is_at_end() {
            self.check_close(surroundings)?;
            self.state = State::Gone;
            return Ok(true);
        }
        Ok(!bytes.is_empty())
    }

    /// The proxy may close a client only for a reason.
    fn check_close(&self, surroundings: Surroundings<'_>) -> Result<(), String> {
        let waiting = &self.script[self.oracle.settled().min(self.sent)..self.sent];
        let may_be_blocked = waiting
            .iter()
            .any(|it| matches!(it.name(), "BLPOP" | "M.FOLLOW"));
        let is_finished = self.state == State::HalfClosed
            && (may_be_blocked || self.oracle.settled() == self.script.len());
        if self.oracle.is_troubled(surroundings.circumstances)
            || surroundings.circumstances.is_short_of_memory
                && self.may_hoard(surroundings.circumstances.server)
            || surroundings.is_backlog_short && self.has_subscribed()
            || self.oracle.is_closed()
            || self.oracle.is_lost()
            || self.oracle.may_close()
            || is_finished
        {
            Ok(())
        } else if !surroundings.is_stopping {
            Err("it was closed for no reason".into())
        } else if self.state == State::HalfClosed {
            Ok(())
        } else if self.oracle.is_in_transaction() {
            Err("it was closed at shutdown, inside a transaction".into())
        } else {
            let unanswered = self.oracle.unanswered_write();
            unanswered.map_or(Ok(()), |tag| {
                Err(format!(
                    "it was closed at shutdown, and never told that {tag} ran"
                ))
            })
        }
    }

    /// Whether the proxy may have had much to hold for it. If not, it is a bystander at a memory limit.
    fn may_hoard(&self, server: &Model) -> bool {
        let waiting = &self.script[self.oracle.settled().min(self.sent)..self.sent];
        let has_much_coming = |it: &Request| {
            it.text.contains("large")
                || it.text.contains("HELLO")
                || it.name().ends_with("GET")
                    && it
                        .text
                        .split(' ')
                        .any(|key| server.longest_value(key.as_bytes()) > MIN_EVICTABLE / 2)
        };
        self.has_subscribed()
            || self.script[..self.sent]
                .iter()
                .any(|it| it.name() == "MULTI")
            || waiting.iter().any(has_much_coming)
            || waiting
                .iter()
                .map(|it| it.bytes.len().max(LEAST_HELD))
                .sum::<usize>()
                > MIN_EVICTABLE / 2
    }

    /// Whether it has sent a login as this user after it may have got feeds of its own in a cluster. The feeds log in
    /// after the password has been checked. If it is withdrawn in between, they are left with the old user, and the
    /// client must be closed.
    pub(crate) fn may_be_switching_feeds_to(&self, user: usize) -> bool {
        let has_feeds = |it: &Request| it.text == "CLIENT ID" || it.text.contains("SUBSCRIBE");
        (self.script[..self.sent].iter())
            .skip_while(|it| !has_feeds(it))
            .any(|it| it.logs_in_as(user))
    }

    fn has_subscribed(&self) -> bool {
        self.script[..self.sent]
            .iter()
            .any(|it| it.text.contains("SUBSCRIBE"))
    }

    /// Returns whether it has moved on towards its end.
    fn leave(&mut self, wire: &mut Wire, now: Time) -> bool {
        let is_written = self.sent == self.script.len() && self.unsent.is_empty();
        let next = match (self.state, self.ending) {
            (State::Gone, _) => return false,
            (State::Leaving, _) if self.unsent.is_empty() => State::Gone,
            (State::Leaving, _) => return false,
            _ if self.oracle.is_lost() || self.gives_up_at.is_some_and(|at| at <= now) => {
                State::Leaving
            }
            (_, Ending::ResetAfter(count)) if self.sent >= count => {
                wire.reset();
                State::Gone
            }
            (_, Ending::CloseAfter(count)) if self.sent >= count => State::Leaving,
            (State::Active, Ending::HalfClose) if is_written => State::HalfClosed,
            (_, Ending::Tidy) if is_written && self.oracle.settled() == self.script.len() => {
                State::Leaving
            }
            _ => return false,
        };
        event!("client {} is {next:?}", self.number);
        match next {
            State::Leaving => wire.stop_reading(),
            _ => wire.end(),
        }
        self.state = next;
        true
    }

    /// Makes the checks that have to wait until nothing more can run. Returns how many writes ran.
    pub(crate) fn finish(&mut self) -> Result<usize, String> {
        self.oracle.finish(&self.script[..self.sent])
    }
}

/// What a client must know of the rest of the run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Surroundings<'a> {
    pub(crate) now: Time,
    pub(crate) capacity: usize,
    pub(crate) is_stopping: bool,
    /// A subscriber is closed for a backlog that a few replies can make.
    pub(crate) is_backlog_short: bool,
    /// The last id that any client has had from `HELLO`.
    pub(crate) latest_id: Option<usize>,
    pub(crate) circumstances: Circumstances<'a>,
}
