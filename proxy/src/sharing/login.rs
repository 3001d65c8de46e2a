//! The commands that change a client's identity: `AUTH`, `HELLO`, `SELECT` and `RESET`.
//!
//! The server judges each, and the identity changes only when it has said yes. Logins go to the
//! checker. `HELLO` and `SELECT` go to a lane of the pool that they lead to, where they change nothing.

use std::sync::Arc;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, parse_integer};

use super::checker::Question;
use super::client::Head;
use super::dispatch::{Delay, Step};
use super::identity::{Identity, Login, command};
use super::labels::{Label, MAX_LABEL};
use super::link::Purpose;
use super::{Refusal, Sharing, error_text};
use crate::admission::{Admission, PasswordCheck, refuse_for_want_of_password};

/// The largest request that a server takes whole from a link with no login.
const MAX_CHECKED: usize = 16 << 10;

/// What to do with the checker's answer.
pub(super) enum Then {
    /// It is the probe for a new client.
    Admit(Admission),
    /// It is the probe for a `RESET`.
    Reset,
    /// It is the probe for a request from a client without rights. If a password is still needed,
    /// ask this, or else give the probe's own reply.
    Retry(Option<Vec<u8>>),
    /// Give it to the client.
    Conclude,
    /// It is to the login in the head request.
    Login,
}

impl std::fmt::Debug for Then {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // A request may hold a password.
        f.write_str("Then")
    }
}

/// A `HELLO` that every server reads in the same way.
struct Hello<'a> {
    version: Option<&'a [u8]>,
    login: Option<(&'a [u8], &'a [u8])>,
    name: Option<&'a [u8]>,
}

impl<'a> Hello<'a> {
    fn parse(request: &'a [u8]) -> Option<Self> {
        let mut arguments = Arguments::new(request).skip(1);
        let mut hello = Self {
            version: arguments.next(),
            login: None,
            name: None,
        };
        while let Some(option) = arguments.next() {
            if option.eq_ignore_ascii_case(b"auth") && hello.login.is_none() {
                hello.login = Some((arguments.next()?, arguments.next()?));
            } else if option.eq_ignore_ascii_case(b"setname") && hello.name.is_none() {
                let is_valid =
                    |name: &&[u8]| name.len() <= MAX_LABEL && name.iter().all(u8::is_ascii_graphic);
                hello.name = Some(arguments.next().filter(is_valid)?);
            } else {
                return None;
            }
        }
        let is_known = matches!(hello.version, None | Some(b"2" | b"3"));
        (is_known && request.len() <= MAX_CHECKED).then_some(hello)
    }
}

impl Sharing {
    /// A link that was opened before a password was set keeps its rights. So a client gets to use
    /// one only after a probe, made since it connected, shows that no password is needed.
    pub(super) fn admit(&mut self, key: usize, admission: Admission) {
        self.ask(key, Question::Probe, Then::Admit(admission));
    }

    /// Such a client never reaches a lane, where one long request would get the link closed.
    pub(super) fn dispatch_without_rights(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        use Behaviour::*;
        let request_for_server = match behaviour {
            Auth => return self.dispatch_auth(key, request),
            Hello if self::Hello::parse(request).is_some_and(|hello| hello.login.is_some()) => {
                return self.dispatch_hello(key, request);
            }
            Reset => return self.dispatch_reset(key, request),
            Quit | Http => return Ok(self.dispatch_farewell(key, behaviour)),
            // Were the password lifted at this very moment, these could hold the checker up.
            Block | Apart | Pause | Unpause | Urgent | Wait | WaitAof | Pin => None,
            _ => (request.len() <= MAX_CHECKED && Arguments::new(request).remaining() <= 10)
                .then(|| request.to_vec()),
        };
        self.ask(key, Question::Probe, Then::Retry(request_for_server));
        Err(Delay::Later)
    }

    pub(super) fn dispatch_auth(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        let mut arguments = Arguments::new(request).skip(1);
        let login = match [(); 3].map(|()| arguments.next()) {
            [Some(password), None, _] => Some(Login::new(None, password)),
            [Some(user), Some(password), None] => Some(Login::new(Some(user), password)),
            _ => None,
        };
        match (
            login.filter(|_| request.len() <= MAX_CHECKED),
            self.clients[key].has_rights,
        ) {
            (Some(login), _) => return self.log_in(key, login, request),
            (None, true) => return self.try_pin(key),
            (None, false) => {
                let request = (request.len() <= MAX_CHECKED).then(|| request.to_vec());
                self.ask(key, Question::Probe, Then::Retry(request));
            }
        }
        Err(Delay::Later)
    }

    fn log_in(&mut self, key: usize, login: Arc<Login>, request: &[u8]) -> Result<Step, Delay> {
        self.check_login(key, request)?;
        let identity = Identity {
            login: Some(login),
            ..self.identity(key)
        };
        if identity.database != 0 && self.lane_after_login(key, identity.clone())?.is_none() {
            return Ok(Step::Again);
        }
        self.move_to(key, identity);
        self.leave_other_pool(key);
        self.clients[key].has_rights = true;
        self.reply(key, b"+OK\r\n");
        Ok(Step::Done)
    }

    /// Succeeds once the server has accepted the head request's login.
    fn check_login(&mut self, key: usize, auth: &[u8]) -> Result<(), Delay> {
        if let Head::LoggedIn = self.clients[key].head {
            return Ok(());
        }
        self.ask(key, Question::Login(auth.into()), Then::Login);
        Err(Delay::Later)
    }

    /// A connection stays in its database when it logs in as a user who may not `SELECT` it. No
    /// lane can get there, so this returns `None`, and the client logs in on a link of its own.
    fn lane_after_login(&mut self, key: usize, identity: Identity) -> Result<Option<usize>, Delay> {
        let pool = self.visit_pool(key, identity);
        match self.lane(key, pool, self.main_lane(key)) {
            Err(Delay::Refused(Refusal::Server(_))) if self.clients[key].has_rights => {
                self.leave_other_pool(key);
                self.clients[key].must_pin = true;
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub(super) fn dispatch_hello(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        let Some(hello) = Hello::parse(request) else {
            return self.try_pin(key);
        };
        let Some(version) = hello.version else {
            return self.forward(key, Behaviour::Read, request);
        };
        let mut identity = self.identity(key);
        identity.is_resp3 = version == b"3";
        if let Some((user, password)) = hello.login {
            let login = identity.login.insert(Login::new(Some(user), password));
            self.check_login(key, &login.command())?;
            if self.lane_after_login(key, identity.clone())?.is_none() {
                return Ok(Step::Again);
            }
        }
        let request = match hello.name {
            Some(name) => command(&[b"HELLO", version, b"SETNAME", name]),
            None => command(&[b"HELLO", version]),
        };
        self.switch(key, identity, &request, hello.name)
    }

    pub(super) fn dispatch_select(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        let mut arguments = Arguments::new(request).skip(1);
        let database = arguments.next().filter(|_| arguments.next().is_none());
        let Some(Ok(database)) = database.and_then(parse_integer).map(u32::try_from) else {
            // Every server refuses it.
            return self.forward(key, Behaviour::Read, request);
        };
        let identity = Identity {
            database,
            ..self.identity(key)
        };
        self.switch(key, identity, request, None)
    }

    fn switch(
        &mut self,
        key: usize,
        identity: Identity,
        request: &[u8],
        name: Option<&[u8]>,
    ) -> Result<Step, Delay> {
        let pool = self.visit_pool(key, identity);
        let link = self.lane(key, pool, self.main_lane(key))?;
        let label = name.map(|name| Box::new((Label::Name, name.into())));
        self.send(key, link, request, Purpose::Switch(label));
        if name.is_some() {
            self.restore_name(link);
        }
        self.clients[key].is_suspended = true;
        Ok(Step::Done)
    }

    pub(super) fn handle_switch(&mut self, key: usize, name: Option<Vec<u8>>, is_error: bool) {
        let client = &mut self.clients[key];
        client.is_suspended = false;
        if let (Some(other), false) = (&mut client.other_pool, is_error) {
            std::mem::swap(other, &mut client.pool);
            client.has_rights = true;
            if let Some(name) = name {
                client.labels.set(Label::Name, name);
            }
        }
        self.leave_other_pool(key);
    }

    pub(super) fn dispatch_reset(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        let is_malformed = Arguments::new(request).remaining() > 1;
        match (
            is_malformed || self.checker.lacks_reset,
            self.clients[key].has_rights,
        ) {
            (true, true) if is_malformed => return self.forward(key, Behaviour::Read, request),
            // It may work all the same, for this user or after an upgrade.
            (true, true) => return self.try_pin(key),
            (true, false) => self.ask(key, Question::Probe, Then::Retry(None)),
            (false, _) => {
                self.abandon_lease(key);
                self.reset_routing(key);
                self.ask(key, Question::Probe, Then::Reset);
            }
        }
        Err(Delay::Later)
    }

    pub(super) fn handle_answer(&mut self, key: usize, then: Then, reply: &[u8]) {
        self.wake(key);
        let is_demanded = match (&then, PasswordCheck::of(reply)) {
            (Then::Conclude | Then::Login, _) => false,
            (_, PasswordCheck::Unclear) => return self.dismiss_with(key, &error_text(reply)),
            (_, check) => check == PasswordCheck::Demanded,
        };
        match then {
            Then::Admit(Admission::IfPasswordIsDemanded) if !is_demanded => {
                self.dismiss_with(key, refuse_for_want_of_password());
            }
            Then::Retry(Some(request)) if is_demanded => {
                self.ask(key, Question::Anonymous(request), Then::Conclude)
            }
            Then::Retry(None) if is_demanded => self.conclude(key, reply),
            Then::Admit(_) | Then::Retry(_) => self.clients[key].has_rights = !is_demanded,
            Then::Reset => {
                self.move_to(key, Identity::default());
                let client = &mut self.clients[key];
                client.has_rights = !is_demanded;
                client.labels.set(Label::Name, Vec::new());
                self.conclude(key, b"+RESET\r\n");
            }
            Then::Login if reply == b"+OK\r\n" => self.clients[key].head = Head::LoggedIn,
            // The password has just been lifted, and the command has run on the wrong link.
            Then::Conclude if !reply.starts_with(b"-") => self.dismiss(key),
            Then::Login | Then::Conclude => self.conclude(key, reply),
        }
    }
}
