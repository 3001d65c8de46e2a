//! The flags of `--mode shared`.

use std::time::Duration;

use clap::Args;
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_transport::RingSize;

use super::values;
use crate::settings::{Settings, SharingSettings};

#[derive(Debug, Args)]
#[command(next_help_heading = "Sharing")]
pub(super) struct Share {
    /// The size of the rings of side links
    #[arg(long, value_name = "SIZE", default_value = "32KiB", value_parser = values::ring_size)]
    side_ring_size: RingSize,

    /// How many links each thread spreads the clients of one login, protocol and database over
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=256))]
    links: u16,

    /// How many clients that have set a name keep a link of their own in each thread, so that CLIENT LIST, CLIENT KILL
    /// and SLOWLOG show that name [default: 4, or 0 with --side-upstream]
    #[arg(long, value_name = "N")]
    named_links: Option<usize>,

    /// Subscribe to each channel or pattern once for each thread and login, and hand its messages to
    /// every subscriber. PUBLISH and PUBSUB NUMSUB then count rdmux's links, and not its clients
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub(super) share_subscriptions: bool,

    /// The size of the read cache. It keeps the replies to frequent reads, and answers those without fetching the
    /// value again. 0 turns it off
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = values::size_or_zero)]
    pub(super) cache: usize,

    /// How old a reply from the cache may be. At 0 the server confirms each one, so none is ever stale
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = values::delay)]
    cache_staleness: Duration,

    /// How long a link that nobody needs stays open
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::duration)]
    spare_timeout: Duration,

    /// What shared links are called in CLIENT LIST and SLOWLOG [default: rdmux:HOST:PID]
    #[arg(long, value_parser = values::client_name)]
    name: Option<String>,

    /// A module's command that neither blocks nor leaves state on its connection, and so may use
    /// shared links; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    share_command: Vec<String>,

    /// A command that may block, and so needs a link of its own while it runs; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    lease_command: Vec<String>,

    /// A command that leaves state on its connection or sends replies unasked, so
    /// that its client needs a link of its own from then on; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pin_command: Vec<String>,

    /// The most links that clients share
    #[arg(long, value_name = "N", default_value = "1024", value_parser = values::count)]
    max_shared_links: usize,

    /// The most side links
    #[arg(long, value_name = "N", default_value = "10000", value_parser = values::count)]
    max_side_links: usize,

    /// The largest argument of a request
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = values::size)]
    max_value_size: usize,

    /// The most arguments in a request
    #[arg(long, value_name = "N", default_value = "2147483647", value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64))]
    max_arguments: u32,

    /// The deepest that a reply may nest
    #[arg(long, value_name = "N", default_value = "16384", value_parser = values::count)]
    max_nesting: usize,

    /// The most bytes to hold for one client, of requests and replies together
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::size)]
    max_client_buffer: usize,
}

impl Share {
    pub(super) fn into_settings(
        self,
        has_side_upstream: bool,
        earlier: Option<&Settings>,
    ) -> SharingSettings {
        // A named client sends everything over its own link. With --side-upstream that link is usually TCP, and traffic
        // must not leave RDMA unless the operator asks for that.
        let named_links = self
            .named_links
            .unwrap_or(if has_side_upstream { 0 } else { 4 });
        let mut limits = Limits::default();
        (limits.arguments, limits.value_size) = (self.max_arguments, self.max_value_size);
        let pins = self
            .pin_command
            .into_iter()
            .map(|name| (name, Behaviour::Pin));
        let leases = self
            .lease_command
            .into_iter()
            .map(|name| (name, Behaviour::Block));
        let shares = self
            .share_command
            .into_iter()
            .map(|name| (name, Behaviour::Write));
        SharingSettings {
            name: (earlier.map(|it| it.sharing.name.clone()).or(self.name))
                .unwrap_or_else(default_name),
            side_ring_size: self.side_ring_size,
            links: self.links.into(),
            named_links,
            share_subscriptions: self.share_subscriptions,
            cache_size: self.cache,
            cache_staleness: self.cache_staleness,
            commons: earlier
                .map(|it| it.sharing.commons.clone())
                .unwrap_or_default(),
            spare_timeout: self.spare_timeout,
            overrides: pins.chain(leases).chain(shares).collect(),
            limits,
            max_nesting: self.max_nesting,
            max_client_buffer: self.max_client_buffer,
            max_shared_links: self.max_shared_links,
            max_side_links: self.max_side_links,
        }
    }
}

fn default_name() -> String {
    let system = rustix::system::uname();
    let host = system
        .nodename()
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_graphic(), "-");
    format!("rdmux:{host}:{}", std::process::id())
}
