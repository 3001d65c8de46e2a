//! rdma-sys 0.3 asks for bindgen 0.59, which panics under libclang 16 and later. This crate takes
//! that version's place, through `[patch.crates-io]`, and hands it a current bindgen.

pub use current::*;
