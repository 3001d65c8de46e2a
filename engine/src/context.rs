//! All that a client's requests work with, which is everything but the clients.

use crate::Streams;
use crate::aliases::Aliases;
use crate::auth::Auth;
use crate::commands::Commands;
use crate::feeds::Feeds;
use crate::io::Io;
use crate::link::Links;
use crate::pools::Pools;
use crate::server::Server;

/// None of these parts touches a client. They name one by its id, and wake it through [`Io`].
#[derive(Debug)]
pub(crate) struct Context<S: ?Sized = dyn Streams> {
    pub(crate) links: Links,
    pub(crate) pools: Pools,
    pub(crate) feeds: Feeds,
    pub(crate) auth: Auth,
    pub(crate) aliases: Aliases,
    pub(crate) commands: Commands,
    pub(crate) server: Server,
    pub(crate) io: Io<S>,
}

impl Context {
    /// Whether the server's address may come to lead to another server while links to it still work. The sentinels
    /// name the server themselves, and no load balancer stands in front of Valkey's RDMA port.
    pub(crate) fn may_address_move(&self) -> bool {
        self.io.settings.sentinel_service.is_none() && !self.server.has_scarce_links()
    }
}
