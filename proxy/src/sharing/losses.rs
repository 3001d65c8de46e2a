//! The end of a link, and what that does to the clients that were using it.

use std::sync::Arc;

use rdmux_transport::Error;

use super::client::{ClientId, Head};
use super::link::{Duty, Link, Purpose};
use super::{Refusal, Sharing};

impl Sharing {
    pub(super) fn handle_connect_failure(&mut self, key: usize, error: &Error) {
        let route = Arc::clone(&self.links[key].route);
        let reason = match self.links[key].duty {
            Duty::Lane { number, .. } if !self.is_main(number) => {
                tracing::debug!("cannot open a second lane: {error}");
                String::new()
            }
            _ => self.io.report_failure(&route, error),
        };
        if self.is_stale(key) {
            // Those who wait for it get a link on the new route, and no error.
            return self.follow_route();
        }
        if let Error::LockedMemory { .. } = error {
            self.close_spares();
        }
        self.lose_link(key, Some(Refusal::NoLink(reason)));
    }

    /// Deals with a link that has ended. `refusal` says why, if it was not ready.
    ///
    /// Clients that await replies on it are closed, as a direct connection would have been: their
    /// commands may have run, so they are neither sent again nor reported to have failed. In a cluster
    /// that would take their other slots down too, so there they are told just that.
    pub(super) fn lose_link(&mut self, key: usize, refusal: Option<Refusal>) {
        let link = self.remove_link(key);
        if self.cluster.is_some() {
            match &refusal {
                Some(Refusal::NoLink(reason)) if !reason.is_empty() => {
                    self.io.routes.handle_node_failure(&link.route)
                }
                _ => self.io.routes.doubt(),
            }
            self.io.follow_route();
        }
        match link.duty {
            Duty::Lane { pool, number } => {
                self.losses += u64::from(refusal.is_none());
                self.handle_lane_lost(pool, number, refusal);
            }
            Duty::Retired => self.losses += 1,
            Duty::Spare { pool } => self.pools[pool].spares.retain(|&spare| spare != key),
            Duty::Lease { client, .. } => self.handle_lease_lost(client, refusal),
            Duty::Feed { client, .. } if self.client(client).is_some() => {
                self.handle_feed_lost(client.key(), key, refusal)
            }
            Duty::Feed { .. } => {}
            Duty::Checker
                if self.cluster.is_some()
                    && !Arc::ptr_eq(&link.route, &self.io.destination.route) =>
            {
                self.repeat_checks()
            }
            Duty::Checker => {
                // While a lane is open, its own fate tells of a restart.
                self.losses += u64::from(link.is_connected && self.shared_links.taken() == 0);
                self.handle_checker_lost(refusal);
            }
        }
        for expected in &link.expected {
            let client = expected.client.and_then(|id| self.client(id));
            match (
                client
                    .filter(|client| !client.is_closing)
                    .map(|client| client.id.key()),
                &expected.purpose,
            ) {
                (Some(client), &Purpose::Job(number)) => {
                    self.handle_job_lost(client, number, &link.route)
                }
                (Some(client), _) => self.dismiss(client),
                (None, _) => {}
            }
        }
        self.wake_waiting();
    }

    fn handle_lease_lost(&mut self, id: ClientId, refusal: Option<Refusal>) {
        let Some(client) = self.client(id) else {
            return;
        };
        let lease = client.lease.take();
        match (&mut client.routing, refusal) {
            (Some(routing), refusal) => routing.handle_lease_lost(refusal),
            _ if lease.is_some_and(|lease| lease.has_state() || lease.is_kept()) => {
                client.is_closing = true
            }
            (_, Some(refusal)) => client.head = Head::Refused(Box::new(refusal)),
            // A barrier that was on it must be made again.
            (_, None) if matches!(client.head, Head::Barrier(_)) => client.head = Head::New,
            (_, None) => {}
        }
        self.wake(id.key());
    }

    /// A link that is kept for a client's name takes the client with it only if the server closes it,
    /// as `CLIENT KILL` does. Call this when it ends in any other way.
    pub(super) fn spare_keeper(&mut self, key: usize) {
        if let Duty::Lease { client, .. } = self.links[key].duty
            && let Some(lease) = self.client(client).and_then(|client| client.lease.as_mut())
        {
            lease.kept = None;
        }
    }

    pub(super) fn remove_link(&mut self, key: usize) -> Link {
        let mut link = self.links.remove(key);
        link.output.clear(&mut self.io.pool);
        self.io.reactor.close(link.stream);
        link
    }
}
