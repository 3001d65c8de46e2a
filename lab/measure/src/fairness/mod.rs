//! What greedy clients cost the others, and the proxy.

mod crowd;
mod loads;
mod memory;
mod neighbour;
mod opening;

pub(crate) use memory::Memory;
pub(crate) use neighbour::Neighbour;
pub(crate) use opening::Opening;
