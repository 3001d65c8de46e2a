//! The log: levelled, as text or JSON, and with no line repeated without end.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

/// Each statement in the program may log this many warnings or errors in each period.
const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Verbosity {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug)]
pub(crate) struct Log {
    limiter: Limiter,
    level: reload::Handle<LevelFilter, Registry>,
}

#[derive(Clone, Debug)]
struct Limiter(Arc<Mutex<Period>>);

#[derive(Debug)]
struct Period {
    end: Instant,
    lines: HashMap<Identifier, u32>,
}

pub(crate) fn start(verbosity: Verbosity, format: Format) -> Log {
    let limiter = Limiter(Arc::new(Mutex::new(Period {
        end: Instant::now() + PERIOD,
        lines: HashMap::new(),
    })));
    let (filter, level) = reload::Layer::new(verbosity.filter());
    let lines = (tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with_target(false)
        // If standard error is closed or full, rdmux must keep serving.
        .log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let registry = tracing_subscriber::registry();
    registry
        .with(filter)
        .with(lines)
        .with(limiter.clone())
        .init();
    Log { limiter, level }
}

impl Verbosity {
    fn filter(self) -> LevelFilter {
        match self {
            Self::Error => LevelFilter::ERROR,
            Self::Warn => LevelFilter::WARN,
            Self::Info => LevelFilter::INFO,
            Self::Debug => LevelFilter::DEBUG,
        }
    }
}

impl Log {
    pub(crate) fn set_level(&self, verbosity: Verbosity) {
        // It fails only if the subscriber is gone, and that lives as long as the process.
        let _ = self.level.reload(verbosity.filter());
    }

    /// Starts a new period if it is time. Returns when to call again.
    pub(crate) fn tick(&self, now: Instant) -> Instant {
        let end = self.limiter.period().end;
        if now < end {
            return end;
        }
        self.report();
        self.limiter.period().end = now + PERIOD;
        now + PERIOD
    }

    /// Says how many lines were left out, and starts counting afresh.
    pub(crate) fn report(&self) {
        let counts = std::mem::take(&mut self.limiter.period().lines).into_values();
        let suppressed: u64 = counts.map(|n| u64::from(n.saturating_sub(BURST))).sum();
        if suppressed > 0 {
            tracing::warn!(suppressed, "left out more lines like those above");
        }
    }
}

impl Limiter {
    fn period(&self) -> std::sync::MutexGuard<'_, Period> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Subscriber> Layer<S> for Limiter {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        // Only warnings and errors are limited. A peer cannot cause lines at the info level, and whoever turns on
        // debugging wants every line.
        if *event.metadata().level() > Level::WARN {
            return true;
        }
        let mut period = self.period();
        let count = period.lines.entry(event.metadata().callsite()).or_default();
        *count = count.saturating_add(1);
        *count <= BURST
    }
}
