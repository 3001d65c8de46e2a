//! What becomes of a job that has been sent: it is answered, redirected or lost.

use super::Router;
use crate::binding::Binding;
use crate::context::Context;
use crate::driver::scripts::lacks_script;
use crate::driver::{LinkId, NodeId};
use crate::io::{IN_DOUBT, Io, TIMED_OUT};
use crate::links::{Link, Piece};
use crate::replies::{Kind, Life, Loss, Replies, Target, Task, Wrapping};
use crate::resp::{OK, error_line, error_text, is_error};
use crate::routing::{
    Hop, Redirect, Redirects, endless_redirects, leads_elsewhere, learn_from, replicas,
};

impl Router {
    #[inline]
    pub(crate) fn handle_piece(
        &mut self,
        link: LinkId,
        number: u32,
        piece: Piece<'_>,
        binding: &mut Binding,
        cx: &mut Context,
    ) {
        cx.io.woken.push(binding.client());
        if !binding.replies_mut().take_piece(number, piece, &mut cx.io) {
            return;
        }
        let job = &binding.replies()[number];
        if job.task().has_script && lacks_script(job.reply()) {
            cx.links[link].scripts().forget();
        }
        if job.task().kind == Kind::ScriptFlush && job.reply() == OK {
            cx.io.settings.commons.scripts.flush();
        }
        if job.task().is_ordinary() && !job.reply().starts_with(b"-") {
            if job.task().may_write {
                binding.writes().note(link, cx);
            }
            return self.finish(number, None, binding.replies_mut(), &mut cx.io);
        }
        let node = cx.links[link].node();
        let reply = match self.follow_redirect(number, node, binding, cx) {
            Ok(true) => {
                let reply = binding.replies()[number].reply();
                let is_link_closing = Redirect::parse(reply) == Some(Redirect::Demoted);
                self.retry(number, &cx.links[link], binding.replies_mut());
                if is_link_closing {
                    binding.close_lease(cx);
                }
                return;
            }
            Ok(false) => {
                // A script may have written before it failed.
                let job = &binding.replies()[number];
                if job.task().may_write && (job.task().has_script || !is_error(job.reply())) {
                    binding.writes().note(link, cx);
                }
                None
            }
            Err(reply) => Some(reply),
        };
        let is_asking = (binding.replies()[number].redirects())
            .and_then(Redirects::next_hop)
            .is_some_and(|hop| hop.is_asking);
        let hop = Some(Hop { node, is_asking });
        self.end_job(number, reply, hop, binding, cx);
    }

    /// Has a job sent again on its own, since the node has refused the run that it was in. `cause` is the node's
    /// error, if the job was alone in that run.
    pub(crate) fn handle_refused_run(
        &mut self,
        link: LinkId,
        number: u32,
        cause: Option<&[u8]>,
        binding: &mut Binding,
        cx: &mut Context,
    ) {
        if binding.replies().loss(number).is_none() {
            return;
        }
        match cause {
            Some(redirect) if Redirect::parse(redirect).is_some() => {
                binding.replies_mut()[number].set_wrapping(Wrapping::TurnedAway);
                let piece = Piece::whole(redirect);
                return self.handle_piece(link, number, piece, binding, cx);
            }
            Some(_) => binding.replies_mut()[number].set_wrapping(Wrapping::MustBeBare),
            None => {}
        }
        self.retry(number, &cx.links[link], binding.replies_mut());
    }

    pub(crate) fn retry_read(
        &mut self,
        link: LinkId,
        number: u32,
        binding: &mut Binding,
        cx: &Context,
    ) -> bool {
        match binding.replies().loss(number) {
            Some(Loss::Unanswered) if binding.replies()[number].task().may_use_replica => {
                self.retry(number, &cx.links[link], binding.replies_mut());
                true
            }
            _ => false,
        }
    }

    /// Returns whether the job is to be sent again, which it is only if the node has not run it. The
    /// error is the reply for one that has been turned away, and cannot go on.
    fn follow_redirect(
        &mut self,
        number: u32,
        from: NodeId,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<bool, Vec<u8>> {
        let (&Task { kind, target, .. }, now) = (binding.replies()[number].task(), cx.io.now);
        let job = &binding.replies()[number];
        let error = match (job.reply(), job.preamble_error()) {
            (reply, _) if !reply.starts_with(b"-") => return Ok(false),
            (reply, Some(preamble_error)) if reply.starts_with(b"-EXECABORT") => {
                preamble_error.to_vec()
            }
            // MULTI itself was refused, so the commands ran one by one.
            (reply, Some(_)) if reply.starts_with(b"-ERR EXEC without") => return Ok(false),
            (reply, _) => reply[..reply.len().min(1024)].to_vec(),
        };
        if error.starts_with(b"-CLUSTERDOWN") || error.starts_with(b"-READONLY") {
            cx.io.request_topology_refresh();
        }
        cx.io.counters.unserved_requests += u64::from(error.starts_with(b"-CLUSTERDOWN"));
        // The replica is passed over from now on, so the job cannot be retried for ever. Only a
        // replica's error is believed, since a script could return the same one from any node.
        if job.task().may_use_replica
            && cx.io.topology.is_replica(from)
            && replicas::is_unfit(&error)
        {
            cx.io.note_failure(from);
            return Ok(true);
        }
        let is_in_run = job.wrapping() == Wrapping::InRun
            && cx.links.permissions(binding.pool()).may_send_runs(now);
        let redirect = match (Redirect::parse(&error), target) {
            (None, _) | (_, Target::Node(_)) => return Ok(false),
            // A pinned client is closed with its link.
            (Some(Redirect::Demoted), _) if kind != Kind::Blocking || binding.is_pinned() => {
                return Ok(false);
            }
            (Some(redirect), _)
                if kind != Kind::Script || job.wrapping() == Wrapping::TurnedAway =>
            {
                redirect
            }
            // The words are the script's own.
            (_, Target::Home) => return Ok(false),
            _ if is_in_run => return Ok(false),
            // They may be. A script that has run is turned away by every other node, so one such hop is safe.
            (Some(redirect), Target::Slot(slot))
                if job.redirects().is_none() && leads_elsewhere(redirect, slot, from, &cx.io) =>
            {
                redirect
            }
            _ => {
                cx.io.request_topology_refresh();
                return Err(error_line(&format!(
                    "ERR rdmux cannot tell whether the node or the script said \"{}\", so the script \
                     {IN_DOUBT}. It can tell if the user may run MULTI",
                    error_text(&error)
                )));
            }
        };
        let next = learn_from(redirect, from, &mut cx.io);
        self.transaction.handle_redirect(kind, binding)?;
        let redirects = binding.replies_mut()[number].redirects_mut();
        // A blocking command that was accepted and waited is now being redirected by a new move of
        // its slot, so its count of redirects starts again.
        redirects.take_if(|it| kind == Kind::Blocking && it.has_settled(now));
        let redirects = redirects.get_or_insert_with(|| Redirects::new(now));
        match redirects.follow(redirect, next, now) {
            true => Ok(true),
            false => Err(endless_redirects(&error)),
        }
    }

    /// Ends a job, with the node's reply or with the proxy's `own`. `hop` is where it was answered.
    pub(super) fn end_job(
        &mut self,
        number: u32,
        own: Option<Vec<u8>>,
        hop: Option<Hop>,
        binding: &mut Binding,
        cx: &mut Context,
    ) {
        // If no node has answered the check of `MULTI`, the client is closed. Its next commands
        // would otherwise run outside their transaction.
        let may_go_on = binding.replies()[number].task().kind != Kind::MultiCheck || own.is_none();
        let end = || (self.transaction).handle_job_end(number, own.as_deref(), hop, binding, cx);
        let amended = may_go_on.then(end).flatten();
        let own = amended.or(own);
        self.finish(number, own.as_deref(), binding.replies_mut(), &mut cx.io);
        if !may_go_on {
            binding.connection().close_after_flush(&mut cx.io);
        }
    }

    /// Has a job that its node has not run wait to be sent again. `link` is the one that it went on.
    fn retry(&mut self, number: u32, link: &Link, replies: &mut Replies) {
        let target = replies[number].task().target;
        replies[number].retry(link);
        self.chains.add_waiting(target, number);
        self.chains.end(target, true, None);
    }

    /// Marks a job as done, and passes on the replies that are due. If it has not been sent, it must be the first of
    /// its chain that waits.
    #[inline]
    fn finish(&mut self, number: u32, own: Option<&[u8]>, replies: &mut Replies, io: &mut Io) {
        let (target, was_sent) = (replies[number].task().target, !replies[number].is_waiting());
        if !was_sent {
            self.chains.take_waiting(target);
        }
        let has_run = replies.finish_job(number, own);
        (self.chains).end(target, was_sent, has_run.then_some(number));
        self.chains.shrink();
        replies.deliver(io);
    }

    /// Gives a job that was sent an error in place of its reply, since its link has ended or it has timed
    /// out. It is never sent again. Returns false if the client has had part of the reply.
    pub(crate) fn fail_job(
        &mut self,
        number: u32,
        error: Vec<u8>,
        is_link_lost: bool,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> bool {
        match binding.replies().loss(number) {
            None => {}
            Some(Loss::CutShort) if !is_link_lost => return false,
            Some(Loss::CutShort) => binding.connection().close_after_flush(&mut cx.io),
            Some(Loss::Unanswered)
                if binding.replies()[number].task().kind == Kind::Blocking
                    && binding.connection().life() == Life::InputEnded =>
            {
                binding.connection().close_after_flush(&mut cx.io);
            }
            Some(Loss::Unanswered) => {
                cx.io.woken.push(binding.client());
                // The job may yet run and leave keys watched on the lease, which therefore must not
                // be lent again.
                if let Kind::Watch | Kind::Exec { .. } = binding.replies()[number].task().kind
                    && let Some(lease) = binding.current_lease().filter(|_| !is_link_lost)
                {
                    cx.links[lease].forbid_reuse();
                    if binding.is_pinned() {
                        binding.connection().close_with_error(TIMED_OUT, &mut cx.io);
                        return true;
                    }
                }
                self.end_job(number, Some(error), None, binding, cx);
            }
        }
        true
    }
}
