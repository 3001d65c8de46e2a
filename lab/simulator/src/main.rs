//! `make simulate`: runs many seeds on every core.

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use clap::Parser;
use rdmux_simulator::{Failure, Tally};

/// Runs the engine against model clients and servers, and stops at the first broken invariant.
#[derive(Debug, Parser)]
struct Cli {
    /// The first seed
    #[arg(long, default_value = "0")]
    first: u64,
    /// How many seeds to run
    #[arg(long, default_value = "1000000")]
    seeds: u64,
    /// Run this seed alone, and print every event
    #[arg(long, value_name = "SEED")]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.replay {
        Some(seed) => {
            let (outcome, trace) = rdmux_simulator::replay(seed);
            println!("{}", trace.join("\n"));
            outcome
        }
        None => run_all(cli.first, cli.seeds).map_err(|failure| failure.to_string()),
    };
    match outcome {
        Ok(tally) => println!("{tally}"),
        Err(failure) => {
            println!("{failure}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// Returns the failure with the lowest seed, if there is one.
fn run_all(first: u64, count: u64) -> Result<Tally, Failure> {
    let (next, end) = (
        AtomicU64::new(first),
        AtomicU64::new(first.saturating_add(count)),
    );
    let outcome = Mutex::new(Ok(Tally::default()));
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= end.load(Ordering::Relaxed) {
                return;
            }
            let result = rdmux_simulator::run(seed);
            match (&mut *outcome.lock().unwrap(), result) {
                (Ok(total), Ok(tally)) => total.add(&tally),
                (Err(Failure { seed: lower, .. }), _) if *lower < seed => {}
                (Err(_), Ok(_)) => {}
                (outcome, Err(failure)) => {
                    end.fetch_min(seed, Ordering::Relaxed);
                    *outcome = Err(failure);
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, Into::into);
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    outcome.into_inner().unwrap()
}
