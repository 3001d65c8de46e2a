//! `rdmux top`: a live view of one running process.

mod frame;
mod json;
mod screen;
mod snapshot;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rdmux_transport::Address;

use crate::control::{self, Question};
use frame::Frame;
use screen::{Input, Screen};
pub(crate) use snapshot::Snapshot;

/// The process stops sampling if nobody asks, so it is asked at least this often, however long `--interval` is.
const KEEPALIVE: Duration = Duration::from_secs(2);

/// How many rows the tables have between them in the plain form.
const PLAIN_ROWS: usize = 40;

/// On a terminal and with no `count`, it takes over the screen. Otherwise it prints frame after frame.
pub(crate) fn run(
    address: Option<&Address>,
    interval: Duration,
    count: Option<usize>,
    as_json: bool,
) -> Result<()> {
    let (socket, mut before) =
        control::ask_one::<Snapshot>(address, Question::Top, |it| (it.name.clone(), it.pid))?;
    let ask =
        || control::ask::<Snapshot>(&socket, Question::Top)?.context("the process has stopped");
    let is_live =
        count.is_none() && !as_json && io::stdout().is_terminal() && io::stdin().is_terminal();
    let mut screen = is_live.then(Screen::open).transpose()?;
    let mut asked_at = Instant::now();
    for _ in 0..count.unwrap_or(usize::MAX) {
        while let Some(left) = interval.checked_sub(asked_at.elapsed()) {
            match &mut screen {
                Some(screen) => {
                    if screen.wait(left.min(KEEPALIVE))? == Input::Quit {
                        return Ok(());
                    }
                }
                None => thread::sleep(left.min(KEEPALIVE)),
            }
            if left > KEEPALIVE {
                ask()?;
            }
        }
        let (after, now) = (ask()?, Instant::now());
        let frame = Frame {
            before,
            after,
            span: now - asked_at,
        };
        match &mut screen {
            Some(screen) => screen.show(&frame)?,
            None if as_json => writeln!(io::stdout(), "{}", json::of(&frame))?,
            None => {
                let time = humantime::format_rfc3339_seconds(SystemTime::now());
                writeln!(
                    io::stdout(),
                    "{time}\n{}\n",
                    frame.lines(PLAIN_ROWS).join("\n")
                )?;
            }
        }
        (before, asked_at) = (frame.after, now);
    }
    Ok(())
}
