//! Every decision that the proxy and the gateway make about clients and links.
//!
//! The engine has no sockets, threads or clock. Its *driver*, which is a worker of the proxy or the
//! simulator, supplies [`Streams`], tells it the [`Time`] and the [`Topology`], and reports which
//! streams are ready. [`Engine`] gives the order of those calls.
//!
//! docs/architecture.md defines the kinds of link (lane, lease, pin, feed and checker), and
//! says where each kind of change goes. These words are used throughout as well:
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

// Each may use only those above it, which tests/layers.rs checks.
mod resp;

mod driver;

mod buffers;
mod metrics;

mod io;

mod routing;

mod links;

mod cache;

mod context;
mod replies;

mod binding;

mod cluster;
mod pubsub;

mod client;

mod engine;

pub use cache::{cache_objection, cache_refusal};
pub use driver::{
    Admission, ClientId, Commons, Event, Health, LinkId, LinkKind, MAX_NODES, Mode, Node, NodeId,
    OpenFailure, Owners, PasswordCheck, ReadFrom, SLOTS, SentScript, Settings, Shards, Spliced,
    Stream, Streams, Succession, Thresholds, Time, Topology,
};
pub use engine::Engine;
pub use metrics::{
    ClientState, CommandTotals, Counters, ERROR_KINDS, Histogram, HotKey, LargeReply, LinkState,
    LinkUse, PinReason, Samples, SlowReply,
};
