//! The flags for following Cluster and Sentinel.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use rdmux_engine::ReadFrom;
use rdmux_protocol::session::Login;
use rdmux_transport::{Address, HostPort};

use super::serve::own_login;
use super::urls;
use crate::mapping::{Mapping, Rule};
use crate::settings::{Discovery, Service, Settings};

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster and Sentinel")]
pub(super) struct Discover {
    /// Treat each --upstream as a node of a Redis Cluster, and show clients one server
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    cluster: bool,

    /// With --cluster, split an MSET or a MULTI with no WATCH whose keys are in several slots. It is then not atomic,
    /// which suits caches
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub(super) split_writes: bool,

    /// Treat each --upstream as a sentinel, and follow the primary of this name
    #[arg(long, value_name = "NAME")]
    sentinel: Option<String>,

    /// The sentinels' login, in the form of --control-login
    #[arg(long, value_name = "FILE")]
    sentinel_login: Option<PathBuf>,

    /// Where to reach nodes that announce an address, such as 10.0.0.0/24=rdma://192.0.2.0/24; may be
    /// repeated [default: the same host and port, with the first upstream's scheme]
    #[arg(long, value_name = "FROM=TO")]
    map: Vec<Rule>,

    /// Where read-only commands outside a transaction go. What a replica answers may be stale
    #[arg(
        long,
        value_name = "WHERE",
        default_value = "primary",
        ignore_case = true
    )]
    read_from: ReadFromFlag,

    /// The address that the proxy gives as its own to clients that ask for a cluster's nodes or a sentinel's primary
    /// [default: the one that they connected to]
    #[arg(long, value_name = "HOST:PORT", value_parser = urls::ADDRESS)]
    announce: Option<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum ReadFromFlag {
    /// The primary
    Primary,
    /// A replica that is in step with its primary, or else the primary
    PreferReplica,
    /// A replica that is in step with its primary. With none, the command fails
    Replica,
}

impl Discover {
    pub(super) fn read_from(&self) -> ReadFrom {
        match self.read_from {
            ReadFromFlag::Primary => ReadFrom::Primary,
            ReadFromFlag::PreferReplica => ReadFrom::PreferReplica,
            ReadFromFlag::Replica => ReadFrom::Replica,
        }
    }

    /// If the upstreams are sentinels, a login in their URLs is the sentinels' login, and is taken out of `url_login`.
    pub(super) fn into_settings(
        self,
        seed: Option<&Address>,
        url_login: &mut Option<Login>,
        earlier: Option<&Settings>,
    ) -> Result<(Option<Discovery>, Mapping, Option<HostPort>)> {
        let discovery = match (self.cluster, self.sentinel) {
            (true, Some(_)) => bail!("give --cluster or --sentinel, and not both"),
            (false, _) if self.split_writes => bail!("--split-writes needs --cluster"),
            (_, None) if self.sentinel_login.is_some() => {
                bail!("--sentinel-login needs --sentinel")
            }
            (false, None) if self.announce.is_some() => {
                bail!("--announce needs --cluster or --sentinel")
            }
            (false, None) if self.read_from != ReadFromFlag::Primary => {
                bail!("--read-from needs --cluster or --sentinel")
            }
            (false, None) if !self.map.is_empty() => bail!("--map needs --cluster or --sentinel"),
            (false, None) => None,
            (true, None) => Some(Discovery::Cluster),
            (false, Some(name)) => {
                let earlier = earlier.and_then(|it| it.service()?.login.as_ref());
                let login = own_login(
                    "--sentinel-login",
                    self.sentinel_login.as_deref(),
                    url_login.take(),
                    earlier,
                )?;
                Some(Discovery::Sentinel(Service { name, login }))
            }
        };
        let announce = match self.announce {
            Some(Address::Tcp(place)) => Some(place),
            Some(_) => bail!("--announce takes a TCP address, such as 192.0.2.2:6379"),
            None => None,
        };
        let mapping = Mapping {
            scheme: match seed {
                Some(seed) if seed.host_port().is_some() => seed.transport(),
                Some(seed) if seed.is_encrypted() => "tcp+tls",
                _ => "tcp",
            },
            rules: self.map,
        };
        Ok((discovery, mapping, announce))
    }
}
