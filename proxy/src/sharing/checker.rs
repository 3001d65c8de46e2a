//! The link on which logins are checked, and on which the server is asked whether it needs one.
//!
//! It asks one question at a time, because some servers do not answer a failed `AUTH` while another
//! reply is pending. Clients that wait with the same question share an answer that lets them in.
//! Only those that were waiting before it was sent do, so no answer is ever stale.

use std::collections::VecDeque;
use std::mem;

use super::client::ClientId;
use super::identity::command;
use super::link::{Duty, Purpose};
use super::login::Then;
use super::pool::Backoff;
use super::{Refusal, Sharing, error_text};

#[derive(Debug, Default)]
pub(super) struct Checker {
    link: Option<usize>,
    waiting: VecDeque<Check>,
    /// The checks whose question has been sent.
    asked: Vec<Check>,
    /// Whether the next reply is to the `RESET` before the question.
    is_resetting: bool,
    /// Before 6.2, Redis has no `RESET`, and only a new link has no login.
    pub(super) lacks_reset: bool,
    pub(super) backoff: Backoff,
}

#[derive(Debug)]
struct Check {
    client: ClientId,
    question: Question,
    then: Then,
    is_retry: bool,
}

#[derive(PartialEq, Eq)]
pub(super) enum Question {
    /// Does a new connection need a password?
    Probe,
    /// This `AUTH`.
    Login(Vec<u8>),
    /// This request, as from a client that has not logged in.
    Anonymous(Vec<u8>),
}

impl std::fmt::Debug for Question {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The requests may hold passwords.
        f.write_str("Question")
    }
}

impl Sharing {
    /// Suspends a client until the server has answered.
    pub(super) fn ask(&mut self, key: usize, question: Question, then: Then) {
        let client = &mut self.clients[key];
        client.is_suspended = true;
        self.checker.waiting.push_back(Check {
            client: client.id,
            question,
            then,
            is_retry: false,
        });
    }

    pub(super) fn run_checker(&mut self) {
        let (checker, clients) = (&mut self.checker, &self.clients);
        if checker.waiting.is_empty() || !checker.asked.is_empty() {
            return;
        }
        let is_there = |id: ClientId| clients.get(id.key()).is_some_and(|client| client.id == id);
        checker.waiting.retain(|check| is_there(check.client));
        if let Some(at) = checker
            .backoff
            .retry_at
            .filter(|&at| at > self.io.reactor.now())
        {
            return self.schedule_upkeep(at);
        }
        let Some(first) = checker.waiting.pop_front() else {
            return;
        };
        let (request, needs_reset) = match &first.question {
            Question::Probe => (command(&[b"PING"]), true),
            Question::Login(request) => (request.clone(), false),
            Question::Anonymous(request) => (request.clone(), true),
        };
        let is_anonymous = matches!(first.question, Question::Anonymous(_));
        let (same, others): (Vec<_>, Vec<_>) = (checker.waiting.drain(..))
            .partition(|check| !is_anonymous && check.question == first.question);
        checker.waiting.extend(others);
        checker.asked.push(first);
        checker.asked.extend(same);

        checker.is_resetting = needs_reset && !checker.lacks_reset;
        let is_stale = needs_reset && checker.lacks_reset;
        if let Some(old) = checker.link.filter(|&link| is_stale || self.is_stale(link)) {
            self.checker.link = None;
            self.remove_link(old);
        }
        let link = (self.checker.link).unwrap_or_else(|| self.open_link(Duty::Checker, self.home));
        self.checker.link = Some(link);
        if self.checker.is_resetting {
            self.send_own(link, &command(&[b"RESET"]), Purpose::Check);
        }
        if !(self.checker.is_resetting && is_anonymous) {
            self.send_own(link, &request, Purpose::Check);
        }
    }

    pub(super) fn handle_check_reply(&mut self, reply: &[u8]) {
        let checker = &mut self.checker;
        if mem::take(&mut checker.is_resetting) {
            let Some(link) = checker.link else {
                return;
            };
            if reply == b"+RESET\r\n" {
                // It may hold a login, so it has waited until the link is idle.
                if let Some(Question::Anonymous(request)) =
                    checker.asked.first().map(|check| &check.question)
                {
                    let request = request.clone();
                    self.send_own(link, &request, Purpose::Check);
                }
            } else {
                let refusals = [&b"-ERR unknown command"[..], b"-NOAUTH", b"-NOPERM"];
                checker.lacks_reset = refusals.iter().any(|start| reply.starts_with(start));
                let refusal = (!checker.lacks_reset).then(|| Refusal::NoLink(error_text(reply)));
                self.remove_link(link);
                self.handle_checker_lost(refusal);
            }
            return;
        }
        checker.backoff = Backoff::default();
        let mut asked = mem::take(&mut checker.asked);
        // Each failed login goes to the server, which counts and logs them.
        if matches!(
            asked.first(),
            Some(Check {
                question: Question::Login(_),
                ..
            })
        ) && reply != b"+OK\r\n"
        {
            checker.waiting.extend(asked.drain(1..));
        }
        for check in asked {
            if let Some(client) = self.client(check.client) {
                client.is_suspended = false;
                self.handle_answer(check.client.key(), check.then, reply);
            }
        }
    }

    /// Asks again on the route that is now in use.
    pub(super) fn move_checker(&mut self, link: usize) {
        self.remove_link(link);
        self.repeat_checks();
    }

    pub(super) fn repeat_checks(&mut self) {
        self.checker
            .asked
            .iter_mut()
            .for_each(|check| check.is_retry = false);
        self.checker.backoff = Backoff::default();
        self.handle_checker_lost(None);
    }

    /// `refusal` is why the link could not be used, if that is known.
    pub(super) fn handle_checker_lost(&mut self, refusal: Option<Refusal>) {
        let checker = &mut self.checker;
        checker.link = None;
        let mut failed = mem::take(&mut checker.asked);
        let reason = if let Some(Refusal::NoLink(reason)) = refusal {
            checker.backoff.fail(self.io.reactor.now());
            failed.extend(checker.waiting.drain(..));
            reason
        } else {
            // It may have been closed for idleness just as it was asked. A probe or a login can be
            // repeated; a client's command cannot.
            let can_repeat = |check: &mut Check| {
                !check.is_retry && !matches!(check.question, Question::Anonymous(_))
            };
            for check in failed.extract_if(.., can_repeat) {
                checker.waiting.push_front(Check {
                    is_retry: true,
                    ..check
                });
            }
            "ERR rdmux lost its link to the server".into()
        };
        for check in failed {
            if self.client(check.client).is_some() {
                self.dismiss_with(check.client.key(), &reason);
            }
        }
    }
}
