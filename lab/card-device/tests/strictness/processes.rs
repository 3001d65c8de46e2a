//! Running part of a test in another process, by starting this program again for that one test.

use std::io::{self, BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, thread};

use rdma_sys::rdma_cm_event_type::RDMA_CM_EVENT_ESTABLISHED;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::cm::{Id, ok};
use crate::end::{End, PLAN, Plan};

const AGAIN: &str = "STRICTNESS_AGAIN";
const MARK: &str = "far end: ";

fn again(settings: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        "--ignored",
        "--nocapture",
        "--exact",
        thread::current().name().unwrap(),
    ]);
    command.env(AGAIN, "1").envs(settings.iter().copied());
    command
}

/// Runs the whole test in a process of its own, with these settings.
pub(crate) fn alone(settings: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os(AGAIN).is_some() {
        return test();
    }
    let output = again(settings).output().unwrap();
    let has_passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
    assert!(has_passed, "{}", String::from_utf8_lossy(&output.stderr));
}

/// A process that accepts one connection, posts four receives, and then does nothing.
pub(crate) struct Far {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    pub(crate) target: Option<(u64, u32)>,
}

impl Far {
    /// This must be the test's first step. In the far process it never returns.
    pub(crate) fn connect(settings: &[(&str, &str)], plan: Plan) -> (End, Self) {
        if env::var_os(AGAIN).is_some() {
            serve();
        }
        let mut child = again(settings)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut far = Self {
            child,
            lines,
            target: None,
        };
        let near = End::request(far.read() as u16, plan);
        near.finish_connecting();
        far.target = Some((far.read(), far.read() as u32));
        (near, far)
    }

    fn read(&mut self) -> u64 {
        let number = |line: io::Result<String>| line.unwrap().split_once(MARK)?.1.parse().ok();
        self.lines.find_map(number).expect("the far process failed")
    }

    pub(crate) fn pause(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        assert!(
            waitpid(Some(pid), WaitOptions::UNTRACED)
                .unwrap()
                .unwrap()
                .1
                .stopped()
        );
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn serve() -> ! {
    let (listener, port) = Id::listen();
    println!("{MARK}{port}");
    let end = End::accept(listener, PLAN);
    end.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (0..4).for_each(|id| ok(end.receive(id, end.memory.at(0, 64))));
    let (address, key) = end.memory.remote(0).unwrap();
    println!("{MARK}{address}\n{MARK}{key}");
    // Input ends if the test is killed.
    let _ = io::stdin().read_line(&mut String::new());
    std::process::exit(0)
}
