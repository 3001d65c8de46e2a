//! The routes that are compared, and how each is set up. As in a trial, an *arm* is one of the things compared: a way
//! for the load to reach the server. A [`Route`] is an arm whose processes are running.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rdmux_harness::{
    Cluster, Process, Rdmux, Server, eventually, free_port, redis_program, valkey_program,
};
use rdmux_protocol::capacity::Memlock;

use crate::load::Load;

/// The server.
#[derive(Debug)]
pub struct Target {
    /// Its `host:port`, for TCP and for RDMA.
    pub place: String,
    /// Its limit on locked memory, which is declared to each route that uses RDMA.
    pub(super) memlock: Memlock,
    pub(super) is_valkey: bool,
    /// Its Unix socket, which it has only in the comparison on one host.
    pub(super) socket: Option<PathBuf>,
    /// If it is a node of a cluster, the places of the others.
    pub other_nodes: Vec<String>,
}

impl Target {
    /// One server, by TCP on loopback.
    pub fn of_server(server: &Server) -> Self {
        Self {
            place: format!("127.0.0.1:{}", server.port),
            memlock: Memlock::default(),
            is_valkey: false,
            socket: None,
            other_nodes: Vec::new(),
        }
    }

    /// A cluster, by its first node.
    pub fn of_cluster(cluster: &Cluster) -> Self {
        let others = cluster.nodes[1..].iter();
        Self {
            other_nodes: others.map(|node| Self::of_server(node).place).collect(),
            ..Self::of_server(&cluster.nodes[0])
        }
    }
}

/// A way for the load to reach the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`name` describes each")]
pub enum Arm {
    Direct,
    DirectUnix,
    Haproxy,
    Twemproxy,
    ProxyTcp,
    ProxyUnix,
    ProxyShm,
    ProxyRdma,
    /// Each arm whose name starts with `Run` is under `rdmux run`.
    RunTcp,
    RunUnix,
    RunShm,
    RunRdma,
    ValkeyRdma,
    RedisRs,
    ClientTcp,
    ClientShm,
    ClientRdma,
    DirectCluster,
    ProxyCluster,
    RunCluster,
}

/// An arm whose processes are running.
#[derive(Debug)]
pub struct Route {
    pub(super) arm: Arm,
    /// Where each benchmark connects.
    pub(super) urls: Vec<String>,
    pub(super) proxies: Vec<Process>,
    pub(super) gateway: Option<Process>,
    folder: tempfile::TempDir,
}

impl Route {
    /// The load is made as for `arm`, and goes to `url`.
    pub fn of(arm: Arm, url: String, proxies: Vec<Process>) -> Result<Self> {
        Ok(Self {
            arm,
            urls: vec![url],
            proxies,
            gateway: None,
            folder: tempfile::tempdir()?,
        })
    }
}

impl Arm {
    pub(super) const ON_HOST: &[Self] = &[
        Self::Direct,
        Self::DirectUnix,
        Self::Haproxy,
        Self::Twemproxy,
        Self::ProxyTcp,
        Self::ProxyShm,
        Self::ProxyUnix,
        Self::RunTcp,
        Self::RunUnix,
        Self::RunShm,
        Self::RedisRs,
        Self::ClientTcp,
        Self::ClientShm,
    ];
    pub(super) const ON_VERBS: &[Self] = &[
        Self::Direct,
        Self::ValkeyRdma,
        Self::ProxyTcp,
        Self::ProxyRdma,
        Self::RunRdma,
        Self::ClientRdma,
    ];
    pub(super) const ON_CLUSTER: &[Self] =
        &[Self::DirectCluster, Self::ProxyCluster, Self::RunCluster];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct, TCP",
            Self::DirectUnix => "direct, Unix",
            Self::Haproxy => "HAProxy, TCP",
            Self::Twemproxy => "twemproxy, TCP",
            Self::ProxyTcp => "rdmux to TCP",
            Self::ProxyUnix => "rdmux from Unix to TCP",
            Self::ProxyShm => "rdmux to shm and gateway",
            Self::ProxyRdma => "rdmux to RDMA",
            Self::RunTcp => "rdmux run to TCP",
            Self::RunUnix => "rdmux run to Unix",
            Self::RunShm => "rdmux run to shm and gateway",
            Self::RunRdma => "rdmux run to RDMA",
            Self::ValkeyRdma => "valkey-benchmark, RDMA",
            Self::RedisRs => "redis-rs, TCP",
            Self::ClientTcp => "rdmux-client, TCP",
            Self::ClientShm => "rdmux-client, shm and gateway",
            Self::ClientRdma => "rdmux-client, RDMA",
            Self::DirectCluster => "redis-benchmark --cluster, TCP",
            Self::ProxyCluster => "rdmux --cluster to TCP",
            Self::RunCluster => "rdmux run --cluster to TCP",
        }
    }

    pub(super) fn is_library(self) -> bool {
        matches!(
            self,
            Self::RedisRs | Self::ClientTcp | Self::ClientShm | Self::ClientRdma
        )
    }

    /// The arms that this one is compared with. Its ratio is to the fastest of them that ran.
    pub(super) fn peers(self) -> &'static [Self] {
        match self {
            Self::ClientTcp | Self::ClientShm => &[Self::RedisRs],
            Self::ProxyRdma | Self::RunRdma | Self::ClientRdma => &[Self::ValkeyRdma],
            Self::DirectUnix | Self::RunTcp | Self::RunUnix | Self::RunShm => &[Self::Direct],
            Self::ProxyTcp | Self::ProxyUnix | Self::ProxyShm => &[Self::Haproxy, Self::Twemproxy],
            Self::ProxyCluster | Self::RunCluster => &[Self::DirectCluster],
            _ => &[],
        }
    }

    pub(super) fn takes(self, load: Load) -> bool {
        match self {
            _ if self.is_library() => load.proxies == 1 && load.clients <= 1000,
            // HAProxy needs two descriptors for each client, and Valkey 2 MiB of locked memory.
            Self::Haproxy | Self::ValkeyRdma => load.clients <= 1000,
            _ => true,
        }
    }

    pub(super) fn start(self, target: &Target, load: Load) -> Result<Route> {
        let mut route = Route {
            arm: self,
            urls: Vec::new(),
            proxies: Vec::new(),
            gateway: None,
            folder: tempfile::tempdir()?,
        };
        let folder = route.folder.path().display().to_string();
        let unix = || {
            let socket = target
                .socket
                .as_ref()
                .context("the route needs a Unix socket")?;
            anyhow::Ok(format!("unix://{}", socket.display()))
        };
        let upstream = match self {
            Self::DirectUnix | Self::RunUnix => unix()?,
            Self::ClientRdma => {
                format!("rdma://{}?valkey_memlock={}", target.place, target.memlock)
            }
            Self::ProxyRdma | Self::RunRdma | Self::ValkeyRdma => {
                format!("rdma://{}", target.place)
            }
            Self::ProxyShm | Self::RunShm | Self::ClientShm => {
                let gateway = rdmux("gateway", &format!("shm://{folder}/ring"), &unix()?)?;
                route.gateway = Some(gateway.process);
                gateway.url
            }
            _ => format!("tcp://{}", target.place),
        };
        for number in 0..load.proxies {
            let proxy = match self {
                Self::Haproxy | Self::Twemproxy => {
                    Some(self.peer(target, &format!("{folder}/{number}.conf"))?)
                }
                Self::ProxyUnix => Some(rdmux(
                    "proxy",
                    &format!("unix://{folder}/{number}"),
                    &upstream,
                )?),
                Self::ProxyRdma | Self::RunRdma => Some(rdmux(
                    &format!("proxy --valkey-memlock {}", target.memlock),
                    ":0",
                    &upstream,
                )?),
                Self::ProxyTcp | Self::ProxyShm | Self::RunTcp | Self::RunUnix | Self::RunShm => {
                    Some(rdmux("proxy", ":0", &upstream)?)
                }
                Self::ProxyCluster | Self::RunCluster => {
                    Some(rdmux("proxy --cluster", ":0", &upstream)?)
                }
                _ => None,
            };
            route
                .urls
                .push(proxy.as_ref().map_or(&upstream, |proxy| &proxy.url).clone());
            route.proxies.extend(proxy.map(|proxy| proxy.process));
        }
        Ok(route)
    }

    /// Starts another proxy, with one thread, no logging and no health checks.
    fn peer(self, target: &Target, path: &str) -> Result<Rdmux> {
        let (listen, server) = (format!("127.0.0.1:{}", free_port()), &target.place);
        let mut command;
        let settings = if self == Self::Haproxy {
            command = Command::new("haproxy");
            command.args(["-f", path]);
            format!(
                "global\n nbthread 1\n maxconn 2000\n\
                 defaults\n mode tcp\n timeout connect 10s\n timeout client 1h\n timeout server 1h\n\
                 listen redis\n bind {listen}\n server redis {server}\n"
            )
        } else {
            command = Command::new("nutcracker");
            command.args([
                "-c",
                path,
                "-a",
                "127.0.0.1",
                "-s",
                &free_port().to_string(),
                "-v",
                "0",
            ]);
            format!(
                "redis:\n  listen: {listen}\n  redis: true\n  backlog: 4096\n  preconnect: true\n  servers:\n   - {server}:1\n"
            )
        };
        std::fs::write(path, settings)?;
        let process = Process::spawn(&mut command);
        eventually("the proxy listens", || {
            std::net::TcpStream::connect(&listen).is_ok()
        });
        let url = format!("tcp://{listen}");
        Ok(Rdmux { process, url })
    }

    /// The program that makes the load. Against Valkey every route has valkey-benchmark, if that is at hand.
    pub(super) fn benchmark(
        self,
        url: &str,
        target: &Target,
        load: Load,
        requests: usize,
    ) -> Result<Command> {
        if self.is_library() {
            let Load {
                size,
                clients,
                pipeline,
                ..
            } = load;
            let load = format!("{}:{size}:{clients}:{pipeline}", load.command);
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["library", url, &load, &requests.to_string()]);
            command.args((self == Self::RedisRs).then_some("--redis-rs"));
            return Ok(command);
        }
        let has_valkeys = target.is_valkey && std::env::var_os("VALKEY_DIR").is_some();
        let mut command = match has_valkeys || self == Self::ValkeyRdma {
            true => valkey_program("benchmark"),
            false => redis_program("benchmark"),
        };
        if self.name().starts_with("rdmux run") {
            let benchmark = std::mem::replace(&mut command, Command::new(own_build()?));
            command.args(["run", "--"]).arg(benchmark.get_program());
        }
        let (scheme, place) = url.split_once("://").context("a URL has a scheme")?;
        match place.rsplit_once(':').filter(|_| scheme != "unix") {
            Some((host, port)) => command.args(["-h", host.trim_matches(['[', ']']), "-p", port]),
            None => command.args(["-s", place]),
        };
        if scheme == "rediss" {
            command.args(["--tls", "--insecure"]);
        }
        command.args((scheme == "rdma").then_some("--rdma"));
        command.args((self == Self::DirectCluster).then_some("--cluster"));
        if Self::ON_CLUSTER.contains(&self) {
            command.args(["-r", "100000"]);
        }
        command.args(load.to_arguments(requests));
        Ok(command)
    }
}

/// The rdmux that was built beside this program.
pub fn own_build() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("rdmux"))
}

/// Starts that rdmux, with its default settings.
pub fn rdmux(role: &str, listen: &str, upstream: &str) -> Result<Rdmux> {
    Ok(start_build(&own_build()?, role, listen, upstream))
}

/// Starts any build of rdmux, and waits until it has reached its upstream. Flags may follow the role.
pub fn start_build(program: &Path, role: &str, listen: &str, upstream: &str) -> Rdmux {
    let mut command = Command::new(program);
    let mut rdmux = Rdmux::start(command.args(role.split(' ')).args([
        "--listen",
        listen,
        "--upstream",
        upstream,
    ]));
    rdmux.process.await_output("connected to");
    rdmux
}
