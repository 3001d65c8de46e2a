//! The shared memory between rdmux and a program under `rdmux run`. It is internal, and not a stable API.
//!
//! An *upgraded* connection is an ordinary socket with a [`Segment`] beside it, which has a [`Ring`] for each
//! direction. Each byte of the stream travels by the ring or by the socket, and the socket carries nothing else.
//! So a writer wakes a sleeping reader by sending on the socket, and either end can go back to the socket alone.
//! docs/protocol.md has the rules that keep the bytes in order.

#![allow(unsafe_code)]

#[cfg(feature = "launch")]
pub mod launch;
mod message;
mod offer;
mod peer;
pub mod program;
mod ring;
mod segment;
pub mod span;
mod spin;
pub mod text;
mod witness;

pub use message::hang_up;
pub use offer::{OFFER, Offer, Recipient, control_name};
pub use peer::peer_user;
pub use ring::{Reader, Ring, State};
pub use segment::Segment;
pub use spin::Outlook;

/// A write of this size is worth putting in the ring even when one of its bytes must go by the socket, to wake the
/// reader. A smaller one costs the socket no more than that byte does.
pub const WORTH_SPLITTING: usize = 4096;
