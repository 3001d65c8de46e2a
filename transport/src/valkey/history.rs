//! What earlier scouts have met. Each scout that is turned back leaks in Valkey, so none is sent
//! to find the same again.

use std::time::{Duration, Instant};

use rdmux_protocol::capacity::{Memlock, Usage};
use rdmux_protocol::session::Login;

use super::Shortage;
use super::scout::NOAUTH;
use crate::{Error, Options};

/// The pause after a failure grows fourfold, from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));

/// While the pause is no longer than this, a login that has not been tried need not wait it out.
const SHORT_PAUSE: Duration = Duration::from_secs(64);

const MAX_TRIED: usize = 16;

#[derive(Debug, Default)]
pub(super) struct History {
    /// The latest login that the server has accepted.
    accepted: Option<Login>,
    /// The latest first.
    tried: Vec<Option<Login>>,
    may_list: bool,
    has_put_off: bool,
    failure: Option<Failure>,
}

#[derive(Debug)]
struct Failure {
    error: Error,
    at: Instant,
    pause: Duration,
}

impl History {
    /// The logins to count with, in order. A client's own is used only if nothing else will do.
    pub(super) fn logins(&self, options: &Options) -> Vec<Option<Login>> {
        let claimant = &options.claimant;
        let mut logins: Vec<_> = claimant.control_login.iter().cloned().map(Some).collect();
        for login in [&None, &self.accepted, &claimant.login] {
            if !logins.contains(login) {
                logins.push(login.clone());
            }
        }
        logins
    }

    /// Whether the applicant brings a login that no scout has had.
    pub(super) fn has_new_login(&self, options: &Options) -> bool {
        self.logins(options)
            .iter()
            .any(|it| !self.tried.contains(it))
    }

    pub(super) fn note_tried(&mut self, logins: &[Option<Login>]) {
        self.tried.retain(|it| !logins.contains(it));
        self.tried.splice(..0, logins.iter().cloned());
        self.tried.truncate(MAX_TRIED);
    }

    /// Notes that the server has let a scout in, with this login if it took one.
    pub(super) fn note_entry(&mut self, login: Option<&Login>, may_list: bool) {
        self.accepted = login.cloned().or(self.accepted.take());
        self.may_list = may_list;
        self.failure
            .take_if(|it| matches!(it.error, Error::Login(_)));
    }

    /// Whether the last scout that was let in could run `CLIENT LIST`.
    pub(super) fn may_list(&self) -> bool {
        self.may_list
    }

    /// Whether the last scout found the server full, and no TCP port.
    pub(super) fn has_found_no_room(&self) -> bool {
        (self.failure.as_ref()).is_some_and(|it| matches!(it.error, Error::NoRoom(_)))
    }

    /// Whether the server has refused every login of the last scout.
    pub(super) fn is_locked_out(&self) -> bool {
        (self.failure.as_ref()).is_some_and(|it| matches!(it.error, Error::Login(_)))
    }

    pub(super) fn note_failure(&mut self, error: Error) {
        let pause = self
            .failure
            .as_ref()
            .map_or(PAUSES.0, |it| PAUSES.1.min(4 * it.pause));
        let at = Instant::now();
        self.failure = Some(Failure { error, at, pause });
    }

    /// Returns true the first time, when a scout that has no login is not sent.
    pub(super) fn put_off_once(&mut self) -> bool {
        !std::mem::replace(&mut self.has_put_off, true)
    }

    /// Has the next scout sent at once.
    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }

    /// The error that a scout would most likely meet again, if it is too soon to send one.
    /// `needs_login` says that the TCP port has just told the same.
    pub(super) fn recent_failure(&self, options: &Options, needs_login: bool) -> Option<Error> {
        let (claimant, failure) = (&options.claimant, self.failure.as_ref()?);
        let pause = match options.valkey_memlock {
            Memlock::Unlimited => failure.pause.min(SHORT_PAUSE),
            Memlock::Bytes(_) => failure.pause,
        };
        let is_recent = failure.at.elapsed() < pause;
        match &failure.error {
            _ if claimant.usage == Usage::Diagnosis => None,
            Error::Login(_) if self.has_new_login(options) => {
                (is_recent && pause > SHORT_PAUSE).then_some(Error::NoRoom(Shortage::Leaks))
            }
            Error::Login(_) if claimant.login.is_none() => (claimant.can_find_login
                && (is_recent || needs_login))
                .then(|| Error::login(NOAUTH)),
            error => is_recent.then(|| error.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applicant(password: Option<&str>) -> Options {
        let mut options = Options::default();
        options.claimant.login = password.map(|it| Login::new(None, it.as_bytes()));
        options.claimant.can_find_login = true;
        options
    }

    #[test]
    fn a_refused_login_is_not_tried_again_at_once_and_does_not_hold_up_another() {
        let (mut history, wrong) = (History::default(), applicant(Some("wrong")));
        let refusal = Error::login(b"-WRONGPASS no\r\n");
        history.note_tried(&history.logins(&wrong));
        history.note_failure(refusal.clone());
        let failure = |options| history.recent_failure(&options, false);
        assert_eq!(failure(wrong), Some(refusal));
        assert_eq!(failure(applicant(None)), Some(Error::login(NOAUTH)));
        assert_eq!(failure(applicant(Some("right"))), None);
        (0..4).for_each(|_| history.note_failure(Error::login(NOAUTH)));
        let guess = history.recent_failure(&applicant(Some("guess")), false);
        assert_eq!(guess, Some(Error::NoRoom(Shortage::Leaks)));
    }
}
