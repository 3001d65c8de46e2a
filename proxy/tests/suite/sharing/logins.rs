//! Nobody gains a right that a direct connection would lack.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rdmux_testkit::{Server, encode, eventually};

use super::{Route, over_both, over_shm};
use crate::rig::*;

const NOAUTH: &str = "-NOAUTH Authentication required.\r\n";

over_both!(
    hello_logs_in_in_the_servers_words,
    each_client_has_its_own_rights
);

fn hello_logs_in_in_the_servers_words(route: &Route<'_>) {
    assert_eq!(route.direct().call("CONFIG SET requirepass pw"), OK);
    route.check_same(&["HELLO 3 AUTH default pw SETNAME x", "CLIENT GETNAME; GET k"]);
    route.check_same(&[
        "HELLO 3",
        "HELLO 4",
        "HELLO 3 AUTH default no",
        "HELLO 3 AUTH u no AUTH u no",
        "NOSUCH; GET; MULTI; SELECT 1; AUTH",
    ]);
    route.check_same(&[
        "AUTH pw; SELECT 1",
        "AUTH no; PING",
        "RESET; PING; AUTH default pw; CLIENT GETNAME",
    ]);
}

fn each_client_has_its_own_rights(route: &Route<'_>) {
    let users =
        "ACL SETUSER ro on >a ~* +@read; ACL SETUSER rw on >b ~* +@all; CONFIG SET requirepass c";
    assert_eq!(route.direct().call(users), OK.repeat(3));
    let [mut a, mut b, mut c] = [(); 3].map(|()| route.client());
    assert_eq!(a.call("AUTH ro a") + &b.call("AUTH rw b"), OK.repeat(2));
    for _ in 0..2 {
        assert!(a.call("SET k v").starts_with("-NOPERM"));
        assert_eq!(b.call("SET k v"), OK);
        assert_eq!(c.call("SET k v"), NOAUTH);
    }
    assert_eq!(
        b.call("AUTH ro wrong; ACL WHOAMI")
            .split_once('\n')
            .unwrap()
            .1,
        "$2\r\nrw\r\n"
    );
}

#[test]
fn a_user_who_may_not_select_stays_in_the_database() {
    over_shm(&[], |route| {
        route
            .direct()
            .call("ACL SETUSER u on >p ~* +get; SELECT 1; SET k one");
        route.check_same(&["SELECT 1; AUTH u p; GET k; SELECT 0"]);
        route.check_same(&["SELECT 1; HELLO 3 AUTH u p; GET k"]);
    });
}

#[test]
fn a_failed_login_shifts_nobodys_replies() {
    over_shm(&[], |route| {
        let [mut a, mut b] = [(); 2].map(|()| route.client());
        for n in 1..=200 {
            a.send("PING; AUTH u wrong; PING");
            assert_eq!(b.call("INCR mine"), format!(":{n}\r\n"));
            assert!(a.text() == PONG && a.text().starts_with("-WRONGPASS") && a.text() == PONG);
        }
        assert!(!route.proxy.process.output().contains("wrong"));
    });
}

#[test]
fn a_crowd_logs_in_with_few_checks_and_each_failure_reaches_the_server() {
    over_shm(&[], |route| {
        let mut direct = route.direct();
        assert_eq!(direct.call("CONFIG SET requirepass pw"), OK);
        let mut clients: Vec<_> = (0..300).map(|_| route.client()).collect();
        route.server.process.pause();
        for (number, client) in clients.iter_mut().enumerate() {
            client.send(if number % 30 == 0 {
                "AUTH no; PING"
            } else {
                "AUTH pw; PING"
            });
        }
        route.server.process.resume();
        for (number, client) in clients.iter_mut().enumerate() {
            client.reply();
            assert_eq!(client.text(), if number % 30 == 0 { NOAUTH } else { PONG });
        }
        assert!(
            direct
                .call("INFO errorstats")
                .contains("WRONGPASS:count=10\r")
        );
    });
}

#[test]
fn a_long_request_before_a_login_closes_only_its_sender() {
    over_shm(&[], |route| {
        let mut old = served(route.proxy);
        assert_eq!(route.direct().call("CONFIG SET requirepass pw"), OK);
        for request in [encode(&["x"; 11]), encode(&["x".repeat(16385)])] {
            let [proxied, direct] = [route.client(), route.server.client()].map(|mut client| {
                client.write(&request[..request.len().min(100)]);
                client.rest()
            });
            assert_eq!(proxied, direct);
        }
        assert_eq!(old.call("PING"), PONG);
    });
}

#[test]
fn a_password_is_set_rotated_and_its_user_deleted_under_load() {
    over_shm(&[], |route| {
        let mut direct = route.direct();
        direct.call("ACL SETUSER load on >l ~* +@all");
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..20_000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let mut client = route.client();
                    client.send("AUTH load l; ACL WHOAMI");
                    if let (Ok(_), Ok(user)) = (client.try_reply(), client.try_reply()) {
                        assert!(user == b"$4\r\nload\r\n" || user.starts_with(b"-"));
                    }
                }
            });
            let mut early = served(route.proxy);
            direct.call("CONFIG SET requirepass one; ACL SETUSER u on >old ~* +@all");
            assert_eq!(route.client().call("GET k"), NOAUTH);
            assert_eq!(early.call("PING"), PONG);

            let [mut old, mut new] = [(); 2].map(|()| route.client());
            assert_eq!(old.call("AUTH u old; PING"), [OK, PONG].concat());
            direct.call("ACL SETUSER u resetpass >new");
            assert!(new.call("AUTH u old").starts_with("-WRONGPASS"));
            assert_eq!(
                new.call("PING; AUTH u new; PING"),
                [NOAUTH, OK, PONG].concat()
            );
            assert_eq!(old.call("PING"), PONG);

            direct.call("CLIENT KILL TYPE normal");
            assert_eq!(early.rest() + &old.rest() + &new.rest(), "");
            let mut new = route.client();
            assert_eq!(new.call("AUTH u new; PING"), [OK, PONG].concat());
            direct.call("ACL DELUSER u");
            assert_eq!(new.rest(), "");
            is_over.store(true, Ordering::Relaxed);
        });
    });
}

#[test]
fn a_client_keeps_its_rights_when_its_password_is_withdrawn() {
    over_shm(&["--spare-timeout", "1ms"], |route| {
        let mut direct = route.direct();
        direct.call("ACL SETUSER u on >old ~* &* +@all; ACL SETUSER worker on >old ~* +@all");
        let [mut client, mut worker] = [(); 2].map(|()| route.client());
        assert_eq!(client.call("AUTH u old"), OK);
        assert_eq!(
            worker.call("AUTH worker old; BLPOP q 0.01"),
            "+OK\r\n*-1\r\n"
        );
        direct.call("ACL SETUSER u resetpass >new; ACL SETUSER worker resetpass >new");

        assert_eq!(
            client.call("SET k v; EVAL return(1) 0; MULTI; DEL k; EXEC"),
            "+OK\r\n:1\r\n+OK\r\n+QUEUED\r\n*1\r\n:1\r\n"
        );
        assert_eq!(
            client.call_with(&[b"SET", b"big", &vec![0; 3 << 20]]),
            OK.as_bytes()
        );
        assert!(client.call_with(&[b"GET", b"big"]).len() > 3 << 20);
        let replies = client.call(&format!(
            "MULTI; SET a {}; DEL a; EXEC",
            "x".repeat(3 << 20)
        ));
        assert!(replies.ends_with("*2\r\n+OK\r\n:1\r\n"), "{replies}");
        for command in ["BLPOP q 0", "SUBSCRIBE c", "CLIENT ID", "WATCH k"] {
            let replies = client.call(&format!("{command}; PING"));
            assert!(
                replies.contains("Log in again") && replies.ends_with(PONG),
                "{replies}"
            );
        }
        let value = rdmux_testkit::noise(3 << 20);
        assert_eq!(client.call_with(&[b"SET", b"big", &value]), OK.as_bytes());
        assert!(direct.call_with(&[b"GET", b"big"]) == rdmux_testkit::bulk(value));
        assert_eq!(
            client.call("AUTH u new; WATCH k; MULTI; EXEC"),
            OK.repeat(3) + "*0\r\n"
        );

        // The sweep that closes this spare must leave the worker's.
        assert_eq!(
            route.client().call("SELECT 5; BLPOP q 0.01"),
            "+OK\r\n*-1\r\n"
        );
        eventually("idle links go", || {
            !direct.call("CLIENT LIST").contains("db=5")
        });
        assert_eq!(worker.call("BLPOP q 0.01"), "*-1\r\n");
    });
}

#[test]
fn a_transaction_does_not_run_without_the_watch_that_a_rotation_has_cost_it() {
    over_shm(&[], |route| {
        let (mut direct, mut client) = (route.direct(), route.client());
        direct.call("ACL SETUSER u on >old ~* +@all");
        assert_eq!(client.call("AUTH u old"), OK);
        direct.call("ACL SETUSER u resetpass >new");
        client.send("WATCH k; MULTI; SET k v; EXEC");
        assert_eq!(client.rest().matches("Log in again").count(), 2);
        assert_eq!(direct.call("EXISTS k"), ":0\r\n");
    });
}

#[test]
fn a_waiting_client_gains_rights_when_the_password_is_lifted() {
    over_shm(&[], |route| {
        let mut direct = route.direct();
        direct.call("CONFIG SET requirepass pw");
        let mut client = route.client();
        assert_eq!(client.call("PING"), NOAUTH);
        direct.call_with(&[b"CONFIG", b"SET", b"requirepass", b""]);
        assert_eq!(client.call("PING"), PONG);
    });
}

#[test]
fn a_server_with_no_reset_is_probed_on_new_links() {
    let chain = Chain::before(Server::redis(&["--rename-command", "RESET", ""]), &[]);
    let mut early = served(&chain.proxy);
    assert!(early.call("RESET").starts_with("-ERR unknown command"));
    assert_eq!(early.call("CONFIG SET requirepass pw"), OK);
    for _ in 0..2 {
        assert_eq!(
            chain.proxy.client().call("PING; AUTH pw; PING"),
            [NOAUTH, OK, PONG].concat()
        );
    }
}

#[test]
fn a_first_hello_may_have_a_long_name() {
    let server = rdmux_testkit::Server::redis(&["--requirepass", "pw"]);
    let (proxy, name) = (proxy(&server.url(), &[]), "n".repeat(2000));
    let replies = (proxy.client()).call(&format!(
        "HELLO 3 AUTH default pw SETNAME {name}; CLIENT GETNAME"
    ));
    assert!(
        replies.starts_with('%') && replies.contains(&name),
        "{replies}"
    );
}
