//! One proxy keeps to the budget in every mode, and says so when it has to.

use std::thread;

use rdmux_testkit::{
    Cluster, Rdmux, Server, eventually, noise, valkey_program, with_locked_memory,
};

use super::*;
use crate::operations::{METRICS, outcome, rdmux};

#[test]
#[ignore = "needs an RDMA device"]
fn a_cluster_serves_subscribers_and_blocked_clients() {
    let cluster = Cluster::valkey();
    let proxy = proxy(
        &cluster.nodes[0].rdma_url(),
        &["--cluster", "--metrics", ":0"],
    );
    let mut subscribers: Vec<_> = (0..10).map(|_| proxy.client()).collect();
    for subscriber in &mut subscribers {
        assert!(subscriber.call("SUBSCRIBE c").starts_with("*3"));
    }
    // The last node has the slot of `q`.
    block_a_crowd(&proxy, None, &mut cluster.nodes[2].client(), 7);
    proxy.client().call("PUBLISH c hello");
    subscribers
        .iter_mut()
        .for_each(|it| assert!(it.text().contains("hello")));
    assert!(links(&proxy, "rdma", "shared") > 0.0);
    cluster.nodes.iter().for_each(assert_unharmed);

    let report = outcome(&mut rdmux(&[
        "doctor",
        "--cluster",
        &cluster.nodes[0].rdma_url(),
    ]))
    .1;
    for node in &cluster.nodes {
        assert!(
            report.contains(&format!("{} is taken to have 8MiB", node.rdma_url())),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn dedicated_clients_past_the_budget_go_by_tcp_and_that_is_shown() {
    let valkey = Server::valkey(&[]);
    let mut proxy = proxy(&valkey.rdma_url(), &[DEDICATED, &METRICS].concat());
    let clients: Vec<_> = (0..7).map(|_| served(&proxy)).collect();
    assert_eq!(
        ["rdma", "tcp"].map(|it| links(&proxy, it, "dedicated")),
        [2.0, 5.0]
    );
    assert_eq!(
        ["links", "link_budget", "links_past_budget"].map(|it| budget(&proxy, &valkey, it)),
        [2.0, 2.0, 5.0]
    );
    proxy.process.await_output("--valkey-memlock");
    let status = outcome(&mut rdmux(&["status", &proxy.url])).1;
    assert!(
        status.contains("go by tcp://") && status.contains("--valkey-memlock"),
        "{status}"
    );
    let report = outcome(&mut rdmux(&["doctor", &valkey.rdma_url()])).1;
    let warning = report.split("warn  server-memory").nth(1).expect(&report);
    assert!(
        warning.contains("2 are in use") && warning.contains("--valkey-memlock"),
        "{report}"
    );
    drop(clients);
    eventually("none is past it", || {
        budget(&proxy, &valkey, "links_past_budget") == 0.0
    });
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_dedicated_client_s_own_login_serves_for_the_counting() {
    let valkey = Server::valkey(&["--requirepass", "secret"]);
    let proxy = proxy(&valkey.rdma_url(), &[DEDICATED, &METRICS].concat());
    let mut first = proxy.client();
    let replies = first.call("GET k; AUTH wrong; HELLO 3 AUTH default secret; ECHO in");
    assert!(
        replies.starts_with("-NOAUTH")
            && replies.contains("\n-WRONGPASS")
            && replies.ends_with("\nin\r\n"),
        "{replies}"
    );
    let _others: Vec<_> = (0..6).map(|_| logged_in(&proxy, Some("secret"))).collect();
    assert_eq!(
        ["rdma", "tcp"].map(|it| links(&proxy, it, "dedicated")),
        [1.0, 6.0]
    );
    assert!(proxy.client().call("GET k").starts_with("-NOAUTH"));
    assert!(!proxy.process.output().contains("secret"));
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn threads_and_probes_share_the_budget() {
    let valkey = Server::valkey(&[]);
    let proxies = ["4", "1", "1"].map(|threads| {
        proxy(
            &valkey.rdma_url(),
            &["--threads", threads, "--metrics", ":0"],
        )
    });
    thread::scope(|scope| {
        for (own, proxy) in [0, 0, 0, 0, 1, 2]
            .map(|it| &proxies[it])
            .into_iter()
            .enumerate()
        {
            scope.spawn(move || use_everything(proxy, None, own));
        }
    });
    let held: f64 = proxies.iter().map(|it| budget(it, &valkey, "links")).sum();
    assert_eq!(held, 2.0);
    proxies.iter().for_each(|it| {
        eventually("it is ready", || {
            crate::operations::get(it, "/readyz").0 == 200
        })
    });
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn large_writers_and_a_blocked_crowd_are_served() {
    let valkey = Server::valkey(&[]);
    let (proxy, large) = (proxy(&valkey.rdma_url(), &[]), noise(1 << 20));
    block_a_crowd(&proxy, None, &mut valkey.client(), 200);
    thread::scope(|scope| {
        for key in 0..8 {
            let (mut client, large) = (proxy.client(), &large);
            scope.spawn(move || {
                assert_eq!(client.call_with(&[b"SET", &[key], large]), OK.as_bytes())
            });
        }
    });
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_successor_moves_to_rdma_when_the_old_process_has_let_go() {
    let valkey = Server::valkey(&[]);
    let mut old = proxy(&valkey.rdma_url(), &[]);
    use_everything(&old, None, 0);
    let mut blocked = old.client();
    blocked.send("BLPOP last 0");
    eventually("it blocks", || valkey.client().info("blocked_clients") == 1);
    let flags = ["--take-over", "--metrics", ":0"];
    let new = Rdmux::start(&mut command("proxy", &old.url, &valkey.rdma_url(), &flags));
    let mut client = served(&new);
    assert_eq!(links(&new, "tcp", "shared"), 1.0);
    assert_eq!(client.call("RPUSH last job"), ":1\r\n");
    assert!(blocked.text().contains("job") && old.process.wait().success());
    let mut count = 0;
    eventually("its lane is RDMA's", || {
        count += 1;
        assert_eq!(client.call("INCR n"), format!(":{count}\r\n"));
        ["rdma", "tcp"].map(|it| links(&new, it, "shared")) == [1.0, 0.0]
    });
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_larger_window_of_valkey_s_leaves_room_for_fewer_links() {
    let valkey = Server::valkey(&["--rdma-rx-size", "4194304"]);
    let proxy = proxy(&valkey.rdma_url(), &METRICS);
    use_everything(&proxy, None, 0);
    assert_eq!(budget(&proxy, &valkey, "link_budget"), 0.0);
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn doctor_reads_the_real_limit_on_the_server_s_host() {
    let doctor = |valkey: &Server, flags: &[&str]| {
        outcome(rdmux(&["doctor", &valkey.rdma_url()]).args(flags))
    };
    let small = Server::with_rdma(with_locked_memory(6144, &valkey_program("server")), &[]);
    let (is_fit, report) = doctor(&small, &[]);
    assert!(
        !is_fit && report.contains("Give every proxy: --valkey-memlock 6MiB"),
        "{report}"
    );
    let (is_fit, report) = doctor(&small, &["--valkey-memlock", "6MiB"]);
    assert!(
        is_fit && report.contains("room for 1 RDMA link"),
        "{report}"
    );
    let report = outcome(&mut rdmux(&["doctor"])).1;
    assert!(
        report.contains(&format!("process {} may lock 6MiB", small.process.id())),
        "{report}"
    );
    let (is_fit, report) = doctor(&Server::valkey(&[]), &["--valkey-memlock", "6MiB"]);
    assert!(
        is_fit && report.contains("Give every proxy: --valkey-memlock 8MiB"),
        "{report}"
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn what_is_pipelined_behind_a_large_value_does_not_keep_its_link() {
    let valkey = Server::valkey(&[]);
    let (proxy, mut direct) = (proxy(&valkey.rdma_url(), &METRICS), valkey.client());
    let set = format!(
        "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1048576\r\n{}\r\n",
        "v".repeat(1 << 20)
    );
    for (command, count) in [
        ("SUBSCRIBE c", "pubsub_clients"),
        ("BLPOP q 0", "blocked_clients"),
        ("WATCH w", "watching_clients"),
    ] {
        let mut client = proxy.client();
        client.write(format!("{set}{command}\r\n").as_bytes());
        assert_eq!(client.text(), OK);
        eventually(command, || direct.info(count) == 1);
        assert_eq!(
            links(&proxy, "rdma", "pinned") + links(&proxy, "rdma", "leased"),
            0.0,
            "{command}"
        );
    }
}
