//! The threads that find the servers and watch them, and publish what they learn to [`Routes`].

mod cluster;
mod dedup;
mod frames;
mod probe;
mod sentinel;

use std::sync::{Arc, Mutex};
use std::{io, thread};

pub(crate) use probe::info_field;

use crate::routes::Routes;
use crate::settings::Discovery;

pub(crate) fn start(routes: &Arc<Routes>) -> io::Result<()> {
    let spawn = |name: &str, job: Box<dyn FnOnce(&Routes) + Send>| {
        let (routes, thread) = (Arc::clone(routes), thread::Builder::new());
        let thread = thread.name(format!("rdmux-{name}"));
        thread.spawn(move || job(&routes)).map(drop)
    };
    let settings = routes.settings();
    match &settings.discovery {
        Some(Discovery::Cluster) => spawn("cluster", Box::new(cluster::run))?,
        Some(Discovery::Sentinel(service)) => {
            let ballot = Arc::new(Mutex::new(sentinel::Ballot::new(settings.upstreams.len())));
            for index in 0..settings.upstreams.len() {
                let (service, ballot) = (Arc::clone(service), Arc::clone(&ballot));
                let run = move |routes: &Routes| sentinel::run(routes, &service, index, &ballot);
                spawn("sentinel", Box::new(run))?;
            }
        }
        None => {}
    }
    (0..settings.probed_routes())
        .try_for_each(|index| spawn("probe", Box::new(move |routes| probe::run(routes, index))))
}
