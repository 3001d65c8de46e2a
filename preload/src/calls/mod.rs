//! The C functions that the library takes over. Each has the contract of its manual page, which is also what makes its
//! `unsafe` blocks sound: they pass the program's arguments on, or use them as the kernel would.

mod confine;
mod descriptors;
pub(crate) mod open;
mod start;
mod transfer;
mod wait;
