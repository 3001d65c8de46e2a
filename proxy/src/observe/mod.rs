//! What a running process tells of itself.
//!
//! Workers count in plain memory of their own. Each is asked for a report by a message, and answers between two turns,
//! so nothing on the request path is shared, locked or atomic.

pub(crate) mod http;
mod metrics;
mod page;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rdmux_engine::Admission;
use rdmux_transport::{Incoming, valkey_budgets};

use crate::pause::Pause;
use crate::report::{CacheView, Detail, Report, Status};
use crate::routes::Routes;
use crate::worker::Handle;

/// A worker that takes longer than this to answer is stuck.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// The parts of the process that any thread may ask.
#[derive(Debug)]
pub(crate) struct Observer {
    pub(crate) routes: Arc<Routes>,
    pub(crate) workers: Vec<Handle>,
    pub(crate) pause: Pause,
    is_stopping: AtomicBool,
    /// How many reloads have been asked for, and how many have been tried.
    reloads_asked: AtomicU64,
    reloads: AtomicU64,
    has_reload_failed: AtomicBool,
}

impl Observer {
    /// Gives a client to the worker that has the fewest.
    pub(crate) fn assign(&self, incoming: Incoming, transport: &'static str, admission: Admission) {
        if let Some(worker) = self.workers.iter().min_by_key(|worker| worker.clients()) {
            worker.hand_over(incoming, transport, admission);
        }
    }

    pub(crate) fn new(routes: Arc<Routes>, workers: Vec<Handle>) -> Self {
        Self {
            routes,
            workers,
            is_stopping: false.into(),
            pause: Pause::default(),
            reloads_asked: 0.into(),
            reloads: 0.into(),
            has_reload_failed: false.into(),
        }
    }

    pub(crate) fn note_stopping(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    pub(crate) fn note_reload_asked(&self) {
        self.reloads_asked.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn reloads(&self) -> u64 {
        self.reloads.load(Ordering::Acquire)
    }

    pub(crate) fn has_reload_failed(&self) -> bool {
        self.has_reload_failed.load(Ordering::Relaxed)
    }

    /// Returns whether every reload that has been asked for has been tried within this time.
    pub(crate) fn await_reloads(&self, patience: Duration) -> bool {
        let started_at = Instant::now();
        while self.reloads() < self.reloads_asked.load(Ordering::Relaxed) {
            if started_at.elapsed() > patience {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }

    pub(crate) fn count_reload(&self, is_taken: bool) {
        self.has_reload_failed.store(!is_taken, Ordering::Relaxed);
        self.reloads.fetch_add(1, Ordering::Release);
    }

    /// Every worker's report, unless one is stuck.
    pub(crate) fn reports(&self, detail: Detail) -> Option<Vec<Report>> {
        let deadline = Instant::now() + REPORT_TIMEOUT;
        let answers: Vec<_> = self.workers.iter().map(|w| w.ask(detail)).collect();
        let time_left = || deadline.saturating_duration_since(Instant::now());
        (answers
            .iter()
            .map(|answer| answer.recv_timeout(time_left()).ok()))
        .collect()
    }

    pub(crate) fn status(&self) -> Option<Status> {
        let reports = self.reports(Detail::Everything)?;
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            name: self.routes.settings().sharing.name.clone(),
            pause_seconds_left: self.pause.time_left().map(|it| it.as_secs_f64()),
            upstreams: self.routes.describe(),
            sentinels: self.routes.describe_sentinels(),
            valkey_budgets: valkey_budgets().into_iter().map(Into::into).collect(),
            unserved_slots: (self.routes.unserved_slots().into_iter().flatten())
                .map(|it| it.into_inner())
                .collect(),
            cache: CacheView::of(&reports, self.routes.settings().sharing.cache_size),
            links: Vec::new(),
            clients: Vec::new(),
        };
        for report in reports {
            status.links.extend(report.links);
            status.clients.extend(report.clients);
        }
        Some(status)
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}
