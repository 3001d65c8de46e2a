//! The cache's settings, its limit, and what operators are told of it.

use rdmux_testkit::{Process, noise};

use super::*;
use crate::operations::reload::Configured;
use crate::operations::{outcome, rdmux, status};
use crate::rig::{LOOPBACK, command, failure};

on_servers!(where_an_acl_forbids_it_reads_go_to_the_server_and_operators_are_told);

fn where_an_acl_forbids_it_reads_go_to_the_server_and_operators_are_told(start: Start) {
    for (rule, is_supported) in [
        ("-client|tracking", false),
        ("-pttl", false),
        ("-keys", true),
    ] {
        let server = start(&[]);
        server
            .client()
            .call(&format!("SET k old; ACL SETUSER default {rule}"));
        let proxy = caching_proxy(&server.url(), &[]);
        let mut client = proxy.client();
        eventually("it says why, or works", || {
            assert_eq!(client.call("GET k"), OLD);
            proxy.process.output().contains("are not cached, since") || hits(&proxy) > 0.0
        });
        assert_eq!(hits(&proxy) > 0.0, is_supported, "{rule}");
        let (_, report) = outcome(&mut rdmux(&["doctor", &server.url(), "--cache", "1MiB"]));
        assert_eq!(report.contains("supports it"), is_supported, "{report}");
        assert_eq!(report.contains("Allow the user"), !is_supported, "{report}");
    }
}

#[test]
fn it_is_refused_where_it_could_not_work() {
    for flags in [["--mode", "dedicated"], ["--read-from", "replica"]] {
        let flags = [&["--cache", "1MiB", "--sentinel", "main"], &flags[..]].concat();
        assert!(failure(&mut command("proxy", LOOPBACK, ":1", &flags)).contains("--cache"));
    }
}

#[test]
fn status_and_top_show_it() {
    let server = redis(&[]);
    let proxy = caching_proxy(&server.url(), &[]);
    server.client().call("SET k old");
    warm(&proxy, &mut proxy.client(), "GET k");
    let cache = &status(&proxy)["cache"];
    assert_eq!(
        (&cache["hits"], &cache["saved_bytes"]),
        (&1.into(), &OLD.len().into())
    );
    assert_eq!(cache["limit_bytes"], 64 << 20);
    assert!(
        outcome(&mut rdmux(&["status", &proxy.url]))
            .1
            .contains("Misses")
    );
    Process::spawn(&mut rdmux(&["top", &proxy.url, "--interval", "100ms"])).await_output("hits/s");
}

#[test]
fn a_reload_turns_it_on_and_off() {
    let server = redis(&[]);
    let settings = |more: &str| format!("upstream = '{}'\n{more}", server.url());
    let it = Configured::new(&settings(""));
    let mut client = it.proxy.client();
    client.call("SET k old");
    let log = it.reload(&settings("cache = '1MiB'\ncache-staleness = '10ms'"));
    assert!(log.contains("changed: cache, cache-staleness"), "{log}");
    eventually("the worker has it", || {
        metric(&it.proxy, "cache_bytes") > 0.0
    });
    assert_eq!(warm(&it.proxy, &mut client, "GET k"), OLD);
    it.reload(&settings("cache = 0"));
    eventually("it is freed", || metric(&it.proxy, "cache_bytes") == 0.0);
    let before = hits(&it.proxy);
    (0..10).for_each(|_| assert_eq!(client.call("GET k"), OLD));
    assert_eq!(hits(&it.proxy), before);
}

#[test]
fn ten_times_as_many_keys_as_fit_stay_within_the_size() {
    const SIZE: usize = 256 << 10;
    let server = redis(&[]);
    let proxy = proxy(
        &server.url(),
        &[&["--cache", "256KiB"], &METRICS[..]].concat(),
    );
    let (mut client, value, mut most) = (proxy.client(), noise(16 << 10), 0.0);
    for key in 0..10 * SIZE / value.len() {
        let key = key.to_string();
        client.call_with(&[b"SET", key.as_bytes(), &value]);
        for _ in 0..5 {
            assert!(client.call_with(&[b"GET", key.as_bytes()]) == rdmux_testkit::bulk(&value));
        }
        most = metric(&proxy, "cache_bytes").max(most);
    }
    assert!((SIZE / 4..=SIZE).contains(&(most as usize)), "{most}");
}
