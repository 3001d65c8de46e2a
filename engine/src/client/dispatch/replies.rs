//! Acting on a client's replies, and on those that are late or lost.

use super::{Dispatcher, Head};
use crate::client::login::Verdict;
use crate::client::naming;
use crate::context::Context;
use crate::driver::LinkId;
use crate::io::{IN_DOUBT, Refusal, TIMED_OUT, Wait};
use crate::links::checker::Answer;
use crate::links::{Label, Link, Piece, Purpose, Role, Taker};
use crate::metrics::Stamp;
use crate::replies::Note;
use crate::resp::{error_line, is_error};

/// How much of a forwarded reply is enough to tell whether its request succeeded.
const TRACKED_PREFIX: usize = 16;
/// How much is read of a reply that is for the proxy itself.
const MAX_PRIVATE_REPLY: usize = 1 << 20;

impl Dispatcher {
    #[inline]
    pub(crate) fn handle_piece(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        piece: Piece<'_>,
        cx: &mut Context,
    ) {
        if piece.is_too_deep {
            tracing::warn!("closing a client whose reply nests deeper than --max-nesting");
            let error = "ERR rdmux will not pass on a reply that nests deeper than --max-nesting";
            let is_due = piece.is_first() && !matches!(purpose, Purpose::Job(_));
            return self.close(is_due.then_some(error), &mut cx.io);
        }
        self.binding.note_piece(piece, cx);
        let limit = match purpose {
            Purpose::Forward => {
                self.binding.replies_mut().forward(piece, &mut cx.io);
                return self.check_stream(piece, cx);
            }
            Purpose::Job(number) => {
                let router = self.router.get_or_insert_default();
                return router.handle_piece(link, number, piece, &mut self.binding, cx);
            }
            Purpose::Tracked => {
                self.binding
                    .connection()
                    .pass_on(piece.bytes, piece.is_last, &mut cx.io);
                TRACKED_PREFIX
            }
            Purpose::Private => MAX_PRIVATE_REPLY,
        };
        if let Some(reply) = cx.links[link].incoming().gather(piece, limit)
            && let Some(note) = self.binding.replies_mut().take_note()
        {
            self.handle_note(note, &reply, cx);
            self.binding.replies_mut().deliver(&mut cx.io);
            cx.io.woken.push(self.binding.client());
        }
        self.check_stream(piece, cx);
    }

    /// If a large request is answered before all of it has been sent, the server has refused it.
    /// The rest of it would be read as commands, so it must reach no link.
    #[inline]
    fn check_stream(&mut self, piece: Piece<'_>, cx: &mut Context) {
        if piece.is_last && self.is_streaming() {
            self.binding.close_lease(cx);
            self.close(None, &mut cx.io);
        }
    }

    /// Does what a request's note says. If the reply has been forwarded, `reply` is only its start.
    fn handle_note(&mut self, note: Note, reply: &[u8], cx: &mut Context) {
        let binding = &mut self.binding;
        match (note, is_error(reply)) {
            (Note::Change(change), _) => binding.apply(&change, reply, cx),
            (Note::Switch(change, name), false) => {
                let reply = &(cx.aliases).rewrite_hello(binding.client(), reply, &mut cx.io);
                binding.connection().reply(reply, &mut cx.io);
                binding.apply(&change, reply, cx);
                if let Some(name) = name {
                    binding.set_label(Label::Name, &name, cx);
                }
                self.login.handle_switch();
                self.head = Head::Answered;
            }
            (Note::Switch(..), true) => {
                binding.answer(reply, &mut cx.io);
                self.head = Head::Answered;
            }
            (Note::Label(label, value), false) => binding.set_label(label, &value, cx),
            (Note::Pause(Some(duration)), false) => cx.server.pause(duration, cx.io.now),
            (Note::Pause(None), false) => cx.server.unpause(),
            (Note::Label(..) | Note::Pause(_), true) => {}
            (Note::Urgent, _) => {
                binding.end_lease(cx);
                self.head = Head::Answered;
            }
            (Note::GetName, false) => {
                let name = naming::own_name(binding);
                binding.connection().reply(&name, &mut cx.io);
            }
            (Note::GetName, true) => {
                binding
                    .connection()
                    .answer(Stamp::default(), reply, &mut cx.io)
            }
            (Note::Barrier(step), _) => binding.handle_barrier_reply(step, reply, cx),
            (Note::Acknowledged, _) => {
                (self.router.get_or_insert_default()).handle_acknowledgement(reply, binding, cx)
            }
            (Note::Describe(name), _) => {
                binding.end_visit(cx);
                self.head = Head::Described(cx.commands.learn(name, reply, cx.io.now));
            }
        }
        if self.wait == Wait::Answer && self.replies().is_empty() {
            self.wait = Wait::Turn;
        }
    }

    /// Takes the news that a job has not run, since its run has been refused. `cause` is the node's error, if the
    /// job was alone in that run.
    pub(crate) fn handle_refused_run(
        &mut self,
        link: LinkId,
        number: u32,
        cause: Option<&[u8]>,
        cx: &mut Context,
    ) {
        if let Some(router) = &mut self.router {
            router.handle_refused_run(link, number, cause, &mut self.binding, cx);
            cx.io.woken.push(self.binding.client());
        }
    }

    /// Has a job sent again if it is a read whose link is about to be closed. Returns whether it will be.
    pub(crate) fn retry_read(&mut self, link: LinkId, number: u32, cx: &mut Context) -> bool {
        cx.io.woken.push(self.binding.client());
        (self.router.as_mut()).is_some_and(|it| it.retry_read(link, number, &mut self.binding, cx))
    }

    pub(in crate::client) fn handle_answer(&mut self, answer: Answer, cx: &mut Context) {
        if self.login.is_resetting() {
            self.leave_feeds(cx);
            self.router = None;
        }
        let verdict = match answer {
            Ok(reply) => self.login.handle_answer(reply, &mut self.binding, cx),
            Err(Refusal::Unreachable(_)) => Verdict::Close(None),
            Err(refusal) => Verdict::Close(Some(refusal.to_reply())),
        };
        match verdict {
            Verdict::Pending => return,
            Verdict::Proceed => {}
            Verdict::Reply(reply) => {
                self.binding.answer(&reply, &mut cx.io);
                self.head = Head::Answered;
            }
            Verdict::Close(error) => {
                self.binding.answer(&error.unwrap_or_default(), &mut cx.io);
                self.close(None, &mut cx.io);
            }
        }
        self.wait = Wait::Turn;
        self.restart_timeout();
        cx.io.woken.push(self.binding.client());
    }

    /// Answers a request that has passed `--request-timeout`. Returns whether it has, so that the late
    /// reply must go to nobody.
    pub(crate) fn handle_timeout(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        cx: &mut Context,
    ) -> bool {
        if self.may_be_blocked() || self.is_streaming() || self.paused_links.contains(link) {
            return false;
        }
        let error = error_line(TIMED_OUT);
        self.binding.timeouts().note_timeout(link);
        match (purpose, &mut self.router) {
            // The error would land inside a reply, so the client can only be left waiting or be closed.
            _ if cx.links[link].is_answering(self.binding.client()) => {
                let timeout = cx.io.settings.request_timeout.unwrap_or_default();
                if !cx.links[link].has_been_quiet(timeout, cx.io.now) {
                    return false;
                }
                self.close(None, &mut cx.io);
            }
            (Purpose::Job(number), Some(router)) => {
                return router.fail_job(number, error, false, &mut self.binding, cx);
            }
            (Purpose::Forward, _) if !self.binding.session().is_in_transaction() => {
                (self.binding.replies_mut()).forward(Piece::whole(&error), &mut cx.io);
            }
            // The state of its connection is unknown from here on.
            _ => self.close(Some(TIMED_OUT), &mut cx.io),
        }
        true
    }

    /// Takes the news that the server, or the way to it, has ended a link. The end of its feeds is what
    /// closes a subscriber, if a kill of its user would end one.
    pub(crate) fn handle_loss(&mut self, lost: &Link, cx: &mut Context) {
        let has_feed = (self.subscriber.as_ref())
            .is_some_and(|it| it.has_feed_of_its_login(&self.binding, cx));
        if !has_feed && !self.binding.is_pinned() {
            self.let_go_if_paused(&cx.io);
            self.binding.handle_loss(lost, cx);
        }
    }

    /// Deals with the end of the client's lease or feed.
    pub(in crate::client) fn handle_own_link_lost(&mut self, link: &Link, cx: &mut Context) {
        let is_fatal = match link.role() {
            Role::Feed(..) => {
                self.binding.handle_feed_lost(link.id());
                // If the client's input has ended, the requests that it has already sent must still run.
                self.binding.is_pinned() && !link.is_shut_down()
            }
            _ => {
                self.binding.take_lease();
                // In a cluster, a watch that was on the lease is found to be lost at `EXEC`.
                self.has_one_server && self.binding.session().is_in_transaction()
            }
        };
        if is_fatal {
            self.close(None, &mut cx.io);
        }
        cx.io.woken.push(self.binding.client());
    }

    /// Deals with a reply that will never come.
    ///
    /// The command may have run, so it is neither sent again nor reported to have failed. The
    /// client is closed, as a direct connection would have been. In a cluster that would take its
    /// other slots down too, so there it gets an error that says that the command may have run.
    pub(crate) fn handle_reply_lost(&mut self, link: &Link, taker: Taker, cx: &mut Context) {
        match (taker, &mut self.router) {
            (Taker::Client(_, Purpose::Job(number)), Some(router)) => {
                let error = error_line(&format!(
                    "ERR rdmux lost its link to {}, so this command {IN_DOUBT}",
                    link.address()
                ));
                cx.io.counters.unserved_requests += 1;
                router.fail_job(number, error, true, &mut self.binding, cx);
            }
            _ => self.close(None, &mut cx.io),
        }
    }
}
