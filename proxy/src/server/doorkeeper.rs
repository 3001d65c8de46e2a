//! The thread that judges clients on loopback who could not open the server's socket file or read our key.
//!
//! Such a client gains nothing if the server also lets anybody on this host in by TCP. Otherwise it counts as remote.
//! Finding that out takes two connections, which the main thread must not wait for.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rdmux_client::{Config, Error, Resp3Frame};
use rdmux_engine::Admission;
use rdmux_transport::{Address, Incoming};

use crate::discovery::{info_field, open_for_queries};
use crate::observe::Observer;

/// How many clients may wait. Any more count as remote at once.
const CAPACITY: usize = 1024;
/// How long a finding is believed.
const FRESH: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Doorkeeper(SyncSender<(Incoming, &'static str)>);

impl Doorkeeper {
    pub(super) fn start(observer: Arc<Observer>) -> io::Result<Self> {
        let (sender, clients) = mpsc::sync_channel(CAPACITY);
        let run = move || {
            let mut finding = None::<(Address, Instant, Admission)>;
            for (incoming, transport) in clients {
                let server = observer.routes.current().address().clone();
                finding.take_if(|(of, at, admission)| {
                    *of != server || at.elapsed() > FRESH || *admission == Admission::Unavailable
                });
                let (.., admission) = finding.get_or_insert_with(|| {
                    let admission = judge(observer.routes.settings().control_config(&server));
                    (server, Instant::now(), admission)
                });
                observer.assign(incoming, transport, *admission);
            }
        };
        let thread = thread::Builder::new().name("rdmux-doorkeeper".into());
        thread.spawn(run).map(|_| Self(sender))
    }

    pub(super) fn pass(&self, incoming: Incoming, transport: &'static str, observer: &Observer) {
        if let Err(TrySendError::Full((incoming, _)) | TrySendError::Disconnected((incoming, _))) =
            self.0.try_send((incoming, transport))
        {
            observer.assign(incoming, transport, Admission::IfPasswordIsDemanded);
        }
    }
}

fn judge(server: Config) -> Admission {
    let (run_id, port) = match identify(server) {
        Ok(Some(identity)) => identity,
        Err(Error::Connect(_)) => return Admission::Unavailable,
        Ok(None) | Err(_) => return Admission::IfPasswordIsDemanded,
    };
    // No login goes to the TCP port, which may be any program's.
    let address = Address::Tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into());
    match identify(Config::new(address)) {
        Ok(Some((theirs, _))) if theirs == run_id => Admission::Local,
        _ => Admission::IfPasswordIsDemanded,
    }
}

/// A server's `run_id` and TCP port, if it has one.
fn identify(config: Config) -> Result<Option<(String, u16)>, Error> {
    let info = open_for_queries(config)?.call(["INFO", "server"])?;
    let field = |name| info_field(info.as_str(), name);
    let port = field("tcp_port").and_then(|it| it.parse().ok());
    Ok(field("run_id")
        .map(Into::into)
        .zip(port.filter(|&it| it != 0)))
}
