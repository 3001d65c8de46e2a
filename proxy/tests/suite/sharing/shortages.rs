//! When the proxy cannot deliver a command, it says so, and nothing that depends on it runs.

use rdmux_testkit::{Server, eventually};

use super::over_shm;
use crate::rig::*;

#[test]
fn a_transaction_is_judged_by_the_server_when_no_lane_can_be_had() {
    over_shm(&["--max-shared-links", "1"], |route| {
        let (_first, mut client) = (served(route.proxy), route.client());
        assert_eq!(client.call("AUTH default x"), OK);
        let replies = client.call("MULTI; SET a 1; NOSUCH; EXEC");
        assert!(replies.contains("-EXECABORT"), "{replies}");
        assert_eq!(route.direct().call("EXISTS a"), ":0\r\n");
    });
}

#[test]
fn a_transaction_is_judged_by_the_server_when_that_is_full() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    let (mut client, mut direct) = (served(&proxy), server.client());
    assert_eq!(client.call("MULTI; SET a 1"), "+OK\r\n+QUEUED\r\n");
    let list = direct.call("CONFIG SET maxclients 1; CLIENT LIST");
    let lane = list.lines().find(|line| line.contains("name=rdmux:"));
    let id = &lane.unwrap().split(' ').next().unwrap()[3..];
    assert_eq!(direct.call(&format!("CLIENT KILL ID {id}")), ":1\r\n");
    eventually("it notices", || proxy.process.output().contains("lost a"));
    let replies = client.call("NOSUCH; EXEC");
    assert!(replies.contains("-EXECABORT"), "{replies}");
    assert_eq!(direct.call("EXISTS a"), ":0\r\n");
}

#[test]
fn every_request_is_answered_at_the_limit_on_lanes() {
    over_shm(&["--max-shared-links", "1"], |route| {
        let (_first, mut client) = (served(route.proxy), route.client());
        assert_eq!(client.call("AUTH default x"), OK);
        for _ in 0..3 {
            assert!(client.call("GET k").contains("--max-shared-links"));
        }
    });
}
