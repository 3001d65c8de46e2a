//! A load whose every command leaves a mark, to show what ran, how often, and in which order.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use rdmux_testkit::{Client, encode, eventually};

const PIPELINE: u64 = 16;

/// Clients that each push rising numbers onto lists of their own. One that is closed connects again
/// at once, which must work, and goes on with new numbers.
pub(crate) struct Writers {
    threads: Vec<JoinHandle<Record>>,
    progress: Arc<Vec<AtomicU64>>,
    is_over: Arc<AtomicBool>,
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    /// Each list, with the numbers that were acknowledged.
    lists: Vec<(String, Vec<u64>)>,
    pub(crate) closes: usize,
    pub(crate) errors: Vec<String>,
}

impl Writers {
    /// Each client first sends `greeting`, if it is not empty, and then writes to `lists` in turn.
    pub(crate) fn start(url: &str, greetings: &[&'static str], lists: &[&str]) -> Self {
        let progress = Arc::new(
            greetings
                .iter()
                .map(|_| AtomicU64::new(0))
                .collect::<Vec<_>>(),
        );
        let is_over = Arc::new(AtomicBool::new(false));
        let spawn = |(number, &greeting): (usize, &&'static str)| {
            let (url, progress, is_over) = (url.to_owned(), progress.clone(), is_over.clone());
            let mut record = Record::default();
            (record.lists).extend(
                lists
                    .iter()
                    .map(|name| (format!("{name}:{number}"), Vec::new())),
            );
            thread::spawn(move || {
                let mut next = 0;
                while !is_over.load(Ordering::Relaxed) {
                    let mut client = Client::connect(&url);
                    if !greeting.is_empty() {
                        client.send(greeting);
                        let _ = client.try_reply();
                    }
                    while !is_over.load(Ordering::Relaxed) && record.push(&mut client, &mut next) {
                        progress[number].fetch_add(1, Ordering::Relaxed);
                    }
                }
                record
            })
        };
        let threads = greetings.iter().enumerate().map(spawn).collect();
        let writers = Self {
            threads,
            progress,
            is_over,
        };
        writers.await_progress();
        writers
    }

    /// Waits until each has had several more pipelines acknowledged.
    #[track_caller]
    pub(crate) fn await_progress(&self) {
        for (count, thread) in self.progress.iter().zip(&self.threads) {
            let target = count.load(Ordering::Relaxed) + 10;
            eventually("the writers get on", || {
                assert!(!thread.is_finished(), "a writer has failed");
                count.load(Ordering::Relaxed) >= target
            });
        }
    }

    pub(crate) fn stop(mut self) -> Record {
        self.is_over.store(true, Ordering::Relaxed);
        let mut all = Record::default();
        for thread in self.threads.drain(..) {
            let record = thread.join().unwrap();
            all.lists.extend(record.lists);
            all.errors.extend(record.errors);
            all.closes += record.closes;
        }
        all
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

impl Record {
    /// Returns whether the whole pipeline was acknowledged.
    fn push(&mut self, client: &mut Client, next: &mut u64) -> bool {
        let (numbers, lists) = (*next..*next + PIPELINE, self.lists.len());
        *next = numbers.end;
        // Runs of two, so that a list is written both twice running and after others.
        let list = |number: u64| (number / 2) as usize % lists;
        let request = |n: u64| encode(&["RPUSH", &self.lists[list(n)].0, &n.to_string()]);
        let _ = (client.socket()).write_all(&numbers.clone().flat_map(request).collect::<Vec<_>>());
        let errors = self.errors.len();
        for number in numbers {
            match client.try_reply() {
                Ok(reply) if reply[0] == b':' => self.lists[list(number)].1.push(number),
                Ok(reply) => self.errors.push(String::from_utf8_lossy(&reply).into()),
                Err(_) => {
                    self.closes += 1;
                    return false;
                }
            }
        }
        self.errors.len() == errors
    }

    /// Checks that nothing ran twice or out of order, and that all that was acknowledged ran.
    /// Returns how many commands ran with no acknowledgement.
    #[track_caller]
    pub(crate) fn check(&self, reader: &mut Client) -> usize {
        let mut unacknowledged = 0;
        for (name, acknowledged) in &self.lists {
            let reply = reader.call(&format!("LRANGE {name} 0 -1"));
            let stored: Vec<u64> = reply.lines().filter_map(|line| line.parse().ok()).collect();
            let slip = stored.windows(2).find(|pair| pair[0] >= pair[1]);
            assert_eq!(slip, None, "{name} is out of order");
            let lost = acknowledged
                .iter()
                .find(|n| stored.binary_search(n).is_err());
            assert_eq!(lost, None, "{name} has lost a write");
            unacknowledged += stored.len() - acknowledged.len();
        }
        unacknowledged
    }
}
