//! All that a client's requests work with, which is everything but the clients.

use crate::cache::Cache;
use crate::driver::Streams;
use crate::io::Io;
use crate::links::checker::Checker;
use crate::links::{Links, Server};
use crate::routing::{Aliases, Commands};

/// None of these parts touches a client. They name one by its id, and wake it through [`Io`].
#[derive(Debug)]
pub(crate) struct Context<S: ?Sized = dyn Streams> {
    pub(crate) links: Links,
    pub(crate) checker: Checker,
    pub(crate) cache: Cache,
    pub(crate) aliases: Aliases,
    pub(crate) commands: Commands,
    pub(crate) server: Server,
    pub(crate) io: Io<S>,
}
