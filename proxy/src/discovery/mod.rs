//! The threads that find the servers and watch them, and publish what they learn to [`Routes`].

mod ballot;
mod cluster;
mod dedup;
mod frames;
mod login;
mod probe;
mod replicas;
mod role;
mod sentinel;

use std::sync::Arc;
use std::{io, thread};

pub(crate) use ballot::{Ballot, Role, Verdict};
pub(crate) use frames::field;
pub(crate) use probe::{info_field, try_full_packets};
pub(crate) use role::{RoleCheck, is_withheld};
pub(crate) use sentinel::ask as ask_sentinel;

use crate::routes::Routes;
use crate::settings::Discovery;

type Job = Box<dyn FnOnce(&Arc<Routes>) + Send>;

pub(crate) fn start(routes: &Arc<Routes>) -> io::Result<()> {
    let spawn = |name: &str, job: Job| {
        let (routes, thread) = (Arc::clone(routes), thread::Builder::new());
        let thread = thread.name(format!("rdmux-{name}"));
        thread.spawn(move || job(&routes)).map(drop)
    };
    let settings = routes.settings();
    if settings.control_login.is_some() {
        spawn("login", Box::new(|routes| login::run(routes)))?;
    }
    match &settings.discovery {
        Some(Discovery::Cluster) => spawn("cluster", Box::new(cluster::run))?,
        Some(Discovery::Sentinel(service)) => sentinel::start(routes, service)?,
        None => {}
    }
    (0..settings.probed_routes())
        .try_for_each(|index| spawn("probe", Box::new(move |routes| probe::run(routes, index))))
}
