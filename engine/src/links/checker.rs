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

use super::{Links, Role, Taker};
use crate::driver::{ClientId, LinkId, LinkKind, PasswordCheck, Time};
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
    /// The question that is on the checker.
    inquiry: Option<Inquiry>,
    answers: VecDeque<(ClientId, Answer)>,
    link: Option<LinkId>,
    backoff: Backoff,
    /// When the question that is on the checker was sent.
    asked_at: Time,
    silence: Option<Silence>,
    /// The checker was lost, and has answered nothing since.
    is_retrying: bool,
    /// The checker may reach a server that has been left, and gets no further question.
    is_stale: bool,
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
    /// `PING`, which must show that this link needs a password. The server may have restarted without one since the
    /// client's probe, and would run the client's request.
    Ping,
}

/// A question, and the clients that wait for its answer.
#[derive(Debug)]
struct Inquiry {
    question: Question,
    askers: VecDeque<ClientId>,
    /// The next reply is to this request, or else to the question.
    preface: Option<Preface>,
}

impl Inquiry {
    /// Whether a client's own request has been sent. It may have run, so it must not be sent again.
    fn is_unrepeatable(&self) -> bool {
        matches!(self.question, Question::Anonymous(..)) && self.preface.is_none()
    }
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
        while self.inquiry.is_none() && !self.queue.is_empty() {
            if let Some(at) = self.backoff.pending(io.now) {
                return io.timers.set(Timer::Retry, at);
            }
            let (question, mut askers) = self.dequeue().expect("the queue has one");
            while (askers.front()).is_some_and(|client| !self.waiting.contains(client)) {
                askers.pop_front();
            }
            if !askers.is_empty() {
                let preface = self.prepare(&question, links, io);
                self.send(
                    Inquiry {
                        question,
                        askers,
                        preface,
                    },
                    links,
                    io,
                );
            }
        }
    }

    /// Gets a link that is fit for a question. Returns what must be sent on it first.
    fn prepare(&mut self, question: &Question, links: &mut Links, io: &mut Io) -> Option<Preface> {
        let (login, node) = (question.login(), io.topology.home());
        // Valkey's RDMA port has no TLS.
        if self.link.is_some_and(|id| io.streams.must_drain(id)) {
            self.has_certificate_user = Some(false);
        }
        let needs_new_link =
            login.is_none() && (self.lacks_reset || self.has_certificate_user != Some(false));
        let is_stale = mem::take(&mut self.is_stale);
        let is_unfit =
            |&mut id: &mut LinkId| links[id].node() != node || needs_new_link || is_stale;
        if let Some(old) = self.link.take_if(is_unfit) {
            links.recycle(old, io);
        }
        let open = || links.open(Role::Checker, LinkKind::Checker, node, login.as_ref(), io);
        self.link.get_or_insert_with(open);
        self.asked_at = io.now;
        io.timers.set(Timer::Checker, io.now + SUSPECT_AFTER);
        match (question, login) {
            (Question::Restrictions(_), Some(_)) => Some(Preface::LogIn),
            (_, Some(_)) => None,
            _ if self.lacks_reset => question.last_preface(),
            _ if needs_new_link => Some(Preface::WhoAmI),
            _ => Some(Preface::Reset),
        }
    }

    /// Sends a question, or what must go before it.
    fn send(&mut self, inquiry: Inquiry, links: &mut Links, io: &mut Io) {
        let (checker, question) = (
            &mut links[self.link.expect("it is open")],
            &inquiry.question,
        );
        let request = match (inquiry.preface, question.login()) {
            (Some(Preface::WhoAmI), _) => command(&[b"ACL", b"WHOAMI"]),
            (Some(Preface::Reset), _) => command(&[b"RESET"]),
            (Some(Preface::Ping), _) => PING.into(),
            (Some(Preface::LogIn), Some(login)) => login.to_request(),
            _ => question.to_request(),
        };
        checker.send(&request, Taker::Checker, io);
        // Any other question must wait, since it would run if the RESET failed.
        if inquiry.preface == Some(Preface::Reset) && *question == Question::Probe {
            checker.send(PING, Taker::Checker, io);
        }
        self.inquiry = Some(inquiry);
    }

    /// Replaces a checker that has been silent for too long. Returns the silence if it has changed.
    pub(crate) fn handle_deadline(&mut self, links: &mut Links, io: &mut Io) -> Option<Silence> {
        if let Some(Silence::Ending(at)) = self.silence {
            let end = at + SETTLING;
            (io.timers).set(Timer::Checker, end.max(io.now + SETTLING / 2));
            let ended = self.silence.take_if(|_| io.now >= end);
            return ended.map(|_| Silence::Ended);
        }
        let (checker, inquiry) = self.link.zip(self.inquiry.as_ref())?;
        io.timers.set(Timer::Checker, io.now + SUSPECT_AFTER);
        let is_needed = !inquiry.is_unrepeatable() || !self.queue.is_empty();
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
        let Some(mut inquiry) = self.inquiry.take() else {
            return;
        };
        match inquiry.preface.take() {
            Some(Preface::WhoAmI) => {
                self.has_certificate_user = names_another_user(reply);
                inquiry.preface = (self.has_certificate_user == Some(false))
                    .then_some(Preface::Reset)
                    .or(inquiry.question.last_preface());
                self.send(inquiry, links, io);
            }
            Some(_) if inquiry.question == Question::Probe && reply == b"+RESET\r\n" => {
                self.inquiry = Some(inquiry)
            }
            Some(Preface::Ping) if PasswordCheck::of(reply) == PasswordCheck::Demanded => {
                self.send(inquiry, links, io)
            }
            Some(Preface::Reset | Preface::LogIn) if reply.starts_with(b"+") => {
                inquiry.preface = inquiry.question.last_preface();
                self.send(inquiry, links, io)
            }
            Some(Preface::LogIn | Preface::Ping) => self.answer(inquiry.askers, &Ok(reply.into())),
            Some(Preface::Reset) => {
                let refusals = [&b"-ERR unknown command"[..], b"-NOAUTH", b"-NOPERM"];
                self.lacks_reset = refusals.iter().any(|start| reply.starts_with(start));
                self.enqueue(inquiry.question, inquiry.askers);
                self.close(links, io);
                if !self.lacks_reset {
                    self.handle_loss(Some(Refusal::turned_away(reply)), io);
                }
            }
            None => {
                (self.backoff, self.is_retrying) = (Backoff::default(), false);
                // A failure is not shared: each client that gave the wrong login is checked in
                // turn, so that the server counts and logs every attempt.
                if matches!(inquiry.question, Question::Login(_)) && reply != OK {
                    let first = inquiry.askers.pop_front().into_iter().collect();
                    self.enqueue(inquiry.question, mem::replace(&mut inquiry.askers, first));
                }
                self.answer(inquiry.askers, &Ok(reply.into()));
                // The checker is often the first to bring a password, and so gets the link that a lane needs.
                if self.link.is_some_and(|id| io.streams.is_misplaced(id)) {
                    self.recycle(links, io);
                }
            }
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
        } else if self.inquiry.is_some() {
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
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.preface = None;
            if let Question::Anonymous(_, request) = &inquiry.question {
                reply = noauth(request);
            }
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

    /// Has further questions go on a new link. A client's own request that is on this one is answered first.
    pub(crate) fn retire(&mut self, links: &mut Links, io: &mut Io) {
        match self.inquiry.as_ref().is_some_and(Inquiry::is_unrepeatable) {
            true => self.is_stale = true,
            false => self.relocate(links, io),
        }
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
    /// question waits again.
    fn withdraw(&mut self, error: Option<Refusal>) {
        if let Some(inquiry) = self.inquiry.take() {
            match error.or_else(|| inquiry.is_unrepeatable().then(lost)) {
                Some(error) => self.answer(inquiry.askers, &Err(error)),
                None => self.enqueue(inquiry.question, inquiry.askers),
            }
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
    let refusal = reply.strip_prefix(b"-NOPERM User ");
    let refused = || refusal?.split(|&it| it == b' ').next();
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

    fn last_preface(&self) -> Option<Preface> {
        matches!(self, Self::Anonymous(..)).then_some(Preface::Ping)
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
