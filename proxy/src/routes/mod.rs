//! Where traffic goes. The probe and discovery threads publish that here, and the workers read it.

mod destination;
mod fallback;
mod layout;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdmux_engine::{Health, SLOTS};
use rdmux_transport::{Address, Error, Waker};

pub(crate) use destination::Destination;
pub(crate) use fallback::Answer;
use fallback::Fallback;
pub(crate) use layout::{Layout, Viewpoint};

use crate::report::{SentinelView, UpstreamView};
use crate::settings::{Discovery, Settings, Upstreams};
use crate::upstream::{Upstream, is_shortage};

#[derive(Debug)]
pub(crate) struct Routes {
    /// Counts the changes of destination, of settings and of the control login. It is all that a worker reads in an ordinary turn.
    generation: AtomicU64,
    /// A worker has seen something that the cluster should be asked about.
    is_refresh_wanted: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

/// The upstream that a reload starts with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FirstRoute {
    pub(crate) index: usize,
    /// Its `run_id` is that of the server in use.
    pub(crate) is_same_server: bool,
}

#[derive(Debug)]
struct State {
    settings: Arc<Settings>,
    destination: Destination,
    /// Until a cluster or a sentinel has answered, and while the sentinels have no primary,
    /// `destination` is not to be used.
    is_located: bool,
    has_searched: bool,
    switches: u64,
    /// With discovery it has one route, which is whatever the destination is.
    fallback: Fallback,
    sentinels: Vec<SentinelView>,
    workers: Vec<Waker>,
}

impl Routes {
    pub(crate) fn new(settings: &Arc<Settings>) -> Arc<Self> {
        let state = State {
            settings: Arc::clone(settings),
            destination: Destination {
                main: Arc::clone(&settings.upstreams[0]),
                reroutes: 0,
                replacements: 0,
                cluster: None,
                replicas: Vec::new(),
            },
            is_located: settings.discovery.is_none(),
            has_searched: settings.discovery.is_none(),
            switches: 0,
            fallback: Fallback::new(
                settings.probed_routes(),
                settings.return_after,
                settings.max_probe_silence(),
            ),
            sentinels: Vec::new(),
            workers: Vec::new(),
        };
        Arc::new(Self {
            generation: AtomicU64::new(0),
            is_refresh_wanted: AtomicBool::new(false),
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    /// The settings that are in force. A reload replaces them.
    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.state().settings)
    }

    /// The settings that are in force, or `None` if a reload has replaced these upstreams.
    pub(crate) fn settings_with(&self, upstreams: &Upstreams) -> Option<Arc<Settings>> {
        Some(self.settings()).filter(|it| Arc::ptr_eq(&it.upstreams, upstreams))
    }

    /// Puts new settings in force. If they have other upstreams, `first` is the one to start with.
    pub(crate) fn reload(&self, settings: Arc<Settings>, first: Option<FirstRoute>) {
        let mut state = self.state();
        state
            .fallback
            .set_times(settings.return_after, settings.max_probe_silence());
        let first = first.filter(|_| settings.discovery.is_none());
        let is_same = first.is_some_and(|it| it.is_same_server);
        let route = first.map(|FirstRoute { index, .. }| {
            (state.fallback).replace_routes(settings.upstreams.len(), index, Instant::now());
            Arc::clone(&settings.upstreams[index])
        });
        state.settings = settings;
        let moved = route.filter(|it| !state.destination.goes_to(it)).map(|route| {
            let (new, old) = (&route.address, &state.destination.main.address);
            let message = match is_same {
                true => format!(
                    "new requests go to {new}, and no longer to {old}. Both reach the same server, so no client is closed"
                ),
                false => format!(
                    "the server is now {new}, and no longer {old}. Clients that a pause holds carry on there. Any others are closed, since it may have other data"
                ),
            };
            state.destination.replacements += u64::from(!is_same);
            self.publish(&mut state, route);
            message
        });
        drop(state);
        self.announce_change();
        self.request_topology_refresh();
        moved.inspect(|message| tracing::warn!("{message}"));
    }

    /// Waits until every route has been tried, and says whether the one in use is up.
    pub(crate) fn await_first_contact(&self) -> bool {
        let is_pending = |state: &mut State| {
            !state.has_searched
                || state.is_located && state.fallback.routes().iter().any(|route| !route.is_known)
        };
        // Connecting, logging in and answering may each take the timeout.
        let timeout = 3 * self.settings().link.connect_timeout;
        let waited = self
            .changed
            .wait_timeout_while(self.state(), timeout, is_pending);
        let fallback = &waited.unwrap_or_else(PoisonError::into_inner).0.fallback;
        fallback.routes()[fallback.active()].streak.is_some()
    }

    /// Waits until discovery has found the server, and returns the route to it.
    pub(crate) fn await_location(&self) -> Arc<Upstream> {
        let state = self
            .changed
            .wait_while(self.state(), |state| !state.is_located);
        Arc::clone(
            &state
                .unwrap_or_else(PoisonError::into_inner)
                .destination
                .main,
        )
    }

    /// Has a worker woken at each change.
    pub(crate) fn subscribe(&self, worker: Waker) {
        self.state().workers.push(worker);
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn current(&self) -> Destination {
        self.state().destination.clone()
    }

    pub(crate) fn is_located(&self) -> bool {
        self.state().is_located
    }

    /// Takes a worker's failure to connect, so that nobody has to wait for the next probe.
    pub(crate) fn handle_failure(&self, route: &Arc<Upstream>, error: &Error) {
        let settings = self.settings();
        if let Some(index) = settings
            .upstreams
            .iter()
            .position(|it| Arc::ptr_eq(it, route))
            && settings.has_fallback()
            && !is_shortage(error)
        {
            self.handle_probe(&settings.upstreams, index, None);
        }
    }

    /// Takes a worker's failure to use a node of a cluster. Another may then become the [home node](Layout::home).
    pub(crate) fn handle_node_failure(&self, node: &Arc<Upstream>) {
        node.note_failure();
        let mut state = self.state();
        let home = state
            .destination
            .cluster
            .as_ref()
            .and_then(|cluster| cluster.home().cloned());
        if let Some(home) = home.filter(|home| !Arc::ptr_eq(home, &state.destination.main)) {
            self.publish(&mut state, home);
        }
        drop(state);
        self.request_topology_refresh();
    }

    /// Wakes the thread that reads the cluster's topology.
    pub(crate) fn request_topology_refresh(&self) {
        if !self.is_refresh_wanted.swap(true, Ordering::Relaxed) {
            drop(self.state());
            self.changed.notify_all();
        }
    }

    pub(crate) fn await_refresh_request(&self, timeout: Duration) {
        let is_unwanted = |_: &mut State| !self.is_refresh_wanted.swap(false, Ordering::Relaxed);
        drop(
            self.changed
                .wait_timeout_while(self.state(), timeout, is_unwanted),
        );
    }

    pub(crate) fn publish_cluster(&self, layout: &Arc<Layout>) {
        let mut state = self.state();
        if let Some(home) = layout.home() {
            let old = state.destination.cluster.replace(Arc::clone(layout));
            let is_other = old.is_some_and(|old| !old.shares_a_node(layout));
            state.destination.replacements += u64::from(is_other);
            self.publish(&mut state, Arc::clone(home));
            drop(state);
            if is_other {
                tracing::warn!("this is another cluster, so the clients of the old one are closed");
            }
        }
    }

    pub(crate) fn publish_primary(&self, address: &Address) {
        let mut state = self.state();
        let old = state
            .is_located
            .then(|| state.destination.main.address.clone());
        if old.as_ref() != Some(address) {
            state.destination.replacements += 1;
            self.publish(&mut state, Upstream::new(address.clone()));
            drop(state);
            match old {
                Some(old) => {
                    tracing::warn!("failover: the primary is now {address}, and no longer {old}")
                }
                None => tracing::info!("the primary is {address}"),
            }
        }
    }

    /// Closes every link to the primary, if there was one, and serves nobody until the next.
    pub(crate) fn withdraw_primary(&self) {
        let mut state = self.state();
        if !state.is_located {
            drop(state);
            return self.note_first_contact();
        }
        let old = state.destination.main.address.clone();
        state.destination.replacements += 1;
        self.publish(&mut state, Upstream::nowhere());
        state.is_located = false;
        drop(state);
        tracing::error!(
            "left {old}, and no sentinel names a primary that can be used, so no client is served. \
             `rdmux status` shows what each sentinel says"
        );
    }

    pub(crate) fn publish_sentinels(&self, sentinels: Vec<SentinelView>) {
        self.state().sentinels = sentinels;
    }

    pub(crate) fn describe_sentinels(&self) -> Vec<SentinelView> {
        self.state().sentinels.clone()
    }

    /// Takes the addresses of the primary's replicas, and returns their routes.
    pub(crate) fn publish_replicas(&self, addresses: &[Address]) -> Vec<Arc<Upstream>> {
        if self.state().destination.set_replicas(addresses) {
            self.announce_change();
        }
        self.current().replicas.into_iter().flatten().collect()
    }

    /// Has each worker look again at the destination and the control login.
    pub(crate) fn announce_change(&self) {
        self.generation.fetch_add(1, Ordering::Release);
        self.state().workers.iter().for_each(Waker::wake);
    }

    /// Says that the search for the servers has had its first outcome, good or bad.
    pub(crate) fn note_first_contact(&self) {
        if !std::mem::replace(&mut self.state().has_searched, true) {
            self.changed.notify_all();
        }
    }

    fn publish(&self, state: &mut State, route: Arc<Upstream>) {
        state.switches +=
            u64::from(state.is_located && !Arc::ptr_eq(&route, &state.destination.main));
        (state.destination.main, state.is_located, state.has_searched) = (route, true, true);
        self.generation.fetch_add(1, Ordering::Release);
        state.workers.iter().for_each(Waker::wake);
        self.changed.notify_all();
    }

    pub(crate) fn handle_probe(&self, upstreams: &Upstreams, index: usize, answer: Option<Answer>) {
        let mut state = self.state();
        if !Arc::ptr_eq(upstreams, &state.settings.upstreams) {
            return;
        }
        let verdicts = |fallback: &Fallback| -> Vec<_> {
            fallback
                .routes()
                .iter()
                .map(|route| route.is_same)
                .collect()
        };
        let (was_active, old_verdicts) = (state.fallback.active(), verdicts(&state.fallback));
        state.fallback.handle_probe(index, answer, Instant::now());
        let (active, verdicts) = (state.fallback.active(), verdicts(&state.fallback));
        if active != was_active {
            let is_other = verdicts[was_active] == Some(false);
            state.destination.replacements += u64::from(is_other);
            state.destination.reroutes +=
                u64::from(!state.fallback.is_seamless(was_active, active));
            self.publish(&mut state, Arc::clone(&upstreams[active]));
        }
        drop(state);
        self.changed.notify_all();

        let address = |index: usize| &upstreams[index].address;
        for index in (0..verdicts.len()).filter(|&n| verdicts[n] != old_verdicts[n]) {
            match verdicts[index] {
                Some(true) => tracing::info!("{} reaches the same server", address(index)),
                _ => tracing::error!(
                    "{} will not be used: it reaches another server (another run_id) than the \
                     --upstream before it. Give routes to one server only",
                    address(index)
                ),
            }
        }
        let (from, to) = (address(was_active), address(active));
        if active > was_active {
            let caveat = match verdicts[active] {
                None => {
                    ". The two have not been up together, so nothing shows that they reach the same server"
                }
                _ => "",
            };
            let transport = to.transport();
            tracing::error!(
                "FALLING BACK from {from} to {to}: traffic now goes over {transport}{caveat}"
            );
        } else if active < was_active {
            let transport = to.transport();
            tracing::warn!("returning from {from} to {to}: traffic now goes over {transport}");
        }
    }

    /// Whether a client would be served now, as far as the probes can tell. A cluster that serves any slot
    /// counts, or one dead shard would take every proxy out of service.
    pub(crate) fn is_ready(&self) -> bool {
        if let Some(unserved) = self.unserved_slots() {
            return unserved != [0..=SLOTS as u16 - 1];
        }
        let state = self.state();
        state.is_located && state.is_up(state.fallback.active())
    }

    /// Returns `None` without `--cluster`.
    pub(crate) fn unserved_slots(&self) -> Option<Vec<RangeInclusive<u16>>> {
        let is_cluster = matches!(self.settings().discovery, Some(Discovery::Cluster));
        let (layout, all) = (self.current().cluster, vec![0..=SLOTS as u16 - 1]);
        is_cluster.then(|| layout.map_or(all, |it| it.unserved_slots()))
    }

    /// How often the upstream in use has changed, and whether it is a fallback now.
    pub(crate) fn switches(&self) -> (u64, bool) {
        let state = self.state();
        (state.switches, state.fallback.active() > 0)
    }

    /// The routes to the server, or a cluster's nodes, with the replicas that may serve reads.
    pub(crate) fn describe(&self) -> Vec<UpstreamView> {
        let state = self.state();
        let view = |upstream: &Upstream, active, up, same_server| UpstreamView {
            address: upstream.address.to_string(),
            transport: upstream.address.transport().into(),
            active,
            up,
            same_server,
            connect_failures: upstream.connect_failures(),
            certificate_expires_at: upstream
                .certificate_expires_at()
                .and_then(|it| Some(it.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())),
            last_error: upstream.last_error(),
        };
        let probed = |index| state.settings.has_probes().then(|| state.is_up(index));
        match (&state.destination.cluster, &state.settings.discovery) {
            (Some(cluster), _) => {
                // A failed node that has been replaced may still be listed, under the same address as its replacement.
                let nodes = cluster.nodes().filter(|(at, node)| {
                    node.health != Health::Failed || cluster.primaries.contains(at)
                });
                nodes
                    .map(|(at, node)| {
                        view(
                            &node.upstream,
                            cluster.primaries.contains(&at) || cluster.serves_reads(node),
                            Some(node.is_well()),
                            None,
                        )
                    })
                    .collect()
            }
            (None, Some(_)) if state.is_located => {
                let replicas = state.destination.replicas.iter().flatten();
                let replicas = replicas.map(|it| view(it, it.is_fit(), Some(it.is_fit()), None));
                let primary = view(&state.destination.main, true, probed(0), None);
                [primary].into_iter().chain(replicas).collect()
            }
            (None, Some(_)) => state
                .settings
                .upstreams
                .iter()
                .map(|seed| view(seed, false, Some(false), None))
                .collect(),
            (None, None) => (state
                .settings
                .upstreams
                .iter()
                .zip(state.fallback.routes())
                .enumerate())
            .map(|(index, (upstream, route))| {
                view(
                    upstream,
                    index == state.fallback.active(),
                    probed(index),
                    route.is_same,
                )
            })
            .collect(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn is_up(&self, index: usize) -> bool {
        let streak = self.fallback.routes()[index].streak.as_ref();
        streak.is_some_and(|streak| {
            streak.is_serving && streak.last.elapsed() < self.settings.max_probe_silence()
        })
    }
}
