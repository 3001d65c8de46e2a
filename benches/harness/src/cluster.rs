//! A Redis Cluster.

use crate::{Client, Server, eventually, free_port, rdma_host};

/// Three primaries with a third of the slots each, and then any replicas, one for each in turn.
#[derive(Debug)]
pub struct Cluster {
    /// The nodes.
    pub nodes: Vec<Server>,
}

impl Cluster {
    /// Starts one of the system's Redis.
    pub fn redis(replicas: usize, arguments: &[&str]) -> Self {
        Self::start(Server::redis, "127.0.0.1", replicas, arguments)
    }

    /// Starts one of any server, on loopback and with no replicas.
    pub fn of(server: impl Fn(&[&str]) -> Server) -> Self {
        Self::with_replicas(server, 0)
    }

    /// Starts one of any server, on loopback.
    pub fn with_replicas(server: impl Fn(&[&str]) -> Server, replicas: usize) -> Self {
        Self::start(server, "127.0.0.1", replicas, &[])
    }

    /// Starts one of Valkey, whose nodes announce the address that their RDMA ports are on.
    pub fn valkey() -> Self {
        let host = rdma_host();
        Self::start(Server::valkey, &host, 0, &["--cluster-announce-ip", &host])
    }

    fn start(
        server: impl Fn(&[&str]) -> Server,
        host: &str,
        replicas: usize,
        arguments: &[&str],
    ) -> Self {
        let buses: Vec<_> = (0..3 + replicas).map(|_| free_port().to_string()).collect();
        let start = |bus: &String| {
            let own = [
                "--cluster-enabled",
                "yes",
                "--cluster-port",
                bus,
                "--repl-diskless-sync-delay",
                "0",
            ];
            server(&[&own, arguments].concat())
        };
        let cluster = Self {
            nodes: buses.iter().map(start).collect(),
        };
        for (at, node) in cluster.nodes.iter().enumerate() {
            let mut client = node.client();
            client.call(&format!("CLUSTER SET-CONFIG-EPOCH {}", at + 1));
            if at < 3 {
                let (first, end) = (16384 * at / 3, 16384 * (at + 1) / 3);
                client.call(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
            }
            for (other, bus) in cluster.nodes.iter().zip(&buses).take(at) {
                client.call(&format!("CLUSTER MEET {host} {} {bus}", other.port));
            }
        }
        for (at, node) in cluster.nodes.iter().enumerate().skip(3) {
            let order = format!("CLUSTER REPLICATE {}", cluster.id(at % 3));
            eventually("it knows its primary", || {
                node.client().call(&order) == "+OK\r\n"
            });
        }
        for (at, node) in cluster.nodes.iter().enumerate() {
            let mut client = node.client();
            eventually("the cluster has formed", || {
                // A node may hear of a replica before it learns whose it is, and shows `-` for the primary
                // meanwhile. It would give that replica no vote, and a proxy would send it no reads.
                let nodes = client.call("CLUSTER NODES");
                client.call("CLUSTER INFO").contains("cluster_state:ok")
                    && nodes.matches("slave").count() == replicas
                    && !nodes.contains("slave -")
                    && (at < 3 || client.call("ROLE").contains("\nconnected"))
            });
        }
        cluster
    }

    /// Has a replica take its primary's place, as `CLUSTER FAILOVER` does.
    pub fn promote(&self, replica: usize) {
        let mut primary = self.nodes[replica % 3].client();
        let mut client = self.nodes[replica].client();
        // The others refuse their votes to a replica that has missed a change of its primary's slots.
        let epoch = |client: &mut Client| {
            let info = client.call("CLUSTER INFO");
            let line = info.lines().find(|it| it.starts_with("cluster_my_epoch"));
            line.map(String::from)
        };
        eventually("it knows its primary's epoch", || {
            epoch(&mut client) == epoch(&mut primary)
        });
        assert_eq!(client.call("CLUSTER FAILOVER"), "+OK\r\n");
        eventually("it is promoted", || {
            client.call("ROLE").starts_with("*3\r\n$6\r\nmaster")
        });
    }

    /// A node's id.
    pub fn id(&self, node: usize) -> String {
        let reply = self.nodes[node].client().call("CLUSTER MYID");
        reply.lines().nth(1).unwrap().into()
    }
}
