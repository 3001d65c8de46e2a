//! Connection requests that Valkey has yet to answer.
//!
//! Valkey crashes if one is withdrawn before it has accepted it, and a process withdraws its requests by
//! ending. So each is held here until its answer comes, even if its reactor is dropped, and `exit` waits for
//! them all. The kernel gives a request up after about a minute.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use super::cm::CmId;
use crate::owner::PerProcess;
use crate::valkey::Claim;

/// How long `exit` waits before it says why, and at most.
const NOTICE: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(80);

const TICK: Duration = Duration::from_millis(5);

static REQUESTS: PerProcess<Vec<Request>> = PerProcess::new();

#[derive(Debug)]
struct Request {
    cm: Arc<CmId>,
    claim: Arc<Claim>,
}

/// Call before the request is sent.
pub(super) fn hold(cm: &Arc<CmId>, claim: &Arc<Claim>) {
    static HOOK: Once = Once::new();
    // SAFETY: The function lasts as long as its library, whose unloading calls it.
    HOOK.call_once(|| unsafe {
        libc::atexit(await_answers);
    });
    let (cm, claim) = (Arc::clone(cm), Arc::clone(claim));
    REQUESTS.with(|all| all.push(Request { cm, claim }));
}

/// Lets go of the request of the identifier with this key, if there is one.
pub(super) fn release(key: usize) {
    drop(REQUESTS.with(|all| {
        all.extract_if(.., |it| it.cm.key() == key)
            .collect::<Vec<_>>()
    }));
}

/// Takes the events of the requests that `is_taken` picks, and lets go of those that are answered.
/// Returns the server of one that is not.
fn take_answers(is_taken: impl Fn(&Request) -> bool) -> Option<SocketAddr> {
    let channels: Vec<_> = REQUESTS.with(|all| {
        all.iter()
            .filter(|it| is_taken(it))
            .map(|it| it.cm.channel())
            .collect()
    });
    for channel in channels {
        while let Ok(Some(event)) = channel.next_event() {
            release(event.key);
        }
    }
    REQUESTS.with(|all| {
        all.iter()
            .find(|it| is_taken(it))
            .map(|it| it.claim.server())
    })
}

/// Waits, on a thread of its own, for the answers to the requests of a reactor that is being dropped.
pub(super) fn adopt(keys: Vec<usize>) {
    let is_held = move |request: &Request| keys.contains(&request.cm.key());
    if REQUESTS.with(|all| all.iter().any(&is_held)) {
        // With no thread, they are held until the process ends.
        let _ = thread::Builder::new()
            .name("rdmux-requests".into())
            .spawn(move || {
                while take_answers(&is_held).is_some() {
                    thread::sleep(TICK);
                }
            });
    }
}

extern "C" fn await_answers() {
    let (start, mut has_told) = (Instant::now(), false);
    while let Some(server) = take_answers(|_| true).filter(|_| start.elapsed() < LONGEST_WAIT) {
        if start.elapsed() >= NOTICE && !std::mem::replace(&mut has_told, true) {
            let _ = writeln!(
                io::stderr(),
                "rdmux: waiting for rdma://{server} to answer a request to connect. If it is a stalled Valkey, \
                 ending this process now would crash it"
            );
        }
        thread::sleep(TICK);
    }
}
