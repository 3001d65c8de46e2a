//! Where the threads agree on the route in use.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use rdmux_transport::{Error, Waker};
use rustix::io::Errno;

use super::fallback::{Answer, Fallback};
use super::{Upstream, probe};
use crate::observe::UpstreamView;
use crate::settings::Settings;

#[derive(Debug)]
pub(crate) struct Routes {
    pub(super) settings: Arc<Settings>,
    /// Counts the changes of route. It is all that a worker reads in an ordinary turn.
    generation: AtomicU64,
    board: Mutex<Board>,
    news: Condvar,
}

#[derive(Debug)]
struct Board {
    fallback: Fallback,
    workers: Vec<Waker>,
}

impl Routes {
    pub(crate) fn new(settings: &Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            board: Mutex::new(Board {
                fallback: Fallback::new(settings.upstreams.len(), settings.return_after),
                workers: Vec::new(),
            }),
            settings: Arc::clone(settings),
            generation: AtomicU64::new(0),
            news: Condvar::new(),
        })
    }

    /// Starts the threads that watch the routes.
    pub(crate) fn watch(self: &Arc<Self>) -> io::Result<()> {
        for index in 0..self.settings.upstreams.len() {
            let (routes, thread) = (Arc::clone(self), thread::Builder::new());
            (thread.name("rdmux-probe".into())).spawn(move || probe::run(&routes, index))?;
        }
        Ok(())
    }

    /// Waits until every route has been tried, and says whether the one in use is up.
    pub(crate) fn await_first_contact(&self) -> bool {
        let is_pending = |board: &mut Board| board.fallback.routes().iter().any(|r| !r.is_known);
        // Connecting, logging in and answering may each take the timeout.
        let patience = 3 * self.settings.link.connect_timeout;
        let waited = self
            .news
            .wait_timeout_while(self.board(), patience, is_pending);
        let fallback = &waited.unwrap_or_else(PoisonError::into_inner).0.fallback;
        fallback.routes()[fallback.active()].spell.is_some()
    }

    /// Has a worker woken at each change.
    pub(crate) fn subscribe(&self, worker: Waker) {
        self.board().workers.push(worker);
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn current(&self) -> Arc<Upstream> {
        Arc::clone(&self.settings.upstreams[self.board().fallback.active()])
    }

    /// Takes a worker's failure to connect, so that nobody has to wait for the next probe.
    pub(crate) fn handle_failure(&self, route: &Arc<Upstream>, error: &Error) {
        let mut upstreams = self.settings.upstreams.iter();
        if let Some(index) = upstreams.position(|upstream| Arc::ptr_eq(upstream, route))
            && self.settings.upstreams.len() > 1
            && !is_shortage(error)
        {
            self.handle_probe(index, None);
        }
    }

    pub(super) fn handle_probe(&self, index: usize, answer: Option<Answer>) {
        let mut board = self.board();
        let verdicts = |fallback: &Fallback| -> Vec<_> {
            fallback
                .routes()
                .iter()
                .map(|route| route.is_same)
                .collect()
        };
        let (was_active, old_verdicts) = (board.fallback.active(), verdicts(&board.fallback));
        board.fallback.handle_probe(index, answer, Instant::now());
        let (active, verdicts) = (board.fallback.active(), verdicts(&board.fallback));
        if active != was_active {
            self.generation.fetch_add(1, Ordering::Release);
            board.workers.iter().for_each(Waker::wake);
        }
        drop(board);
        self.news.notify_all();

        let address = |index: usize| &self.settings.upstreams[index].address;
        for index in (0..verdicts.len()).filter(|&n| verdicts[n] != old_verdicts[n]) {
            match verdicts[index] {
                Some(true) => tracing::info!("{} reaches the same server", address(index)),
                _ => tracing::error!(
                    "{} will not be used: it reaches another server (another run_id) than the \
                     --upstream before it. Give routes to one server only",
                    address(index)
                ),
            }
        }
        let (from, to) = (address(was_active), address(active));
        if active > was_active {
            let doubt = match verdicts[active] {
                None => {
                    ". The two have not been up together, so nothing shows that they reach the same server"
                }
                _ => "",
            };
            let transport = to.transport();
            tracing::error!(
                "FALLING BACK from {from} to {to}: traffic now goes over {transport}{doubt}"
            );
        } else if active < was_active {
            let transport = to.transport();
            tracing::warn!("returning from {from} to {to}: traffic now goes over {transport}");
        }
    }

    /// Whether a client would be served now, as far as the probes can tell.
    pub(crate) fn is_ready(&self) -> bool {
        self.describe()
            .iter()
            .any(|view| view.active && view.up == Some(true))
    }

    pub(crate) fn describe(&self) -> Vec<UpstreamView> {
        let board = self.board();
        let silence = probe::INTERVAL + self.settings.link.connect_timeout;
        let routes = board.fallback.routes().iter().zip(&self.settings.upstreams);
        let views = routes.enumerate().map(|(index, (route, upstream))| {
            let is_up = (route.spell.as_ref())
                .is_some_and(|spell| spell.is_serving && spell.last.elapsed() < silence);
            UpstreamView {
                address: upstream.address.to_string(),
                active: index == board.fallback.active(),
                up: self.settings.has_probes().then_some(is_up),
                same_server: route.is_same,
                last_error: upstream.last_error(),
            }
        });
        views.collect()
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether this process ran short of something, which says nothing of the route.
fn is_shortage(error: &Error) -> bool {
    match *error {
        Error::LockedMemory { .. } => true,
        Error::Os { code, .. } => {
            [Errno::MFILE, Errno::NFILE].contains(&Errno::from_raw_os_error(code))
        }
        _ => false,
    }
}
