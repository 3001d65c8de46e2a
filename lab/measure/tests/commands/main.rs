//! `rdmux-measure`, against a real Redis.

mod cpu;
mod memory;
mod neighbour;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// Spaces part the arguments.
fn measure(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmux-measure"));
    command.args(arguments.split(' '));
    command
}

/// Makes a stand-in for rdmux.
fn write_script(path: &Path, lines: &str) {
    fs::write(path, format!("#!/bin/sh\n{lines}")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
}
