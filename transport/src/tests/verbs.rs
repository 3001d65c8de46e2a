//! What only a verbs device has.

use rdmux_protocol::control::Grant;

use super::faults::{RING, suffer, write};
use super::harness::{Host, Site, rdma_host};
use crate::{Error, Listener};

const OUTSIDE: &str = "the peer wrote outside our ring";

#[test]
#[ignore = "needs an RDMA device"]
fn another_links_key_opens_nothing() {
    let error = suffer(&Site::new("rdma"), |_, neighbours| write(neighbours, 6));
    assert_eq!(error.to_string(), OUTSIDE);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_write_past_the_ring_is_stopped_by_the_device() {
    let error = suffer(&Site::new("rdma"), |window, _| {
        let address = window.address + RING;
        write(Grant { address, ..window }, 1)
    });
    assert_eq!(error.to_string(), OUTSIDE);
}

#[test]
#[ignore = "needs an RDMA device"]
fn addresses_on_no_rdma_interface_are_named() {
    let site = Site::new("rdma");
    for ip in ["127.0.0.1", "127.0.0.9"] {
        let address = format!("rdma://{ip}:0").parse().unwrap();
        let ip = ip.parse().unwrap();
        let error = Listener::bind(&address, 0).unwrap_err();
        assert_eq!(error, Error::NotRdmaAddress(ip));

        let mut host = Host::new(RING);
        assert_eq!(host.connect(&address), Err(Error::NoRdmaRoute(ip)));
        host.options.source = Some(ip);
        assert_eq!(host.connect(&site.address), Err(Error::NotRdmaAddress(ip)));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_source_and_a_traffic_class_can_be_chosen() {
    let (mut near, mut far) = (Host::new(RING), Host::new(RING));
    near.options.source = Some(rdma_host().parse().unwrap());
    near.options.tos = Some(106);
    let (id, _) = Site::new("rdma").join(&mut near, &mut far);
    assert!(near.reactor.ring(id).peer_has_granted());
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_port_in_use_is_named() {
    let site = Site::new("rdma");
    let error = Listener::bind(&site.address, 0).unwrap_err();
    assert_eq!(error, Error::AddressInUse);
}
