//! One client never uses two servers, and ends when its connection to the server would have.

use rdmux_testkit::{Balancer, Client, Cluster, Rdmux, Server, encode, eventually};

use crate::rig::*;
use crate::routing::cluster_proxy;

const LOCKED: [&str; 2] = ["--requirepass", "secret"];

fn admin(server: &Server) -> Client {
    let mut admin = server.client();
    admin.call("AUTH secret");
    admin
}

fn logged_in(proxy: &Rdmux) -> Client {
    let mut client = proxy.client();
    assert_eq!(client.call("AUTH app pw"), OK);
    client
}

#[test]
fn a_client_stays_with_its_server_or_is_closed_when_the_address_moves() {
    let large = format!("APPEND pad {}", "x".repeat(1 << 20));
    for rules in ["+@all", "+@all -@dangerous", "+@all -info -client"] {
        for detour in [
            "EVAL return(redis.call('get','n')) 0",
            "BLPOP q 0.01",
            "WATCH n; GET n; UNWATCH",
            &large,
        ] {
            let (first, second) = (Server::redis(&LOCKED), Server::redis(&LOCKED));
            for server in [&first, &second] {
                admin(server).call(&format!("ACL SETUSER app on >pw ~* {rules}"));
            }
            // The other server has had more connections, so its ids give nothing away.
            (0..20).for_each(|_| drop(admin(&second)));
            let balancer = Balancer::before(&first);
            let proxy = proxy(&balancer.url, &[]);
            let mut client = logged_in(&proxy);
            assert_eq!(client.call("INCRBY n 11"), ":11\r\n");
            balancer.switch_to(&second);
            let mut requests = detour.split(';').chain(["INCR n"]).map(|request| {
                client.try_call(&encode(&request.split_whitespace().collect::<Vec<_>>()))
            });
            if let Ok(last) = requests.try_fold(Vec::new(), |_, reply| reply) {
                assert_eq!(last, b":12\r\n", "{rules}");
            }
            let stats = admin(&second).call("INFO commandstats");
            for name in ["eval", "blpop", "watch", "append", "incr"] {
                assert!(
                    !stats.contains(&format!("cmdstat_{name}:")),
                    "{rules}: {name}"
                );
            }
        }
    }
}

#[test]
fn clients_share_links_if_their_user_can_tell_servers_apart_and_else_have_their_own() {
    for (rules, is_shared) in [("+@all -@dangerous", true), ("+get +blpop", false)] {
        let server = Server::redis(&LOCKED);
        admin(&server).call(&format!("ACL SETUSER app on >pw ~* {rules}"));
        let proxy = proxy(&server.url(), &[]);
        let mut clients: Vec<_> = (0..20).map(|_| logged_in(&proxy)).collect();
        for client in &mut clients {
            assert_eq!(
                client.call("GET k; BLPOP q 0.01; GET k"),
                "$-1\r\n*-1\r\n$-1\r\n"
            );
        }
        assert_eq!(admin(&server).info("connected_clients") < 10, is_shared);
        assert_eq!(proxy.process.output().contains("+client|info"), !is_shared);
    }
}

#[test]
fn an_idle_client_is_closed_by_a_kill_and_by_the_deletion_of_its_user() {
    const USER: &str = "ACL SETUSER app on >pw ~* +@all";
    let (server, cluster) = (Server::redis(&[]), Cluster::redis(0, &[]));
    let chain = Chain::new(&["--threads", "2"]);
    for (proxy, nodes) in [
        (&proxy(&server.url(), &[]), std::slice::from_ref(&server)),
        (&chain.proxy, std::slice::from_ref(&chain.server)),
        (&cluster_proxy(&cluster, &[]), &cluster.nodes[..]),
    ] {
        let on_all = |commands: &str| nodes.iter().for_each(|it| drop(it.client().call(commands)));
        on_all(USER);
        for kill in [
            "CLIENT KILL USER app",
            &format!("ACL DELUSER app; {USER}"),
            "CLIENT KILL TYPE normal",
        ] {
            let mut bystander = served(proxy);
            let mut clients = [
                "PING",
                "SET {a}k v",
                "BLPOP {c}q 0.01",
                "BLPOP {c}q 0.01",
                "EVAL return 1 {a}k",
            ]
            .map(|last| {
                let mut client = logged_in(proxy);
                client.call(last);
                client
            });
            on_all(kill);
            for client in &mut clients {
                assert_eq!(client.rest(), "", "{kill}");
            }
            if !kill.contains("TYPE") {
                assert_eq!(bystander.call("PING"), PONG);
            }
        }
    }
}

#[test]
fn a_client_that_kills_the_others_is_spared() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    let [mut killer, mut other] = [(); 2].map(|()| served(&proxy));
    assert!(killer.call("CLIENT KILL TYPE normal").starts_with(':'));
    assert_eq!(other.rest(), "");
    assert_eq!(killer.call("PING"), PONG);
}

#[test]
fn the_servers_idle_timeout_closes_idle_clients_and_no_others() {
    let server = Server::redis(&["--timeout", "1"]);
    let proxy = proxy(&server.url(), &[]);
    let [mut idle, mut busy, mut first, mut second] = [(); 4].map(|()| served(&proxy));
    // These two take turns on one link, and have a main lane that nothing else uses.
    assert_eq!(
        first.call("SELECT 1") + &second.call("SELECT 1"),
        OK.repeat(2)
    );
    idle.socket().set_nonblocking(true).unwrap();
    eventually("the idle client is closed", || {
        for client in [&mut busy, &mut first, &mut second] {
            assert_eq!(client.call("BLPOP q 0.05"), "*-1\r\n");
        }
        idle.socket().peek(&mut [0]).is_ok()
    });
    assert_eq!(idle.rest(), "");
    for client in [&mut busy, &mut first, &mut second] {
        assert_eq!(client.call("BLPOP q 0.2"), "*-1\r\n");
    }
}

#[test]
fn a_client_that_has_reset_outlives_its_old_user() {
    let server = Server::redis(&[]);
    server.client().call("ACL SETUSER app on >pw ~* +@all");
    let proxy = proxy(&server.url(), &[]);
    let [mut reset, mut other] = [(); 2].map(|()| logged_in(&proxy));
    assert_eq!(reset.call("GET k; RESET"), "$-1\r\n+RESET\r\n");
    server.client().call("ACL DELUSER app");
    assert_eq!(other.rest(), "");
    assert_eq!(reset.call("PING"), PONG);
}

#[test]
fn a_client_that_becomes_a_blind_user_after_reset_never_reaches_another_server() {
    let (first, second) = (Server::redis(&LOCKED), Server::redis(&LOCKED));
    for server in [&first, &second] {
        admin(server).call("ACL SETUSER app on >pw ~* +@all");
        admin(server).call("ACL SETUSER blind on >pw ~* +@all -info -client");
    }
    let balancer = Balancer::before(&first);
    let proxy = proxy(&balancer.url, &["--threads", "1"]);
    let (mut early, mut late) = (logged_in(&proxy), logged_in(&proxy));
    assert_eq!(early.call("INCR n"), ":1\r\n");
    assert_eq!(late.call("INCR n"), ":2\r\n");

    assert_eq!(early.call("RESET"), "+RESET\r\n");
    assert_eq!(early.call("AUTH blind pw"), OK);
    assert!(early.call("INCR n").contains("same server as before"));
    assert_eq!(early.rest(), "");

    assert_eq!(late.call("RESET"), "+RESET\r\n");
    balancer.switch_to(&second);
    assert_eq!(late.call("AUTH blind pw"), OK);
    assert_eq!(late.call("INCR n"), ":3\r\n");
}
