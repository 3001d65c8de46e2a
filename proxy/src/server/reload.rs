//! The thread that carries out reloads and reads the login file again, so that no thread that serves clients waits for
//! a file.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use anyhow::{Result, ensure};

use super::listen::ListenSocket;
use super::start::check_no_loop;
use super::trial;
use crate::discovery::Watchers;
use crate::logging::Log;
use crate::observe::Observer;
use crate::settings::Settings;

/// How often `--control-login` is read without being asked.
const LOGIN_INTERVAL: Duration = Duration::from_secs(1);

/// Settings that have been read again.
#[derive(Debug)]
pub(crate) struct Revision {
    pub(crate) settings: Settings,
    /// The names of the settings that have changed.
    pub(crate) changed: Vec<String>,
    /// The names of the settings that have changed in the file, but keep their old values until a restart.
    pub(crate) deferred: Vec<String>,
}

/// Given the settings that are in force, reads new ones and passes them to the callback, which applies or refuses them.
pub(crate) type SettingsSource =
    Box<dyn FnMut(&Settings, &dyn Fn(Revision) -> Result<()>) -> Result<()> + Send>;

/// Asks for a reload.
#[derive(Debug)]
pub(super) struct Reloader(SyncSender<()>, Arc<Observer>);

impl Reloader {
    pub(super) fn start(
        source: SettingsSource,
        observer: &Arc<Observer>,
        watchers: Watchers,
        sockets: &[ListenSocket],
        log: &Log,
    ) -> io::Result<Self> {
        let (sender, requests) = mpsc::sync_channel(1);
        let job = Job {
            observer: Arc::clone(observer),
            listeners: sockets.iter().map(|it| it.address.clone()).collect(),
            watchers,
            log: log.clone(),
        };
        let thread = thread::Builder::new().name("rdmux-reload".into());
        thread.spawn(move || job.run(source, &requests))?;
        Ok(Self(sender, Arc::clone(observer)))
    }

    pub(super) fn request(&self) {
        // If one is waiting already, it will read the same files.
        if self.0.try_send(()).is_ok() {
            self.1.note_reload_asked();
        }
    }
}

#[derive(Debug)]
struct Job {
    observer: Arc<Observer>,
    listeners: Vec<rdmux_transport::Address>,
    watchers: Watchers,
    log: Log,
}

impl Job {
    fn run(&self, mut source: SettingsSource, requests: &Receiver<()>) {
        // The first login that is read is announced as a change, since another thread may have read a new one after the
        // workers started.
        let (routes, mut announced) = (&self.observer.routes, None);
        loop {
            let settings = routes.settings();
            let login = settings.control_login.as_ref().map(|file| file.read());
            let pause = login.as_ref().map_or(Duration::MAX, |_| LOGIN_INTERVAL);
            if login != announced {
                announced = login;
                routes.announce_change();
            }
            match requests.recv_timeout(pause) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let outcome = source(&settings, &|revision| self.take(revision, &settings));
            self.observer.count_reload(outcome.is_ok());
            if let Err(error) = outcome {
                tracing::error!("cannot reload, so nothing has changed: {error:#}");
            }
        }
    }

    fn take(&self, revision: Revision, old: &Settings) -> Result<()> {
        let Revision {
            settings,
            changed,
            deferred,
        } = revision;
        check_no_loop(&self.listeners, &settings)?;
        ensure!(
            settings.discovery.is_none() || settings.mapping.scheme == old.mapping.scheme,
            "every node is reached by the first upstream's scheme, so changing that scheme needs a restart"
        );
        let has_expired = |of: &Settings, flag| {
            of.certificates()
                .any(|it| it.0 == flag && it.1 < SystemTime::now())
        };
        for (flag, _) in settings.certificates() {
            ensure!(
                !has_expired(&settings, flag) || has_expired(old, flag),
                "the new certificate in --{flag} has expired. Renew it"
            );
        }
        let routes = &self.observer.routes;
        let is_moved = !Arc::ptr_eq(&settings.upstreams, &old.upstreams);
        let first = trial::run(&settings, old, &routes.current())?;

        // A quieter log level takes effect only after this reload's own lines.
        let level = settings.log_level;
        self.log.set_level(level.max(old.log_level));
        routes.reload(Arc::new(settings), first);
        if is_moved && let Err(error) = self.watchers.watch_upstreams() {
            tracing::error!(
                "cannot start a thread to watch the new upstreams: {error}. See `ulimit -u`"
            );
        }
        if !deferred.is_empty() {
            let names = deferred.join(", ");
            tracing::warn!(
                "these settings need a restart, and keep their old values until then: {names}. A new process with --take-over replaces this one"
            );
        }
        match changed.is_empty() {
            true => tracing::info!("reloaded the logins and certificates. No setting has changed"),
            false => tracing::info!(
                "reloaded. These settings have changed: {}",
                changed.join(", ")
            ),
        }
        self.log.set_level(level);
        Ok(())
    }
}
