//! Which TCP port stands in for the RDMA port, and what clients get if none does.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use rdmux_testkit::{Server, eventually, free_port, rdma_host};

use super::*;
use crate::operations::METRICS;

const APP: &str = "ACL SETUSER app on >pw ~* &* +@all -@dangerous";

#[test]
#[ignore = "needs an RDMA device"]
fn the_tcp_port_is_found_whatever_its_number() {
    let port = free_port().to_string();
    let valkey = Server::valkey(&["--rdma-port", &port]);
    let proxy = proxy(&format!("rdma://{}:{port}", rdma_host()), &[]);
    block_a_crowd(&proxy, None, &mut valkey.client(), 7);
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_user_who_may_not_count_is_served_by_the_default_user_s_count_or_by_a_given_address() {
    let valkey = Server::valkey(&[]);
    let mut direct = valkey.client();
    assert_eq!(direct.call(APP), OK);
    block_a_crowd(
        &proxy(&valkey.rdma_url(), &[]),
        Some("app pw"),
        &mut direct,
        7,
    );

    assert_eq!(direct.call("CONFIG SET requirepass secret"), OK);
    let mut proxy = proxy(&valkey.rdma_url(), &["--side-upstream", &valkey.url()]);
    block_a_crowd(&proxy, Some("app pw"), &mut direct, 7);
    proxy.process.await_output("+client|list");
    assert_unharmed(&valkey);
}

/// One client blocks, the others get an error that names the cure, and ordinary clients go on.
fn check_shortage(valkey: &Server, flags: &[&str], login: Option<&str>) {
    let proxy = proxy(&valkey.rdma_url(), &[flags, &METRICS].concat());
    let mut first = logged_in(&proxy, login);
    let mut others: Vec<_> = (0..6).map(|_| logged_in(&proxy, login)).collect();
    first.send("BLPOP q 0");
    eventually("it blocks", || {
        links(&proxy, "rdma", "leased") == 1.0 && metric(&proxy, "requests_total") > 0.0
    });
    others
        .iter_mut()
        .for_each(|client| client.send("BLPOP q 0"));
    for client in &mut others {
        let reply = client.text();
        assert!(
            reply.starts_with("-ERR rdmux") && reply.contains("--valkey-memlock"),
            "{reply}"
        );
    }
    assert!(budget(&proxy, valkey, "refusals_total") > 0.0);
    assert_eq!(
        logged_in(&proxy, login).call("SELECT 1; EVAL return(1) 0; SELECT 0; RPUSH q job"),
        "+OK\r\n:1\r\n+OK\r\n:1\r\n"
    );
    assert!(first.text().contains("job"));
    assert_eq!(
        others[0].call("WATCH k; MULTI; SET k v; EXEC"),
        "+OK\r\n+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n"
    );
    assert_unharmed(valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn with_no_other_route_an_error_names_the_cure() {
    check_shortage(&valkey_without_tcp(&[]), &[], None);
    check_shortage(&Server::valkey(&[]), &["--rdma-overflow", "rdma"], None);
    let valkey = Server::valkey(&[]);
    assert_eq!(
        valkey
            .client()
            .call(&format!("{APP}; CONFIG SET requirepass secret")),
        OK.repeat(2)
    );
    check_shortage(&valkey, &[], Some("app pw"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn without_tcp_each_login_in_turn_gets_the_same_links_and_its_own_rights() {
    let valkey = valkey_without_tcp(&[]);
    let (mut proxy, mut direct) = (proxy(&valkey.rdma_url(), &[]), valkey.client());
    proxy.process.await_output("connected to");
    assert_eq!(direct.call("CONFIG SET requirepass secret"), OK);
    let before = direct.info("total_connections_received");
    for user in 0..30 {
        direct.call(&format!("ACL SETUSER u{user} on >p ~* +@all"));
        let mut client = proxy.client();
        let replies = client.call(&format!("AUTH u{user} p; ACL WHOAMI"));
        assert!(replies.ends_with(&format!("\nu{user}\r\n")), "{replies}");
        assert_eq!(client.call("EVAL return(1) 0; QUIT"), ":1\r\n+OK\r\n");
        assert_eq!(client.rest(), "");
    }
    assert!(direct.info("total_connections_received") <= before + 5);
}

/// Listens where Valkey's TCP port would be, answers each read with `answer`, and keeps what it is sent.
fn eavesdrop(valkey: &Server, answer: &'static [u8]) -> Arc<Mutex<Vec<u8>>> {
    let listener = TcpListener::bind((rdma_host(), valkey.port)).unwrap();
    let heard = Arc::<Mutex<Vec<u8>>>::default();
    let record = Arc::clone(&heard);
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = stream.read(&mut buffer) {
                record.lock().unwrap().extend(&buffer[..count]);
                let _ = stream.write_all(answer);
            }
        }
    });
    heard
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stranger_at_the_tcp_port_gets_no_password_and_no_command() {
    for answer in [
        &b""[..],
        b"+OK\r\n",
        b"-NOAUTH Authentication required.\r\n",
        b"HTTP/1.1 400\r\n",
    ] {
        let valkey = valkey_without_tcp(&["--requirepass", "swordfish"]);
        let heard = eavesdrop(&valkey, answer);
        let proxy = proxy(&valkey.rdma_url().replace("://", "://:swordfish@"), &[]);
        assert_eq!(
            proxy.client().call("AUTH swordfish; BLPOP queue 0.01"),
            "+OK\r\n*-1\r\n"
        );
        let heard = String::from_utf8(heard.lock().unwrap().clone()).unwrap();
        assert!(
            heard.contains("PING") && !heard.contains("swordfish") && !heard.contains("queue"),
            "{heard}"
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn another_server_at_the_tcp_port_gets_no_command() {
    let valkey = valkey_without_tcp(&[]);
    let port = valkey.port.to_string();
    let _stranger = Server::redis(&[
        "--bind",
        &rdma_host(),
        "--port",
        &port,
        "--protected-mode",
        "no",
    ]);
    let mut proxy = proxy(&valkey.rdma_url(), &[]);
    assert_eq!(
        proxy.client().call("WATCH k; MULTI; SET k v; EXEC"),
        "+OK\r\n+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n"
    );
    proxy.process.await_output("does not lead to that server");
    assert_eq!(valkey.client().call("EXISTS k"), ":1\r\n");
}

#[test]
#[ignore = "needs an RDMA device"]
fn another_server_s_password_at_the_tcp_port_admits_no_remote_client() {
    for request in ["SET k v", "AUTH default any; SET k v"] {
        let (valkey, host) = (valkey_without_tcp(&[]), rdma_host());
        let port = valkey.port.to_string();
        let _stranger =
            Server::redis(&["--bind", &host, "--port", &port, "--requirepass", "other"]);
        let proxy = Rdmux::start(&mut command(
            "proxy",
            &format!("tcp://{host}:0"),
            &valkey.rdma_url(),
            &[],
        ));
        let mut client = proxy.client();
        client.send(request);
        assert!(client.rest().starts_with("-DENIED"), "{request}");
        assert_eq!(valkey.client().call("EXISTS k"), ":0\r\n");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn tls_to_valkey_s_rdma_port_is_named_and_opens_no_crowd_of_links() {
    let valkey = Server::valkey(&[]);
    let mut proxy = proxy(&valkey.rdma_url().replace("rdma:", "rdma+tls:"), DEDICATED);
    let mut clients: Vec<_> = (0..7).map(|_| proxy.client()).collect();
    clients
        .iter_mut()
        .for_each(|client| assert_eq!(client.rest(), ""));
    proxy.process.await_output("has no TLS");
    assert_unharmed(&valkey);
}
