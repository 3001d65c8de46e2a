//! A client gains no right by coming through rdmux.
//!
//! A client is remote here if it connects to the address of the lab's RDMA interface, which is not loopback.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread;

use rdmux_testkit::{Client, Cluster, Rdmux, Server, encode, rdma_host};
use rustix::process::Uid;
use rustix::thread::set_thread_uid;

use crate::rig::*;

/// A proxy that listens on the lab's address and on loopback. Returns the loopback address too.
fn exposed(upstream: &str, flags: &[&str]) -> (Rdmux, String) {
    let local = format!("tcp://127.0.0.1:{}", rdmux_testkit::free_port());
    let flags = [&["--listen", &local], flags].concat();
    let listen = format!("tcp://{}:0", rdma_host());
    (
        Rdmux::start(&mut command("proxy", &listen, upstream, &flags)),
        local,
    )
}

fn logged_in(url: &str) -> Client {
    let mut client = Client::connect(url);
    assert_eq!(client.call("AUTH secret"), OK);
    client
}

fn guarded(who: &str) -> Server {
    let settings = ["debug-command", "module-command", "protected-configs"];
    let flags =
        settings.map(|it| format!("--enable-{it} {who} ")).concat() + "--requirepass secret";
    Server::redis(&flags.split(' ').collect::<Vec<_>>())
}

#[test]
#[ignore = "needs the address of an RDMA device"]
fn what_the_server_keeps_for_local_clients_is_refused_to_remote_ones() {
    let (server, padding) = (guarded("local"), "x".repeat(2 << 20));
    for mode in ["shared", "dedicated"] {
        let (proxy, local) = exposed(&server.url(), &["--mode", mode]);
        let requests = [
            encode(&["DEBUG", "SET-ACTIVE-EXPIRE", "1"]),
            encode(&["DEBUG", "LOG", &padding]),
            encode(&[&format!("debug\0{padding}"), "LOG", "x"]),
            encode(&["MODULE", "LOAD", "/no/such.so"]),
            encode(&["CONFIG", "SET", "dir", "/"]),
            encode(&["CONFIG", "SET", "masterauth", &padding, "DBfilename", "x"]),
            b"\"\\x44ebug\" log x\r\n".into(),
        ];
        for request in &requests {
            let mut client = logged_in(&proxy.url);
            let reply = client.try_call(request).unwrap().escape_ascii().to_string();
            assert!(reply.contains("for a remote client"), "{mode}: {reply}");
            assert_eq!(
                client.call("CONFIG SET maxmemory 0; PING"),
                [OK, PONG].concat()
            );
        }
        let reply = logged_in(&proxy.url).call("MULTI; DEBUG LOG x; EXEC");
        assert!(reply.contains("EXECABORT"), "{reply}");
        // Redis does not look at the two bytes that end an argument.
        let mut client = logged_in(&proxy.url);
        client.write(b"*3\r\n$5\r\nDEBUGxx$3\r\nLOGxx$1\r\nxxx");
        assert!(client.rest().starts_with("-ERR Protocol error"));

        let stats = logged_in(&server.url()).call("INFO commandstats");
        assert!(
            !stats.contains("debug") && !stats.contains("module"),
            "{stats}"
        );
        assert_eq!(
            logged_in(&local).call("DEBUG LOG x; CONFIG RESETSTAT"),
            OK.repeat(2)
        );
    }
    let server = guarded("yes");
    for mode in ["shared", "dedicated"] {
        let (proxy, _) = exposed(&server.url(), &["--mode", mode]);
        let replies = logged_in(&proxy.url).call("DEBUG LOG x; CONFIG SET dbfilename x");
        assert_eq!(replies, OK.repeat(2));
    }
    let cluster = Cluster::redis(0, &["--enable-protected-configs", "local"]);
    let (proxy, _) = exposed(
        &cluster.nodes[0].url(),
        &["--cluster", "--allow", &rdma_host()],
    );
    assert!(
        proxy
            .client()
            .call("CONFIG SET dbfilename x")
            .starts_with("-ERR rdmux")
    );
}

#[test]
#[ignore = "needs the address of an RDMA device"]
fn a_remote_client_gets_nothing_when_the_server_restarts_with_no_password() {
    for mode in ["shared", "dedicated"] {
        let mut server = Server::redis(&[]);
        assert_eq!(server.client().call("CONFIG SET requirepass secret"), OK);
        let (proxy, _) = exposed(&server.url(), &["--mode", mode]);
        let (mut stranger, member) = (proxy.client(), logged_in(&proxy.url));
        assert!(stranger.call("GET k").starts_with("-NOAUTH"));
        server.restart();
        server.client().call("SET k treasure");
        for mut client in [stranger, member] {
            let _ = std::io::Write::write(&mut client.socket(), b"GET k\r\n");
            let rest = client.rest();
            assert!(rest.is_empty() || rest.starts_with("-DENIED"), "{rest}");
        }
    }
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn an_rdma_peer_is_not_admitted_for_claiming_an_address_of_this_host() {
    let (server, listen) = (Server::redis(&[]), format!("rdma://{}:0", rdma_host()));
    let gateway = Rdmux::start(&mut command("gateway", &listen, &server.url(), &[]));
    let proxy = proxy(&gateway.url, &[]);
    assert!(proxy.client().call("SET k v").starts_with("-DENIED"));
}

#[test]
#[ignore = "needs root, which it has in the guest"]
fn a_user_who_could_not_open_the_servers_socket_is_not_let_in_by_loopback() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("redis.sock");
    let server = Server::redis(&[
        "--unixsocket",
        path.to_str().unwrap(),
        "--unixsocketperm",
        "700",
    ]);
    let upstream = format!("unix://{}", path.display());
    let reply_to_nobody = |flags: &[&str]| {
        let proxy = proxy(&upstream, flags);
        assert!(is_serving(&proxy));
        let connect = || {
            set_thread_uid(Uid::from_raw(65534)).unwrap();
            proxy.client()
        };
        let mut client = thread::scope(|it| it.spawn(connect).join().unwrap());
        client.call("SET k v")
    };
    // Anybody can use the server's TCP port, for as long as it has one.
    assert_eq!(reply_to_nobody(&[]), OK);
    assert_eq!(server.client().call("CONFIG SET port 0"), OK);
    assert!(reply_to_nobody(&[]).starts_with("-DENIED"));
    assert!(reply_to_nobody(DEDICATED).starts_with("-DENIED"));
    assert_eq!(reply_to_nobody(&["--allow", "127.0.0.1"]), OK);
    fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o700)).unwrap();
    assert!(reply_to_nobody(&[]).starts_with("-DENIED"));
    fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(reply_to_nobody(&[]), OK);
}
