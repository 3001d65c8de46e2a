//! The queue of login checks, and the *checker*, the link on which they are made.
//!
//! One question is asked at a time, because some servers do not answer a failed `AUTH` while another
//! reply is pending. Clients that wait with the same question share an answer that lets them in.
//! Only those that were waiting before it was sent do, so no answer is ever stale.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use rdmux_protocol::session::{Change, Identity, Login};

use super::{Link, Links, Role, Taker};
use crate::driver::{ClientId, LinkId, LinkKind, Time};
use crate::io::{Backoff, Io, Refusal, Timer};
use crate::resp::{OK, PING, bulk_text, command, noauth};
use crate::routing::Restriction;

/// How long the checker may be silent before the other links are pinged too.
const SUSPECT_AFTER: Duration = Duration::from_millis(250);
/// How long the checker may be silent before it is replaced.
const REPLACE_AFTER: Duration = Duration::from_secs(1);

/// How long [`Silence::Ending`] lasts.
const SETTLING: Duration = Duration::from_millis(100);

/// How a server or a gateway starts the error with which it turns a new connection away.
const TURNED_AWAY: [&[u8]; 3] = [b"-ERR max number of clients", b"-DENIED", b"-ERR rdmux"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    /// Does a new connection need a password?
    Probe,
    /// Is this `AUTH` accepted?
    Login(Arc<[u8]>),
    /// What does a connection that has not logged in get for this client's request?
    Anonymous(ClientId, Arc<[u8]>),
    /// Which commands does the server [keep for local clients](crate::routing::restriction)? It is asked with this login.
    Restrictions(Option<Login>),
}

/// The server's reply, or why the question could not be put.
pub(crate) type Answer = Result<Arc<[u8]>, Refusal>;

/// How long the checker has gone unanswered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Silence {
    Suspected,
    /// The checker is replaced each second until one is answered.
    Confirmed,
    /// A new checker was answered at this time. The answers are held back for a moment, in which any other
    /// link that is alive will speak too.
    Ending(Time),
    /// That moment has passed.
    Ended,
}

#[derive(Debug, Default)]
pub(crate) struct Checker {
    /// The questions that wait, oldest first, and who has asked each.
    queue: VecDeque<Question>,
    askers: HashMap<Question, VecDeque<ClientId>>,
    /// The clients that still want their answers. Others are skipped when they come up.
    waiting: HashSet<ClientId>,
    stage: Stage,
    answers: VecDeque<(ClientId, Answer)>,
    link: Option<LinkId>,
    backoff: Backoff,
    /// When the question that is on the checker was sent.
    asked_at: Time,
    silence: Option<Silence>,
    /// The checker was lost, and has answered nothing since.
    is_retrying: bool,
    /// Before 6.2, Redis has no `RESET`, and only a new link has no login.
    lacks_reset: bool,
    /// Whether a new link is logged in by its TLS certificate, if that is known. `RESET` would log it out.
    has_certificate_user: Option<bool>,
}

/// A request that makes the checker ready for a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Preface {
    /// `ACL WHOAMI`, on a new link.
    WhoAmI,
    /// `RESET`, which logs it out.
    Reset,
    LogIn,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Idle,
    /// The next reply is to a request that goes before the question.
    Preparing(Preface, Question, VecDeque<ClientId>),
    /// The next reply is to the question.
    Asked(Question, VecDeque<ClientId>),
}

impl Checker {
    /// The answer comes from [`poll_answer`](Self::poll_answer).
    pub(crate) fn ask(&mut self, client: ClientId, question: Question) {
        self.waiting.insert(client);
        self.enqueue(question, [client].into());
    }

    /// For a client that has gone.
    pub(crate) fn forget(&mut self, client: ClientId) {
        self.waiting.remove(&client);
    }

    pub(crate) fn will_answer(&self, client: ClientId) -> bool {
        self.waiting.contains(&client)
    }

    /// Whether answers are [held back](Silence::Ending), which is not the server's delay.
    pub(crate) fn is_holding_answers(&self) -> bool {
        matches!(self.silence, Some(Silence::Ending(_)))
    }

    pub(crate) fn poll_answer(&mut self) -> Option<(ClientId, Answer)> {
        if self.is_holding_answers() {
            return None;
        }
        let (client, answer) = self.answers.pop_front()?;
        self.waiting.remove(&client);
        Some((client, answer))
    }

    /// Whether `RESET` makes a connection the same as a new one.
    pub(crate) fn can_reset(&self) -> bool {
        !self.lacks_reset && self.has_certificate_user != Some(true)
    }

    /// Asks the next question, if the checker is free.
    #[inline]
    pub(crate) fn run(&mut self, links: &mut Links, io: &mut Io) {
        while matches!(self.stage, Stage::Idle) && !self.queue.is_empty() {
            if let Some(at) = self.backoff.pending(io.now) {
                return io.timers.set(Timer::Retry, at);
            }
            let Some((question, mut askers)) = self.dequeue() else {
                return;
            };
            while (askers.front()).is_some_and(|client| !self.waiting.contains(client)) {
                askers.pop_front();
            }
            if !askers.is_empty() {
                self.put(question, askers, links, io);
            }
        }
    }

    fn put(
        &mut self,
        question: Question,
        askers: VecDeque<ClientId>,
        links: &mut Links,
        io: &mut Io,
    ) {
        let (login, node) = (question.login(), io.topology.home());
        // Valkey's RDMA port has no TLS.
        if self.link.is_some_and(|id| io.streams.must_drain(id)) {
            self.has_certificate_user = Some(false);
        }
        let needs_new_link =
            login.is_none() && (self.lacks_reset || self.has_certificate_user != Some(false));
        let is_unfit = |&mut id: &mut LinkId| links[id].node() != node || needs_new_link;
        if let Some(old) = self.link.take_if(is_unfit) {
            links.recycle(old, io);
        }
        let open = || links.open(Role::Checker, LinkKind::Checker, node, login.as_ref(), io);
        let id = *self.link.get_or_insert_with(open);
        self.asked_at = io.now;
        io.timers.set(Timer::Checker, io.now + SUSPECT_AFTER);
        let preface = match (&question, login) {
            (Question::Restrictions(_), Some(_)) => Some(Preface::LogIn),
            (_, Some(_)) => None,
            _ if self.lacks_reset => None,
            _ if needs_new_link => Some(Preface::WhoAmI),
            _ => Some(Preface::Reset),
        };
        self.send(preface, question, askers, &mut links[id], io);
    }

    /// Sends a question, or what must go before it.
    fn send(
        &mut self,
        preface: Option<Preface>,
        question: Question,
        askers: VecDeque<ClientId>,
        checker: &mut Link,
        io: &mut Io,
    ) {
        let request = match preface {
            None => question.to_request(),
            Some(Preface::WhoAmI) => command(&[b"ACL", b"WHOAMI"]),
            Some(Preface::Reset) => command(&[b"RESET"]),
            Some(Preface::LogIn) => question
                .login()
                .map(|it| it.to_request())
                .unwrap_or_default(),
        };
        checker.send(&request, Taker::Checker, io);
        // Any other question must wait, since it would run if the RESET failed.
        if preface == Some(Preface::Reset) && question == Question::Probe {
            checker.send(PING, Taker::Checker, io);
        }
        self.stage = match preface {
            Some(preface) => Stage::Preparing(preface, question, askers),
            None => Stage::Asked(question, askers),
        };
    }

    /// Replaces a checker that has been silent for too long. Returns the silence if it has changed.
    pub(crate) fn handle_deadline(&mut self, links: &mut Links, io: &mut Io) -> Option<Silence> {
        if let Some(Silence::Ending(at)) = self.silence {
            io.timers
                .set(Timer::Checker, (at + SETTLING).max(io.now + SETTLING / 2));
            return self
                .silence
                .take_if(|_| io.now >= at + SETTLING)
                .map(|_| Silence::Ended);
        }
        let checker = self.link.filter(|_| !matches!(self.stage, Stage::Idle))?;
        io.timers.set(Timer::Checker, io.now + SUSPECT_AFTER);
        // A client's own request must not be sent twice, so a checker that holds one is replaced
        // only if other questions are waiting.
        let is_needed = !matches!(self.stage, Stage::Asked(Question::Anonymous(..), _))
            || !self.queue.is_empty();
        let silence = match io.now.since(self.asked_at) {
            _ if !links[checker].is_connected() => return None,
            waited if waited < SUSPECT_AFTER => return None,
            waited if waited < REPLACE_AFTER || !is_needed || self.silence.is_none() => {
                Silence::Suspected
            }
            // A checker on Valkey's RDMA port is kept. No load balancer stands in front of that
            // port, so a new link would fare no better, and each close costs the server.
            _ if io.streams.must_drain(checker) => Silence::Confirmed,
            _ => {
                self.relocate(links, io);
                Silence::Confirmed
            }
        };
        let is_news = self.silence < Some(silence);
        self.silence = self.silence.max(Some(silence));
        is_news.then_some(silence)
    }

    pub(crate) fn handle_reply(&mut self, reply: &[u8], links: &mut Links, io: &mut Io) {
        self.silence = match self.silence {
            Some(Silence::Confirmed) => {
                io.timers.set(Timer::Checker, io.now + SETTLING);
                Some(Silence::Ending(io.now))
            }
            silence => silence.filter(|it| matches!(it, Silence::Ending(_))),
        };
        // Such an error says nothing about the login. The server has turned the link away, and is
        // about to close it.
        if TURNED_AWAY.iter().any(|start| reply.starts_with(start)) {
            self.close(links, io);
            return self.handle_loss(Some(Refusal::turned_away(reply)), io);
        }
        match (mem::take(&mut self.stage), self.link) {
            (Stage::Preparing(Preface::WhoAmI, question, askers), Some(id)) => {
                self.has_certificate_user = names_another_user(reply);
                let reset = (self.has_certificate_user == Some(false)).then_some(Preface::Reset);
                self.send(reset, question, askers, &mut links[id], io);
            }
            (Stage::Preparing(_, Question::Probe, askers), _) if reply == b"+RESET\r\n" => {
                self.stage = Stage::Asked(Question::Probe, askers);
            }
            (Stage::Preparing(_, question, askers), Some(id)) if reply.starts_with(b"+") => {
                self.send(None, question, askers, &mut links[id], io);
            }
            (Stage::Preparing(Preface::LogIn, _, askers), _) => {
                self.answer(askers, &Ok(reply.into()));
            }
            (Stage::Preparing(_, question, askers), _) => {
                let refusals = [&b"-ERR unknown command"[..], b"-NOAUTH", b"-NOPERM"];
                self.lacks_reset = refusals.iter().any(|start| reply.starts_with(start));
                self.enqueue(question, askers);
                self.close(links, io);
                if !self.lacks_reset {
                    self.handle_loss(Some(Refusal::turned_away(reply)), io);
                }
            }
            (Stage::Asked(question, mut askers), _) => {
                (self.backoff, self.is_retrying) = (Backoff::default(), false);
                // A failure is not shared: each client that gave the wrong login is checked in
                // turn, so that the server counts and logs every attempt.
                if matches!(question, Question::Login(_)) && reply != OK {
                    let first = askers.pop_front().into_iter().collect();
                    self.enqueue(question, mem::replace(&mut askers, first));
                }
                self.answer(askers, &Ok(reply.into()));
                // The checker is often the first to bring a password, and so gets the link that a lane needs.
                if self.link.is_some_and(|id| io.streams.is_misplaced(id)) {
                    self.recycle(links, io);
                }
            }
            (Stage::Idle, _) => {}
        }
    }

    /// Deals with the end of the checker. `refusal` is why it could not be used, if that is known.
    pub(crate) fn handle_loss(&mut self, refusal: Option<Refusal>, io: &mut Io) {
        self.link = None;
        self.has_certificate_user.take_if(|it| !*it);
        if let Some(refusal) = refusal {
            self.backoff.fail(io.now, &mut io.rng);
            self.withdraw(Some(refusal.clone()));
            while let Some((_, askers)) = self.dequeue() {
                self.answer(askers, &Err(refusal.clone()));
            }
        } else if !matches!(self.stage, Stage::Idle) {
            // The server may have closed it for idleness just as it was asked.
            let has_retried = mem::replace(&mut self.is_retrying, true);
            self.withdraw(has_retried.then(lost));
            self.is_retrying = !has_retried;
        }
    }

    /// Takes the news that the checker has not opened, since the server has refused the question's login or demands
    /// one. That is the answer.
    pub(crate) fn handle_login_refused(
        &mut self,
        mut reply: &[u8],
        links: &mut Links,
        io: &mut Io,
    ) {
        self.close(links, io);
        if let Stage::Preparing(_, question, askers) | Stage::Asked(question, askers) =
            mem::take(&mut self.stage)
        {
            if let Question::Anonymous(_, request) = &question {
                reply = noauth(request);
            }
            self.stage = Stage::Asked(question, askers);
        }
        self.handle_reply(reply, links, io);
    }

    /// Gives up the checker, which must be idle, so that its link can be put to another use.
    pub(super) fn recycle(&mut self, links: &mut Links, io: &mut Io) {
        if let Some(id) = self.link.take() {
            links.recycle(id, io);
        }
    }

    /// Starts afresh on a new checker, since the server is now elsewhere.
    pub(crate) fn relocate(&mut self, links: &mut Links, io: &mut Io) {
        self.close(links, io);
        self.has_certificate_user.take_if(|it| !*it);
        self.reset_backoff();
        self.withdraw(None);
    }

    /// Ends the back-off, since the failures were another route's.
    pub(crate) fn reset_backoff(&mut self) {
        self.backoff = Backoff::default();
    }

    fn close(&mut self, links: &mut Links, io: &mut Io) {
        if let Some(id) = self.link.take() {
            links.close(id, io);
        }
    }

    /// Takes back the question that is on the checker. Its askers get `error`, or with none the
    /// question waits again. A client's own request that may have run is never repeated.
    fn withdraw(&mut self, error: Option<Refusal>) {
        let (question, askers, error) = match mem::take(&mut self.stage) {
            Stage::Idle => return,
            Stage::Asked(question @ Question::Anonymous(..), askers) => {
                (question, askers, error.or(Some(lost())))
            }
            Stage::Preparing(_, question, askers) | Stage::Asked(question, askers) => {
                (question, askers, error)
            }
        };
        match error {
            Some(error) => self.answer(askers, &Err(error)),
            None => self.enqueue(question, askers),
        }
    }

    fn enqueue(&mut self, question: Question, mut askers: VecDeque<ClientId>) {
        let known = self.askers.entry(question).or_insert_with_key(|question| {
            self.queue.push_back(question.clone());
            VecDeque::new()
        });
        // The shorter list moves, so that a crowd with one wrong password takes linear time.
        if known.len() < askers.len() {
            mem::swap(known, &mut askers);
        }
        known.append(&mut askers);
    }

    fn dequeue(&mut self) -> Option<(Question, VecDeque<ClientId>)> {
        self.askers.remove_entry(&self.queue.pop_front()?)
    }

    fn answer(&mut self, askers: VecDeque<ClientId>, answer: &Answer) {
        (self.answers).extend(askers.into_iter().map(|client| (client, answer.clone())));
    }
}

/// Whether a reply to `ACL WHOAMI` shows another user than the default one. A busy server does not say.
fn names_another_user(reply: &[u8]) -> Option<bool> {
    let refused = || {
        reply
            .strip_prefix(b"-NOPERM User ")?
            .split(|&it| it == b' ')
            .next()
    };
    let user = bulk_text(reply).or_else(refused);
    (!reply.starts_with(b"-BUSY")).then(|| user.is_some_and(|it| it != b"default"))
}

fn lost() -> Refusal {
    Refusal::Unreachable("ERR rdmux lost its link to the server".into())
}

impl Question {
    fn login(&self) -> Option<Login> {
        match self {
            Self::Login(request) => Identity::default().after(&Change::of(request)?).login,
            Self::Restrictions(login) => login.clone(),
            Self::Probe | Self::Anonymous(..) => None,
        }
    }

    fn to_request(&self) -> Vec<u8> {
        match self {
            Self::Probe => PING.into(),
            Self::Restrictions(_) => Restriction::question(),
            Self::Login(request) | Self::Anonymous(_, request) => request.to_vec(),
        }
    }
}

/// Written by hand, since the requests may hold passwords.
impl fmt::Debug for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Question")
    }
}
