//! `rdmux status`

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rdmux_testkit::{Server, eventually};

use super::*;
use crate::rig::*;

#[test]
fn it_shows_which_link_each_client_uses_and_where_its_ring_stands() {
    let server = Server::redis(&[]);
    let user = "odd\u{1b}[31mname";
    let mut direct = server.client();
    direct.call_with(&[
        b"ACL",
        b"SETUSER",
        user.as_bytes(),
        b"on",
        b">hunter2",
        b"+@all",
    ]);
    let chain = Chain::before(server, &["--named-links", "0"]);
    let [mut plain, mut blocked, mut subscriber] = [(); 3].map(|()| served(&chain.proxy));
    assert_eq!(
        plain.call_with(&[b"AUTH", user.as_bytes(), b"hunter2"]),
        OK.as_bytes()
    );
    assert_eq!(plain.call("CLIENT SETNAME app"), OK);
    blocked.send("BLPOP queue 0");
    subscriber.call("SUBSCRIBE news");
    eventually("it blocks", || direct.info("blocked_clients") == 1);

    let (found, at_gateway) = (status(&chain.proxy), status(&chain.gateway));
    let find = |list: &Value, key: &str, value: &Value| {
        let mut items = list.as_array().unwrap().iter();
        items.find(|item| item[key] == *value).unwrap().clone()
    };
    for (client, usage, key, value) in [
        (&plain, "shared", "user", Value::from(user)),
        (&blocked, "leased", "in_flight", 1.into()),
        (&subscriber, "pinned", "pinned_for", "pubsub".into()),
    ] {
        let address = client.socket().local_addr().unwrap().to_string();
        let client = find(&found["clients"], "address", &address.into());
        let link = find(&found["links"], "id", &client["link"]);
        assert_eq!((&link["use"], &client[key]), (&usage.into(), &value));
        // The gateway has the other end of the same ring.
        let ring = &link["ring"];
        let mut others = at_gateway["clients"]
            .as_array()
            .unwrap()
            .iter()
            .map(|c| &c["ring"]);
        assert!(ring["tx_posted"].as_u64() > Some(0) && ring["tx_posted"] == ring["tx_offset"]);
        assert!(
            others.any(|other| other["rx_pos"] == ring["tx_posted"]
                && other["tx_posted"] == ring["rx_offset"])
        );
    }

    let (is_ok, table) = outcome(&mut rdmux(&["status", &chain.proxy.url]));
    assert!(
        is_ok && table.contains("odd\\u{1b}[31mname") && table.contains(" app "),
        "{table}"
    );
    assert!(!format!("{table}{found}").contains("hunter2"));
    let (is_ok, message) = outcome(&mut rdmux(&["status", &chain.server.url()]));
    assert!(
        !is_ok && message.contains("no rdmux is listening"),
        "{message}"
    );
}

#[test]
fn idle_callers_do_not_keep_it_out() {
    rdmux_testkit::raise_descriptor_limit();
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    let control = SocketAddr::from_abstract_name(format!("rdmux/{}", proxy.url)).unwrap();
    let connect = |_| UnixStream::connect_addr(&control).unwrap();
    let _idle: Vec<_> = (0..640).map(connect).collect();
    assert_eq!(status(&proxy)["pid"], proxy.process.id());
}
