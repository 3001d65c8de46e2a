//! SIGTERM, and `--take-over`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rdmux_testkit::{Server, bulk, eventually, noise};

use super::*;
use crate::rig::*;
use crate::writers::Writers;

fn is_refusing(proxy: &Rdmux) -> bool {
    TcpStream::connect(&proxy.url["tcp://".len()..]).is_err()
}

#[test]
fn restarts_under_load_refuse_nobody_and_answer_all_that_ran() {
    for mode in ["shared", "dedicated"] {
        let mut chain = Chain::new(&["--mode", mode, "--threads", "2"]);
        let writers = Writers::start(
            &chain.proxy.url,
            &["", "", "CLIENT ID", "CLIENT SETNAME n"],
            &["list"],
        );
        for _ in 0..2 {
            let flags = ["--mode", mode, "--take-over"];
            let new = Rdmux::start(&mut command(
                "proxy",
                &chain.proxy.url,
                &chain.gateway.url,
                &flags,
            ));
            let mut old = std::mem::replace(&mut chain.proxy, new);
            // As a supervisor would. It must not hurry the old one.
            old.process.terminate();
            assert!(old.process.wait().success());
            assert!(!old.process.output().contains("--shutdown-timeout"));
            writers.await_progress();
        }
        let record = writers.stop();
        assert_eq!(record.check(&mut chain.server.client()), 0, "{mode}");
        assert_eq!((record.closes, record.errors), (8, vec![]), "{mode}");
    }
}

#[test]
fn sigterm_finishes_what_is_in_flight_and_closes_the_rest() {
    for mode in ["shared", "dedicated"] {
        let mut chain = Chain::new(&["--mode", mode, "--shutdown-timeout", "80s"]);
        let (value, mut direct) = (noise(24 << 20), chain.server.client());
        direct.call_with(&[b"SET", b"large", &value]);
        let [mut idle, mut slow, mut blocked, mut subscriber, mut midway] =
            [(); 5].map(|()| served(&chain.proxy));
        subscriber.call("HELLO 3; SUBSCRIBE a");
        assert_eq!(midway.call("MULTI"), OK);
        slow.send("GET large");
        blocked.send("SUBSCRIBE a; UNSUBSCRIBE; BLPOP queue 0; PING");
        let mut quitter = served(&chain.proxy);
        quitter.send("BLPOP other 0");
        eventually("they block", || direct.info("blocked_clients") == 2);

        chain.proxy.process.terminate();
        assert_eq!((idle.rest(), subscriber.rest()), ("".into(), "".into()));
        assert!(is_refusing(&chain.proxy));
        assert_eq!(midway.call("INCR n; EXEC"), "+QUEUED\r\n*1\r\n:1\r\n");
        drop(quitter);
        eventually("it is unblocked", || direct.info("blocked_clients") == 1);
        direct.call("RPUSH queue job");
        assert!(blocked.rest().ends_with("job\r\n+PONG\r\n"));
        assert!(slow.reply() == bulk(&value));
        // None of them has closed its own end.
        assert!(chain.proxy.process.wait().success());
        assert!(!chain.proxy.process.output().contains("--shutdown-timeout"));
    }
}

#[test]
fn the_delay_fails_readiness_only_and_the_deadline_ends_all() {
    let flags = ["--shutdown-delay", "80s", "--shutdown-timeout", "200ms"];
    let mut chain = Chain::new(&[&METRICS[..], &flags].concat());
    eventually("it is ready", || get(&chain.proxy, "/readyz").0 == 200);
    chain.proxy.process.terminate();
    eventually("it says so", || {
        get(&chain.proxy, "/readyz") == (503, "stopping\n".into())
    });
    let (mut blocked, mut direct) = (served(&chain.proxy), chain.server.client());
    blocked.send("BLPOP queue 0");
    eventually("it blocks", || direct.info("blocked_clients") == 1);

    // A second signal cuts the delay short.
    chain.proxy.process.terminate();
    assert!(chain.proxy.process.wait().success());
    assert_eq!(blocked.rest(), "");
    assert!(
        chain
            .proxy
            .process
            .output()
            .contains("closing 1 busy clients")
    );
}

#[test]
fn a_socket_file_and_the_metrics_pass_on_and_a_failed_successor_changes_nothing() {
    let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
    let path = folder.path().join("s");
    let url = format!("unix://{}", path.display());
    let ping = || {
        let (mut stream, mut reply) = (UnixStream::connect(&path).unwrap(), [0; 7]);
        stream.write_all(b"PING\r\n").unwrap();
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(reply, PONG.as_bytes());
    };
    // With nothing to take over, it just starts.
    let mut old = Rdmux::start(&mut command(
        "proxy",
        &url,
        &server.url(),
        &["--take-over", "--metrics", ":0"],
    ));
    let flags = [
        "--take-over",
        "--socket-mode",
        "660",
        "--metrics",
        &metrics_address(&old),
    ];
    assert!(
        failure(&mut command("proxy", LOOPBACK, &server.url(), &flags)).contains("other listeners")
    );
    assert!(failure(&mut command("proxy", &url, &server.url(), &[])).contains("use --take-over"));
    assert!(
        failure(&mut command("proxy", &url, "unix:///nowhere", &flags)).contains("left to serve")
    );
    ping();

    let mut new = Rdmux::start(&mut command("proxy", &url, &server.url(), &flags));
    assert!(old.process.wait().success());
    ping();
    assert_eq!(metric(&new, "requests_total"), 1.0);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o660);
    assert_eq!(status(&new)["pid"], new.process.id());
    new.process.terminate();
    assert!(new.process.wait().success() && !path.exists());
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn a_gateway_hands_its_rdma_port_on_and_answers_all_that_ran() {
    let server = Server::redis(&[]);
    let mut old = crate::verbs::rdma_gateway(&server, &[]);
    let proxy = proxy(&old.url, &[]);
    let writers = Writers::start(&proxy.url, &["", ""], &["list"]);
    let _new = gateway(&old.url, &server.url(), &["--take-over"]);
    assert!(old.process.wait().success());
    writers.await_progress();
    assert_eq!(writers.stop().check(&mut server.client()), 0);
}

/// As between containers that share a network. Neither process has an id that the other can see.
#[test]
#[ignore = "needs user namespaces, which the guest allows"]
fn status_and_take_over_cross_pid_namespaces() {
    let server = Server::redis(&[]);
    let apart = |listen: &str| {
        let proxy = command("proxy", listen, &server.url(), &["--take-over"]);
        let setup = "exec unshare --map-current-user --pid --fork --kill-child";
        Rdmux::start(&mut after(setup, &proxy))
    };
    let mut old = apart(LOOPBACK);
    assert_eq!(status(&old)["version"], env!("CARGO_PKG_VERSION"));
    let new = apart(&old.url);
    assert!(old.process.wait().success());
    assert_eq!(new.client().call("PING"), PONG);
}

#[test]
fn sigterm_lets_a_pinned_client_end_its_transaction() {
    let mut chain = Chain::new(&["--shutdown-timeout", "80s"]);
    let [mut queuing, mut watching, mut idle] = [(); 3].map(|()| served(&chain.proxy));
    queuing.call("MULTI; SELECT 1");
    watching.call("WATCH k; CLIENT ID");
    chain.proxy.process.terminate();
    assert_eq!(idle.rest(), "");
    let replies = queuing.call("UNWATCH; DISCARD now; EXEC");
    assert!(replies.contains("-EXECABORT"), "{replies}");
    assert_eq!(watching.call("MULTI; EXEC"), "+OK\r\n*0\r\n");
    assert!(chain.proxy.process.wait().success());
}
