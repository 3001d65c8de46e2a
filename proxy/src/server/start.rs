//! What is checked and said before the first client is served.

use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use rdmux_transport::Address;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::listen::ListenSocket;
use crate::settings::Settings;

pub(super) fn announce(
    sockets: &[ListenSocket],
    metrics: Option<&ListenSocket>,
    settings: &Settings,
) {
    if let Some(address) = metrics.and_then(|socket| socket.address.host_port()) {
        tracing::info!("metrics are at http://{address}/metrics");
    }
    for (flag, time) in settings
        .certificates()
        .filter(|it| it.1 < SystemTime::now())
    {
        let time = humantime::format_rfc3339_seconds(time);
        tracing::error!("the certificate in --{flag} expired at {time}. Renew it, and send SIGHUP");
    }
    for socket in sockets {
        tracing::info!(
            "listening on {} for {}",
            socket.address,
            settings.destination()
        );
    }
}

/// Catches the likely ways of pointing a proxy at itself.
pub(super) fn check_no_loop<'a>(
    listeners: impl IntoIterator<Item = &'a Address>,
    settings: &Settings,
) -> Result<()> {
    for address in listeners {
        ensure!(
            !(settings.upstreams.iter()).any(|to| is_same_place(address, &to.address)),
            "{address} is the upstream too, so rdmux would connect to itself. Choose another with --listen"
        );
    }
    Ok(())
}

fn is_same_place(listener: &Address, upstream: &Address) -> bool {
    match (listener.carrier(), upstream.carrier()) {
        (Address::Tcp(ours), Address::Tcp(theirs))
        | (Address::Urma(ours), Address::Urma(theirs))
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
pub(crate) fn raise_limit(resource: Resource) {
    let mut limit = getrlimit(resource);
    limit.current = limit.maximum;
    // If the limit stays low, passing it gets its own message.
    let _ = setrlimit(resource, limit);
}
