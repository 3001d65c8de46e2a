//! This process's settings, read once from the environment.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, process, thread};

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) address: Ipv4Addr,
    pub(crate) folder: PathBuf,
    pub(crate) locks_queues: bool,
    /// The port's active MTU, in bytes.
    pub(crate) mtu: u32,
    pub(crate) retries_rnr: bool,
    pub(crate) is_iwarp: bool,
    pub(crate) reuses_numbers: bool,
    setup_time: Duration,
    counters: Option<PathBuf>,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let is_iwarp = switch("CARD_IWARP", false);
    let mtu = read("CARD_MTU").unwrap_or(4096);
    if ![256, 512, 1024, 2048, 4096].contains(&mtu) {
        refuse("CARD_MTU");
    }
    Settings {
        address: read("RDMA_ADDR").unwrap_or_else(|| refuse("RDMA_ADDR")),
        folder: read("CARD_FABRIC").unwrap_or_else(|| refuse("CARD_FABRIC")),
        locks_queues: switch("CARD_LOCKS_QUEUES", false),
        mtu,
        retries_rnr: switch("CARD_RNR_RETRY", true) && !is_iwarp,
        is_iwarp,
        reuses_numbers: switch("CARD_STALE_QPN", false),
        setup_time: Duration::from_micros(read("CARD_SETUP_MICROS").unwrap_or(0)),
        counters: read("CARD_COUNTERS"),
    }
});

impl Settings {
    /// Takes as long as a command to the card's firmware. The caller must hold no lock.
    pub(crate) fn await_firmware(&self) {
        if !self.setup_time.is_zero() {
            thread::sleep(self.setup_time);
        }
    }

    /// Adds one to a counter, which is the length of a file. Appending needs no lock between processes.
    pub(crate) fn count(&self, counter: &str) {
        let append = |path: &Path| File::options().create(true).append(true).open(path);
        if let Some(path) = self.counters.as_ref().map(|folder| folder.join(counter))
            && let Err(error) = append(&path).and_then(|mut file| file.write_all(b"\n"))
        {
            eprintln!("software card: cannot count in {}: {error}", path.display());
        }
    }
}

fn switch(name: &str, default: bool) -> bool {
    match read::<u8>(name) {
        None => default,
        Some(0) => false,
        Some(1) => true,
        Some(_) => refuse(name),
    }
}

fn read<T: FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| refuse(name)))
}

/// A test must not pass on a setting that was ignored.
fn refuse(name: &str) -> ! {
    eprintln!("software card: {name} is missing or invalid; see lab/README.md");
    process::exit(2)
}
