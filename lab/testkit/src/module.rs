//! A Redis module with stand-ins for commands that the system's Redis lacks.

use std::process::Command;

use tempfile::TempDir;

use crate::run;

/// `module.c`, compiled. The file is deleted on drop, which a server that has loaded it survives.
#[derive(Debug)]
pub struct Module(TempDir);

impl Module {
    /// Compiles it.
    pub fn build() -> Self {
        let module = Self(tempfile::tempdir().unwrap());
        let arguments = ["-shared", "-fPIC", "-xc", "-", "-o", &module.path()];
        run(
            Command::new("cc").args(arguments),
            include_bytes!("module.c"),
        );
        module
    }

    /// The argument for `--loadmodule`.
    pub fn path(&self) -> String {
        format!("{}/module.so", self.0.path().display())
    }
}
