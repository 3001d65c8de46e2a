//! The `rdmux-bench` command. docs/performance.md and docs/congestion.md say how it is used.

use std::process::ExitCode;

fn main() -> ExitCode {
    rdmux_bench::exit_code(rdmux_bench::run())
}
