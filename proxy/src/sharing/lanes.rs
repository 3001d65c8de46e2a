//! Choosing a shared link for a request.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;

use super::dispatch::Delay;
use super::link::Duty;
use super::pool::{BULK, Backoff, DETOUR, FIRST_MAIN};
use super::{Refusal, Sharing};

/// A request or a reply this large moves its client to the bulk lane, for this many small replies.
pub(super) const BULK_SIZE: usize = 64 << 10;
pub(super) const BULK_CREDIT: u8 = 64;

/// After this long without a reply, a lane is taken to be stuck behind one command, such as a
/// write during `CLIENT PAUSE`. The server would still answer another connection.
pub(super) const STALL: Duration = Duration::from_millis(50);

impl Sharing {
    /// The link for a client's next ordinary request: its lease if it needs one, or a lane.
    #[inline]
    pub(super) fn choose_link(
        &mut self,
        key: usize,
        size: usize,
        behaviour: Behaviour,
    ) -> Result<usize, Delay> {
        if self.clients[key].lease.is_some() && !self.release_lease(key) {
            let lease = self.clients[key].lease.as_ref();
            return match lease.is_some_and(|lease| !lease.has_state() && self.is_stale(lease.link))
            {
                true => Err(Delay::Later),
                false => self.lease(key),
            };
        }
        let client = &mut self.clients[key];
        if size >= BULK_SIZE {
            client.bulk_credit = BULK_CREDIT;
        }
        let (pool, current) = (client.pool, (client.in_flight > 0).then_some(client.link));
        let (is_bulk, main) = (client.bulk_credit > 0, self.main_lane(key));
        let [detour, bulk] = [DETOUR, BULK].map(|lane| self.first_lane(self.home) + lane);
        let other = match behaviour {
            Behaviour::Script => Some(detour).filter(|&detour| !self.is_stalled(pool, detour)),
            _ if is_bulk => Some(bulk),
            _ => Some(detour).filter(|_| current.is_none() && self.is_stalled(pool, main)),
        };
        // The other two lanes are a courtesy. If one cannot be had, the main lane serves.
        let lanes = &self.pools[pool].lanes;
        let other = other.filter(|&other| lanes[other].backoff.is_over(self.io.reactor.now()));
        match (current, other) {
            // To change lanes, it must first have all its replies.
            (Some(link), Some(other)) if lanes[other].link != Some(link) => Err(Delay::Later),
            (Some(link), _) if self.links[link].duty == Duty::Retired => Err(Delay::Later),
            (Some(link), _) => self.if_ready(key, link),
            (None, Some(other)) => match self.lane(key, pool, other) {
                Err(Delay::Refused(_)) => self.lane(key, pool, main),
                result => result,
            },
            (None, None) => self.lane(key, pool, main),
        }
    }

    #[inline]
    fn is_stalled(&self, pool: usize, lane: usize) -> bool {
        self.pools[pool].lanes[lane].link.is_some_and(|link| {
            let link = &self.links[link];
            link.is_ready
                && !link.expected.is_empty()
                && self.io.reactor.now() > link.active_at + STALL
        })
    }

    pub(super) fn main_lane(&self, key: usize) -> usize {
        self.main_lane_at(key, self.home)
    }

    #[inline]
    pub(super) fn main_lane_at(&self, key: usize, node: usize) -> usize {
        match self.io.settings.sharing.links {
            1 => self.first_lane(node) + FIRST_MAIN,
            links => self.first_lane(node) + FIRST_MAIN + key % links,
        }
    }

    /// The link of a lane, opened if need be. A request is refused only when an attempt to open the
    /// lane has failed since it came, so it never suffers for a failure that has passed.
    #[inline]
    pub(super) fn lane(&mut self, key: usize, pool: usize, number: usize) -> Result<usize, Delay> {
        let lane = &self.pools[pool].lanes[number];
        if let Some(link) = lane.link.filter(|&link| self.links[link].is_ready) {
            return self.if_ready(key, link);
        }
        let since = *self.clients[key].waiting_since.get_or_insert(self.failures);
        if let Some((_, refusal)) = lane.failure.as_ref().filter(|(at, _)| *at > since) {
            return Err(Delay::Refused(refusal.clone()));
        }
        match lane
            .backoff
            .retry_at
            .filter(|&at| at > self.io.reactor.now())
        {
            _ if lane.link.is_some() => {}
            Some(at) => self.schedule_upkeep(at),
            None => self.open_lane(pool, number).map_err(Delay::Refused)?,
        }
        self.queue_for_link(key);
        Err(Delay::Later)
    }

    #[inline]
    pub(super) fn if_ready(&mut self, key: usize, link: usize) -> Result<usize, Delay> {
        if self.links[link].is_ready && !self.links[link].is_full() {
            return Ok(link);
        }
        self.queue_for_link(key);
        Err(Delay::Later)
    }

    pub(super) fn open_lane(&mut self, pool: usize, number: usize) -> Result<(), Refusal> {
        let node = self.node_of(number);
        self.check_member(node)?;
        let settings = &self.io.settings;
        if self.shared_links.taken() >= settings.share_of(settings.sharing.max_shared_links) {
            let refusal = Refusal::NoLink(
                "ERR rdmux has as many shared links as --max-shared-links allows".into(),
            );
            // Whoever waits out the back-off must learn that the next attempt failed too.
            self.failures += 1;
            let lane = &mut self.pools[pool].lanes[number];
            lane.backoff.fail(self.io.reactor.now());
            lane.failure = Some((self.failures, refusal.clone()));
            return Err(refusal);
        }
        let link = self.open_link(Duty::Lane { pool, number }, node);
        self.pools[pool].lanes[number].link = Some(link);
        Ok(())
    }

    pub(super) fn handle_lane_ready(&mut self, pool: usize, number: usize) {
        let lane = &mut self.pools[pool].lanes[number];
        (lane.backoff, lane.failure) = (Backoff::default(), None);
        self.io.counters.reconnects += u64::from(std::mem::take(&mut lane.is_lost));
    }

    /// `refusal` is why it never opened, unless it did.
    pub(super) fn handle_lane_lost(
        &mut self,
        pool: usize,
        number: usize,
        refusal: Option<Refusal>,
    ) {
        // Nodes of a cluster can differ in their users, and the home node is the one that judges.
        let is_judge = self.is_main(number) && self.node_of(number) == self.home;
        let lane = &mut self.pools[pool].lanes[number];
        lane.link = None;
        let retry_at = lane.backoff.fail(self.io.reactor.now());
        let is_revoked = is_judge && refusal == Some(Refusal::Revoked);
        if let Some(refusal) = refusal {
            self.failures += 1;
            lane.failure = Some((self.failures, refusal));
        }
        self.schedule_upkeep(retry_at);
        if is_revoked {
            let members = self
                .clients
                .iter()
                .filter(|(_, client)| client.pool == pool);
            let doomed: Vec<usize> = (members.filter(|(_, client)| client.has_rights))
                .map(|(key, _)| key)
                .collect();
            if !doomed.is_empty() {
                tracing::warn!(
                    "closing {} clients whose login no longer works",
                    doomed.len()
                );
            }
            doomed.into_iter().for_each(|key| self.dismiss(key));
        }
    }
}
