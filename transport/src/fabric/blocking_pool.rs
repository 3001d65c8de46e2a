//! Threads for the calls that an event loop cannot wait for.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

const NICENESS: i32 = 10;

/// Each job holds a link's memory. With this many waiting, no new link is started.
const MAX_BACKLOG: usize = 4096;

/// Runs jobs on up to `max_threads` threads. A thread is started when there is work, and ends when
/// there is none.
#[derive(Clone)]
pub(super) struct BlockingPool(Arc<(Mutex<Queue>, Condvar)>);

struct Queue {
    name: &'static str,
    max_threads: usize,
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl BlockingPool {
    pub(super) fn new(name: &'static str, max_threads: usize) -> Self {
        let queue = Queue {
            name,
            max_threads,
            waiting: VecDeque::new(),
            threads: 0,
        };
        Self(Arc::new((Mutex::new(queue), Condvar::new())))
    }

    pub(super) fn add(&self, job: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue();
        queue.waiting.push_back(Box::new(job));
        if queue.threads < queue.max_threads {
            queue.threads += 1;
            let (this, builder) = (self.clone(), thread::Builder::new().name(queue.name.into()));
            drop(queue);
            if builder
                .spawn(move || {
                    // On Linux this is the thread's own priority. The event loops come first.
                    let _ = rustix::process::nice(NICENESS);
                    this.work();
                })
                .is_err()
            {
                self.work();
            }
        }
    }

    fn work(&self) {
        let mut queue = self.queue();
        while let Some(job) = queue.waiting.pop_front() {
            drop(queue);
            job();
            queue = self.queue();
        }
        queue.threads -= 1;
        self.0.1.notify_all();
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.queue().waiting.len() >= MAX_BACKLOG
    }

    pub(super) fn wait_for_all(&self) {
        drop(self.0.1.wait_while(self.queue(), |queue| queue.threads > 0));
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for BlockingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BlockingPool")
    }
}

/// For URMA, where binding a Jetty waits for the peer's kernel and deleting one for its flush. Either can take
/// half a minute.
impl Default for BlockingPool {
    fn default() -> Self {
        Self::new("urma", 16)
    }
}
