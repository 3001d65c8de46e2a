//! All that a client's requests work with, which is everything but the clients.

use crate::Streams;
use crate::aliases::Aliases;
use crate::commands::Commands;
use crate::io::Io;
use crate::links::Links;
use crate::links::Server;
use crate::links::checker::Checker;

/// None of these parts touches a client. They name one by its id, and wake it through [`Io`].
#[derive(Debug)]
pub(crate) struct Context<S: ?Sized = dyn Streams> {
    pub(crate) links: Links,
    pub(crate) checker: Checker,
    pub(crate) aliases: Aliases,
    pub(crate) commands: Commands,
    pub(crate) server: Server,
    pub(crate) io: Io<S>,
}
