//! Protocols, databases, names, transactions, and commands that do not get exactly one reply.

use rdmux_testkit::{encode, eventually, noise};

use super::{Route, over_both, over_shm};
use crate::rig::*;

over_both!(
    each_client_has_its_own_protocol,
    errors_are_the_servers_and_shift_nothing,
    a_blocked_worker_is_listed_by_its_name,
    each_client_has_its_own_database,
    a_reply_is_whole_however_the_request_is_split,
    transactions_are_the_servers,
    a_watch_belongs_to_one_client,
    subscribers_and_blocked_clients_are_fed,
    an_invalidation_reaches_its_client,
);

fn each_client_has_its_own_protocol(route: &Route<'_>) {
    let (mut a, mut b) = (route.client(), route.client());
    assert_eq!(b.call("HSET h f v"), ":1\r\n");
    assert!(a.call("HELLO 3").starts_with('%'));
    assert_eq!(
        a.call("HGETALL h; GET missing"),
        "%1\r\n$1\r\nf\r\n$1\r\nv\r\n_\r\n"
    );
    assert_eq!(
        b.call("HGETALL h; GET missing"),
        "*2\r\n$1\r\nf\r\n$1\r\nv\r\n$-1\r\n"
    );
    route.check_same(&[
        "HELLO 3; GET x; HELLO; CLIENT GETNAME; HELLO 2; GET x",
        "HELLO 3; RESET; GET x",
    ]);
}

fn errors_are_the_servers_and_shift_nothing(route: &Route<'_>) {
    route.check_same(&[
        "NOSUCH a; PING",
        "GET; CLIENT; CLIENT NOSUCH; SELECT; SELECT x; SELECT -1; EXEC; DISCARD; UNWATCH; RESET x",
        "SELECT 99; CLIENT SETNAME a b; CLIENT SETNAME \u{e9}; CLIENT GETNAME; AUTH x; BLPOP",
        "CLIENT SETNAME x; HELLO 4; HELLO 3 SETNAME; AUTH; PING",
    ]);
}

#[test]
fn a_thousand_modern_clients_share_their_links() {
    over_shm(&[], |route| {
        const GREETING: &str =
            "HELLO 3; CLIENT SETINFO LIB-NAME x; CLIENT MAINT_NOTIFICATIONS ON; GET k";
        let mut direct = route.direct();
        let expected = super::without_ids(&route.server.client().call(GREETING));
        let before = direct.info("total_connections_received");
        let mut clients: Vec<_> = (0..1000).map(|_| route.client()).collect();
        clients.iter_mut().for_each(|client| client.send(GREETING));
        for client in &mut clients {
            let replies = [(); 4].map(|()| client.text()).concat();
            assert_eq!(super::without_ids(&replies), expected);
        }
        assert!(direct.info("total_connections_received") - before <= 4);
    });
}

fn a_blocked_worker_is_listed_by_its_name(route: &Route<'_>) {
    let (mut a, mut b) = (route.client(), route.client());
    assert_eq!(
        a.call("CLIENT SETNAME w1; CLIENT GETNAME"),
        "+OK\r\n$2\r\nw1\r\n"
    );
    assert_eq!(b.call("CLIENT GETNAME"), "$-1\r\n");
    a.send("BZPOPMIN q 0");
    let is_listed = |list: &str| {
        list.lines()
            .any(|line| line.contains("name=w1 ") && line.contains("bzpopmin"))
    };
    eventually("it is listed", || is_listed(&b.call("CLIENT LIST")));
    assert_eq!(b.call("ZADD q 1 job"), ":1\r\n");
    assert!(a.text().contains("job"));
    // It keeps its link, unless that is for Valkey's RDMA port.
    let is_scarce = route.proxy.process.output().contains("over rdma");
    assert!(is_scarce || b.call("CLIENT LIST").contains("name=w1 "));
    drop(a);
    eventually("its name goes", || {
        !b.call("CLIENT LIST").contains("name=w1 ")
    });
    assert_eq!(b.call("PING"), PONG);
    let lane = format!(":{}:0 ", route.proxy.process.id());
    assert!(b.call("CLIENT LIST").contains(&lane));
}

#[test]
fn named_clients_beyond_the_first_few_share_and_are_listed_while_they_lease() {
    over_shm(&["--named-links", "1"], |route| {
        let ([mut first, mut second], mut direct) =
            ([(); 2].map(|()| route.client()), route.direct());
        first.call("CLIENT SETNAME first; CLIENT SETNAME renamed");
        assert_eq!(
            second.call("CLIENT SETNAME second; CLIENT GETNAME"),
            "+OK\r\n$6\r\nsecond\r\n"
        );
        assert!(!direct.call("CLIENT LIST").contains("name=second "));
        assert_eq!(second.call("WATCH k"), OK);
        assert!(direct.call("CLIENT LIST").contains("name=second "));
        assert_eq!(second.call("UNWATCH"), OK);
        eventually("its name goes", || {
            !direct.call("CLIENT LIST").contains("name=second ")
        });

        let list = direct.call("CLIENT LIST");
        let line = list
            .lines()
            .find(|line| line.contains("name=renamed "))
            .unwrap();
        direct.call(&format!(
            "CLIENT KILL ID {}",
            &line.split(' ').next().unwrap()[3..]
        ));
        assert_eq!(first.rest(), "");
    });
}

fn each_client_has_its_own_database(route: &Route<'_>) {
    let (mut a, mut b) = (route.client(), route.client());
    assert_eq!(
        a.call("SELECT 1; SET k a") + &b.call("SET k b"),
        OK.repeat(3)
    );
    assert_eq!(a.call("GET k") + &b.call("GET k"), "$1\r\na\r\n$1\r\nb\r\n");
}

fn a_reply_is_whole_however_the_request_is_split(route: &Route<'_>) {
    let bytes = [
        encode(&["EVAL", "return {1,{2,{}},{ok='x'}}", "0"]),
        b"*0\r\n*-1\r\n\r\nPING\n".into(),
    ]
    .concat();
    let (mut client, mut other) = (route.client(), route.client());
    for split in 0..bytes.len() {
        client.write(&bytes[..split]);
        // Its answer shows that the proxy has read the first part, and is not held up by it.
        assert_eq!(other.call("PING"), PONG);
        client.write(&bytes[split..]);
        assert_eq!(
            client.text() + &client.text(),
            "*3\r\n:1\r\n*2\r\n:2\r\n*0\r\n+x\r\n+PONG\r\n"
        );
    }
}

#[test]
fn a_clients_commands_keep_their_order_over_a_pool_of_links() {
    over_shm(&["--links", "4"], |route| {
        let mut clients = [(); 4].map(|()| route.client());
        for _ in 0..2500 {
            for (number, client) in clients.iter_mut().enumerate() {
                let replies =
                    client.call(&format!("SET k{number} v; DEL k{number}; EXISTS k{number}"));
                assert_eq!(replies, "+OK\r\n:1\r\n:0\r\n");
            }
        }
        assert!(
            route
                .direct()
                .call("CLIENT LIST")
                .matches("name=rdmux:")
                .count()
                >= 4
        );
    });
}

#[test]
fn transactions_open_no_new_connections() {
    over_shm(&[], |route| {
        let (mut client, mut direct) = (route.client(), route.direct());
        let before = direct.info("total_connections_received");
        for n in (1..20_000).step_by(2) {
            assert_eq!(
                client.call("MULTI; INCR k; EXEC"),
                format!("+OK\r\n+QUEUED\r\n*1\r\n:{n}\r\n")
            );
            let replies = ["MULTI", "INCR k", "EXEC"].map(|step| client.call(step));
            assert_eq!(replies[2], format!("*1\r\n:{}\r\n", n + 1));
        }
        assert!(direct.info("total_connections_received") - before <= 4);
    });
}

fn transactions_are_the_servers(route: &Route<'_>) {
    for steps in [
        "MULTI; MULTI; WATCH k; GET k; EXEC; PING",
        "MULTI; GET k; EXEC now; PING",
        "MULTI; NOSUCH; EXEC; PING",
        "MULTI; BLPOP q 0; UNWATCH; DISCARD; PING",
        "MULTI; SELECT 2; HELLO 3; CLIENT SETNAME x; EXEC; GET k; CLIENT GETNAME",
        "WATCH k; SELECT 1; MULTI; PING; EXEC",
        "WATCH k; EXEC; MULTI; RESET; EXEC",
    ] {
        route.check_same(&[steps]);
        route.check_same(&steps.split(';').collect::<Vec<_>>());
    }
    for ending in [
        "MULTI; SUBSCRIBE a b; ECHO x; EXEC",
        "MULTI; CLIENT REPLY OFF; PING; EXEC; CLIENT REPLY ON; PING",
        "UNSUBSCRIBE a b; CLIENT REPLY SKIP; PING; ECHO x",
        "HELLO 2; DEBUG PROTOCOL attrib; REPLCONF ACK 1; PING",
    ] {
        let [proxied, direct] = [route.client(), route.server.client()].map(|mut client| {
            client.send(ending);
            client.half_close();
            super::without_ids(&client.rest())
        });
        assert_eq!(proxied, direct, "{ending}");
    }
    let mut client = route.client();
    client.send("MULTI; SET k v; QUIT; EXEC");
    assert_eq!(client.rest(), "+OK\r\n+QUEUED\r\n+OK\r\n");
    assert_eq!(route.client().call("GET k"), "$-1\r\n");
}

fn a_watch_belongs_to_one_client(route: &Route<'_>) {
    let (mut a, mut b) = (route.client(), route.client());
    assert_eq!(a.call("WATCH k"), OK);
    assert_eq!(
        b.call("MULTI; SET k b; EXEC; UNWATCH"),
        "+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n+OK\r\n"
    );
    assert_eq!(a.call("MULTI; SET k a; EXEC"), "+OK\r\n+QUEUED\r\n*-1\r\n");

    // One that leaves in the middle passes nothing on.
    assert_eq!(a.call("WATCH k; MULTI"), OK.repeat(2));
    drop(a);
    assert_eq!(
        b.call("SET k c; WATCH j; MULTI; EXEC"),
        OK.repeat(3) + "*0\r\n"
    );
}

fn subscribers_and_blocked_clients_are_fed(route: &Route<'_>) {
    check_blocked_client_leaves(route.proxy, route.server);
    let [mut subscriber, mut blocked, mut reader, mut feeder] = [(); 4].map(|()| route.client());
    assert_eq!(feeder.call("XGROUP CREATE s BLOCK $ MKSTREAM"), OK);
    assert!(subscriber.call("SUBSCRIBE c").contains("subscribe"));
    blocked.send("BRPOP q 0; PING");
    reader.send("XREADGROUP GROUP BLOCK STREAMS BLOCK 0 STREAMS s >");
    eventually("both block", || feeder.info("blocked_clients") == 2);
    feeder.call("PUBLISH c news; LPUSH q job; XADD s * f entry");
    assert!(subscriber.text().contains("news") && reader.text().contains("entry"));
    assert!(blocked.text().contains("job") && blocked.text() == PONG);
}

#[test]
fn waiting_clients_outlast_every_timeout_while_spares_expire() {
    let times =
        ["--spare-timeout", "--stall-timeout", "--connect-timeout"].map(|flag| [flag, "1s"]);
    over_shm(times.as_flattened(), |route| {
        let [mut subscriber, mut blocked, mut other] = [(); 3].map(|()| route.client());
        let mut direct = route.direct();
        subscriber.call("SUBSCRIBE c");
        blocked.send("BRPOP q 0");
        eventually("it blocks", || direct.info("blocked_clients") == 1);
        assert_eq!(other.call("BLPOP nothing 0.01"), "*-1\r\n");
        let has_spare =
            |direct: &mut rdmux_testkit::Client| direct.call("CLIENT LIST").contains("cmd=blpop");
        assert!(has_spare(&mut direct));
        eventually("the spare expires", || !has_spare(&mut direct));
        other.call("PUBLISH c news; LPUSH q job");
        assert!(subscriber.text().contains("news") && blocked.text().contains("job"));
    });
}

fn an_invalidation_reaches_its_client(route: &Route<'_>) {
    let [mut caching, mut target, mut redirecting, mut writer] = [(); 4].map(|()| route.client());
    caching.call("HELLO 3; CLIENT TRACKING ON; GET k");
    let id = target.call("CLIENT ID");
    target.call("SUBSCRIBE __redis__:invalidate");
    redirecting.call(&format!("CLIENT TRACKING ON REDIRECT {}; GET k", &id[1..]));
    assert_eq!(writer.call("SET k v"), OK);
    assert_eq!(
        caching.text(),
        ">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\nk\r\n"
    );
    assert!(target.text().ends_with("*1\r\n$1\r\nk\r\n"));
}

#[test]
fn the_last_commands_and_replies_survive_a_close() {
    over_shm(&[], |route| check_last_commands(route.proxy, route.server));
}

#[test]
fn a_blocked_client_is_seen_to_leave_behind_any_amount_of_input() {
    over_shm(&[], |route| {
        let mut direct = route.direct();
        for size in [1_100_000, 30 << 20] {
            let mut client = route.client();
            client.send("BLPOP q 0");
            eventually("it blocks", || direct.info("blocked_clients") == 1);
            client.write(&encode(&[&b"SET"[..], b"big", &noise(size)]));
            drop(client);
            eventually("it has gone", || direct.info("blocked_clients") == 0);
            assert_eq!(direct.call("RPUSH q job; DEL q"), ":1\r\n:1\r\n");
        }
    });
}

#[test]
fn a_watch_that_is_too_large_for_a_lane_holds() {
    over_shm(&[], |route| {
        let mut client = route.client();
        assert_eq!(
            client.call_with(&[b"WATCH", b"k", &vec![b'x'; 2 << 20]]),
            OK.as_bytes()
        );
        assert_eq!(
            route.client().call("WATCH other; UNWATCH; SET k v"),
            OK.repeat(3)
        );
        assert_eq!(client.call("MULTI; EXEC"), "+OK\r\n*-1\r\n");
    });
}
