//! A client that is slow, huge or stuck holds up nobody else.

use std::thread;

use rdmux_testkit::{Client, Server, bulk, encode, eventually, noise};

use super::{Route, over_both, over_shm};
use crate::rig::*;

over_both!(
    each_size_completes_with_no_further_traffic,
    large_pipelines_flow_both_ways_at_once,
    a_client_of_large_values_moves_to_another_link,
    a_script_can_be_killed_and_a_pause_ended,
);

fn each_size_completes_with_no_further_traffic(route: &Route<'_>) {
    let mut client = route.client();
    for edge in [16 << 10, 128 << 10, 512 << 10, 960 << 10, 1 << 20] {
        // The second set makes the reply itself that long.
        for size in [
            edge - 1,
            edge,
            edge + 1,
            edge - 12,
            edge - 11,
            edge - 10,
            edge - 9,
        ] {
            let value = noise(size);
            assert_eq!(client.call_with(&[b"SET", b"k", &value]), OK.as_bytes());
            assert!(client.call_with(&[b"GET", b"k"]) == bulk(&value));
        }
    }
}

fn large_pipelines_flow_both_ways_at_once(route: &Route<'_>) {
    let values = [600_000, 3_000_000, 10].map(noise);
    let pair =
        |key: &[u8], value: &[u8]| [encode(&[b"SET", key, value]), encode(&[b"GET", key])].concat();
    thread::scope(|scope| {
        for key in [b"a", b"b"] {
            scope.spawn(|| {
                let mut client = route.client();
                let values = values.iter().cycle().take(12);
                client.write(
                    &values
                        .clone()
                        .map(|value| pair(key, value))
                        .collect::<Vec<_>>()
                        .concat(),
                );
                values.for_each(|value| {
                    assert!(client.text() == OK && client.reply() == bulk(value))
                });
            });
        }
    });
}

/// The number of the connection whose last command this was.
fn connection_of(command: &str, direct: &mut Client) -> String {
    let list = direct.call("CLIENT LIST");
    let line = list
        .lines()
        .find(|line| line.contains(&format!("cmd={command} ")))
        .unwrap();
    line.split(' ').next().unwrap().into()
}

fn a_client_of_large_values_moves_to_another_link(route: &Route<'_>) {
    let (mut a, mut b, mut direct) = (route.client(), route.client(), route.direct());
    direct.call("SETRANGE big 8000000 x");
    assert!(a.call("GET big").len() > 8_000_000);
    let main = connection_of("get", &mut direct);
    assert!(a.call("GETRANGE big 0 -1").len() > 8_000_000);
    assert_ne!(connection_of("getrange", &mut direct), main);
    b.call("STRLEN big");
    assert_eq!(connection_of("strlen", &mut direct), main);
}

fn a_script_can_be_killed_and_a_pause_ended(route: &Route<'_>) {
    let (mut a, mut b, mut direct) = (route.client(), route.client(), route.direct());
    direct.call("CONFIG SET busy-reply-threshold 100");
    assert_eq!(a.call("SELECT 1") + &b.call("SELECT 1"), OK.repeat(2));
    assert_eq!(a.call("EVAL return(1) 0"), ":1\r\n");
    a.write(&encode(&["EVAL", "while true do end", "0"]));
    eventually("it is busy", || b.call("PING").starts_with("-BUSY"));
    assert_eq!(b.call("SCRIPT KILL"), OK);
    assert!(a.text().contains("SCRIPT KILL"));

    assert_eq!(b.call("CLIENT PAUSE 600000 WRITE"), OK);
    a.send("SET k v");
    eventually("the write waits", || direct.info("blocked_clients") == 1);
    let mut is_on_lane = |command: &str| {
        let list = direct.call("CLIENT LIST");
        (list.lines()).any(|it| it.contains(command) && it.contains(" name=rdmux"))
    };
    assert!(!is_on_lane(" cmd=set "));
    assert_eq!(b.call("GET k; CLIENT UNPAUSE"), "$-1\r\n+OK\r\n");
    assert_eq!(a.text(), OK);
    assert_eq!(a.call("INCR n"), ":1\r\n");
    assert!(is_on_lane(" cmd=incr "));
}

#[test]
#[ignore = "needs Valkey"]
fn a_read_does_not_wait_behind_a_script_that_follows_its_clients_writes_on_valkey() {
    let server = Server::start(
        rdmux_testkit::valkey_program("server"),
        &["--lua-time-limit", "10"],
    );
    let proxy = proxy(&server.url(), &[]);
    let (mut a, mut b) = (served(&proxy), served(&proxy));
    assert_eq!(a.call("SET k v"), OK);
    a.write(&encode(&["EVAL", "while true do end", "0"]));
    eventually("it is busy", || b.call("PING").starts_with("-BUSY"));
    assert_eq!(b.call("SCRIPT KILL"), OK);
    assert!(a.text().contains("SCRIPT KILL"));
}

#[test]
fn a_slow_sender_holds_up_nobody() {
    over_shm(&[], |route| {
        let (mut slow, mut other) = (route.client(), route.client());
        for size in [100, 5 << 20] {
            let request = encode(&[&b"SET"[..], b"k", &noise(size)]);
            slow.write(&request[..request.len() - 10]);
            assert_eq!(other.call("PING"), PONG);
            slow.write(&request[request.len() - 10..]);
            assert_eq!(slow.text(), OK);
        }
    });
}

#[test]
fn a_subscriber_that_stops_reading_is_the_only_one_to_suffer() {
    let chain = Chain::new(&[]);
    let (mut subscriber, mut publisher) = (chain.proxy.client(), chain.proxy.client());
    subscriber.call("SUBSCRIBE c");
    let publish = encode(&[&b"PUBLISH"[..], b"c", &noise(500_000)]);
    for _ in 0..2000 {
        publisher.write(&publish);
        assert!(publisher.text().starts_with(':'));
    }
    assert!(subscriber.rest().len() < 100 << 20);
    assert!(chain.proxy.process.memory("VmHWM") < 64 << 10);
}

#[test]
fn a_whole_pipeline_can_be_written_before_any_reply_is_read() {
    over_shm(&[], |route| {
        let (mut client, value) = (route.client(), noise(200));
        client.call_with(&[b"SET", &[b'k'; 60], &value]);
        client.write(&encode(&[&b"GET"[..], &[b'k'; 60]]).repeat(400_000));
        served(route.proxy);
        let expected = bulk(&value);
        (0..400_000).for_each(|_| assert!(client.reply() == expected));
    });
}
