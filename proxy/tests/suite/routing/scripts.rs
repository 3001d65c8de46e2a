//! Scripts, which must be known wherever they are needed, and `WAIT`.

use rdmux_testkit::{Cluster, bulk, eventually};

use super::resharding::move_slot;
use super::*;
use crate::rig::*;

#[test]
fn a_script_that_was_seen_once_runs_on_every_node() {
    let cluster = Cluster::redis(3, &[]);
    let proxy = cluster_proxy(&cluster, &["--threads", "2", "--read-from", "replica"]);
    let reference = Server::redis(&[]);
    for (n, way) in [
        "EVAL {s} 1 {b}",
        "MULTI; EVAL {s} 1 {b}; EXEC",
        "MULTI; SCRIPT LOAD {s}; EXEC",
    ]
    .iter()
    .enumerate()
    {
        let script = format!("return({n})");
        let digest = load(&mut reference.client(), &script);
        assert!(
            proxy
                .client()
                .call(&format!("EVALSHA {digest} 1 {{a}}"))
                .starts_with("-NOSCRIPT")
        );
        proxy.client().call(&way.replace("{s}", &script));
        // Each new client goes to the other worker.
        for tag in TAGS {
            let replies = proxy.client().call(&format!(
                "MULTI; EVALSHA {digest} 1 {tag}; EXEC; SCRIPT EXISTS {digest}"
            ));
            assert_eq!(
                replies,
                format!("+OK\r\n+QUEUED\r\n*1\r\n:{n}\r\n*1\r\n:1\r\n"),
                "{way}"
            );
            eventually("a replica runs it", || {
                proxy.client().call(&format!("EVALSHA_RO {digest} 1 {tag}")) == format!(":{n}\r\n")
            });
        }
    }

    // A node that has lost its scripts says so once, as a restarted server would.
    let mut client = proxy.client();
    let digest = load(&mut client, "return(KEYS[1])");
    let call = format!("EVALSHA {digest} 1 {{a}}");
    assert_eq!(client.call(&call).as_bytes(), bulk("{a}"));
    cluster.nodes[2].client().call("SCRIPT FLUSH");
    assert!(client.call(&call).starts_with("-NOSCRIPT"));
    assert_eq!(client.call(&call).as_bytes(), bulk("{a}"));
    assert_eq!(client.call("SCRIPT FLUSH"), OK);
    assert!(proxy.client().call(&call).starts_with("-NOSCRIPT"));
}

#[test]
fn a_script_can_be_loaded_while_a_shard_is_down() {
    let mut cluster = Cluster::redis(0, &["--cluster-require-full-coverage", "no"]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = served(&proxy);
    cluster.nodes[1].process.kill();
    let digest = load(&mut client, "return(1)");
    let replies = client.call(&format!(
        "EVALSHA {digest} 1 {{a}}; EVALSHA {digest} 1 {{b}}"
    ));
    assert_eq!(replies, ":1\r\n:1\r\n");
}

#[test]
fn wait_gives_the_lowest_count_among_the_shards_that_were_written_to() {
    // The third shard has no replica.
    let cluster = Cluster::redis(2, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let script = "EVAL return(redis.call('incr',KEYS[1])) 1";
    let count = |commands: &str| {
        let replies = proxy.client().call(commands);
        replies.lines().last().unwrap().to_owned()
    };
    for (commands, expected) in [
        ("WAIT 0 0", ":0"),
        (&format!("{script} {{b}}; WAIT 1 0"), ":1"),
        ("SET {b} 1; SET {c} 1; GET {a}; WAIT 1 0", ":1"),
        ("MULTI; INCR {c}; EXEC; WAIT 1 0", ":1"),
        ("CLIENT ID; SET {b} 1; WAIT 1 0", ":1"),
        (&format!("SET {{b}} 1; {script} {{a}}; WAIT 1 50"), ":0"),
        ("MSET {b} 1 {a} 1; WAIT 1 50", ":0"),
        (
            "SET {b} 1; WAIT x 0",
            "-ERR value is not an integer or out of range",
        ),
    ] {
        assert_eq!(count(commands), expected, "{commands}");
    }

    // A replica that has not had the write does not count, however the write was sent.
    let mut client = proxy.client();
    assert_eq!(client.call("SET {b} 2; WAIT 1 0"), "+OK\r\n:1\r\n");
    cluster.nodes[3].process.pause();
    assert_eq!(
        client.call("SET {b} 3; SET {c} 3; WAIT 1 100"),
        "+OK\r\n+OK\r\n:0\r\n"
    );
    assert_eq!(count(&format!("{script} {{b}}; WAIT 1 100")), ":0");
    assert_eq!(count("SET {c} 4; WAIT 1 0"), ":1");
    cluster.nodes[3].process.resume();
    assert_eq!(client.call("WAIT 1 0"), ":1\r\n");

    // A write that was redirected counts where it ran.
    move_slot(&cluster, SLOTS[1], 1, 2, || {});
    assert_eq!(count("SET {c} 5; WAIT 1 50"), ":0");
}

#[test]
fn wait_takes_no_refusal_of_another_client_for_a_restart() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--spare-timeout", "1s"]);
    let mut writer = proxy.client();
    for tag in ["{a}", "{b}", "{c}"] {
        let script = format!("EVAL return(redis.call('incr',KEYS[1])) 1 {tag}");
        assert_eq!(writer.call(&script), ":1\r\n");
    }
    assert!(proxy.client().call("SELECT 1").starts_with("-ERR"));
    eventually("the links of the scripts are closed as idle", || {
        let has_link = |node: &Server| node.client().call("CLIENT LIST").contains("cmd=eval");
        !cluster.nodes.iter().any(has_link)
    });
    assert_eq!(writer.call("WAIT 0 0"), ":0\r\n");
}

#[test]
fn wait_vouches_for_no_write_that_a_restart_may_have_lost() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut writer = served(&proxy);
    assert_eq!(writer.call("SET {a} 1; GET {b}"), "+OK\r\n$-1\r\n");
    cluster.nodes[2].client().call("CLIENT KILL TYPE normal");
    eventually("the link is back", || {
        proxy.client().call("DEL {a}x") == ":0\r\n"
    });
    let reply = writer.call("WAIT 0 0");
    assert!(reply.starts_with("-ERR rdmux"), "{reply}");
}

#[test]
#[ignore = "needs Valkey"]
fn wait_covers_a_write_on_a_shared_link_on_valkey() {
    let cluster = Cluster::with_replicas(valkey, 3);
    let proxy = cluster_proxy(&cluster, &[]);
    // With a second client on the link, the writer cannot simply take it over.
    let (mut writer, mut other) = (served(&proxy), served(&proxy));
    assert_eq!(writer.call("SET {a} 1; WAIT 1 0"), "+OK\r\n:1\r\n");
    cluster.nodes[5].process.pause();
    for _ in 0..3 {
        assert_eq!(writer.call("SET {a} 2"), OK);
        assert_eq!(other.call("GET {a}"), "$1\r\n2\r\n");
        assert_eq!(writer.call("WAIT 1 50; DBSIZE"), ":0\r\n:1\r\n");
    }
    cluster.nodes[5].process.resume();
    assert_eq!(writer.call("WAIT 1 0"), ":1\r\n");
}

#[test]
fn a_script_that_returns_the_words_of_a_redirect_runs_once() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let script = b"redis.call('incr', KEYS[1]) return redis.error_reply(ARGV[1])";
    served(&proxy).call("ACL SETUSER solo on >pw ~* +@all -multi");
    for user in ["default", "solo"] {
        let mut client = served(&proxy);
        client.call(&format!("AUTH {user} pw"));
        let ports = [0, 2].map(|node| cluster.nodes[node].port);
        let places = ports.map(|port| format!("{} 127.0.0.1:{port}", SLOTS[2]));
        let redirects = places
            .iter()
            .flat_map(|it| [format!("MOVED {it}"), format!("ASK {it}")]);
        for words in
            redirects.chain(["TRYAGAIN Multiple keys request during rehashing of slot".into()])
        {
            client.call("DEL {a}n");
            let reply = client.call_with(&[b"EVAL", script, b"1", b"{a}n", words.as_bytes()]);
            let reply = String::from_utf8(reply).unwrap();
            match user {
                "solo" => assert!(reply.contains("may or may not have run"), "{reply}"),
                _ => assert_eq!(reply, format!("-{words}\r\n")),
            }
            assert_eq!(client.call("GET {a}n"), "$1\r\n1\r\n", "{user}: {words}");
        }
    }
}

#[test]
fn scripts_that_were_flushed_on_the_nodes_are_loaded_again_for_transactions() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = served(&proxy);
    let digest = load(&mut client, "return(7)");
    let mut run = |tag| client.call(&format!("MULTI; EVALSHA {digest} 1 {tag}k; EXEC"));
    let flush = || (cluster.nodes.iter()).for_each(|it| drop(it.client().call("SCRIPT FLUSH")));
    assert!(TAGS.map(&mut run).iter().all(|it| it.ends_with(":7\r\n")));
    // A new program sends the text once, and from then on the name.
    flush();
    served(&proxy).call("MULTI; EVAL return(7) 1 {b}k; EXEC");
    assert!(TAGS.map(&mut run).iter().all(|it| it.ends_with(":7\r\n")));
    flush();
    assert!(run("{a}").contains("NOSCRIPT") && run("{a}").ends_with(":7\r\n"));
}
