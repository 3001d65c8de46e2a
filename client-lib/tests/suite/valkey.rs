//! Keeping Valkey alive: it has room for two RDMA links, and leaks at each close.

use std::io::{Read, Write};

use rdmux_client::{Connection, Pipeline, Stream};
use rdmux_testkit::Server;

use crate::route::text;

#[test]
#[ignore = "needs an RDMA device"]
fn connections_past_the_budget_go_by_tcp() {
    let valkey = Server::valkey(&[]);
    let open = |_| Connection::open(valkey.rdma_url()).unwrap();
    let mut connections: Vec<_> = (0..8).map(open).collect();
    for connection in &mut connections {
        assert_eq!(text(connection.call(["PING"]).unwrap()), "PONG");
    }
    let by_rdma = connections
        .iter()
        .filter(|it| it.overflow_address().is_none());
    assert_eq!(by_rdma.count(), 2);
}

#[test]
#[ignore = "needs an RDMA device"]
fn connections_that_come_and_go_do_not_use_the_budget_up() {
    let valkey = Server::valkey(&[]);
    for _ in 0..100 {
        let mut connection = Connection::open(valkey.rdma_url()).unwrap();
        assert_eq!(text(connection.call(["PING"]).unwrap()), "PONG");
    }
    assert_eq!(
        rdmux_transport::valkey_budgets()
            .iter()
            .find(|it| it.address.port() == valkey.port)
            .unwrap()
            .leaked,
        0
    );
}

/// Without a scout, the TCP port has only its own word for being Valkey's.
#[test]
#[ignore = "needs an RDMA device"]
fn a_login_on_a_raw_stream_waits_until_the_tcp_port_is_proven() {
    let valkey = Server::valkey(&["--rdma-rx-size", "4194304"]);
    let mut direct = valkey.client();
    direct.call("ACL SETUSER app on >pw ~* +@all");
    let mut stream = Stream::connect(valkey.rdma_url()).unwrap();
    assert!(stream.overflow_address().is_some());
    assert!(!direct.call("INFO commandstats").contains("cmdstat_reset"));
    stream.write_all(b"AUTH app pw\r\nACL WHOAMI\r\n").unwrap();
    let mut replies = [0; 14];
    stream.read_exact(&mut replies).unwrap();
    assert_eq!(&replies, b"+OK\r\n$3\r\napp\r\n");
    assert!(direct.call("INFO commandstats").contains("cmdstat_reset"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_valkey_with_many_io_threads_takes_a_long_pipeline() {
    let valkey = Server::valkey(&["--io-threads", "8"]);
    let mut connection = Connection::open(valkey.rdma_url()).unwrap();
    let (value, mut pipeline) = ("v".repeat(200), Pipeline::new());
    connection.call(["SET", "k", &value]).unwrap();
    for _ in 0..3200 {
        pipeline.push(["GET", "k"]);
    }
    let replies = connection.pipeline(&pipeline).unwrap();
    assert!(replies.into_iter().map(text).eq(vec![value; 3200]));
    assert!(connection.overflow_address().is_some());
}
