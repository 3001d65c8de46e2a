//! The threads that ask each sentinel where the primary is.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rdmux_client::{Connection, Error, Resp3Frame, RingSize};
use rdmux_transport::Address;

use super::dedup::ErrorDedup;
use super::frames::{field, items};
use crate::routes::Routes;
use crate::settings::Service;

const INTERVAL: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What the sentinels have said.
#[derive(Debug)]
pub(super) struct Ballot {
    /// `None` until it has been asked, and then `Some(None)` while it does not answer.
    votes: Vec<Option<Option<Vote>>>,
    epoch: Option<u64>,
}

/// Each failover raises the epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Vote {
    epoch: u64,
    primary: Address,
}

impl Ballot {
    pub(super) fn new(sentinels: usize) -> Self {
        let votes = vec![None; sentinels];
        Self { votes, epoch: None }
    }

    /// Returns the primary, if all have been asked and that settles it. A sentinel that is cut off keeps naming an old
    /// one, so a vote counts only if it is the newest yet, or if all agree, as after they were reset.
    fn cast(&mut self, index: usize, vote: Option<Vote>) -> Option<Address> {
        self.votes[index] = Some(vote);
        let heard = self
            .votes
            .iter()
            .map(Option::as_ref)
            .collect::<Option<Vec<_>>>()?;
        let vote = heard
            .into_iter()
            .flatten()
            .max_by_key(|vote| vote.epoch)?
            .clone();
        let is_unanimous = self
            .votes
            .iter()
            .all(|other| other.as_ref().and_then(Option::as_ref) == Some(&vote));
        (Some(vote.epoch) > self.epoch || is_unanimous).then(|| {
            self.epoch = Some(vote.epoch);
            vote.primary
        })
    }
}

pub(super) fn run(routes: &Routes, service: &Service, index: usize, ballot: &Mutex<Ballot>) {
    let sentinel = &routes.settings().upstreams[index];
    let mut config = (routes.settings()).config_with(&sentinel.address, service.login.as_ref());
    (config.link.ring_size, config.reply_timeout) =
        (RingSize::MIN, Some(config.link.connect_timeout));
    let (mut connection, mut errors) = (None, ErrorDedup::default());
    loop {
        let opened = connection
            .take()
            .map_or_else(|| Connection::open(&config), Ok);
        let vote =
            match opened.and_then(|mut open| Ok((ask(&mut open, &service.name, routes)?, open))) {
                Ok((vote, open)) => {
                    connection = Some(open);
                    sentinel.report_success();
                    errors.clear(sentinel);
                    Some(vote)
                }
                Err(error) => {
                    errors.report(
                        sentinel,
                        "cannot learn the primary from the sentinel",
                        &error,
                    );
                    None
                }
            };
        let mut ballot = ballot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(primary) = ballot.cast(index, vote) {
            routes.publish_primary(primary);
        }
        if ballot.votes.iter().all(Option::is_some) {
            routes.note_first_contact();
        }
        drop(ballot);
        thread::sleep(if connection.is_some() {
            INTERVAL
        } else {
            AFTER_FAILURE
        });
    }
}

/// The address is asked for apart, since the sentinel that leads a failover gives the new one here
/// first. It comes second, so that it is never older than the epoch.
fn ask(connection: &mut Connection, name: &str, routes: &Routes) -> Result<Vote, Error> {
    let state = connection.call(["SENTINEL", "MASTER", name])?;
    let place = connection.call(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name])?;
    let read = || {
        let [host, port] = items(Some(&place)) else {
            return None;
        };
        let epoch = field(Some(&state), "config-epoch")?
            .as_str()?
            .parse()
            .ok()?;
        Some((epoch, host.as_str()?, port.as_str()?.parse().ok()?))
    };
    let (epoch, host, port) = read().ok_or_else(|| Error::Reply("it names no primary".into()))?;
    let primary = routes
        .settings()
        .mapping
        .apply(&[host], port)
        .map_err(Error::Server)?;
    Ok(Vote { epoch, primary })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_sentinel_is_outvoted_even_when_it_is_alone() {
        let mut ballot = Ballot::new(2);
        let mut cast = |index, vote: Option<(u64, u16)>| {
            let primary = |port: u16| port.to_string().parse().unwrap();
            let vote = vote.map(|(epoch, port)| Vote {
                epoch,
                primary: primary(port),
            });
            Some(ballot.cast(index, vote)?.host_port()?.port)
        };
        assert_eq!(cast(0, Some((0, 1))), None);
        assert_eq!(cast(1, Some((5, 2))), Some(2));
        assert_eq!((cast(1, None), cast(0, Some((0, 1)))), (None, None));
        assert_eq!(cast(1, Some((0, 1))), Some(1));
    }
}
