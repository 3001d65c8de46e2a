//! The commands that change a client's identity: `AUTH`, `HELLO`, `SELECT` and `RESET`.
//!
//! The server judges each, and the identity changes only when it has said yes. Logins go to the
//! checker. `HELLO` and `SELECT` go to a lane of the pool that they lead to, where they change
//! nothing.
//!
//! A *probe* asks the server, on the checker, whether a new connection needs a password.

use std::sync::Arc;
use std::{fmt, mem};

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Arguments;
use rdmux_protocol::session::{Change, Identity};

use super::naming;
use crate::binding::{Binding, Traffic};
use crate::context::Context;
use crate::driver::{Admission, LinkId, PasswordCheck, refuse_remote_client};
use crate::io::{Outcome, Refusal, Step, Stop, Wait};
use crate::links::checker::Question;
use crate::links::{Label, Signature};
use crate::replies::Note;
use crate::resp::{OK, command, error_line};
use crate::routing::Restriction;
use crate::routing::facade;

/// The largest request that a server takes whole from a link with no login.
const MAX_CHECKED: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Login {
    /// Whether the client has logged in, or needs no login.
    is_authenticated: bool,
    /// A `WATCH` has been refused for want of a login that works, and the client may not know that yet.
    has_refused_watch: bool,
    /// It is admitted only because the server demands a password, and has yet to give one. The first probe may
    /// have been answered by the server's TCP port or from memory, so every later one is a test of that too.
    is_on_trial: bool,
    /// It may use a server only if that demands a password.
    needs_password: bool,
    /// It is such a client, and a pause has taken it to a server that has yet to show that.
    must_be_readmitted: bool,
    /// One of its requests has been turned down for want of a login that works.
    has_been_refused: bool,
    /// Its user has changed with no lane to compare with the server that it had used.
    is_adrift: bool,
    stage: Stage,
}

/// What the checker is being asked, or has said, for the client's next request.
enum Stage {
    Idle,
    /// A new client has come during a pause, and its probe is for whichever server is in use after that.
    Postponed,
    /// The probe for a new client.
    Admitting,
    /// The same, for one that a pause has moved.
    Readmitting,
    /// The probe for a `RESET`.
    Resetting,
    /// The probe for a request from a client that is not authenticated. If a password is still
    /// needed, this request is then put to the server for its error. With no request, the client
    /// gets the probe's own reply.
    Retrying(Option<Arc<[u8]>>),
    /// The request of a client that is not authenticated has been put to the server, and the client
    /// gets the reply.
    Asking,
    /// The `AUTH` in the client's request is being checked.
    Checking {
        /// It is the sentinels' login, which a client may give to the proxy as a sentinel.
        is_sentinels: bool,
    },
    /// The server has refused the sentinels' login. The request succeeds, and gives the client no right.
    ForSentinel,
    Accepted,
    /// That login has worked and its lane is open, and the probe for a client on trial must show that it was needed.
    Confirming(Witness),
    Confirmed(Witness),
}

/// The lane that was open when a probe was sent, and its signature if that has a run id.
type Witness = (LinkId, Option<Arc<Signature>>);

/// What the checker's answer means for the client.
#[derive(Debug)]
pub(super) enum Verdict {
    /// Its next request can be dispatched.
    Proceed,
    /// The checker is being asked something more.
    Pending,
    /// This is the reply to its next request.
    Reply(Arc<[u8]>),
    /// It must be closed, with this error if there is one.
    Close(Option<Vec<u8>>),
}

impl Login {
    pub(super) fn new(admission: Admission) -> Self {
        Self {
            is_authenticated: false,
            has_refused_watch: false,
            is_on_trial: admission == Admission::IfPasswordIsDemanded,
            needs_password: admission == Admission::IfPasswordIsDemanded,
            must_be_readmitted: false,
            has_been_refused: false,
            is_adrift: false,
            stage: Stage::Postponed,
        }
    }

    /// Returns what a new client must wait for, or `None` if it is not new.
    ///
    /// A link that was opened before a password was set keeps its rights. So a client gets to use
    /// one only after a probe, made since it connected, shows that no password is needed.
    pub(super) fn admit(&mut self, binding: &Binding, cx: &mut Context) -> Option<Wait> {
        match self.stage {
            Stage::Postponed if cx.io.is_paused => Some(Wait::Resume),
            Stage::Postponed => {
                cx.checker.ask(binding.client(), Question::Probe);
                self.stage = Stage::Admitting;
                Some(Wait::LoginCheck)
            }
            _ => None,
        }
    }

    /// Whether nothing has been asked or learned for the client's next request.
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle | Stage::Postponed)
    }

    pub(super) fn forget_server(&mut self) {
        self.is_adrift = false;
        self.must_be_readmitted = self.needs_password && !self.is_on_trial;
    }

    /// Succeeds unless a pause has moved the client to a server that might not let it in.
    #[inline]
    pub(super) fn readmit(&mut self, binding: &Binding, cx: &mut Context) -> Result<(), Stop> {
        match self.must_be_readmitted {
            true => self.ask(Question::Probe, Stage::Readmitting, binding, cx),
            false => Ok(()),
        }
    }

    pub(super) fn is_authenticated(&self) -> bool {
        self.is_authenticated
    }

    pub(super) fn is_adrift(&self) -> bool {
        self.is_adrift
    }

    pub(super) fn note_refused_watch(&mut self) {
        self.has_refused_watch = true;
    }

    /// Whether a request could start a transaction that a refused `WATCH` was to guard. A client shows that
    /// it has done with that `WATCH` by `UNWATCH`, or by logging in again.
    #[inline]
    pub(super) fn forbids(&mut self, behaviour: Behaviour) -> bool {
        use Behaviour::*;
        self.has_refused_watch =
            self.has_refused_watch && !matches!(behaviour, Unwatch | Auth | Hello | Reset);
        self.has_refused_watch && matches!(behaviour, Multi | Pin)
    }

    /// Notes that the server has accepted a `HELLO` or a `SELECT` on a lane.
    pub(super) fn handle_switch(&mut self) {
        self.is_authenticated = true;
    }

    /// Forgets what was learned for a request that is done with.
    pub(super) fn end_request(&mut self) {
        self.stage = Stage::Idle;
    }

    /// Takes `AUTH`, `HELLO`, `SELECT` or `RESET`, or any request of a client that is not
    /// authenticated. The client must await no replies.
    pub(super) fn dispatch(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        let change = Change::of(request).filter(|_| request.len() <= MAX_CHECKED);
        match (change, behaviour) {
            (change, _) if matches!(self.stage, Stage::ForSentinel) => {
                Ok(greet_as_sentinel(change, behaviour, request, binding, cx))
            }
            (Some(Change::Reset), _) if cx.checker.can_reset() => {
                self.ask(Question::Probe, Stage::Resetting, binding, cx)
            }
            (Some(change @ Change::Auth(_)), _) => self.log_in(&change, request, binding, cx),
            (Some(change @ Change::Hello { .. }), _) if self.may_share_hello(&change, request) => {
                self.say_hello(change, request, binding, cx)
            }
            (change, _)
                if !self.is_authenticated && is_sentinel_greeting(behaviour, request, cx) =>
            {
                Ok(greet_as_sentinel(change, behaviour, request, binding, cx))
            }
            _ if !self.is_authenticated => {
                self.ask_unauthenticated(behaviour, request, binding, cx)
            }
            (Some(change @ Change::Select(_)), _) => switch(change, request, None, binding, cx),
            (None, Behaviour::Hello) if Arguments::new(request).remaining() == 1 => {
                let is_resp3 = binding.session().identity().is_resp3;
                let version = if is_resp3 { b"3" } else { b"2" };
                let change = Change::of(&command(&[b"HELLO", version]));
                change.map_or(Ok(Step::Pin), |it| switch(it, request, None, binding, cx))
            }
            // The request is malformed, and every server refuses it, so it cannot change the lane.
            (None, Behaviour::Select | Behaviour::Reset) => share(request, binding, cx),
            _ => Ok(Step::Pin),
        }
    }

    fn may_share_hello(&self, change: &Change, request: &[u8]) -> bool {
        let has_login = matches!(change, Change::Hello { login: Some(_), .. });
        Hello::parse(request).is_some() && (self.is_authenticated || has_login)
    }

    /// Answers a client that is not authenticated, by way of the checker. Such a client must never
    /// reach a lane, where one long request would get the link closed.
    fn ask_unauthenticated(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        binding: &Binding,
        cx: &mut Context,
    ) -> Outcome {
        use Behaviour::*;
        // If the password were removed at this very moment, these commands would run, and could
        // hold the checker up.
        let is_harmless = !matches!(
            behaviour,
            Block | Apart | Pause | Unpause | Urgent | Wait | WaitAof | Pin
        );
        let is_small = request.len() <= MAX_CHECKED && Arguments::new(request).remaining() <= 10;
        let is_open = Restriction::of(request).is_none();
        let request = (is_harmless && is_small && is_open).then(|| request.into());
        self.ask(Question::Probe, Stage::Retrying(request), binding, cx)
    }

    fn ask<T>(
        &mut self,
        question: Question,
        stage: Stage,
        binding: &Binding,
        cx: &mut Context,
    ) -> Result<T, Stop> {
        cx.checker.ask(binding.client(), question);
        self.stage = stage;
        Err(Wait::LoginCheck.into())
    }

    fn log_in(
        &mut self,
        change: &Change,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        self.check(request, binding, cx)?;
        binding.end_lease(cx);
        let identity = binding.session().identity().after(change);
        // The lane is opened now, while the login works, since its password may soon be withdrawn.
        let needs_lane = identity.database != 0;
        match self.lane_for(identity, binding, cx) {
            Ok(Some(lane)) => binding.note_use(lane, cx),
            Ok(None) => return Ok(Step::Pin),
            Err(Stop::Refused(Refusal::NoLink(_) | Refusal::NoRoom(_)))
                if !needs_lane && !self.is_on_trial =>
            {
                self.is_adrift |= binding.anchor().has_used_server();
            }
            Err(stop) => return Err(stop),
        }
        binding.apply(change, OK, cx);
        self.is_authenticated = true;
        Ok(Step::Reply(OK.into()))
    }

    /// The main lane of the identity that a login leads to, or `None` if the client must log in on a link of its own:
    ///
    /// - A connection stays in its database when it logs in as a user who may not `SELECT` it. No lane can get into
    ///   that state.
    /// - The new user may be unable to show that its links reach the server that the client has used.
    fn lane_for(
        &mut self,
        identity: Identity,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<Option<LinkId>, Stop> {
        binding.visit(identity, cx);
        let lane = match binding.main_lane(cx) {
            Err(Stop::Refused(Refusal::Server(_))) => return Ok(None),
            result => result?,
        };
        if self.is_on_trial {
            self.confirm(lane, binding, cx)?;
        }
        self.is_on_trial = false;
        let signatures = binding.anchor().signature().zip(cx.links[lane].signature());
        let is_doubtful = signatures.is_some_and(|(old, new)| !old.is_comparable(new));
        Ok((!is_doubtful || !self.is_authenticated || !cx.server.may_move(&cx.io)).then_some(lane))
    }

    /// Succeeds once a probe has shown that the lane's server demands a password. The probe comes last, so that a server
    /// that starts after it ends the client by ending that lane.
    ///
    /// Where RDMA links are scarce, the checker takes the lane's place. Another probe would do so again, so the next
    /// lane must show that it has the same server.
    fn confirm(&mut self, lane: LinkId, binding: &Binding, cx: &mut Context) -> Result<(), Stop> {
        let signature = cx.links[lane]
            .signature()
            .filter(|it| it.has_run_id())
            .cloned();
        match &self.stage {
            Stage::Confirmed((old, known))
                if *old == lane || known.is_some() && *known == signature =>
            {
                Ok(())
            }
            Stage::Confirmed(_) if signature.is_none() && cx.io.streams.must_drain(lane) => {
                let error = "ERR rdmux has no room at Valkey to check this login. Give it more RDMA links or a TCP port, \
                             or allow the user +info";
                Err(Refusal::NoRoom(error.into()).into())
            }
            _ => self.ask(
                Question::Probe,
                Stage::Confirming((lane, signature)),
                binding,
                cx,
            ),
        }
    }

    /// Succeeds once the server has accepted this `AUTH`.
    fn check(&mut self, auth: &[u8], binding: &Binding, cx: &mut Context) -> Result<(), Stop> {
        match self.stage {
            Stage::Accepted | Stage::Confirmed(_) => Ok(()),
            _ => {
                let sentinels = cx.io.settings.sentinel_login.as_ref();
                let is_sentinels = matches!(
                    (Change::of(auth), sentinels),
                    (Some(Change::Auth(given)), Some(it)) if given.to_request() == it.to_request()
                );
                let stage = Stage::Checking { is_sentinels };
                self.ask(Question::Login(auth.into()), stage, binding, cx)
            }
        }
    }

    fn say_hello(
        &mut self,
        change: Change,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        let Some(Hello { version, name }) = Hello::parse(request) else {
            return Ok(Step::Pin);
        };
        if let Change::Hello {
            login: Some(login), ..
        } = &change
        {
            let auth = command(&[b"AUTH", login.user().unwrap_or_default(), login.password()]);
            self.check(&auth, binding, cx)?;
            let identity = binding.session().identity().after(&change);
            if (self.is_authenticated || self.is_on_trial)
                && self.lane_for(identity, binding, cx)?.is_none()
            {
                return Ok(Step::Pin);
            }
        }
        let request = match name {
            Some(name) => command(&[b"HELLO", version, b"SETNAME", name]),
            None => command(&[b"HELLO", version]),
        };
        switch(change, &request, name, binding, cx)
    }

    pub(super) fn handle_answer(
        &mut self,
        reply: Arc<[u8]>,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Verdict {
        let stage = mem::replace(&mut self.stage, Stage::Idle);
        let is_demanded = match (&stage, PasswordCheck::of(&reply)) {
            (Stage::Asking | Stage::Checking { .. }, _) => false,
            (_, PasswordCheck::Unclear) => return Verdict::Close(Some(reply.to_vec())),
            (_, check) => check == PasswordCheck::Demanded,
        };
        self.has_been_refused |= match stage {
            Stage::Retrying(_) => is_demanded,
            Stage::Checking { .. } => *reply != *OK,
            _ => false,
        };
        match stage {
            Stage::Admitting | Stage::Retrying(_) | Stage::Resetting | Stage::Confirming(_)
                if self.is_on_trial && !is_demanded =>
            {
                return Verdict::Close(Some(error_line(refuse_remote_client())));
            }
            Stage::Readmitting if is_demanded => self.must_be_readmitted = false,
            Stage::Readmitting => return Verdict::Close(Some(error_line(refuse_remote_client()))),
            Stage::Retrying(Some(request)) if is_demanded => {
                let client = binding.client();
                cx.checker.ask(client, Question::Anonymous(client, request));
                self.stage = Stage::Asking;
                return Verdict::Pending;
            }
            Stage::Retrying(None) if is_demanded => return Verdict::Reply(reply),
            Stage::Admitting | Stage::Retrying(_) => self.is_authenticated = !is_demanded,
            Stage::Resetting => {
                if !binding.end_lease(cx) {
                    binding.close_lease(cx);
                }
                binding.apply(&Change::Reset, OK, cx);
                binding.set_label(Label::Name, b"", cx);
                binding.let_go_of_anchor();
                self.is_adrift |= binding.anchor().has_used_server();
                self.is_authenticated = !is_demanded;
                return Verdict::Reply(b"+RESET\r\n"[..].into());
            }
            Stage::Confirming(it) => self.stage = Stage::Confirmed(it),
            Stage::Checking { .. } if *reply == *OK => self.stage = Stage::Accepted,
            // The password has just been removed, so the command may have run on the checker.
            Stage::Asking if !reply.starts_with(b"-") => return Verdict::Close(None),
            Stage::Checking { is_sentinels: true } => self.stage = Stage::ForSentinel,
            Stage::Checking { .. } | Stage::Asking => return Verdict::Reply(reply),
            Stage::Idle
            | Stage::Postponed
            | Stage::Accepted
            | Stage::Confirmed(_)
            | Stage::ForSentinel => {}
        }
        Verdict::Proceed
    }

    pub(super) fn is_stranger(&self) -> bool {
        self.has_been_refused && !self.is_authenticated
    }

    pub(super) fn is_admitting(&self) -> bool {
        matches!(self.stage, Stage::Postponed | Stage::Admitting)
    }

    pub(super) fn is_resetting(&self) -> bool {
        matches!(self.stage, Stage::Resetting)
    }
}

/// Whether it is one of the requests with which a library opens any connection, a sentinel's too. A sentinel often
/// has no password where its server has one.
fn is_sentinel_greeting(behaviour: Behaviour, request: &[u8], cx: &Context) -> bool {
    cx.io.settings.sentinel_service.is_some()
        && match behaviour {
            Behaviour::Hello => Hello::parse(request).is_some(),
            Behaviour::SetName | Behaviour::SetInfo | Behaviour::UnknownClient => true,
            _ => false,
        }
}

fn greet_as_sentinel(
    change: Option<Change>,
    behaviour: Behaviour,
    request: &[u8],
    binding: &mut Binding,
    cx: &mut Context,
) -> Step {
    let hello = change.filter(|_| behaviour == Behaviour::Hello);
    let Some(Hello { version, .. }) = hello.and_then(|_| Hello::parse(request)) else {
        return Step::Reply(facade::sentinel::greeting(behaviour).into());
    };
    if let Some(change) = Change::of(&command(&[b"HELLO", version])) {
        binding.end_lease(cx);
        binding.apply(&change, OK, cx);
    }
    Step::Reply(facade::sentinel::hello(version == b"3").into_bytes().into())
}

fn share(request: &[u8], binding: &mut Binding, cx: &mut Context) -> Outcome {
    let link = binding.ordinary_link(Traffic::default(), cx)?;
    binding.send(link, request, None, cx);
    Ok(Step::Done)
}

fn switch(
    change: Change,
    request: &[u8],
    name: Option<&[u8]>,
    binding: &mut Binding,
    cx: &mut Context,
) -> Outcome {
    binding.end_lease(cx);
    binding.visit(binding.session().identity().after(&change), cx);
    let link = binding.main_lane(cx)?;
    let note = Note::Switch(change, name.map(Into::into));
    binding.send(link, request, Some(note), cx);
    if name.is_some() {
        naming::restore_name(link, cx);
    }
    Err(Wait::Answer.into())
}

/// A `HELLO` that every server reads in the same way.
struct Hello<'a> {
    version: &'a [u8],
    name: Option<&'a [u8]>,
}

impl<'a> Hello<'a> {
    fn parse(request: &'a [u8]) -> Option<Self> {
        let mut arguments = Arguments::new(request).skip(1);
        let version = arguments.next().filter(|it| matches!(*it, b"2" | b"3"))?;
        let (mut has_login, mut name) = (false, None);
        let is_valid = |it: &&[u8]| it.iter().all(u8::is_ascii_graphic);
        while let Some(option) = arguments.next() {
            if option.eq_ignore_ascii_case(b"auth") && !has_login {
                has_login = arguments.nth(1).map(|_| true)?;
            } else if option.eq_ignore_ascii_case(b"setname") && name.is_none() {
                name = Some(arguments.next().filter(is_valid)?);
            } else {
                return None;
            }
        }
        Some(Self { version, name })
    }
}

/// Written by hand, since a stage may hold a request with a password in it.
impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stage")
    }
}
