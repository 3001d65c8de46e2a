//! The flags that say how much of Valkey's RDMA port may be used, and where other links go.

use clap::Args;
use rdmux_transport::{Address, Memlock};

use super::{urls, values};
use crate::settings::{Settings, ValkeySettings};
use crate::upstream::Upstream;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Overflow {
    /// To the same server's TCP port, if it has one
    Tcp,
    /// Nowhere else: they wait for room, and then fail
    Rdma,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Valkey's RDMA port")]
pub(super) struct Valkey {
    /// Valkey's limit on locked memory, or `unlimited`. It decides how many RDMA links Valkey gets from all
    /// hosts together. Valkey crashes if this is more than it really has; `rdmux doctor` on its host tells
    #[arg(long, value_name = "SIZE", default_value = "8MiB")]
    pub(super) valkey_memlock: Memlock,

    /// Another address of the same server, usually TCP. It takes the side links, the checking of logins, and the
    /// links that Valkey's RDMA port has no room for [default: that Valkey's TCP port, where it is needed]
    #[arg(long, value_name = "URL", value_parser = urls::ADDRESS)]
    pub(super) side_upstream: Option<Address>,

    /// Where the links go that Valkey's RDMA port has no room for
    #[arg(
        long,
        value_name = "TRANSPORT",
        default_value = "tcp",
        ignore_case = true
    )]
    rdma_overflow: Overflow,

    /// Open no further shared link to a Valkey's RDMA port once there are this many links for each thread, so
    /// that room is left for other hosts
    #[arg(long, value_name = "N", value_parser = values::count)]
    max_rdma_links: Option<usize>,
}

impl Valkey {
    pub(super) fn into_settings(self, earlier: Option<&Settings>) -> ValkeySettings {
        let known = earlier.and_then(|it| it.valkey.side.as_ref());
        ValkeySettings {
            side: self.side_upstream.map(|it| Upstream::reuse(it, known)),
            may_overflow: self.rdma_overflow == Overflow::Tcp,
            max_rdma_links: self.max_rdma_links,
        }
    }
}
