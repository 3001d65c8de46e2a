//! The threads that find out which replicas are fit to read from. Each replica has one, so that one that
//! hangs hides nothing about the others.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use rdmux_client::{Connection, Error, Resp3Frame, RingSize};

use super::dedup::ErrorDedup;
use super::frames::items;
use crate::routes::Routes;
use crate::upstream::Upstream;

const INTERVAL: Duration = Duration::from_millis(200);
/// A replica that takes longer to answer is unfit. It is also the pause after a failure.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Has a replica checked for as long as anything refers to it, unless it is being checked already.
pub(super) fn watch(replica: &Arc<Upstream>, routes: &Arc<Routes>) {
    if !replica.set_checked(true) {
        let weak = Arc::downgrade(replica);
        if let Err(error) = super::spawn("replica", routes, move |routes| follow(&weak, routes)) {
            let address = &replica.address;
            tracing::error!("cannot start a thread to check {address}: {error}. See `ulimit -u`");
            replica.set_checked(false);
        }
    }
}

fn follow(replica: &Weak<Upstream>, routes: &Routes) {
    let (mut connection, mut errors) = (None, ErrorDedup::default());
    while let Some(replica) = replica.upgrade() {
        let opened = connection.take().map_or_else(|| open(&replica, routes), Ok);
        let answer = opened.and_then(|mut open| {
            let is_in_step = is_in_step(&mut open)?;
            connection = Some(open);
            Ok(is_in_step)
        });
        match &answer {
            Ok(_) => errors.clear(&replica),
            Err(error) => errors.report(&replica, "cannot ask ROLE of the replica", error),
        }
        let is_fit = matches!(answer, Ok(true)) && !replica.has_just_failed();
        if replica.set_fit(is_fit) {
            let verb = if is_fit { "now" } else { "no longer" };
            tracing::info!("{} {verb} serves reads as a replica", replica.address);
            routes.announce_change();
        }
        drop(replica);
        thread::sleep(answer.map_or(REPLY_TIMEOUT, |_| INTERVAL));
    }
}

fn open(replica: &Upstream, routes: &Routes) -> Result<Connection, Error> {
    let mut config = routes.settings().control_config(&replica.address);
    config.link.ring_size = RingSize::MIN;
    config.reply_timeout = Some(REPLY_TIMEOUT);
    Connection::open(config)
}

/// Whether it is a replica that has loaded its data, and has its link to the primary.
fn is_in_step(connection: &mut Connection) -> Result<bool, Error> {
    let role = connection.call(["ROLE"])?;
    let word = |at: usize| items(Some(&role)).get(at).and_then(Resp3Frame::as_str);
    Ok(word(0) == Some("slave") && word(3) == Some("connected"))
}
