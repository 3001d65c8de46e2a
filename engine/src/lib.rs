//! Every decision that the proxy and the gateway make about clients and links.
//!
//! The engine has no sockets, threads or clock. Its *driver*, which is a worker of the proxy or the
//! simulator, supplies [`Streams`], tells it the [`Time`] and the [`Topology`], and reports which
//! streams are ready. [`Engine`] gives the order of those calls.
//!
//! docs/architecture.md defines the kinds of link (lane, lease, spare, pin, feed and checker), and
//! follows one request through the code. These words are used throughout as well:
//!
//! - The *home node* is the one server, or the primary of a cluster that takes what has no key.
//! - A client's *head request* is the one at the front of its input.
//! - To *wake* a client is to have it served again before the current turn ends.
//! - A reply's *taker* is whoever the link hands it to: a client, or a part of the engine.
//! - A *job* is one request to one node of a cluster, and a *run* is several jobs that the proxy wraps
//!   in `MULTI` and `EXEC`.
//! - Links are *scarce* when they go to Valkey's RDMA port, where each one costs the server dearly.
//!
//! This crate is internal to rdmux, and any release may change it.

#![forbid(unsafe_code)]

mod admission;
mod aliases;
mod anchor;
mod barrier;
mod binding;
mod budget;
mod client;
mod cluster;
mod commands;
mod connection;
mod context;
mod counters;
mod directory;
mod engine;
mod facade;
mod feeds;
mod ids;
mod inspect;
mod io;
mod links;
mod merge;
mod order;
mod outcome;
mod plan;
mod redirect;
mod relay;
mod replicas;
mod resp;
mod restriction;
mod scratch;
mod scripts;
mod settings;
mod slots;
mod splice;
mod streams;
mod tally;
mod timeouts;
mod timers;
mod topology;
mod window;
mod writes;

pub use admission::{Admission, PasswordCheck};
pub use counters::{Counters, Histogram, PinReason};
pub use directory::Directory;
pub use engine::Engine;
pub use feeds::Joins;
pub use ids::{ClientId, LinkId, NodeId};
pub use inspect::{ClientState, LinkState, LinkUse};
pub use io::Event;
pub use replicas::ReadFrom;
pub use scripts::Scripts;
pub use settings::{Mode, Settings, Thresholds};
pub use slots::Owners;
pub use streams::{LinkKind, OpenFailure, Spliced, Stream, Streams};
pub use tally::{CommandTotals, ERROR_KINDS, HotKey, LargeReply, Samples};
pub use timers::Time;
pub use topology::{Health, MAX_NODES, Node, SLOTS, Shards, Succession, Topology};
