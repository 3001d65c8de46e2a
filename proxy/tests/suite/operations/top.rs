//! Seeing which command, key or client is the trouble: `rdmux top`, `rdmux status` and the metrics for each command.

use rdmux_testkit::{Cluster, Server, encode, eventually, noise};

use super::*;
use crate::rig::*;
use crate::routing::cluster_proxy;

/// A proxy in each mode and before a cluster, with what must outlive it.
fn each_proxy(check: impl Fn(&Rdmux)) {
    let flags = [&METRICS[..], &["--threads", "2"]].concat();
    for mode in ["shared", "dedicated"] {
        let server = Server::redis(&[]);
        check(&proxy(
            &server.url(),
            &[&flags[..], &["--mode", mode]].concat(),
        ));
    }
    let cluster = Cluster::redis(0, &[]);
    check(&cluster_proxy(&cluster, &flags));
}

/// The first row under a heading, in the last frame that is whole.
fn first_row(output: &str, heading: &str) -> String {
    let whole = output
        .rsplit_once("Slowest client")
        .filter(|it| it.1.ends_with("\n\n"))
        .map_or("", |_| output);
    let rest = whole.rsplit_once(heading).map_or("", |it| it.1);
    rest.lines().nth(1).unwrap_or_default().into()
}

#[test]
fn top_names_the_hot_key_the_large_value_and_the_slow_reader() {
    const HOT: &[u8] = b"hot\x1b[2J\xff\n\xc3\xa9";
    each_proxy(|proxy| {
        let (mut client, mut slow) = (served(proxy), served(proxy));
        client.call_with(&[b"SET", b"large", &noise(3_000_000)]);
        client.call_with(&[b"SET", b"medium", &noise(200_000)]);
        assert_eq!(slow.call("CLIENT SETNAME sloth"), OK);
        slow.write(&encode(&["GET", "medium"]).repeat(200));
        let mut top = Process::spawn(&mut rdmux(&["top", &proxy.url, "--interval", "200ms"]));
        top.await_output("Hottest key");
        let key = |number: usize| match number % 100 {
            0 => HOT.to_vec(),
            _ => format!("key:{number}").into(),
        };
        for batch in 0..100 {
            client.write(
                &(0..1000)
                    .flat_map(|at| encode(&[&b"GET"[..], &key(1000 * batch + at)]))
                    .collect::<Vec<_>>(),
            );
            (0..1000).for_each(|_| drop(client.reply()));
        }
        eventually("it names all three", || {
            client.call_with(&[b"GET", b"large"]);
            (0..100).for_each(|_| drop(client.call_with(&[b"GET", HOT])));
            let output = top.output();
            first_row(&output, "Hottest key").ends_with(r#""hot\x1b[2J\xff\né""#)
                && first_row(&output, "Largest reply").split_whitespace().eq([
                    "3",
                    "MB",
                    "get",
                    "\"large\"",
                ])
                && first_row(&output, "Slowest client").ends_with("sloth")
        });
        assert!(!top.output().contains('\x1b'));
        let page = get(proxy, "/metrics").1;
        assert!(!page.contains("key:") && !page.contains("sloth"));
        let clients = status(proxy)["clients"].take();
        let sloth = clients
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == "sloth");
        assert!(sloth.unwrap()["unread_bytes"].as_u64().unwrap() > 0);
    });
}

#[test]
fn each_command_and_each_kind_of_error_is_counted_as_the_client_sees_it() {
    each_proxy(|proxy| {
        let mut client = proxy.client();
        client.call("SET a 1; GET a; GET b; LPOP a; MGET a b c; MULTI; INCR a; EXEC; AUTH nobody wrong; OBJECT ENCODING a");
        for number in 0..50 {
            client.call(&format!("MADEUP{number}"));
            client.call_with(&[
                b"EVAL",
                format!("return {{err='WORD{number} no'}}").as_bytes(),
                b"0",
            ]);
        }
        for (command, requests, errors) in [
            ("get", 2, 0),
            ("lpop", 1, 1),
            ("mget", 1, 0),
            ("multi", 1, 0),
            ("incr", 1, 0),
            ("exec", 1, 0),
            ("auth", 1, 1),
            ("object|encoding", 1, 0),
            ("other", 50, 50),
            ("eval", 50, 50),
        ] {
            let found = ["requests", "errors"].map(|it| {
                metric(
                    proxy,
                    &format!("command_{it}_total{{command=\"{command}\"}}"),
                )
            });
            assert_eq!(found, [requests, errors].map(f64::from), "{command}");
        }
        assert_eq!(
            metric(proxy, "command_duration_seconds_count{command=\"get\"}"),
            2.0
        );
        for (kind, count) in [
            ("WRONGTYPE", 1),
            ("WRONGPASS", 1),
            ("ERR", 50),
            ("other", 50),
            ("MOVED", 0),
        ] {
            assert_eq!(
                metric(proxy, &format!("error_replies_total{{kind=\"{kind}\"}}")),
                f64::from(count),
                "{kind}"
            );
        }
        let page = get(proxy, "/metrics").1.to_lowercase();
        assert!(!page.contains("madeup") && !page.contains("word1"));
    });
}

#[test]
fn status_knows_a_subscribers_name_and_user() {
    for mode in ["shared", "dedicated"] {
        let server = Server::redis(&[]);
        server.client().call("ACL SETUSER ann on >pw &* +@all");
        let proxy = proxy(&server.url(), &["--mode", mode]);
        let mut client = proxy.client();
        client.call("HELLO 3 AUTH ann pw SETNAME first; SELECT 4; SUBSCRIBE news");
        let shown = || {
            ["name", "user", "database"]
                .map(|it| status(&proxy)["clients"][0][it].to_string())
                .join(" ")
        };
        assert_eq!(shown(), r#""first" "ann" 4"#);
        client.call("CLIENT SETNAME second");
        assert_eq!(shown(), r#""second" "ann" 4"#);
    }
}

#[test]
fn top_names_the_client_that_runs_slow_scripts_and_not_those_that_it_delays() {
    const SLOW: &[u8] =
        b"local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end \
        local start = now() while now() < start + 50000 do end return 1";
    each_proxy(|proxy| {
        let (mut culprit, mut victim) = (served(proxy), served(proxy));
        assert_eq!(culprit.call("CLIENT SETNAME culprit"), OK);
        let flags = ["top", &proxy.url, "--interval", "100ms"];
        let (text, json) = (
            Process::spawn(&mut rdmux(&flags)),
            Process::spawn(rdmux(&flags).arg("--json")),
        );
        eventually("both forms name it", || {
            culprit.write(&encode(&[&b"EVAL"[..], SLOW, b"1", b"k"]));
            assert_eq!(
                (victim.call("EXISTS k"), culprit.text()),
                (":0\r\n".into(), ":1\r\n".into())
            );
            let is_named = |line: &str| {
                let frame: Value = serde_json::from_str(line).unwrap_or_default();
                let (first, mut commands) = (
                    &frame["slow_clients"][0],
                    frame["commands"].as_array().into_iter().flatten(),
                );
                first["name"] == "culprit"
                    && first["slowest_reply"]["micros"].as_u64() >= Some(45_000)
                    && commands.any(|it| it["command"] == "eval")
            };
            let row = first_row(&text.output(), "Slowest client");
            row.contains(" eval ")
                && row.ends_with("culprit")
                && json.output().lines().any(is_named)
        });
    });
}

#[test]
fn the_refusal_of_a_librarys_offers_is_a_kind_of_error_apart() {
    each_proxy(|proxy| {
        let replies =
            served(proxy).call("CLIENT MAINT_NOTIFICATIONS ON; CLIENT SETINFO LIB-NAME; GET");
        assert_eq!(replies.matches("-ERR").count(), 3, "{replies}");
        let count = |kind| metric(proxy, &format!("error_replies_total{{kind=\"{kind}\"}}"));
        assert_eq!([count("handshake"), count("ERR")], [2.0, 1.0]);
    });
}
