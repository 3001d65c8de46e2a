//! What the server is taken to remember of a relayed client.
//!
//! Replies cannot always be matched to requests on a relayed link, so each request is assumed to succeed. The
//! assumption becomes *doubtful* when a reply may be to the contrary.

use std::collections::VecDeque;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Arguments;
use rdmux_protocol::session::{Change, Session};

/// How many changes may await their replies, and still be followed.
const MAX_CHANGES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Assumed {
    session: Session,
    /// How many requests have been answered.
    answered: usize,
    /// For each unanswered request that changes the session, its reply's number and whether it is an `AUTH`.
    changes: VecDeque<(usize, bool)>,
    /// The last `AUTH` was refused, so the login is not what is assumed.
    is_login_doubtful: bool,
    /// Another change was refused, or the server has ended the session.
    is_doubtful: bool,
    /// A request may have left state that `RESET` does not clear.
    has_lasting_state: bool,
    has_new_login: bool,
    /// Some request has been served that needs a login, if the server demands one.
    has_been_served: bool,
}

impl Assumed {
    pub(super) fn new(session: Session) -> Self {
        Self {
            session,
            ..Self::default()
        }
    }

    /// Takes a request, or its start, whose reply will follow `owed` others. Returns whether it is a subscription.
    pub(super) fn handle_request(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        owed: usize,
    ) -> bool {
        self.has_lasting_state |= Change::may_outlast_reset(behaviour, request);
        let is_cut_short =
            || Arguments::new(request).remaining() != Arguments::new(request).count();
        self.is_doubtful |= match behaviour {
            Behaviour::SetName => is_cut_short() || self.session.is_in_multi(),
            Behaviour::Auth | Behaviour::Hello | Behaviour::Select => is_cut_short(),
            _ => false,
        };
        let Some(change) = Change::of(request) else {
            return false;
        };
        // One that is queued takes effect only if `EXEC` runs it.
        self.is_doubtful |= self.session.is_in_multi()
            && matches!(
                change,
                Change::Select(_)
                    | Change::Auth(_)
                    | Change::Hello { .. }
                    | Change::Mode
                    | Change::Subscription(_)
            );
        self.session.assume_success(&change);
        self.has_new_login |= change.has_login();
        let is_subscription = matches!(change, Change::Subscription(_));
        self.is_doubtful |= self.changes.len() == MAX_CHANGES;
        if !(self.is_doubtful || is_subscription || matches!(change, Change::Exec)) {
            let is_auth = matches!(change, Change::Auth(_));
            self.changes.push_back((self.answered + owed, is_auth));
        }
        is_subscription
    }

    /// Takes the start of a reply that is no push. It `is_matched` if it is known which request it answers.
    #[inline]
    pub(super) fn handle_reply(&mut self, start: &[u8], is_matched: bool) {
        let is_error = start[0] == b'-';
        self.is_doubtful |= is_error && (!is_matched || is_farewell(start));
        self.has_been_served |= !is_error && start != b"+RESET\r\n";
        self.answered += 1;
        if let Some(&(number, is_auth)) = self.changes.front()
            && number < self.answered
        {
            self.changes.pop_front();
            match is_auth {
                true => self.is_login_doubtful = is_error,
                false => self.is_doubtful |= is_error,
            }
        }
    }

    pub(super) fn session(&self) -> &Session {
        &self.session
    }

    /// Whether the server has accepted every change so far.
    pub(super) fn is_certain(&self) -> bool {
        self.changes.is_empty() && !self.is_login_doubtful && !self.is_doubtful
    }

    /// Whether the server is known to serve the session's login, or its lack of one.
    pub(super) fn is_login_accepted(&self) -> bool {
        self.has_been_served && self.is_certain()
    }

    /// Whether the server has accepted a new login since the last call.
    pub(super) fn poll_login(&mut self) -> bool {
        self.is_login_accepted() && std::mem::take(&mut self.has_new_login)
    }

    pub(super) fn has_lasting_state(&self) -> bool {
        self.has_lasting_state
    }
}

/// Whether it is an error after which a server or a gateway closes the connection.
fn is_farewell(error: &[u8]) -> bool {
    let kinds: [&[u8]; 4] = [
        b"-ERR Protocol error",
        b"-ERR max number",
        b"-DENIED",
        b"-ERR rdmux",
    ];
    kinds.iter().any(|kind| error.starts_with(kind))
}
