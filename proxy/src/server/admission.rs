//! Who may connect, by address.

use ipnet::IpNet;
use rdmux_engine::Admission;
use rdmux_transport::Peer;

const NOT_ALLOWED: &str = "DENIED rdmux does not admit clients from this address. \
    Give it an --allow that covers the address";

pub(super) fn of(peer: Peer, allow: &[IpNet]) -> Admission {
    let is_allowed = peer.address.is_some_and(|address| {
        let ip = address.ip().to_canonical();
        allow.iter().any(|network| network.contains(&ip))
    });
    if peer.is_local || is_allowed {
        Admission::Granted
    } else if allow.is_empty() {
        Admission::IfPasswordIsDemanded
    } else {
        Admission::Refused(NOT_ALLOWED)
    }
}
