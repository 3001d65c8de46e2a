//! Valkey's I/O threads race with its grants. With many, it also sends each string in three writes, with no flow control.

use rdmux_testkit::{Server, bulk, encode, eventually, noise, redis_program, run};

use super::*;
use crate::operations::{METRICS, outcome, rdmux};

fn threaded_valkey() -> Server {
    Server::valkey(&["--io-threads", "8"])
}

#[test]
#[ignore = "needs an RDMA device"]
fn redis_tools_go_through_two_default_proxies() {
    let valkey = threaded_valkey();
    let proxies = [(); 2].map(|()| proxy(&valkey.rdma_url(), &METRICS));
    let _clients = proxies.each_ref().map(served);
    for proxy in &proxies {
        let program = |name, arguments: &str, input: &[u8]| {
            run(
                redis_program(name)
                    .args(proxy.host_and_port())
                    .args(arguments.split(' ')),
                input,
            )
        };
        program(
            "benchmark",
            "-q -t set,get -d 200 -c 200 -P 16 -n 6400",
            b"",
        );
        program("benchmark", "-q -t set,get -d 1048576 -c 2 -P 2 -n 4", b"");
        let value = noise(1 << 20);
        assert_eq!(program("cli", "-x SET value", &value), b"OK\n");
        assert!(program("cli", "--raw GET value", b"").strip_suffix(b"\n") == Some(&value));
        assert_eq!(metric(proxy, "links_lost_total"), 0.0);
        assert_eq!(budget(proxy, &valkey, "links"), 0.0);
        assert!(proxy.process.output().contains("has I/O threads"));
    }
    assert_unharmed(&valkey);
    let report = outcome(&mut rdmux(&["doctor", &valkey.rdma_url()])).1;
    assert!(report.contains("warn  io-threads"), "{report}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn two_threads_are_enough_for_tcp_with_any_limit_and_login() {
    let valkey = Server::valkey_unlimited(&["--io-threads", "2", "--requirepass", "secret"]);
    for flags in [UNLIMITED, &[]] {
        let proxy = proxy(&valkey.rdma_url(), &[flags, &METRICS].concat());
        use_everything(&proxy, Some("secret"), 0);
        assert_eq!(budget(&proxy, &valkey, "links"), 0.0);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn with_no_tcp_port_an_error_names_the_cure() {
    let valkey = valkey_without_tcp(&["--io-threads", "2"]);
    for flags in [&[][..], UNLIMITED, DEDICATED] {
        let proxy = proxy(&valkey.rdma_url(), flags);
        let reply = proxy.client().call("SET k v");
        assert!(reply.contains("--io-threads 1"), "{reply}");
    }
    assert_eq!(valkey.client().call("EXISTS k"), ":0\r\n");
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs the software card"]
fn no_size_of_value_overruns_a_proxy_that_is_not_running() {
    for flags in [&[][..], DEDICATED] {
        let valkey = Server::valkey_unlimited(&["--io-threads", "8"]);
        let (mut direct, flags) = (
            valkey.client(),
            &[flags, UNLIMITED, &["--rdma-overflow", "rdma"]].concat()[..],
        );
        let proxy = proxy(&valkey.rdma_url(), &[flags, &METRICS].concat());
        let mut client = served(&proxy);
        for size in [1, 20, 200] {
            // Valkey splits even the shortest string, once it has been changed in place.
            let value = "v".repeat(size);
            direct.call(&format!("DEL k; SETRANGE k 0 {value}"));
            let (sent, requests) = (direct.info("total_net_input_bytes"), 3000);
            assert_eq!(direct.call("CLIENT PAUSE 90000 WRITE"), OK);
            client.write(&encode(&[&["EVAL", "return 1", "0"][..]].concat()));
            client.write(&encode(&[&["MGET"][..], &vec!["k"; requests]].concat()));
            eventually("Valkey has the requests", || {
                direct.info("blocked_clients") == 1 && direct.info("total_net_input_bytes") > sent
            });
            proxy.process.pause();
            assert_eq!(direct.call("CLIENT UNPAUSE"), OK);
            eventually("it has answered", || direct.info("blocked_clients") == 0);
            proxy.process.resume();
            assert_eq!(client.text(), ":1\r\n");
            assert!(
                client.reply()
                    == [
                        format!("*{requests}\r\n").as_bytes(),
                        &bulk(&value).repeat(requests)
                    ]
                    .concat(),
                "{size}"
            );
        }
        assert_eq!(metric(&proxy, "overflow_links_total"), 0.0);
        assert_eq!(metric(&proxy, "links_lost_total"), 0.0);
        assert_unharmed(&valkey);
    }
}
