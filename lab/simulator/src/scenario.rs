//! What a seed chooses before the run starts.

use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{Mode, ReadFrom, Settings, Thresholds};
use rdmux_protocol::capacity::Memlock;
use rdmux_protocol::session::Login;

use crate::cases::Case;
use crate::model::{Flavour, Model, PASSWORD};
use crate::script::{self, Setting};
use crate::servers::Fault;
use crate::valkey;

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) settings: Settings,
    pub(crate) script: Setting,
    pub(crate) is_cluster: bool,
    pub(crate) clients: usize,
    /// The kinds of fault that may strike, and how many times in all.
    pub(crate) faults: Vec<Fault>,
    pub(crate) strikes: usize,
    /// The process is told to stop at some point.
    pub(crate) stops: bool,
    /// How many bytes a stream holds in each direction.
    pub(crate) capacity: usize,
    /// Valkey's RDMA ports, if links go to those.
    pub(crate) rdma: Option<valkey::Setting>,
    /// The rare case that it has been shaped for, if any.
    pub(crate) case: Option<&'static Case>,
}

const PADDING: usize = 1500;

/// A client that holds no more than this is never closed for the sake of the total.
pub(crate) const MIN_EVICTABLE: usize = 256;

impl Scenario {
    /// Half of all scenarios have extras, and a sixth of those that can have the cache do.
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let mut scenario = Self::plain(rng);
        if rng.bool() {
            scenario.add_extras(rng);
        }
        if scenario.settings.mode == Mode::Shared && !scenario.has_replica() && rng.u8(..6) == 0 {
            scenario.add_cache(rng);
        }
        scenario
    }

    fn plain(rng: &mut Rng) -> Self {
        let (is_cluster, is_tight) = (rng.u8(..5) < 2, rng.u8(..3) == 0);
        let (stops, must_drain) = (rng.u8(..5) == 0, rng.bool());
        let is_dedicated = !is_cluster && rng.u8(..8) == 0;
        let mut limit = |low: [usize; 2], high| match is_tight && rng.bool() {
            true => low[rng.usize(..2)],
            false => high,
        };
        let (max_shared_links, max_side_links) = (limit([1, 2], 1000), limit([1, 2], 1000));
        let (max_client_buffer, max_total_buffer) =
            (limit([3000, 9000], 1 << 30), limit([9000, 30_000], 1 << 30));
        let settings = Settings {
            mode: if is_dedicated {
                Mode::Dedicated
            } else {
                Mode::Shared
            },
            name: "rdmux".into(),
            control_login: rng
                .bool()
                .then(|| Login::new(Some(b"app"), PASSWORD.as_bytes())),
            main_lanes: rng.usize(1..=2),
            named_links: if is_cluster { 0 } else { rng.usize(..3) },
            share_subscriptions: false,
            commons: Default::default(),
            read_from: ReadFrom::Primary,
            sentinel_service: None,
            sentinel_login: None,
            splits_writes: rng.bool(),
            overrides: Vec::new(),
            request_limits: Default::default(),
            max_nesting: 16,
            max_client_buffer,
            max_total_buffer,
            max_shared_links,
            max_side_links,
            connect_timeout: Duration::from_secs(3),
            request_timeout: (!stops && rng.u8(..5) == 0)
                .then(|| Duration::from_millis(100 << rng.u8(..4))),
            spare_timeout: Duration::from_secs(rng.u64(1..=2)),
            stall_timeout: Duration::from_secs(100),
            cache_size: 0,
            cache_staleness: Duration::ZERO,
            thresholds: thresholds(is_cluster, rng),
        };
        let possible = Fault::COMMON
            .into_iter()
            .filter(|it| it.is_possible(is_cluster))
            // No balancer stands before an RDMA port.
            .filter(|it| !matches!(it, Fault::Swap | Fault::Move) || !must_drain);
        let faults: Vec<_> = possible.filter(|_| rng.u8(..4) == 0).collect();
        // A kill is checked only until the next fault, so some runs have that alone.
        let (faults, most_strikes) = match rng.u8(..8) {
            0 => (vec![Fault::KillUser(0)], 1),
            _ => (faults, 11),
        };
        Self {
            settings,
            script: Setting {
                flavour: if rng.bool() {
                    Flavour::Redis
                } else {
                    Flavour::Valkey
                },
                demands_password: rng.u8(..3) == 0,
                padding: PADDING,
                // The oracle cannot tell why a login that is spelled in such a way has failed.
                has_misspellings: !faults.contains(&Fault::Rotate)
                    && !faults.contains(&Fault::Unlock),
                has_extra_habits: false,
                rereads: false,
            },
            is_cluster,
            clients: rng.usize(1..=5),
            strikes: if faults.is_empty() || rng.u8(..4) == 0 {
                0
            } else {
                rng.usize(1..=most_strikes)
            },
            faults,
            stops,
            case: None,
            capacity: [48, 400, 1 << 16][rng.usize(..3)],
            rdma: must_drain.then(|| {
                let has_side_upstream = !is_cluster && rng.u8(..5) == 0;
                valkey::Setting {
                    memlock: [Memlock::Bytes(24 << 20), Memlock::Unlimited]
                        .get(rng.usize(..5))
                        .copied()
                        .unwrap_or_default(),
                    has_tcp: has_side_upstream || rng.u8(..3) > 0,
                    has_side_upstream,
                }
            }),
        }
    }

    /// Turns on some of what the proxy does only on request, and has the clients do more kinds of thing.
    fn add_extras(&mut self, rng: &mut Rng) {
        self.script.has_extra_habits = true;
        if self.settings.mode == Mode::Dedicated {
            return;
        }
        self.settings.share_subscriptions = rng.bool();
        self.settings.named_links = rng.usize(..3);
        if self.rdma.is_none_or(|it| !it.has_side_upstream) && rng.bool() {
            self.settings.read_from = [ReadFrom::PreferReplica, ReadFrom::Replica][rng.usize(..2)];
            self.faults.extend(rng.bool().then_some(Fault::Load));
        }
    }

    pub(crate) fn add_cache(&mut self, rng: &mut Rng) {
        self.script.rereads = true;
        self.settings.cache_size = [4000, 1 << 20, 1 << 20][rng.usize(..3)];
        self.settings.cache_staleness = Duration::from_millis([0, 0, 2, 20][rng.usize(..4)]);
    }

    pub(crate) fn has_cache(&self) -> bool {
        self.settings.cache_size > 0
    }

    pub(crate) fn has_replica(&self) -> bool {
        self.settings.read_from != ReadFrom::Primary
    }

    /// Whether a limit on links is low enough to be reached.
    pub(crate) fn is_short_of_links(&self) -> bool {
        self.settings
            .max_shared_links
            .min(self.settings.max_side_links)
            < 1000
            || self.rdma.is_some_and(valkey::Setting::is_short)
    }

    /// Whether a limit on buffers is.
    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.settings
            .max_client_buffer
            .min(self.settings.max_total_buffer)
            < 1 << 30
    }

    /// Whether subscribers are on feeds, and not pinned.
    pub(crate) fn has_feeds(&self) -> bool {
        self.is_cluster || self.settings.share_subscriptions
    }

    /// Whether a subscriber on a feed is closed for a few unread replies.
    pub(crate) fn is_backlog_short(&self) -> bool {
        self.has_feeds() && self.settings.thresholds.unread < 1 << 20
    }

    /// One server with the keys that the clients read.
    pub(crate) fn server(&self) -> Model {
        let mut model = Model::new(self.script.flavour, self.script.demands_password);
        for (database, key, value) in script::constants(PADDING) {
            model.set(database, key.as_bytes(), value.as_bytes());
        }
        model
    }
}

/// The real thresholds, or ones so low that values of a few hundred bytes cross them.
fn thresholds(is_cluster: bool, rng: &mut Rng) -> Thresholds {
    let usual = Thresholds::default();
    let mut pick = |low: usize, usual: usize| {
        if rng.u8(..3) == 0 {
            usual
        } else {
            rng.usize(low..4 * low)
        }
    };
    Thresholds {
        read_size: pick(60, 4096),
        shared_request: pick(200, usual.shared_request),
        read_ahead: pick(50, usual.read_ahead),
        bulk: pick(150, usual.bulk),
        full_link: pick(50, usual.full_link),
        unread: pick(if is_cluster { 4000 } else { 500 }, usual.unread),
        write_through: pick(50, usual.write_through),
        batch: pick(1, usual.batch),
        splice: pick(50, usual.splice),
        min_evictable: MIN_EVICTABLE,
        main_window: pick(1, usual.main_window),
        main_window_bytes: pick(100, usual.main_window_bytes),
        bulk_window: pick(2, usual.bulk_window),
        bulk_window_bytes: pick(1000, usual.bulk_window_bytes),
        run: pick(1, usual.run),
    }
}
