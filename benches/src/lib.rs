//! The subcommands of `rdmux-bench`, and the routes and timed runs that lab/measure builds on too.
//! It is internal, and not a stable API.

#![forbid(unsafe_code)]

mod cli;
mod compare;
mod fleet;
mod library;
mod load;

pub use cli::{exit_code, run};
pub use compare::arm::{Arm, Route, Target, own_build, rdmux, start_build};
pub use compare::describe_devices;
pub use compare::measure::{Sample, calibrate, sample};
pub use compare::report::Spread;
pub use load::Load;
