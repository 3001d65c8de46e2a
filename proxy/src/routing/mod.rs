//! Following Redis Cluster and Sentinel.
//!
//! `discovery` and `sentinel` are threads that ask where the servers are. The rest decides, with no
//! I/O, where a request goes and what its replies mean. `sharing::cluster` carries that out.

mod commands;
pub(crate) mod discovery;
mod facade;
mod mapping;
mod merge;
mod plan;
mod redirect;
pub(crate) mod sentinel;
mod topology;

pub(crate) use facade::Facade;
pub(crate) use mapping::{Mapping, Rule};
pub(crate) use merge::{Merge, ScanPlace};
pub(crate) use plan::{Plan, Reach, slot_of, split};
pub(crate) use redirect::Redirect;
pub(crate) use topology::{Health, Topology};

use rdmux_client::{Frame, Resp3Frame};

/// The elements of an array, and of anything else none.
fn items(frame: Option<&Frame>) -> &[Frame] {
    match frame {
        Some(Frame::Array { data, .. }) => data,
        _ => &[],
    }
}

/// A value of a map, which RESP2 gives as its keys and values in turn.
fn field<'a>(map: Option<&'a Frame>, name: &str) -> Option<&'a Frame> {
    let mut pairs = items(map).chunks_exact(2);
    pairs
        .find(|pair| pair[0].as_str() == Some(name))
        .map(|pair| &pair[1])
}
