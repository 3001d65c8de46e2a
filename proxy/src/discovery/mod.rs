//! The threads that find the servers and watch them, and publish what they learn to [`Routes`].

mod ballot;
mod certificates;
mod cluster;
mod dedup;
mod frames;
mod probe;
mod replicas;
mod role;
mod sentinel;

use std::sync::Arc;
use std::{io, thread};

use rdmux_client::{Config, Connection, Error, RingSize};

pub(crate) use ballot::{Ballot, Role, Verdict};
pub(crate) use frames::field;
pub(crate) use probe::{info_field, is_from_server, try_full_packets};
pub(crate) use role::{RoleCheck, role_in};
pub(crate) use sentinel::ask as ask_sentinel;

use crate::routes::Routes;
use crate::settings::Discovery;

/// The threads that have been started.
#[derive(Debug)]
pub(crate) struct Watchers {
    routes: Arc<Routes>,
    sentinels: Option<Arc<sentinel::Watch>>,
}

impl Watchers {
    pub(crate) fn start(routes: &Arc<Routes>) -> io::Result<Self> {
        let settings = routes.settings();
        if let Some(Discovery::Cluster) = settings.discovery {
            spawn("cluster", routes, cluster::run)?;
        }
        if settings.metrics.is_some() {
            spawn("certificates", routes, certificates::run)?;
        }
        let sentinels = settings
            .service()
            .map(|it| sentinel::Watch::new(routes, &it.name));
        let watchers = Self {
            routes: Arc::clone(routes),
            sentinels,
        };
        watchers.watch_upstreams().map(|()| watchers)
    }

    /// Starts the threads that belong to the present list of upstreams. They end when a reload replaces it.
    pub(crate) fn watch_upstreams(&self) -> io::Result<()> {
        let settings = self.routes.settings();
        if let Some(watch) = &self.sentinels {
            watch.follow(&settings.upstreams)?;
        }
        (0..settings.probed_routes()).try_for_each(|index| {
            let upstreams = Arc::clone(&settings.upstreams);
            spawn("probe", &self.routes, move |routes| {
                probe::run(routes, &upstreams, index)
            })
        })
    }
}

/// Opens a connection for a few small requests. It has the smallest rings, and a reply may take `--connect-timeout`.
pub(crate) fn open_for_queries(mut config: Config) -> Result<Connection, Error> {
    config.link.ring_size = RingSize::MIN;
    config.reply_timeout = Some(config.link.connect_timeout);
    Connection::open(config)
}

fn spawn(
    name: &str,
    routes: &Arc<Routes>,
    job: impl FnOnce(&Arc<Routes>) + Send + 'static,
) -> io::Result<()> {
    let (routes, thread) = (Arc::clone(routes), thread::Builder::new());
    thread
        .name(format!("rdmux-{name}"))
        .spawn(move || job(&routes))
        .map(drop)
}
