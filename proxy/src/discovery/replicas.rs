//! The threads that find out which replicas are fit to read from. Each replica has one, so that one that
//! hangs hides nothing about the others.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rdmux_client::{Connection, Error, Resp3Frame, RingSize};

use super::dedup::ErrorDedup;
use super::frames::items;
use crate::routes::Routes;
use crate::upstream::{Fitness, Upstream};

const INTERVAL: Duration = Duration::from_millis(200);
/// A replica that takes longer to answer is unfit. It is also the pause after a failure.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// For how long a replica that has been cut off may stand in for a primary that is down. A failover takes less.
const STAND_IN: Duration = Duration::from_secs(60);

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
    let mut in_step_at = None;
    while let Some(replica) = replica.upgrade() {
        let opened = connection.take().map_or_else(|| open(&replica, routes), Ok);
        let answer = opened.and_then(|mut open| {
            let state = replication_state(&mut open)?;
            connection = Some(open);
            Ok(state)
        });
        match &answer {
            Ok(_) => errors.clear(&replica),
            Err(error) => errors.report(&replica, "cannot ask ROLE of the replica", error),
        }
        let fitness = match answer.as_deref() {
            _ if replica.has_just_failed() => Fitness::Unfit,
            Ok("connected") => {
                in_step_at = Some(Instant::now());
                Fitness::InStep
            }
            Ok("connect" | "connecting" | "handshake")
                if in_step_at.is_some_and(|at: Instant| at.elapsed() < STAND_IN) =>
            {
                Fitness::CutOff
            }
            _ => Fitness::Unfit,
        };
        in_step_at.take_if(|_| fitness == Fitness::Unfit);
        if replica.set_fitness(fitness) {
            let news = match fitness {
                Fitness::InStep => "now serves reads as a replica",
                Fitness::CutOff => {
                    "no longer serves reads as a replica, unless its primary is down"
                }
                Fitness::Unfit => "no longer serves reads as a replica",
            };
            tracing::info!("{} {news}", replica.address);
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

/// How a replica's link to its primary stands, in the words of `ROLE`. It is empty for a primary.
fn replication_state(connection: &mut Connection) -> Result<String, Error> {
    let role = connection.call(["ROLE"])?;
    let word = |at: usize| items(Some(&role)).get(at).and_then(Resp3Frame::as_str);
    let state = word(3).filter(|_| word(0) == Some("slave"));
    Ok(state.unwrap_or_default().into())
}
