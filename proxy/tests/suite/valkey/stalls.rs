//! Valkey crashes if a request to connect is withdrawn while it is stalled.

use rdmux_testkit::{Client, Process, Server, eventually};

use super::*;
use crate::operations::{METRICS, rdmux};

/// One with its TCP port at the RDMA address, and one without.
fn valkeys() -> [Server; 2] {
    [&[][..], &["--bind", "127.0.0.1"]].map(Server::valkey_unlimited)
}

/// Ends the stall, and waits out the timer by which such a crash comes.
fn resume_and_check(valkey: &Server, direct: &mut Client) {
    valkey.process.resume();
    assert_eq!(direct.call("BLPOP nothing 3.2"), "*-1\r\n");
    assert_unharmed(valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn doctor_does_not_leave_while_its_request_waits() {
    for valkey in valkeys() {
        let mut direct = valkey.client();
        valkey.process.pause();
        let mut doctor = Process::spawn(&mut rdmux(&["doctor", &valkey.rdma_url()]));
        doctor.await_output("would crash it");
        assert!(!doctor.has_exited());
        resume_and_check(&valkey, &mut direct);
        assert!(!doctor.wait().success() && doctor.output().contains("no answer within"));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_proxy_asks_a_stalled_valkey_for_no_link_and_so_may_be_killed() {
    // The connections are ours, the checker, the lane, the probe and, by TCP, the ledger.
    for (valkey, connections) in valkeys().into_iter().zip([5, 4]) {
        let flags = [UNLIMITED, &METRICS, &["--connect-timeout", "1s"]].concat();
        let (mut proxy, mut direct) = (proxy(&valkey.rdma_url(), &flags), valkey.client());
        eventually("it serves", || is_serving(&proxy));
        let mut client = served(&proxy);
        eventually("the probe has its link", || {
            budget(&proxy, &valkey, "links") == 3.0
                && direct.info("connected_clients") == connections
        });
        valkey.process.pause();
        client.send("BLPOP q 0");
        // It goes by TCP if it can, and is otherwise given up.
        eventually("its link is decided", || {
            metric(&proxy, "overflow_links_total") == 1.0
                || metric(&proxy, "clients{transport=\"tcp\"}") == 0.0
        });
        proxy.process.kill();
        resume_and_check(&valkey, &mut direct);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_proxy_that_is_told_to_stop_waits_for_its_request() {
    let [_, valkey] = valkeys();
    let mut direct = valkey.client();
    valkey.process.pause();
    let mut proxy = proxy(&valkey.rdma_url(), &["--shutdown-timeout", "0s"]);
    proxy.process.await_output("no answer within");
    proxy.process.terminate();
    proxy.process.await_output("would crash it");
    resume_and_check(&valkey, &mut direct);
    assert!(proxy.process.wait().success());
}
