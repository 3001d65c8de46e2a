//! What passes between the engine and its driver: ids, time, streams, settings and the topology.

mod admission;
mod commons;
mod ids;
mod settings;
mod streams;
mod time;
mod topology;

pub(crate) use admission::refuse_remote_client;
pub use admission::{Admission, PasswordCheck};
pub use commons::Commons;
pub use commons::scripts::SentScript;
pub(crate) use commons::{directory, joins, scripts, unreported};
pub(crate) use ids::{Arena, PoolId, WorkList};
pub use ids::{ClientId, LinkId, NodeId};
pub(crate) use rdmux_protocol::cluster::slot_of;
pub use rdmux_protocol::cluster::{Owners, SLOTS};
pub use settings::{Mode, ReadFrom, Settings, Thresholds};
pub use streams::{Event, LinkKind, OpenFailure, Spliced, Stream, Streams};
pub use time::Time;
pub use topology::{Health, MAX_NODES, Node, Shards, Succession, Topology};
