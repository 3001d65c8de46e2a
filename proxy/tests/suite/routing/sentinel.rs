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
pub(crate) fn service() -> (Server, Server, [(Process, String); 3]) {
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

#[test]
fn it_answers_as_a_sentinel_with_its_own_address() {
    let (primary, _replica, sentinels) = service();
    let start = |flags: &[&str]| proxy(&sentinels[0].1, &[&["--sentinel", "main"], flags].concat());
    let (plain, translated) = (start(&[]), start(&["--announce", "192.0.2.2:7"]));
    let mut client = served(&translated);
    let ask = "SENTINEL GET-MASTER-ADDR-BY-NAME main";
    assert_eq!(client.call(ask), "*2\r\n$9\r\n192.0.2.2\r\n$1\r\n7\r\n");
    for (question, start) in [
        ("sentinel get-master-addr-by-name other", "*-1\r\n"),
        (
            "SENTINEL MASTERS",
            "*1\r\n*20\r\n$4\r\nname\r\n$4\r\nmain\r\n$2\r\nip\r\n$9\r\n192.0.2.2",
        ),
        ("SENTINEL MASTER other", "-ERR No such master"),
        (
            "SENTINEL REPLICAS main; SENTINEL SENTINELS main",
            "*0\r\n*0\r\n",
        ),
        ("SENTINEL FAILOVER main", "-ERR rdmux answers only"),
        ("SENTINEL", "-ERR rdmux answers only"),
        (
            "SET k v; SENTINEL SLAVES main; GET k",
            "+OK\r\n*0\r\n$1\r\nv\r\n",
        ),
    ] {
        let reply = client.call(question);
        assert!(reply.starts_with(start), "{question}: {reply}");
    }
    client.call("HELLO 3");
    assert!(client.call("SENTINEL MASTER main").starts_with("%10\r\n"));

    // A client gives the server's password to the server only.
    assert_eq!(primary.client().call("CONFIG SET requirepass pw"), OK);
    let mut stranger = plain.client();
    assert!(
        stranger
            .call(ask)
            .ends_with(&format!("\r\n{}\r\n", plain.host_and_port()[3]))
    );
    assert!(stranger.call("GET k").starts_with("-NOAUTH"));
}

#[test]
fn a_library_finds_the_primary_with_the_sentinels_login_or_with_none() {
    let (primary, _replica, sentinels) = service();
    primary
        .client()
        .call("ACL SETUSER app on >pw ~* +@all; CONFIG SET requirepass secret");
    rdmux_testkit::Client::connect(&sentinels[0].1).call("ACL SETUSER default >theirs");
    let sentinel = sentinels[0].1.replace("://", "://default:theirs@");
    let mut proxy = proxy(&sentinel, &["--sentinel", "main"]);
    proxy.process.await_output("the primary is");
    for greeting in [
        "HELLO 3; CLIENT SETINFO lib-name redis-py; CLIENT SETNAME me",
        "CLIENT SETINFO lib-ver 1",
        "AUTH theirs",
        "HELLO 3 AUTH default theirs",
    ] {
        let mut client = proxy.client();
        let replies = client.call(greeting);
        assert!(!replies.lines().any(|it| it.starts_with('-')), "{replies}");
        let place = client.call("SENTINEL GET-MASTER-ADDR-BY-NAME main");
        assert!(place.contains(proxy.host_and_port()[3]), "{place}");
        assert!(client.call("GET n").starts_with("-NOAUTH"));
        assert_eq!(client.call("AUTH app pw; GET n"), "+OK\r\n$1\r\n0\r\n");
    }
}
