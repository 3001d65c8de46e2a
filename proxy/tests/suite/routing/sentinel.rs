//! `--sentinel`

use rdmux_testkit::{Process, Server, eventually, free_port, redis_program};

use super::failures::check_recovery;
use crate::rig::*;

fn sentinel(primary: &Server) -> (Process, String) {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let settings = format!(
        "port {port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {} 2\n\
         sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n",
        primary.port
    );
    std::fs::write(folder.path().join("conf"), settings).unwrap();
    let mut process =
        Process::spawn_in(folder, redis_program("server").args(["conf", "--sentinel"]));
    process.await_output("+slave");
    (process, format!("tcp://127.0.0.1:{port}"))
}

/// A primary, its replica, and three sentinels that know them and each other.
fn service() -> (Server, Server, [(Process, String); 3]) {
    let primary = Server::redis(&["--repl-diskless-sync-delay", "0"]);
    let replica = Server::redis(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    assert_eq!(primary.client().call("SET n 0; WAIT 1 0"), "+OK\r\n:1\r\n");
    let sentinels = [(); 3].map(|()| sentinel(&primary));
    for (process, _) in &sentinels {
        eventually("they meet", || {
            process.output().matches("+sentinel ").count() == 2
        });
    }
    (primary, replica, sentinels)
}

#[test]
fn clients_learn_of_a_killed_primary_and_reach_the_new_one() {
    let (mut primary, replica, sentinels) = service();
    let proxy = proxy(&sentinels[0].1, &["--sentinel", "main"]);
    let mut client = served(&proxy);
    primary.process.kill();
    assert_eq!(client.rest(), "");
    check_recovery(&replica, || is_serving(&proxy));
    assert_eq!(proxy.client().call("INCR n"), ":1\r\n");
}

#[test]
fn it_moves_to_the_new_primary_and_leaves_nobody_on_the_old() {
    let (mut primary, replica, mut sentinels) = service();
    let [first, second, third] = sentinels.each_ref().map(|(_, url)| url.clone());
    let start = |mode| {
        proxy(
            &first,
            &[
                "--sentinel",
                "main",
                "--mode",
                mode,
                "--upstream",
                &second,
                &third,
            ],
        )
    };
    let (shared, dedicated) = (start("shared"), start("dedicated"));
    let [mut idle, mut writer, mut waiting, mut subscriber] = [(); 4].map(|()| served(&shared));
    let mut relayed = served(&dedicated);
    subscriber.call("SUBSCRIBE news");
    assert_eq!(writer.call("SET w 1"), OK);

    // It hangs, so that none of its connections closes by itself.
    sentinels[0].0.kill();
    primary.process.pause();
    waiting.send("INCR n");
    check_recovery(&replica, || {
        shared.process.output().contains("failover") && is_serving(&shared)
    });
    for client in [
        &mut idle,
        &mut writer,
        &mut waiting,
        &mut subscriber,
        &mut relayed,
    ] {
        assert_eq!(client.rest(), "");
    }
    assert_eq!(shared.client().call("SET k v"), OK);
    assert_eq!(
        served(&dedicated).call("GET n; GET k"),
        "$1\r\n0\r\n$1\r\nv\r\n"
    );
    primary.process.kill();
}
