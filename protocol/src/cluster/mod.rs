//! What every client of a Redis Cluster needs: the slots of keys, and the redirects of nodes.

mod redirect;
mod slots;

pub use redirect::{LONGEST_PAUSE, Redirect, Refusals, is_unnamed};
pub use slots::{Owners, SLOTS, slot_of};
