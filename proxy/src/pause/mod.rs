//! Pauses, in which requests are held so that the server can be changed. docs/operations.md has what they promise.

pub(crate) mod command;
mod scripts;

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::observe::Observer;
use crate::report::Detail;

/// The longest pause.
pub(crate) const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// How long the end of a pause waits for a reload that is under way.
const RELOAD_PATIENCE: Duration = Duration::from_secs(5);

/// A process's pause, if it has one.
#[derive(Debug, Default)]
pub(crate) struct Pause {
    state: Mutex<State>,
    changed: Condvar,
    /// Held throughout the start or the end of a pause.
    transition: Mutex<()>,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Serving,
    Paused {
        until: Instant,
        /// How many reloads had been tried when it began.
        reloads: u64,
    },
    /// The last pause ran out, and no `resume` has been told so.
    Expired,
}

/// What a process answers `rdmux pause` and `rdmux resume` with. Fields may be added.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    name: String,
    pid: u32,
    /// `None` if it is not paused.
    seconds_left: Option<f64>,
    /// How many clients have yet to come to rest.
    busy: usize,
    servers: Vec<String>,
    /// Why it has not done as it was asked.
    refusal: Option<String>,
    warnings: Vec<String>,
}

impl Pause {
    /// How long until it ends by itself, if there is one.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        match *self.state() {
            State::Paused { until, .. } => Some(until.saturating_duration_since(Instant::now())),
            _ => None,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin_transition(&self) -> MutexGuard<'_, ()> {
        self.transition
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, state: State) {
        *self.state() = state;
        self.changed.notify_all();
    }

    /// Returns when there is no pause, or its time has run out.
    fn await_deadline(&self) {
        let mut state = self.state();
        while let State::Paused { until, .. } = *state
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            state = (self.changed.wait_timeout(state, left))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

/// Returns `None` if a worker is stuck.
pub(crate) fn progress(observer: &Observer) -> Option<Progress> {
    let reports = observer.reports(Detail::Totals)?;
    let servers = observer
        .routes
        .describe()
        .into_iter()
        .filter(|it| it.active);
    Some(Progress {
        name: observer.routes.settings().sharing.name.clone(),
        pid: std::process::id(),
        seconds_left: observer.pause.time_left().map(|it| it.as_secs_f64()),
        busy: reports.iter().map(|it| it.busy).sum(),
        servers: servers.map(|it| it.address).collect(),
        ..Progress::default()
    })
}

/// Starts a pause that ends by itself after `duration`, or gives the present one that much time.
pub(crate) fn start(observer: &Arc<Observer>, duration: Duration) -> io::Result<Option<Progress>> {
    let (pause, duration) = (&observer.pause, duration.min(LONGEST));
    let transition = pause.begin_transition();
    let (until, before) = (Instant::now() + duration, *pause.state());
    if let State::Paused { reloads, .. } = before {
        pause.set(State::Paused { until, reloads });
    } else {
        let (timed, reloads) = (Arc::clone(observer), observer.reloads());
        pause.set(State::Paused { until, reloads });
        let timer = thread::Builder::new().name("rdmux-pause".into());
        timer
            .spawn(move || expire(&timed))
            .inspect_err(|_| pause.set(before))?;
        observer.workers.iter().for_each(|it| it.set_paused(true));
    }
    drop(transition);
    tracing::warn!(
        "pausing: requests are held for at most {}",
        humantime::format_duration(duration)
    );
    Ok(progress(observer))
}

/// Ends the pause, unless a reload that was meant to name its new server has failed.
pub(crate) fn resume(observer: &Observer) -> Option<Progress> {
    let pause = &observer.pause;
    let transition = pause.begin_transition();
    let (state, mut warnings) = (*pause.state(), Vec::new());
    let refusal = match state {
        State::Serving => {
            warnings.push("it was not paused".into());
            None
        }
        State::Expired => {
            pause.set(State::Serving);
            Some(
                "the pause had already ended by itself. Requests since then have gone to the server that was in use at the time. Give a longer --timeout",
            )
        }
        State::Paused { .. } if !observer.await_reloads(RELOAD_PATIENCE) => {
            Some("a reload is still under way, so it is still paused. Try again")
        }
        State::Paused { reloads, .. }
            if observer.reloads() > reloads && observer.has_reload_failed() =>
        {
            Some(
                "the last reload failed, so it is still paused. Its log says why. Correct the file, reload, and try again",
            )
        }
        State::Paused { .. } => {
            warnings = end(observer, State::Serving);
            None
        }
    };
    drop(transition);
    let refusal = refusal.map(Into::into);
    progress(observer).map(|it| Progress {
        refusal,
        warnings,
        ..it
    })
}

fn expire(observer: &Observer) {
    let pause = &observer.pause;
    while pause.time_left().is_some() {
        pause.await_deadline();
        let _transition = pause.begin_transition();
        if pause.time_left() == Some(Duration::ZERO) {
            tracing::warn!("the pause has run out, and ends by itself");
            end(observer, State::Expired);
        }
    }
}

/// Returns what has gone wrong.
fn end(observer: &Observer, next: State) -> Vec<String> {
    let warnings = scripts::load(&observer.routes);
    warnings.iter().for_each(|it| tracing::warn!("{it}"));
    observer.workers.iter().for_each(|it| it.set_paused(false));
    observer.pause.set(next);
    tracing::warn!("resuming");
    warnings
}
