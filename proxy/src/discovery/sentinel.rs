//! The threads that ask each sentinel where the primary is, and each server that is named for its role.
//!
//! Every sentinel and server has a thread, so that one that hangs does not hide its own failover.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use rdmux_client::{Connection, Error, Resp3Frame};
use rdmux_engine::ReadFrom;
use rdmux_transport::Address;

use super::ballot::{Ballot, Role, Verdict, Vote};
use super::dedup::ErrorDedup;
use super::frames::{field, items};
use super::role::{RoleCheck, role_in};
use super::{open_for_queries, replicas};
use crate::mapping::Mapping;
use crate::report::SentinelView;
use crate::routes::Routes;
use crate::settings::Upstreams;
use crate::upstream::Upstream;

const INTERVAL: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What the threads share.
#[derive(Debug)]
pub(super) struct Watch {
    routes: Arc<Routes>,
    service: String,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// A sentinel's thread ends when a reload replaces these.
    sentinels: Upstreams,
    ballot: Ballot,
    /// The replicas that each sentinel last named.
    replicas: Vec<Vec<Address>>,
}

impl Watch {
    pub(super) fn new(routes: &Arc<Routes>, service: &str) -> Arc<Self> {
        let state = State {
            sentinels: Upstreams::default(),
            ballot: Ballot::new(0),
            replicas: Vec::new(),
        };
        Arc::new(Self {
            routes: Arc::clone(routes),
            service: service.into(),
            state: Mutex::new(state),
        })
    }

    /// Asks these sentinels from now on. What is known of the servers is kept.
    pub(super) fn follow(self: &Arc<Self>, sentinels: &Upstreams) -> io::Result<()> {
        let mut state = self.state();
        state.sentinels = Arc::clone(sentinels);
        state.ballot.replace_voters(sentinels.len());
        state.replicas = vec![state.replicas.concat(); sentinels.len()];
        drop(state);
        (0..sentinels.len()).try_for_each(|index| {
            let (watch, sentinels) = (Arc::clone(self), Arc::clone(sentinels));
            let thread = thread::Builder::new().name("rdmux-sentinel".into());
            thread
                .spawn(move || watch.follow_sentinel(&sentinels, index))
                .map(drop)
        })
    }

    fn follow_sentinel(self: &Arc<Self>, sentinels: &Upstreams, index: usize) {
        let sentinel = &sentinels[index];
        let (mut connection, mut errors) = (None, ErrorDedup::default());
        while let Some(settings) = self.routes.settings_with(sentinels) {
            let config = || settings.upstream_config(&sentinel.address);
            let opened = connection
                .take()
                .map_or_else(|| open_for_queries(config()), Ok);
            let answer = opened.and_then(|mut open| {
                let vote = ask(&mut open, &self.service, &settings.mapping)?;
                if settings.read_from != ReadFrom::Primary {
                    self.follow_replicas(sentinels, index, &mut open);
                }
                connection = Some(open);
                Ok(vote)
            });
            match &answer {
                Ok(_) => {
                    sentinel.report_success(None);
                    errors.clear(sentinel);
                }
                Err(error) => {
                    let failing = "cannot learn the primary from the sentinel";
                    errors.report(sentinel, failing, error);
                }
            }
            let pause = answer.as_ref().map_or(AFTER_FAILURE, |_| INTERVAL);
            self.record_vote(sentinels, index, answer.ok());
            thread::sleep(pause);
        }
    }

    /// A replica counts while any sentinel names it. Whether it is fit is for the replica itself to say.
    fn follow_replicas(&self, sentinels: &Upstreams, index: usize, sentinel: &mut Connection) {
        let settings = self.routes.settings();
        let reply = match sentinel.call(["SENTINEL", "REPLICAS", &self.service]) {
            Ok(reply) => reply,
            Err(error) => {
                return sentinels[index].note_error(&format!("SENTINEL REPLICAS failed: {error}"));
            }
        };
        let address = |replica| {
            let stated = |name| field(Some(replica), name).and_then(Resp3Frame::as_str);
            (settings
                .mapping
                .apply(&[stated("ip")?], stated("port")?.parse().ok()?))
            .ok()
        };
        let Some(mut state) = self.state_with(sentinels) else {
            return;
        };
        state.replicas[index] = items(Some(&reply)).iter().filter_map(address).collect();
        for replica in self.routes.publish_replicas(&state.replicas.concat()) {
            replicas::watch(&replica, &self.routes);
        }
    }

    fn record_vote(self: &Arc<Self>, sentinels: &Upstreams, index: usize, vote: Option<Vote>) {
        let Some(mut state) = self.state_with(sentinels) else {
            return;
        };
        let ballot = &mut state.ballot;
        if let Some(new) = vote.as_ref().filter(|&new| {
            let old = ballot.vote(index).map(|old| (&old.server, old.epoch));
            old != Some((&new.server, new.epoch))
        }) {
            let sentinel = &sentinels[index].address;
            let Vote { server, epoch, .. } = new;
            tracing::info!("the sentinel {sentinel} names {server}, with epoch {epoch}");
        }
        let unchecked = ballot.handle_vote(index, vote);
        self.publish(&state);
        drop(state);
        if let Some(server) = unchecked {
            self.start_checking(&server);
        }
    }

    /// The server cannot be used until it has a thread, so this keeps trying.
    fn start_checking(self: &Arc<Self>, server: &Address) {
        loop {
            let (watch, upstream) = (Arc::clone(self), Upstream::new(server.clone()));
            let thread = thread::Builder::new().name("rdmux-role".into());
            match thread.spawn(move || watch.follow_server(&upstream)) {
                Ok(_) => return,
                Err(error) => tracing::error!(
                    "cannot start a thread to check the role of {server}: {error}. See `ulimit -u`"
                ),
            }
            thread::sleep(AFTER_FAILURE);
        }
    }

    fn follow_server(&self, server: &Upstream) {
        let address = &server.address;
        let (mut check, mut errors) = (None, ErrorDedup::default());
        let mut was_replica = false;
        loop {
            let settings = self.routes.settings();
            let connect = || open_for_queries(settings.control_config(address)).map(RoleCheck::new);
            let opened = check.take().map_or_else(connect, Ok);
            let answer = opened.and_then(|open| check.insert(open).is_primary());
            let role = role_in(&answer);
            let mut state = self.state();
            let ballot = &mut state.ballot;
            if ballot.release(address) {
                return;
            }
            ballot.handle_role(address, role);
            let is_replica = ballot.role(address) == Some(Role::Replica);
            self.publish(&state);
            drop(state);

            if is_replica && !was_replica {
                tracing::warn!(
                    "{address} is a replica, so it is not used, though a sentinel has named it as \
                     the primary. If this lasts, `rdmux status` shows which sentinel to correct"
                );
            }
            was_replica = is_replica;
            match &answer {
                Ok(_) => {
                    server.report_success(
                        check
                            .as_ref()
                            .and_then(RoleCheck::overflow_address)
                            .as_ref(),
                    );
                    errors.clear(server);
                }
                Err(error) => errors.report(server, "cannot check the role of", error),
            }
            // After a refusal, reconnect in case the login file has changed. With no control login that would gain
            // nothing.
            if answer.is_err() && (role == Role::Unreachable || settings.control_login.is_some()) {
                check = None;
            }
            thread::sleep(answer.map_or(AFTER_FAILURE, |_| INTERVAL));
        }
    }

    /// The state stays locked meanwhile, so that verdicts are published in order.
    fn publish(&self, state: &State) {
        let (ballot, sentinels) = (&state.ballot, state.sentinels.iter().enumerate());
        let views = sentinels.map(|(index, sentinel)| {
            let vote = ballot.vote(index);
            let role = vote.and_then(|vote| ballot.role(&vote.server));
            SentinelView {
                address: sentinel.address.to_string(),
                names: vote.map(|vote| vote.server.to_string()),
                epoch: vote.map(|vote| vote.epoch),
                role: role.map(|role| role.name().into()),
                last_error: sentinel.last_error(),
            }
        });
        self.routes.publish_sentinels(views.collect());
        match ballot.verdict() {
            Verdict::Pending => {}
            Verdict::Primary(server) => self.routes.publish_primary(server),
            Verdict::Vacant => self.routes.withdraw_primary(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, or `None` if a reload has replaced these sentinels.
    fn state_with(&self, sentinels: &Upstreams) -> Option<MutexGuard<'_, State>> {
        Some(self.state()).filter(|it| Arc::ptr_eq(&it.sentinels, sentinels))
    }
}

/// Asks a sentinel which server is the primary.
///
/// The address comes from `GET-MASTER-ADDR-BY-NAME`, where the sentinel that leads a failover gives the new one first.
/// It is asked for second, so that it is never older than the epoch.
pub(crate) fn ask(sentinel: &mut Connection, name: &str, mapping: &Mapping) -> Result<Vote, Error> {
    let state = sentinel.call(["SENTINEL", "MASTER", name])?;
    let place = sentinel.call(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name])?;
    let stated = |name| field(Some(&state), name).and_then(Resp3Frame::as_str);
    let read = || {
        let [host, port] = items(Some(&place)) else {
            return None;
        };
        let (host, port) = (host.as_str()?, port.as_str()?);
        let is_seen_as_replica =
            ["ip", "port", "role-reported"].map(stated) == [host, port, "slave"].map(Some);
        let epoch = stated("config-epoch")?.parse().ok()?;
        Some((host, port.parse().ok()?, epoch, is_seen_as_replica))
    };
    let (host, port, epoch, is_seen_as_replica) =
        read().ok_or_else(|| Error::Reply("it names no primary".into()))?;
    Ok(Vote {
        server: mapping.apply(&[host], port).map_err(Error::Server)?,
        epoch,
        is_seen_as_replica,
    })
}
