//! The threads that find the servers and watch them, and publish what they learn to [`Routes`].

mod ballot;
mod cluster;
mod dedup;
mod frames;
mod probe;
mod replicas;
mod role;
mod sentinel;

use std::sync::Arc;
use std::{io, thread};

pub(crate) use ballot::{Ballot, Role, Verdict};
pub(crate) use frames::field;
pub(crate) use probe::{info_field, is_from_server, try_full_packets};
pub(crate) use role::{RoleCheck, is_withheld};
pub(crate) use sentinel::ask as ask_sentinel;

use crate::routes::Routes;
use crate::settings::Discovery;

pub(crate) fn start(routes: &Arc<Routes>) -> io::Result<()> {
    if let Some(Discovery::Cluster) = routes.settings().discovery {
        spawn("cluster", routes, cluster::run)?;
    }
    watch_upstreams(routes)
}

/// Starts the threads that belong to the present list of upstreams. They end when a reload replaces it.
pub(crate) fn watch_upstreams(routes: &Arc<Routes>) -> io::Result<()> {
    let settings = routes.settings();
    if let Some(service) = settings.service() {
        sentinel::start(routes, &settings.upstreams, &service.name)?;
    }
    (0..settings.probed_routes()).try_for_each(|index| {
        let upstreams = Arc::clone(&settings.upstreams);
        spawn("probe", routes, move |routes| {
            probe::run(routes, &upstreams, index)
        })
    })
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
