//! `--metrics`, and the log.

use rdmux_testkit::{Server, bulk, encode, eventually, noise};

use super::*;
use crate::rig::*;

#[test]
fn the_counters_match_a_known_load_exactly() {
    for mode in ["shared", "dedicated"] {
        let chain = Chain::new(&[&METRICS[..], &["--threads", "2", "--mode", mode]].concat());
        let value = noise(3 << 20);
        let requests = [
            encode(&["INCR", "n"]).repeat(500),
            b"PING\r\n\r\n*0\r\n".into(),
            ["MULTI", "PING", "EXEC"]
                .map(|name| encode(&[name]))
                .concat(),
            encode(&[&b"SET"[..], b"k", &value]),
            encode(&["BLPOP", "none", "0.01"]),
            encode(&["CLIENT", "ID"]),
            encode(&["GET", "k"]),
        ]
        .concat();
        let (mut clients, mut reply_bytes) = ([(); 3].map(|()| chain.proxy.client()), 0);
        for client in &mut clients {
            client.write(&requests);
            reply_bytes += (0..507).map(|_| client.reply().len()).sum::<usize>();
            assert!(client.reply() == bulk(&value));
            reply_bytes += bulk(&value).len();
        }
        let own_links = if mode == "shared" { "pinned" } else { mode };
        let mut expected = vec![
            ("connections_total".into(), 3),
            ("clients{transport=\"tcp\"}".into(), 3),
            ("requests_total".into(), 3 * 508),
            ("request_bytes_total".into(), 3 * requests.len()),
            ("reply_bytes_total".into(), reply_bytes),
            (format!("links{{transport=\"shm\",use=\"{own_links}\"}}"), 3),
            ("reconnects_total".into(), 0),
        ];
        if mode == "shared" {
            let timed = |link: &str| format!("request_duration_seconds_count{{use=\"{link}\"}}");
            expected.extend([(timed("shared"), 3 * 504), (timed("leased"), 3 * 2)]);
            expected.push(("batch_requests_sum".into(), 3 * 504));
            expected.push(("pins_total{reason=\"client_id\"}".into(), 3));
        }
        for (series, value) in expected {
            assert_eq!(
                metric(&chain.proxy, &series),
                value as f64,
                "{mode}: {series}"
            );
        }
    }
}

#[test]
fn waiting_for_a_grant_and_reconnecting_are_counted() {
    let mut chain = Chain::new(&[&METRICS[..], &["--ring-size", "16kb"]].concat());
    let mut client = served(&chain.proxy);
    assert_eq!(metric(&chain.proxy, "grant_wait_seconds_total"), 0.0);
    chain.gateway.process.pause();
    client.write(&encode(&[&b"SET"[..], b"k", &noise(40_000)]));
    eventually("it has been read", || {
        metric(&chain.proxy, "requests_total") == 2.0
    });
    chain.gateway.process.resume();
    assert_eq!(client.text(), OK);
    assert!(metric(&chain.proxy, "grant_wait_seconds_total") > 0.0);

    chain.restart_gateway();
    // The first client may have been closed meanwhile, and a link is opened again only for a client.
    let _second = served(&chain.proxy);
    eventually("it reconnects", || {
        metric(&chain.proxy, "reconnects_total") == 1.0
    });
    assert_eq!(metric(&chain.proxy, "links_lost_total"), 1.0);
    let links = status(&chain.proxy)["links"].to_string();
    assert!(
        links.contains("Z lost a link") || links.contains("cannot connect"),
        "{links}"
    );
}

#[test]
fn readiness_follows_the_server_and_health_does_not() {
    let mut server = Server::redis(&["--requirepass", "secret"]);
    let proxy = proxy(&server.url(), &METRICS);
    let await_readiness = |code| eventually("/readyz changes", || get(&proxy, "/readyz").0 == code);
    await_readiness(200);
    server.process.kill();
    await_readiness(503);
    assert_eq!(get(&proxy, "/healthz?x=1"), (200, "ok\n".into()));
    server.restart();
    await_readiness(200);

    // Neither a silent caller nor a wrong one is in the way.
    let _silent = TcpStream::connect(metrics_address(&proxy)).unwrap();
    let mut wrong = rdmux_testkit::Client::connect(&format!("tcp://{}", metrics_address(&proxy)));
    wrong.send("PING");
    assert!(wrong.rest().starts_with("HTTP/1.1 400"));
    assert_eq!(get(&proxy, "/").0, 404);
}

#[test]
fn idle_callers_do_not_keep_a_health_check_out() {
    rdmux_testkit::raise_descriptor_limit();
    let server = Server::redis(&[]);
    let command = command("proxy", LOOPBACK, &server.url(), &METRICS);
    for (setup, count, sent) in [
        ("exec", 64, ""),
        ("exec", 640, ""),
        ("exec", 640, "GET /healthz HTTP/1.1\r\n"),
        ("ulimit -n 40; exec", 64, ""),
    ] {
        let proxy = Rdmux::start(&mut after(setup, &command));
        let (address, before) = (metrics_address(&proxy), proxy.process.descriptors());
        let mut idle: Vec<_> = (0..count)
            .map(|_| TcpStream::connect(&address).unwrap())
            .collect();
        // The oldest may have been closed already.
        (idle.iter_mut()).for_each(|caller| drop(caller.write(sent.as_bytes())));
        assert_eq!(get(&proxy, "/healthz").0, 200);
        assert!(proxy.process.descriptors() < before + 150);
    }
}

#[test]
fn a_request_that_comes_in_parts_is_answered() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &METRICS);
    let mut slow = rdmux_testkit::Client::connect(&format!("tcp://{}", metrics_address(&proxy)));
    slow.write(b"GET /healthz HT");
    // This one came later, so the first has been looked at by the time that it is answered.
    assert_eq!(get(&proxy, "/healthz").0, 200);
    slow.write(b"TP/1.1\r\n\r\n");
    assert!(slow.rest().starts_with("HTTP/1.1 200"));
}

#[test]
fn a_flood_of_warnings_is_cut_short_in_json() {
    let server = Server::redis(&[]);
    let mut proxy = proxy(&server.url(), &["--log-format", "json"]);
    for _ in 0..100 {
        let mut client = proxy.client();
        client.write(b"POST / HTTP/1.1\r\n");
        assert_eq!(client.rest(), "");
    }
    proxy.process.terminate();
    assert!(proxy.process.wait().success());
    let output = proxy.process.output();
    let lines: Vec<Value> = output
        .lines()
        .map(|l| serde_json::from_str(l).unwrap())
        .collect();
    let is_warning = |line: &&Value| line["level"] == "WARN" && line["suppressed"].is_null();
    let logged = lines.iter().filter(is_warning).count() as u64;
    let suppressed: u64 = lines
        .iter()
        .filter_map(|line| line["suppressed"].as_u64())
        .sum();
    assert!(logged <= 30 && logged + suppressed == 100, "{output}");
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_kills() {
    let server = Server::redis(&[]);
    let command = command("proxy", LOOPBACK, &server.url(), &METRICS);
    let mut proxy = Rdmux::start(&mut after("ulimit -n 40; exec", &command));
    let mut first = served(&proxy);
    let mut crowd: Vec<_> = (0..60).map(|_| proxy.client()).collect();
    proxy.process.await_output("ulimit -n");
    let before = proxy.process.cpu_time();
    assert_eq!(first.call("DEBUG SLEEP 0.5"), OK);
    assert!((proxy.process.cpu_time() - before).as_millis() < 100);

    assert_eq!(get(&proxy, "/healthz").0, 200);

    assert!(crowd.pop().unwrap().rest().contains("file descriptors"));
    drop(crowd);
    eventually("it serves again", || is_serving(&proxy));
}
