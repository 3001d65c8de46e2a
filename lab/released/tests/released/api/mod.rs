//! The libraries' public items. Nothing here runs: a change to an item stops it from compiling.
//!
//! A `where` clause lists each type's traits. An enum or a struct that users may match or build whole
//! is matched or built whole, so it cannot grow either.

#![allow(dead_code, clippy::type_complexity)]

mod client;
mod protocol;
mod transport;

use std::panic::{RefUnwindSafe, UnwindSafe};

/// The traits that a type has by its fields, and can lose by a private one.
trait Auto: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}

impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Auto for T {}
