//! What a job's reply means, and giving replies out in order.

use std::mem;
use std::time::Duration;

use super::job::{Detour, Kind, State, Target};
use crate::io::{error_line, error_text};
use crate::routing::Redirect;
use crate::sharing::Sharing;
use crate::sharing::client::ClientId;
use crate::sharing::lanes::{BULK_CREDIT, BULK_SIZE};
use crate::upstream::Upstream;

/// Nodes disagree for a moment when a slot changes hands. With the pauses, this takes about a second.
pub(super) const MAX_HOPS: u8 = 16;
/// How long a slot may take to move, while a command's keys are on both sides.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// The first refusals are followed at once. Then the pause doubles, from 1 ms up to this.
const PROMPT_REFUSALS: u32 = 2;
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(128);

const SPARE_BUFFERS: usize = 4096;
const SPARE_SIZE: usize = 2048;

impl Sharing {
    /// Takes a piece of a reply to a job. It closes no link, since that one is being read.
    pub(in crate::sharing) fn take_job_piece(
        &mut self,
        link: usize,
        owner: Option<ClientId>,
        number: u32,
        piece: &[u8],
        is_last: bool,
    ) {
        let length = self.links[link].incoming.length;
        let Some(client) = owner
            .and_then(|id| self.client(id))
            .filter(|client| !client.is_closing)
        else {
            return;
        };
        let key = client.id.key();
        client.bulk_credit = match length >= BULK_SIZE {
            true => BULK_CREDIT,
            false => client.bulk_credit.saturating_sub(is_last.into()),
        };
        let routing = self.routing(key);
        let (index, is_subscribed) = (routing.index(number), routing.feeds.is_subscribed());
        let job = &mut routing.jobs[index];
        let is_plain =
            job.merge.is_none() && matches!(job.kind, Kind::Plain | Kind::Script | Kind::Blocking);
        if index == 0 && is_plain && !is_subscribed && length == piece.len() && piece[0] != b'-' {
            job.state = State::Streaming(link);
        }
        if job.state == State::Streaming(link) {
            self.reply(key, piece);
        } else {
            job.reply.extend_from_slice(piece);
            self.recount(key, 0, piece.len());
            self.wake(key);
        }
        if is_last {
            self.handle_job_reply(key, index, link);
        }
    }

    fn handle_job_reply(&mut self, key: usize, index: usize, link: usize) {
        let job = &mut self.routing(key).jobs[index];
        if job.unread > 0 {
            job.unread -= 1;
            if job.reply.starts_with(b"-") && job.objection.is_none() {
                job.objection = Some(job.reply[..].into());
            }
            return self.set_reply(key, index, &[]);
        }
        if job.reply.starts_with(b"-") && self.handle_job_error(key, index, link) {
            return;
        }
        self.settle_transaction(key, index);
        self.end_job(key, index, None);
        self.deliver(key);
    }

    /// Returns whether the job is to be sent again, which it is only if the node has not run it.
    fn handle_job_error(&mut self, key: usize, index: usize, link: usize) -> bool {
        let (from, now) = (self.links[link].node, self.io.reactor.now());
        let job = &self.routing(key).jobs[index];
        let (kind, target) = (job.kind, job.target);
        let error: Box<[u8]> = match &job.objection {
            Some(objection) if job.reply.starts_with(b"-EXECABORT") => objection.clone(),
            // MULTI itself was refused, so the commands ran one by one.
            Some(_) if job.reply.starts_with(b"-ERR EXEC without") => return false,
            _ => job.reply[..job.reply.len().min(1024)].into(),
        };
        if error.starts_with(b"-CLUSTERDOWN") || error.starts_with(b"-READONLY") {
            self.io.routes.doubt();
        }
        let redirect = Redirect::parse(&error).filter(|redirect| match (redirect, target) {
            (_, Target::Node(_)) => false,
            _ if kind != Kind::Script => true,
            (Redirect::To { slot, .. }, Target::Slot(ours)) => *slot == ours,
            (_, target) => target != Target::Home,
        });
        let Some(redirect) = redirect else {
            return false;
        };
        let to = self.follow(redirect, from);
        if self.handle_watch_moved(key, index) {
            return false;
        }

        let job = &mut self.routing(key).jobs[index];
        // It found its node and blocked there, so this is a new move.
        job.detour
            .take_if(|detour| kind == Kind::Blocking && now > detour.not_before + LONGEST_PAUSE);
        let detour = job.detour.get_or_insert_with(|| {
            Box::new(Detour {
                to,
                hops: 0,
                refusals: 0,
                since: now,
                not_before: now,
            })
        });
        detour.hops = if redirect == Redirect::TryAgain {
            0
        } else {
            detour.hops + 1
        };
        detour.refusals += 1;
        if detour.hops > MAX_HOPS || now > detour.since + MAX_WAIT {
            job.objection = None;
            self.set_reply(key, index, &endless_redirects(&error));
            return false;
        }
        let pause = match detour.refusals.checked_sub(PROMPT_REFUSALS + 1) {
            Some(doublings) => LONGEST_PAUSE.min(Duration::from_millis(1 << doublings.min(16))),
            None => Duration::ZERO,
        };
        (detour.to, detour.not_before, job.state) = (to, now + pause, State::Waiting);
        self.routing(key).waiting += 1;
        self.set_reply(key, index, &[]);
        true
    }

    /// Learns from a redirect. Returns the node that it names, and whether that needs `ASKING`.
    pub(super) fn follow(&mut self, redirect: Redirect<'_>, from: usize) -> Option<(usize, bool)> {
        let Redirect::To {
            slot,
            host,
            port,
            is_lasting,
        } = redirect
        else {
            return None;
        };
        let cluster = self.cluster();
        let node = cluster.topology.find(host, port, from);
        if let Some(node) = node.filter(|_| is_lasting) {
            cluster.owners[usize::from(slot)] = Some(node as u16);
        }
        if is_lasting || node.is_none() {
            self.io.routes.doubt();
        }
        Some((node?, !is_lasting))
    }

    /// Answers a job whose link has ended. It is never sent again.
    pub(in crate::sharing) fn handle_job_lost(&mut self, key: usize, number: u32, node: &Upstream) {
        let routing = self.routing(key);
        let index = routing.index(number);
        match routing.jobs.get(index).map(|job| (job.state, job.kind)) {
            Some((State::Streaming(_), _)) => self.dismiss(key),
            Some((State::Sent(_), Kind::Blocking)) if self.clients[key].has_ended => {
                self.dismiss(key)
            }
            Some((State::Sent(_), _)) => {
                let message = format!(
                    "ERR rdmux lost its link to {}, so this command may or may not have run",
                    node.address
                );
                self.end_job(key, index, Some(&error_line(&message)));
                self.deliver(key);
            }
            // A transaction has several replies to lose.
            _ => {}
        }
    }

    pub(super) fn set_reply(&mut self, key: usize, index: usize, reply: &[u8]) {
        let old = &mut self.routing(key).jobs[index].reply;
        let before = old.len();
        old.clear();
        old.extend_from_slice(reply);
        self.recount(key, before, reply.len());
    }

    /// Marks a job as done, with the node's reply or with this one.
    pub(super) fn end_job(&mut self, key: usize, index: usize, reply: Option<&[u8]>) {
        if let Some(reply) = reply {
            self.set_reply(key, index, reply);
        }
        let jobs = &mut self.routing(key).jobs;
        jobs[index].state = State::Done;
        let (first, is_watched) = (index - jobs[index].before as usize, jobs[index].is_watched);
        jobs[first].ended += 1;
        // What follows a MULTI or a WATCH that no node has run would run unprotected.
        let is_failure = reply.is_some_and(|reply| reply.starts_with(b"-"));
        if is_failure && matches!(jobs[index].kind, Kind::Trial | Kind::Watch) {
            self.deliver(key);
            self.dismiss(key);
        } else if is_watched {
            self.end_watch(key, reply.is_none());
        }
        self.wake(key);
    }

    /// Passes on the replies whose turn has come.
    pub(super) fn deliver(&mut self, key: usize) {
        if self.clients[key].is_closing {
            return;
        }
        let mut jobs = mem::take(&mut self.routing(key).jobs);
        while let Some(first) = jobs.front().filter(|first| first.ended > first.after) {
            let parts = first.after + 1;
            match &first.merge {
                Some(merge) => {
                    let replies: Vec<_> = jobs
                        .range(..parts as usize)
                        .map(|job| &job.reply[..])
                        .collect();
                    let mut merged = Vec::new();
                    merge.apply(&replies, &mut merged);
                    self.reply(key, &merged);
                }
                None => self.reply(key, &first.reply),
            }
            for job in jobs.drain(..parts as usize) {
                self.recount(key, job.request.len() + job.reply.len(), 0);
                self.recycle([job.reply, job.request]);
            }
            let routing = self.routing(key);
            routing.first = routing.first.wrapping_add(parts);
        }
        if jobs.is_empty() {
            jobs.shrink_to(32);
        }
        self.clients[key].in_flight = jobs.len() as u32;
        self.routing(key).jobs = jobs;
    }

    fn recycle(&mut self, buffers: [Vec<u8>; 2]) {
        let spares = &mut self.cluster().spare_buffers;
        for mut buffer in buffers {
            if spares.len() < SPARE_BUFFERS && buffer.capacity() <= SPARE_SIZE {
                buffer.clear();
                spares.push(buffer);
            }
        }
    }
}

pub(super) fn endless_redirects(last: &[u8]) -> Vec<u8> {
    error_line(&format!(
        "ERR rdmux has not run this command, since the nodes kept turning it away, last with \"{}\". \
         Check that the user may run ASKING, and see `redis-cli --cluster check`",
        error_text(last)
    ))
}
