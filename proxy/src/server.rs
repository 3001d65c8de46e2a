//! The main thread: it listens, admits clients, and deals them out to the workers.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rdmux_transport::{Address, Error, Incoming, Listener};
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_mio::v1_0::Signals;

use crate::admission::{Admission, TOO_MANY_CLIENTS};
use crate::settings::Settings;
use crate::worker::{Counters, Handle};

const SIGNALS: Token = Token(0);
const LISTENERS: Token = Token(1);

/// How long to wait after a failure to accept, such as having no descriptor to spare.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How many connections one listener gives before the others, and signals, get a turn.
const ACCEPTS_PER_TURN: usize = 256;

/// How many clients beyond the limit may be waiting to be told so. Any more are just dropped.
const MAX_REFUSALS: usize = 128;

#[derive(Debug)]
struct Server {
    settings: Arc<Settings>,
    workers: Vec<Handle>,
    /// The failure to accept that was logged last.
    last_error: Option<Error>,
}

pub(crate) fn run(settings: Settings) -> Result<()> {
    raise_limit(Resource::Nofile);
    raise_limit(Resource::Memlock);

    let mut poll = Poll::new()?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    (poll.registry()).register(&mut signals, SIGNALS, Interest::READABLE)?;
    let mut listeners = Vec::new();
    for address in &settings.listen {
        let listener = Listener::bind(address, settings.socket_mode)
            .with_context(|| format!("cannot listen on {address}"))?;
        if is_same_place(listener.address(), &settings.upstream.address) {
            bail!(
                "{address} is the upstream too, so rdmux would connect to itself. Choose another with --listen"
            );
        }
        let fd = listener.as_fd().as_raw_fd();
        (poll.registry()).register(&mut SourceFd(&fd), LISTENERS, Interest::READABLE)?;
        listeners.push(listener);
    }

    let settings = Arc::new(settings);
    announce(&listeners, &settings);
    let workers = (0..settings.threads).map(|number| Handle::spawn(number, &settings));
    let mut server = Server {
        workers: workers
            .collect::<Result<_, _>>()
            .context("cannot start a worker thread")?,
        settings,
        last_error: None,
    };

    let mut events = Events::with_capacity(16);
    let mut timeout = None;
    while signals.pending().next().is_none() {
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => timeout = listeners.iter_mut().filter_map(|l| server.accept(l)).min(),
        }
    }
    let total = |counter: fn(&Counters) -> &AtomicU64| -> u64 {
        let values = server
            .workers
            .iter()
            .map(|worker| counter(&worker.counters));
        values.map(|value| value.load(Ordering::Relaxed)).sum()
    };
    let work_requests = total(|counters| &counters.work_requests);
    let completions = total(|counters| &counters.completions);
    tracing::info!(work_requests, completions, "stopping");
    Ok(())
}

impl Server {
    /// Returns how soon to come back, if connections may still be waiting.
    fn accept(&mut self, listener: &mut Listener) -> Option<Duration> {
        for _ in 0..ACCEPTS_PER_TURN {
            match listener.accept() {
                Ok(incoming) => self.deal(incoming?),
                Err(error) => {
                    if self.last_error.replace(error.clone()).as_ref() != Some(&error) {
                        tracing::error!("{}: {error}", listener.address());
                    }
                    return Some(ACCEPT_RETRY);
                }
            }
        }
        Some(Duration::ZERO)
    }

    fn deal(&mut self, incoming: Incoming) {
        let clients: usize = self.workers.iter().map(|worker| worker.seats.taken()).sum();
        let admission = match clients.checked_sub(self.settings.max_clients) {
            None => Admission::of(incoming.peer(), &self.settings.allow),
            Some(..MAX_REFUSALS) => Admission::Refused(TOO_MANY_CLIENTS),
            Some(_) => return,
        };
        if let Some(worker) = self
            .workers
            .iter()
            .min_by_key(|worker| worker.seats.taken())
        {
            worker.hand_over(incoming, admission);
        }
    }
}

fn announce(listeners: &[Listener], settings: &Settings) {
    if listeners
        .iter()
        .any(|listener| is_exposed(listener.address()))
    {
        tracing::warn!(
            "other hosts can reach this listener, and the server sees their commands as coming \
             from this one. If it takes this host for local, commands that it keeps for local \
             clients (DEBUG and MODULE, with enable-*-command local) become reachable"
        );
    }
    for listener in listeners {
        let (address, upstream) = (listener.address(), &settings.upstream.address);
        tracing::info!("listening on {address} for {upstream}");
    }
}

fn is_exposed(address: &Address) -> bool {
    let is_loopback = |host: &str| host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    address
        .host_port()
        .is_some_and(|place| !is_loopback(&place.host))
}

/// Catches the likely ways of pointing a proxy at itself.
fn is_same_place(listener: &Address, upstream: &Address) -> bool {
    match (listener, upstream) {
        (Address::Tcp(ours), Address::Tcp(theirs))
        | (Address::Rdma(ours), Address::Rdma(theirs)) => {
            let (Ok(ip), true) = (ours.host.parse::<IpAddr>(), ours.port == theirs.port) else {
                return false;
            };
            // Only this host's addresses can be bound.
            let is_ours = |other: IpAddr| std::net::UdpSocket::bind((other, 0)).is_ok();
            let found = theirs.resolve().unwrap_or_default();
            (found.iter().map(|address| address.ip())).any(|other| {
                other == ip
                    || ip.is_unspecified() && ip.is_ipv4() == other.is_ipv4() && is_ours(other)
            })
        }
        (
            Address::Unix(ours) | Address::Shm(ours),
            Address::Unix(theirs) | Address::Shm(theirs),
        ) => ours == theirs,
        _ => false,
    }
}

/// Soft limits are often far below what the administrator allows.
fn raise_limit(resource: Resource) {
    let mut limit = getrlimit(resource);
    limit.current = limit.maximum;
    // If the limit stays low, passing it gets its own message.
    let _ = setrlimit(resource, limit);
}
