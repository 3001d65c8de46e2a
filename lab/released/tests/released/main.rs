//! What the user docs of the releases show, and the files that their users keep, tried on today's product.
//!
//! A failure here is a broken promise, to be mended in the product. A new release adds to `data/`.

mod names;
mod outputs;
mod program;
mod settings;

use std::path::{Path, PathBuf};
use std::process::Command;

use rdmux_testkit::{Rdmux, built};
use serde_json::Value;

fn data(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    folder.join("data").join(name)
}

/// A data file's lines, less its comments.
fn lines(name: &str) -> Vec<String> {
    let text = std::fs::read_to_string(data(name)).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let lines: Vec<_> = lines.map(Into::into).collect();
    assert!(!lines.is_empty(), "{name} is empty");
    lines
}

/// Spaces part the arguments, and the first names a command of this workspace.
fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(built(words.next().unwrap()));
    command.args(words).env_remove("REDISCLI_AUTH");
    command
}

/// The standard output of a command that must succeed.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{command:?}: {text}{errors}");
    text.into()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&printed(command)).unwrap()
}

/// A gateway that listens on shared memory in `folder`.
fn gateway(folder: &Path, upstream: &str) -> Rdmux {
    let listen = format!("shm://{}/ring", folder.display());
    let mut command = command(&format!("rdmux gateway --upstream {upstream} --listen"));
    let mut gateway = Rdmux::start(command.arg(listen));
    gateway.process.await_output("connected to");
    gateway
}
