//! Describing the clients and links that share.

use super::Sharing;
use super::labels::Label;
use super::link::Duty;
use crate::observe::{Report, Use};

impl Sharing {
    pub(crate) fn fill(&mut self, report: &mut Report) {
        for (_, link) in &self.links {
            let usage = match link.duty {
                Duty::Lane { .. } | Duty::Retired => Use::Shared,
                Duty::Lease { .. } | Duty::Feed { .. } => Use::Leased,
                Duty::Spare { .. } => Use::Spare,
                Duty::Checker => Use::Checker,
            };
            let view = report.add_link(&mut self.io, link.stream, &link.route, usage);
            if let (Some(view), Duty::Lane { pool, number }) = (view, link.duty) {
                view.last_error = self.pools[pool].lanes[number].last_error.clone();
            }
        }
        for (key, client) in &self.clients {
            let pool = &self.pools[client.pool];
            let link = match &client.lease {
                Some(lease) => Some(lease.link),
                None if client.in_flight > 0 => Some(client.link),
                None => pool.lanes[self.main_lane(key)].link,
            };
            let link = link.and_then(|link| Some(self.links.get(link)?.stream));
            if let Some(view) =
                report.add_client(&mut self.io, client.stream, &client.visitor, link)
            {
                let name = Some(client.labels.get(Label::Name)).filter(|name| !name.is_empty());
                view.name = name.map(|name| String::from_utf8_lossy(name).into());
                view.user = client.has_rights.then(|| pool.identity.user().into());
                view.database = Some(pool.identity.database);
                view.in_flight = client.in_flight.into();
            }
        }
    }
}
