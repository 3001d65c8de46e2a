//! One of rdmux's own logins, usually in a file that may be changed while the process runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use rdmux_protocol::session::Login;

#[derive(Debug)]
pub(crate) struct LoginFile {
    path: PathBuf,
    /// False for a login from a URL, and for a pipe, such as the shell's `<(…)`, which can be read only once.
    is_rereadable: bool,
    /// The last good login. Workers ask for it, so this mutex is never held while the file is read.
    login: Mutex<Login>,
    /// Why the last read failed. This mutex is held while the file is read, so that an earlier read cannot overwrite
    /// the result of a later one.
    last_error: Mutex<Option<String>>,
}

impl LoginFile {
    /// `earlier` is the one that is in use, which is kept if it came from the same pipe.
    pub(crate) fn open(path: &Path, earlier: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        match earlier.filter(|it| it.path == path && !it.is_rereadable) {
            Some(earlier) => Ok(Arc::clone(earlier)),
            None => Ok(Self::new(path, parse(path)?)),
        }
    }

    pub(crate) fn fixed(login: Login) -> Arc<Self> {
        Self::new(Path::new(""), login)
    }

    fn new(path: &Path, login: Login) -> Arc<Self> {
        Arc::new(Self {
            path: path.into(),
            is_rereadable: path.is_file(),
            login: Mutex::new(login),
            last_error: Mutex::default(),
        })
    }

    /// The login in the file now, or if that is unusable, the last good one. It may block.
    pub(crate) fn read(&self) -> Login {
        if !self.is_rereadable {
            return self.last();
        }
        let mut last_error = lock(&self.last_error);
        match parse(&self.path) {
            Ok(login) => {
                let old = std::mem::replace(&mut *lock(&self.login), login.clone());
                if last_error.take().is_some() || old != login {
                    tracing::info!("now using the login in {}", self.path.display());
                }
            }
            Err(error) => {
                let message = format!("{error:#}");
                if last_error.as_ref() != Some(&message) {
                    tracing::error!("{message}. Until that is corrected, the last login is kept");
                    *last_error = Some(message);
                }
            }
        }
        self.last()
    }

    /// What [`read`](Self::read) returned last. It does no I/O.
    pub(crate) fn last(&self) -> Login {
        lock(&self.login).clone()
    }
}

/// No error repeats anything that is in the file.
fn parse(path: &Path) -> Result<Login> {
    let text = fs::read_to_string(path)
        .with_context(|| format!("cannot read the login in {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [password] => Ok(Login::new(None, password.as_bytes())),
        [user, password] => Ok(Login::new(Some(user.as_bytes()), password.as_bytes())),
        _ => bail!(
            "{} must hold a user and a password on two lines, or a password alone",
            path.display()
        ),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
