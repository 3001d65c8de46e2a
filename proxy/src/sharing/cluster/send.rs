//! Finding a link for a job.

use super::job::{Kind, State, Target, Turn};
use crate::io::error_line;
use crate::sharing::dispatch::Delay;
use crate::sharing::identity::command;
use crate::sharing::lanes::{BULK_CREDIT, BULK_SIZE};
use crate::sharing::link::Purpose;
use crate::sharing::pool::{BULK, DETOUR};
use crate::sharing::{Refusal, Sharing};

const OVERTAKEN: &[u8] =
    b"-TRYAGAIN rdmux has not run this command, since its slot moved and a later one ran first\r\n";

impl Sharing {
    /// Carries on with a client's jobs, when it has been woken.
    pub(in crate::sharing) fn tend_jobs(&mut self, key: usize) {
        if self.routing(key).waiting > 0 {
            self.send_jobs(key, 0);
        }
        self.close_feeds(key, false);
    }

    /// Sends those jobs from `first` on that can go.
    pub(super) fn send_jobs(&mut self, key: usize, first: usize) {
        let mut has_failed = false;
        for index in first..self.routing(key).jobs.len() {
            if self.routing(key).jobs[index].state == State::Waiting
                && let Err(reply) = self.try_send(key, index)
            {
                let routing = self.routing(key);
                (routing.waiting, routing.refusal) = (routing.waiting - 1, None);
                self.end_job(key, index, Some(&reply));
                has_failed = true;
            }
        }
        if has_failed {
            self.deliver(key);
        }
    }

    /// The error is the reply for a job that will never be sent.
    fn try_send(&mut self, key: usize, index: usize) -> Result<(), Vec<u8>> {
        let now = self.io.reactor.now();
        let turn = match self.routing(key).turn(index) {
            Turn::Later => return Ok(()),
            Turn::Missed => return Err(OVERTAKEN.into()),
            turn => turn,
        };
        let job = &self.routing(key).jobs[index];
        let (target, has_script, size, needs_lease) = (
            job.target,
            job.has_script,
            job.request.len(),
            job.needs_lease,
        );
        let detour = job
            .detour
            .as_ref()
            .map(|detour| (detour.to, detour.not_before));
        if let Some((_, at)) = detour.filter(|&(_, at)| now < at) {
            self.schedule_upkeep(at);
            self.queue_for_link(key);
            return Ok(());
        }
        let watched = self.watched_node(key, index)?;
        let (node, is_asking) = match (watched.or(detour.and_then(|(to, _)| to)), target) {
            (Some(to), _) => to,
            (None, Target::Slot(slot)) => (self.owner(slot), false),
            (None, Target::Node(node)) => (node, false),
            (None, Target::Home | Target::Unknown) => (self.home, false),
        };
        let link = match needs_lease {
            true => self.lease_at(key, node),
            false => self.lane_at(key, node, has_script, size),
        };
        match link {
            Ok(link) if turn == Turn::Now || turn == Turn::Behind(link) => {
                self.send_job(key, index, link, is_asking)
            }
            Ok(_) | Err(Delay::Later) => {}
            Err(Delay::Refused(refusal)) => return Err(reply_for(refusal)),
        }
        Ok(())
    }

    fn send_job(&mut self, key: usize, index: usize, link: usize, is_asking: bool) {
        if is_asking {
            self.send_own(link, &command(&[b"ASKING"]), Purpose::Discard);
        }
        let now = self.io.reactor.now();
        let routing = self.routing(key);
        routing.waiting -= 1;
        if let Some(detour) = &mut routing.jobs[index].detour {
            detour.not_before = now;
        }
        let (number, job) = (
            routing.first.wrapping_add(index as u32),
            &mut routing.jobs[index],
        );
        (job.state, job.unread, job.objection) = (State::Sent(link), job.preamble, None);
        let (request, replies) = (std::mem::take(&mut job.request), job.preamble + 1);
        for _ in 0..replies {
            self.expect(key, link, Purpose::Job(number));
        }
        // Here it counts the jobs, and not their replies.
        self.clients[key].in_flight -= replies;
        self.write_to_link(link, &request);
        self.routing(key).jobs[index].request = request;
    }

    /// A slot that nobody serves goes to the home node, which says so.
    pub(super) fn owner(&mut self, slot: u16) -> usize {
        let home = self.home;
        self.cluster().owners[usize::from(slot)].map_or(home, Into::into)
    }

    fn lane_at(
        &mut self,
        key: usize,
        node: usize,
        has_script: bool,
        size: usize,
    ) -> Result<usize, Delay> {
        let client = &mut self.clients[key];
        if size >= BULK_SIZE {
            client.bulk_credit = BULK_CREDIT;
        }
        let other = match has_script {
            true => Some(DETOUR),
            false => (client.bulk_credit > 0).then_some(BULK),
        };
        match other.map(|other| self.ready_lane(key, self.first_lane(node) + other)) {
            None | Some(Err(Delay::Refused(_))) => {
                self.ready_lane(key, self.main_lane_at(key, node))
            }
            Some(result) => result,
        }
    }

    /// Once an attempt to open a lane has failed, its requests are refused at once until one succeeds.
    /// A client's other slots would otherwise wait behind each of them.
    fn ready_lane(&mut self, key: usize, number: usize) -> Result<usize, Delay> {
        let (pool, now) = (self.clients[key].pool, self.io.reactor.now());
        let lane = self.lane_mut(pool, number);
        // A node that refuses the login answers promptly, and is not asked again unless a client wants it.
        (lane.failure).take_if(|(_, refusal)| {
            !matches!(refusal, Refusal::NoLink(_)) && lane.backoff.is_over(now)
        });
        let (link, failure, backoff) = (lane.link, lane.failure.clone(), lane.backoff.retry_at);
        match (link, backoff.filter(|&at| at > now)) {
            (Some(link), _) if failure.is_none() => return self.if_ready(key, link),
            (Some(_), _) => {}
            (None, Some(at)) => self.schedule_upkeep(at),
            (None, None) => self.open_lane(pool, number).map_err(Delay::Refused)?,
        }
        if let Some((_, refusal)) = failure {
            return Err(Delay::Refused(refusal));
        }
        self.queue_for_link(key);
        Err(Delay::Later)
    }

    /// A client has one lease, which it gives up to get one to another node.
    fn lease_at(&mut self, key: usize, node: usize) -> Result<usize, Delay> {
        if let Some(refusal) = self.routing(key).refusal.take() {
            return Err(Delay::Refused(*refusal));
        }
        if let Some(lease) = &self.clients[key].lease {
            let (link, has_state) = (&self.links[lease.link], lease.has_state());
            if link.node == node && !link.is_shut {
                return self.if_ready(key, lease.link);
            } else if has_state {
                let reason = "CROSSSLOT rdmux cannot block, or send so large a request, outside the slot that is watched";
                return Err(Delay::Refused(Refusal::NoLink(reason.into())));
            } else if link
                .expected
                .iter()
                .any(|expected| expected.client.is_some())
            {
                return Err(Delay::Later);
            } else if !link.is_ready {
                return self.if_ready(key, lease.link);
            }
            self.return_lease(key);
        }
        self.check_node(key, node)?;
        self.take_lease(key, self.clients[key].pool, node)
    }

    /// Refuses a link of a client's own to a node that is known to be down.
    pub(super) fn check_node(&mut self, key: usize, node: usize) -> Result<(), Delay> {
        let (pool, number) = (self.clients[key].pool, self.main_lane_at(key, node));
        match self.lane_mut(pool, number).failure.is_some() {
            true => self.ready_lane(key, number).map(drop),
            false => self.check_member(node).map_err(Delay::Refused),
        }
    }

    /// Only the server knows whether to answer a blocked client that has left, or to unblock it.
    pub(in crate::sharing) fn pass_on_half_close(&mut self, key: usize) {
        if let Some(job) = self.routing(key).jobs.back()
            && let (Kind::Blocking, State::Sent(link)) = (job.kind, job.state)
        {
            self.flush_link(link);
            let link = &mut self.links[link];
            link.is_shut = true;
            self.io.reactor.shutdown(link.stream);
        }
    }
}

pub(super) fn reply_for(refusal: Refusal) -> Vec<u8> {
    match refusal {
        Refusal::Server(reply) => reply,
        Refusal::NoLink(reason) => error_line(&reason),
        Refusal::Revoked => error_line(
            "ERR rdmux: the node for this key refuses this client's login. Give every node the same users",
        ),
    }
}
