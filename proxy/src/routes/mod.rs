//! Where the threads agree on where traffic goes.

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
    board: Mutex<Board>,
    news: Condvar,
}

#[derive(Debug)]
struct Board {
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
        let board = Board {
            settings: Arc::clone(settings),
            destination: Destination {
                route: Arc::clone(&settings.upstreams[0]),
                breaks: 0,
                choices: 0,
                side: settings.sharing.side.clone(),
                cluster: None,
                replicas: Vec::new(),
            },
            is_located: settings.discovery.is_none(),
            has_searched: settings.discovery.is_none(),
            switches: 0,
            fallback: Fallback::new(
                settings.probed_routes(),
                settings.return_after,
                settings.probe_patience(),
            ),
            sentinels: Vec::new(),
            workers: Vec::new(),
        };
        Arc::new(Self {
            generation: AtomicU64::new(0),
            is_refresh_wanted: AtomicBool::new(false),
            board: Mutex::new(board),
            news: Condvar::new(),
        })
    }

    /// The settings that are in force. A reload replaces them.
    pub(crate) fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.board().settings)
    }

    /// The same, unless a reload has replaced these upstreams.
    pub(crate) fn settings_with(&self, upstreams: &Upstreams) -> Option<Arc<Settings>> {
        Some(self.settings()).filter(|it| Arc::ptr_eq(&it.upstreams, upstreams))
    }

    /// Puts new settings in force. If they have other upstreams, `first` is the one to start with.
    pub(crate) fn reload(&self, settings: Arc<Settings>, first: Option<usize>) {
        let mut board = self.board();
        board
            .fallback
            .set_times(settings.return_after, settings.probe_patience());
        board.destination.side = settings.sharing.side.clone();
        let first = first.filter(|_| settings.discovery.is_none());
        let route = first.map(|index| {
            (board.fallback).replace_routes(settings.upstreams.len(), index, Instant::now());
            Arc::clone(&settings.upstreams[index])
        });
        board.settings = settings;
        let moved = route.filter(|it| !board.destination.goes_to(it)).map(|route| {
            let message = format!(
                "new requests go to {}, and no longer to {}. Clients that are blocked, in a transaction or pinned keep their links to the old address, which `rdmux status` lists",
                route.address, board.destination.route.address
            );
            board.destination.choices += 1;
            self.publish(&mut board, route);
            message
        });
        drop(board);
        self.announce_change();
        moved.inspect(|message| tracing::warn!("{message}"));
    }

    /// Waits until every route has been tried, and says whether the one in use is up.
    pub(crate) fn await_first_contact(&self) -> bool {
        let is_pending = |board: &mut Board| {
            !board.has_searched
                || board.is_located && board.fallback.routes().iter().any(|route| !route.is_known)
        };
        // Connecting, logging in and answering may each take the timeout.
        let patience = 3 * self.settings().link.connect_timeout;
        let waited = self
            .news
            .wait_timeout_while(self.board(), patience, is_pending);
        let fallback = &waited.unwrap_or_else(PoisonError::into_inner).0.fallback;
        fallback.routes()[fallback.active()].spell.is_some()
    }

    /// Waits until discovery has found the server, and returns the route to it.
    pub(crate) fn await_location(&self) -> Arc<Upstream> {
        let board = self
            .news
            .wait_while(self.board(), |board| !board.is_located);
        Arc::clone(
            &board
                .unwrap_or_else(PoisonError::into_inner)
                .destination
                .route,
        )
    }

    /// Has a worker woken at each change.
    pub(crate) fn subscribe(&self, worker: Waker) {
        self.board().workers.push(worker);
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn current(&self) -> Destination {
        self.board().destination.clone()
    }

    pub(crate) fn is_located(&self) -> bool {
        self.board().is_located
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

    /// Takes a worker's failure to use a node of a cluster. Another may become the home node.
    pub(crate) fn handle_node_failure(&self, route: &Arc<Upstream>) {
        route.note_failure();
        let mut board = self.board();
        let home = board
            .destination
            .cluster
            .as_ref()
            .and_then(|cluster| cluster.home().cloned());
        if let Some(home) = home.filter(|home| !Arc::ptr_eq(home, &board.destination.route)) {
            self.publish(&mut board, home);
        }
        drop(board);
        self.request_topology_refresh();
    }

    /// Has the cluster asked soon.
    pub(crate) fn request_topology_refresh(&self) {
        if !self.is_refresh_wanted.swap(true, Ordering::Relaxed) {
            drop(self.board());
            self.news.notify_all();
        }
    }

    pub(crate) fn await_refresh_request(&self, timeout: Duration) {
        let is_calm = |_: &mut Board| !self.is_refresh_wanted.swap(false, Ordering::Relaxed);
        drop(self.news.wait_timeout_while(self.board(), timeout, is_calm));
    }

    pub(crate) fn publish_cluster(&self, layout: &Arc<Layout>) {
        let mut board = self.board();
        if let Some(home) = layout.home() {
            board.destination.cluster = Some(Arc::clone(layout));
            self.publish(&mut board, Arc::clone(home));
        }
    }

    pub(crate) fn publish_primary(&self, address: &Address) {
        let mut board = self.board();
        let old = board
            .is_located
            .then(|| board.destination.route.address.clone());
        if old.as_ref() != Some(address) {
            board.destination.breaks += 1;
            self.publish(&mut board, Upstream::new(address.clone()));
            drop(board);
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
        let mut board = self.board();
        if !board.is_located {
            drop(board);
            return self.note_first_contact();
        }
        let old = board.destination.route.address.clone();
        board.destination.breaks += 1;
        self.publish(&mut board, Upstream::nowhere());
        board.is_located = false;
        drop(board);
        tracing::error!(
            "left {old}, and no sentinel names a primary that can be used, so no client is served. \
             `rdmux status` shows what each sentinel says"
        );
    }

    pub(crate) fn publish_sentinels(&self, sentinels: Vec<SentinelView>) {
        self.board().sentinels = sentinels;
    }

    pub(crate) fn describe_sentinels(&self) -> Vec<SentinelView> {
        self.board().sentinels.clone()
    }

    /// Takes the addresses of the primary's replicas, and returns their routes.
    pub(crate) fn publish_replicas(&self, addresses: &[Address]) -> Vec<Arc<Upstream>> {
        if self.board().destination.set_replicas(addresses) {
            self.announce_change();
        }
        self.current().replicas.into_iter().flatten().collect()
    }

    /// Has each worker look again at the destination and the control login.
    pub(crate) fn announce_change(&self) {
        self.generation.fetch_add(1, Ordering::Release);
        self.board().workers.iter().for_each(Waker::wake);
    }

    /// Says that the search for the servers has had its first outcome, good or bad.
    pub(crate) fn note_first_contact(&self) {
        if !std::mem::replace(&mut self.board().has_searched, true) {
            self.news.notify_all();
        }
    }

    fn publish(&self, board: &mut Board, route: Arc<Upstream>) {
        board.switches +=
            u64::from(board.is_located && !Arc::ptr_eq(&route, &board.destination.route));
        (
            board.destination.route,
            board.is_located,
            board.has_searched,
        ) = (route, true, true);
        self.generation.fetch_add(1, Ordering::Release);
        board.workers.iter().for_each(Waker::wake);
        self.news.notify_all();
    }

    pub(crate) fn handle_probe(&self, upstreams: &Upstreams, index: usize, answer: Option<Answer>) {
        let mut board = self.board();
        if !Arc::ptr_eq(upstreams, &board.settings.upstreams) {
            return;
        }
        let verdicts = |fallback: &Fallback| -> Vec<_> {
            fallback
                .routes()
                .iter()
                .map(|route| route.is_same)
                .collect()
        };
        let (was_active, old_verdicts) = (board.fallback.active(), verdicts(&board.fallback));
        board.fallback.handle_probe(index, answer, Instant::now());
        let (active, verdicts) = (board.fallback.active(), verdicts(&board.fallback));
        if active != was_active {
            board.destination.breaks += u64::from(!board.fallback.is_seamless(was_active, active));
            self.publish(&mut board, Arc::clone(&upstreams[active]));
        }
        drop(board);
        self.news.notify_all();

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
            let doubt = match verdicts[active] {
                None => {
                    ". The two have not been up together, so nothing shows that they reach the same server"
                }
                _ => "",
            };
            let transport = to.transport();
            tracing::error!(
                "FALLING BACK from {from} to {to}: traffic now goes over {transport}{doubt}"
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
        let board = self.board();
        board.is_located && self.is_up(&board, board.fallback.active())
    }

    /// Returns `None` without `--cluster`.
    pub(crate) fn unserved_slots(&self) -> Option<Vec<RangeInclusive<u16>>> {
        let is_cluster = matches!(self.settings().discovery, Some(Discovery::Cluster));
        let (layout, all) = (self.current().cluster, vec![0..=SLOTS as u16 - 1]);
        is_cluster.then(|| layout.map_or(all, |it| it.unserved_slots()))
    }

    fn is_up(&self, board: &Board, index: usize) -> bool {
        let spell = board.fallback.routes()[index].spell.as_ref();
        spell.is_some_and(|spell| {
            spell.is_serving && spell.last.elapsed() < board.settings.probe_patience()
        })
    }

    /// How often the upstream in use has changed, and whether it is a fallback now.
    pub(crate) fn switches(&self) -> (u64, bool) {
        let board = self.board();
        (board.switches, board.fallback.active() > 0)
    }

    /// The routes to the server, or a cluster's nodes, with the replicas that may serve reads.
    pub(crate) fn describe(&self) -> Vec<UpstreamView> {
        let board = self.board();
        let view = |upstream: &Upstream, active, up, same_server| UpstreamView {
            address: upstream.address.to_string(),
            transport: upstream.address.transport().into(),
            active,
            up,
            same_server,
            last_error: upstream.last_error(),
        };
        let probed = |index| {
            board
                .settings
                .has_probes()
                .then(|| self.is_up(&board, index))
        };
        match (&board.destination.cluster, &board.settings.discovery) {
            (Some(cluster), _) => {
                // One that has been replaced may linger under the same address.
                let nodes = cluster.nodes().filter(|(at, node)| {
                    node.health != Health::Failed || cluster.primaries.contains(at)
                });
                nodes
                    .map(|(at, node)| {
                        view(
                            &node.route,
                            cluster.primaries.contains(&at) || cluster.reads_for(node).is_some(),
                            Some(node.is_well()),
                            None,
                        )
                    })
                    .collect()
            }
            (None, Some(_)) if board.is_located => {
                let replicas = board.destination.replicas.iter().flatten();
                let replicas = replicas.map(|it| view(it, it.is_fit(), Some(it.is_fit()), None));
                let primary = view(&board.destination.route, true, probed(0), None);
                [primary].into_iter().chain(replicas).collect()
            }
            (None, Some(_)) => board
                .settings
                .upstreams
                .iter()
                .map(|seed| view(seed, false, Some(false), None))
                .collect(),
            (None, None) => (board
                .settings
                .upstreams
                .iter()
                .zip(board.fallback.routes())
                .enumerate())
            .map(|(index, (upstream, route))| {
                view(
                    upstream,
                    index == board.fallback.active(),
                    probed(index),
                    route.is_same,
                )
            })
            .collect(),
        }
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
