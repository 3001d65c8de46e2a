//! Child processes that end with their owner.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::eventually;

/// A running program, with a folder of its own. It is killed on drop, and its output is shown if
/// the thread is panicking.
#[derive(Debug)]
pub struct Process {
    child: Child,
    folder: TempDir,
    name: String,
}

impl Process {
    /// Starts a program in a new folder.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_in(tempfile::tempdir().unwrap(), command)
    }

    /// Starts a program in `folder`.
    pub fn spawn_in(folder: TempDir, command: &mut Command) -> Self {
        let name = format!("{command:?}");
        let log = File::create(folder.path().join("output")).unwrap();
        let child = (command.current_dir(&folder).stdin(Stdio::piped()))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot run {name}: {error}. Install it; in a checkout, `make test` and `make bench` install what they need")
            });
        Self {
            child,
            folder,
            name,
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its working folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// All that it has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output_bytes()).into_owned()
    }

    fn output_bytes(&self) -> Vec<u8> {
        fs::read(self.folder().join("output")).unwrap()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        eventually(&format!("it prints {text:?}"), || {
            let has_exited = self.has_exited();
            let has_printed = self.output().contains(text);
            assert!(
                has_printed || !has_exited,
                "it exited without printing {text:?}"
            );
            has_printed
        });
    }

    /// Writes to its standard input.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// Whether it has ended.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Closes its standard input, and waits until it ends.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.child.stdin.take();
        eventually("it exits", || self.has_exited());
        self.child.wait().unwrap()
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGHUP.
    pub fn hang_up(&self) {
        self.signal(Signal::HUP);
    }

    /// Sends SIGSTOP, and waits until it takes effect.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        eventually("it stops", || {
            self.proc_file("status").contains("State:\tT")
        });
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGKILL, and waits until it has gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id()))
            .unwrap()
            .count()
    }

    /// A line of `/proc/PID/status`, such as `VmRSS` or `VmPin`, in KiB.
    pub fn memory(&self, field: &str) -> u64 {
        let status = self.proc_file("status");
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// The processor time that its living threads have used.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        let nanoseconds = threads.filter_map(|thread| {
            let statistics = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            statistics.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanoseconds.sum())
    }

    fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.id())).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output_bytes();
            let tail = &output[output.len().saturating_sub(4000)..];
            eprintln!("--- {}\n{}", self.name, String::from_utf8_lossy(tail));
        }
    }
}

/// Runs a program to its successful end, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command, input: &[u8]) -> Vec<u8> {
    let mut process = Process::spawn(command);
    process.feed(input);
    assert!(process.wait().success(), "{command:?} failed");
    process.output_bytes()
}
