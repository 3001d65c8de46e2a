//! `rdmux pause` and `rdmux resume`.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rdmux_diagnose::units::printable;
use rdmux_transport::Address;

use super::{LONGEST, Progress};
use crate::control::{self, Question};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns when nothing is in flight.
pub(crate) fn pause(address: Option<&Address>, timeout: Duration) -> Result<()> {
    ensure!(timeout <= LONGEST, "--timeout may be 24h at most");
    let socket = find(address)?;
    let mut earlier = ask(&socket, Question::Pause(timeout))?;
    loop {
        thread::sleep(POLL_INTERVAL);
        let now = ask(&socket, Question::Progress)?;
        let Some(left) = now.seconds_left else {
            bail!(
                "the pause has ended with {} clients still busy, so rdmux is serving as before. `rdmux status` shows who has \
                 requests in flight. A client that leaves MULTI open is busy too. Try again, or give a longer --timeout",
                earlier.busy
            );
        };
        // The second look lets a client send the `WAIT` that follows its write.
        if earlier.busy + now.busy == 0 {
            let name = printable(&now.name);
            return Ok(writeln!(
                io::stdout(),
                "{name} is paused, and nothing is in flight. Run `rdmux resume`, or it resumes by itself in {left:.1} s"
            )?);
        }
        earlier = now;
    }
}

pub(crate) fn resume(address: Option<&Address>) -> Result<()> {
    let progress = ask(&find(address)?, Question::Resume)?;
    if let Some(refusal) = progress.refusal {
        bail!("{}", printable(&refusal));
    }
    for warning in &progress.warnings {
        eprintln!("warning: {}", printable(warning));
    }
    let line = format!(
        "{} is serving, and sends requests to {}",
        progress.name,
        progress.servers.join(", ")
    );
    Ok(writeln!(io::stdout(), "{}", printable(&line))?)
}

fn find(address: Option<&Address>) -> Result<String> {
    let identify = |it: &Progress| (it.name.clone(), it.pid);
    Ok(control::ask_one(address, Question::Progress, identify)?.0)
}

fn ask(socket: &str, question: Question) -> Result<Progress> {
    control::ask(socket, question)?.context("the process has stopped")
}
