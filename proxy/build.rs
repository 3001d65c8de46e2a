//! Builds the library behind `rdmux run`, which the command carries inside it, since `cargo install` copies only programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    let (target, folder) = (
        variable("TARGET"),
        PathBuf::from(variable("OUT_DIR")).join("preload"),
    );
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--locked",
            "--profile",
            "preload",
            "--manifest-path",
            "../preload/Cargo.toml",
        ])
        .args(["--target", &target, "--target-dir"])
        .arg(&folder)
        // Under clippy the library is linted as a member of the workspace. The outer build holds its folder's lock.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status();
    assert!(
        status.is_ok_and(|it| it.success()),
        "cannot build the library in preload/"
    );
    let library = folder.join(target).join("preload/librdmux_preload.so");
    println!("cargo::rustc-env=PRELOAD_LIBRARY={}", library.display());
    println!("cargo::rerun-if-changed=../preload");
}
