//! What greedy clients cost the others, and the proxy.

mod crowd;
mod loads;
mod memory;
mod neighbour;

pub(crate) use memory::Memory;
pub(crate) use neighbour::Neighbour;
