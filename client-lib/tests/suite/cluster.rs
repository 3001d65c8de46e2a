//! redis-rs's cluster clients over our connections.

use rdmux_client::cluster::{self, Dial, HostPort, Rdma};
use rdmux_client::{Address, Config};
use rdmux_testkit::{Cluster, noise, rdma_host};
use redis::cluster::ClusterClient;
use redis::{AsyncCommands, Commands};

use crate::route::block_on;

enum Tcp {}

impl Dial for Tcp {
    fn config(node: HostPort) -> Config {
        Config::new(Address::Tcp(node))
    }
}

fn check<D: Dial>(cluster: &Cluster, host: &str) {
    for node in &cluster.nodes {
        node.client().call("ACL SETUSER app on >pw ~* +@all");
    }
    let client =
        ClusterClient::new([format!("redis://app:pw@{host}:{}", cluster.nodes[0].port)]).unwrap();
    let (mut connection, value) = (cluster::connect::<D>(&client).unwrap(), noise(3 << 20));
    for (key, value) in [("a", &value[..]), ("b", b"2"), ("c", b"3")] {
        assert_eq!(connection.set(key, value), Ok(()));
    }
    cluster
        .nodes
        .iter()
        .for_each(|node| assert_eq!(node.client().call("DBSIZE"), ":1\r\n"));

    // The slot of "moved" is the first node's, and is empty.
    let slot = cluster.nodes[0].client().call("CLUSTER KEYSLOT moved");
    for node in cluster.nodes.iter().rev() {
        node.client().call(&format!(
            "CLUSTER SETSLOT {} NODE {}",
            slot[1..].trim(),
            cluster.id(2)
        ));
    }
    assert_eq!(connection.incr("moved", 1), Ok(1));
    assert_eq!(cluster.nodes[2].client().call("DBSIZE"), ":2\r\n");
    assert_eq!(
        redis::cmd("ACL")
            .arg("WHOAMI")
            .query::<redis::Value>(&mut connection)
            .map(|it| format!("{it:?}").contains("app")),
        Ok(true)
    );
    drop(connection);
    block_on(async {
        let mut connection = cluster::connect_async::<D>(&client).await.unwrap();
        assert!(connection.get::<_, Vec<u8>>("a").await.unwrap() == value);
        assert_eq!(connection.mget(&["b", "c", "moved"]).await, Ok([2, 3, 1]));
    });
}

#[test]
fn keys_reach_their_nodes_and_follow_a_slot_by_tcp() {
    check::<Tcp>(&Cluster::redis(0, &[]), "127.0.0.1");
}

#[test]
#[ignore = "needs an RDMA device"]
fn keys_reach_their_nodes_and_follow_a_slot_by_rdma() {
    check::<Rdma>(&Cluster::valkey(), &rdma_host());
}
