//! What greedy clients cost the others, and the proxy.

mod neighbour;

pub(crate) use neighbour::Neighbour;
