//! Keeping Valkey alive: its RDMA port crashes it at its limit on locked memory, and leaks at each close.

mod budget;
mod fleets;
mod reuse;
mod routes;
mod stalls;
mod threads;

use rdmux_testkit::{Client, Rdmux, Server, bulk, eventually, noise};

use crate::operations::metric;
use crate::rig::*;

pub(crate) const UNLIMITED: &[&str] = &["--valkey-memlock", "unlimited"];

/// A Valkey whose TCP port cannot be reached at its RDMA address.
fn valkey_without_tcp(arguments: &[&str]) -> Server {
    Server::valkey(&[&["--bind", "127.0.0.1"], arguments].concat())
}

/// Valkey logs a link that it could not set up at once, and crashes some seconds later.
#[track_caller]
fn assert_unharmed(valkey: &Server) {
    let reply = valkey.client().call("PING");
    assert!(reply == PONG || reply.starts_with("-NOAUTH"), "{reply}");
    let log = valkey.process.output();
    assert!(!log.contains("failed") && !log.contains("FATAL"), "{log}");
}

fn links(proxy: &Rdmux, transport: &str, usage: &str) -> f64 {
    metric(
        proxy,
        &format!("links{{transport=\"{transport}\",use=\"{usage}\"}}"),
    )
}

/// One of the metrics of a Valkey's budget.
fn budget(proxy: &Rdmux, valkey: &Server, name: &str) -> f64 {
    metric(
        proxy,
        &format!("valkey_{name}{{upstream=\"{}\"}}", valkey.rdma_url()),
    )
}

fn logged_in(proxy: &Rdmux, login: Option<&str>) -> Client {
    let mut client = proxy.client();
    if let Some(login) = login {
        assert_eq!(client.call(&format!("AUTH {login}")), OK);
    }
    client
}

/// Small, scripted, large, blocking and pub/sub traffic, under names that end with `own`.
fn use_everything(proxy: &Rdmux, login: Option<&str>, own: usize) {
    let [mut client, mut worker, mut subscriber] = [(); 3].map(|()| logged_in(proxy, login));
    worker.send(&format!("BLPOP queue{own} 0"));
    assert!(
        subscriber
            .call(&format!("SUBSCRIBE news{own}"))
            .starts_with("*3")
    );
    assert_eq!(
        client.call(&format!("SET small{own} v; EVAL return(1) 0")),
        "+OK\r\n:1\r\n"
    );
    for size in [100_000, 1 << 20] {
        let (key, value) = (format!("large{own}"), noise(size));
        assert_eq!(
            client.call_with(&[b"SET", key.as_bytes(), &value]),
            OK.as_bytes()
        );
        assert!(client.call_with(&[b"GET", key.as_bytes()]) == bulk(&value));
    }
    client.call(&format!("RPUSH queue{own} job; PUBLISH news{own} hello"));
    assert!(worker.text().contains("job") && subscriber.text().contains("hello"));
}

/// Blocks this many clients, and then gives each a job.
fn block_a_crowd(proxy: &Rdmux, login: Option<&str>, direct: &mut Client, count: usize) {
    let mut crowd: Vec<_> = (0..count).map(|_| logged_in(proxy, login)).collect();
    crowd.iter_mut().for_each(|client| client.send("BLPOP q 0"));
    eventually("all block", || {
        direct.info("blocked_clients") == count as u64
    });
    let push = format!("RPUSH q{}", " job".repeat(count));
    assert_eq!(logged_in(proxy, login).call(&push), format!(":{count}\r\n"));
    crowd
        .iter_mut()
        .for_each(|client| assert!(client.text().contains("job")));
}
