//! The scanners against redis-protocol, and against what real servers do.

mod commands;
mod replies;
mod requests;
mod servers;
mod sessions;
