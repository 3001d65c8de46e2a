//! The requests that a relayed client's link must not get as they are.
//!
//! - A request that names an [alias](crate::routing::aliases) waits until that can be replaced by a real id.
//! - A `WAIT` must not vouch for writes that went on other links, or to another server.
//! - A remote client must not run what the server [keeps for local ones](crate::routing::restriction).
//!
//! Replies on a relayed link cannot be counted, so the proxy can add none. To refuse a request, it sends in its
//! place a command that the server refuses in its turn, and whose name gives the reason.

use std::mem;
use std::sync::Arc;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, Limits, Request, RequestScanner, encode_inline};
use rdmux_protocol::session::Session;

use super::Handover;
use super::meter::may_write;
use crate::binding::{Cover, LEFT_BEHIND};
use crate::buffers::Unused;
use crate::context::Context;
use crate::driver::{ClientId, LinkId};
use crate::links::checker::{Answer, Question};
use crate::resp::command;
use crate::routing::{Restriction, Translation, is_one_of};

const UNCOVERED: &[u8] =
    b"rdmux cannot wait for writes made before this connection was pinned; reconnect";
/// Every other command is passed on as it comes.
const NAMES: [&str; 6] = ["client", "config", "debug", "module", "wait", "waitaof"];
/// A request longer than this is judged by its start.
const MAX_HELD: usize = 128 << 10;
/// What a server answers with a protocol error and a close, as an array and as an inline command.
const BAD_ARRAY: &[u8] = b"*x\r\n";
const BAD_LINE: &[u8] = b"\"\r\n";

#[derive(Debug)]
pub(super) struct Guard {
    client: ClientId,
    cover: Cover,
    /// Until the client's next write.
    is_write_left_behind: bool,
    rights: Rights,
    held: Unused,
    scanner: RequestScanner,
    state: State,
}

/// What is known of the restricted commands that the client may run.
#[derive(Debug)]
enum Rights {
    /// It is local, so the server is the judge.
    All,
    Unknown,
    Asked,
    /// The server's settings, which cannot change while it runs, or its refusal to give them.
    Settings(Arc<[u8]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Scanning,
    /// The start of the current request has been passed on, and so is the rest.
    Streaming,
    /// The current request has been replaced, and the rest of it is dropped.
    Skipping,
    /// The first request that is held waits for another client to be pinned, or for the checker.
    Waiting,
    /// A local client's request was malformed. The server is the judge of that, so everything is passed on.
    Lost,
    /// A remote client's was. A lenient server could find any command in what follows, so that is dropped.
    Ended {
        /// Part of it has been sent, so the server waits for the rest.
        is_midway: bool,
    },
}

impl Guard {
    /// One that only replaces aliases.
    pub(super) fn new(client: ClientId) -> Self {
        Self {
            client,
            cover: Cover::WaitAndWaitAof,
            is_write_left_behind: false,
            rights: Rights::All,
            held: Unused::default(),
            scanner: RequestScanner::default(),
            state: State::Scanning,
        }
    }

    /// A local client whose writes are covered needs none.
    pub(super) fn if_needed(client: ClientId, from: &Handover) -> Option<Self> {
        let is_needed =
            from.cover < Cover::WaitAndWaitAof || from.is_write_left_behind || from.is_remote;
        is_needed.then(|| Self {
            cover: from.cover,
            is_write_left_behind: from.is_write_left_behind,
            rights: match from.is_remote {
                true => Rights::Unknown,
                false => Rights::All,
            },
            ..Self::new(client)
        })
    }

    pub(super) fn is_write_left_behind(&self) -> bool {
        self.is_write_left_behind
    }

    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Whether a request waits. If so, [`filter`](Self::filter) must be called again when the client is woken.
    pub(super) fn is_waiting(&self) -> bool {
        self.state == State::Waiting
    }

    /// Whether the server waits for what will never be sent, so that our half of the link should be ended.
    pub(super) fn has_ended(&self) -> bool {
        self.state == State::Ended { is_midway: true }
    }

    /// Whether the rest of the current value can go to the link unseen.
    pub(super) fn may_splice(&self) -> bool {
        self.state == State::Streaming && self.held.is_empty()
    }

    pub(super) fn skip(&mut self, count: usize) {
        self.scanner.skip(count);
    }

    pub(super) fn handle_answer(&mut self, answer: Answer) {
        self.rights = Rights::Settings(answer.unwrap_or_default());
    }

    /// Writes what may be sent to the link, and holds the rest.
    pub(super) fn filter(
        &mut self,
        fresh: &[u8],
        session: &Session,
        link: LinkId,
        cx: &mut Context,
    ) {
        let mut held = mem::take(&mut self.held);
        let used = self.pass(held.followed_by(fresh), session, link, cx);
        held.keep_rest(fresh, used, cx.io.budget.account());
        self.held = held;
    }

    /// Returns how many of the bytes are done with.
    fn pass(&mut self, bytes: &[u8], session: &Session, link: LinkId, cx: &mut Context) -> usize {
        let (mut written, mut used) = (0, 0);
        let is_remote = !matches!(self.rights, Rights::All);
        while !matches!(self.state, State::Lost | State::Ended { .. }) {
            let rest = &bytes[used..];
            let request = match self.scanner.scan(rest, &Limits::NONE) {
                Ok(request) => request,
                Err(_) if is_remote => {
                    cx.links[link].write(&bytes[written..used], &mut cx.io);
                    let is_midway = self.state == State::Streaming;
                    if !is_midway {
                        cx.links[link].write(BAD_ARRAY, &mut cx.io);
                    }
                    self.state = State::Ended { is_midway };
                    break;
                }
                Err(_) => {
                    self.state = State::Lost;
                    break;
                }
            };
            let mut line = Vec::new();
            let translation = match (self.state, request) {
                (State::Streaming, _) | (_, Some(Request::Empty(_))) => Translation::Unchanged,
                (State::Skipping, _) => Translation::Changed(Vec::new()),
                (_, Some(Request::Array(length))) => self.translate(&rest[..length], session, cx),
                (_, Some(Request::Inline(end))) => match encode_inline(&rest[..end], &mut line) {
                    Ok(()) => self.translate(&line, session, cx),
                    Err(_) if is_remote && !starts_harmlessly(rest) => {
                        Translation::Changed(BAD_LINE.into())
                    }
                    Err(_) => Translation::Unchanged,
                },
                (_, None) if !rest.starts_with(b"*") => break,
                (_, None) if is_harmless(rest) => self.translate(rest, session, cx),
                (_, None) if rest.len() > MAX_HELD => self.restrict(rest, session, cx),
                (_, None) => break,
            };
            let (start, mut state) = (used, State::Streaming);
            if !matches!(translation, Translation::Pending) {
                used += self.scanner.release();
            }
            match translation {
                Translation::Unchanged => {}
                Translation::Changed(replacement) => {
                    cx.links[link].write(&bytes[written..start], &mut cx.io);
                    cx.links[link].write(&replacement, &mut cx.io);
                    (written, state) = (used, State::Skipping);
                }
                Translation::Pending => {
                    self.state = State::Waiting;
                    break;
                }
            }
            if request.is_none() {
                self.state = state;
                break;
            }
            self.scanner.reset();
            self.state = State::Scanning;
        }
        match self.state {
            State::Lost => used = bytes.len(),
            State::Ended { .. } => (written, used) = (bytes.len(), bytes.len()),
            _ => {}
        }
        // A link that cannot be written to is about to end, which its next read reports.
        let _ = cx.links[link].write_now(&bytes[written..used], &mut cx.io);
        used
    }

    #[inline]
    fn translate(&mut self, request: &[u8], session: &Session, cx: &mut Context) -> Translation {
        if self.is_write_left_behind && !request.is_empty() {
            let behaviour = Behaviour::of(request);
            if Cover::needed_by(behaviour) > Cover::Neither {
                return Translation::Changed(command(&[LEFT_BEHIND.as_bytes()]));
            }
            self.is_write_left_behind = !may_write(behaviour);
        }
        if request.is_empty() || is_harmless(request) {
            return Translation::Unchanged;
        } else if Cover::needed_by(Behaviour::of(request)) > self.cover {
            return Translation::Changed(command(&[UNCOVERED]));
        }
        match self.restrict(request, session, cx) {
            Translation::Unchanged => cx.aliases.translate(request, self.client, &mut cx.io),
            translation => translation,
        }
    }

    /// Judges a request, or its start, by whether the client may run it from where it is.
    fn restrict(&mut self, request: &[u8], session: &Session, cx: &mut Context) -> Translation {
        match (Restriction::of(request), &self.rights) {
            (None, _) | (_, Rights::All) => Translation::Unchanged,
            (_, Rights::Unknown) => {
                let login = session.identity().login.clone();
                cx.checker.ask(self.client, Question::Restrictions(login));
                self.rights = Rights::Asked;
                Translation::Pending
            }
            (_, Rights::Asked) => Translation::Pending,
            (Some(restriction), Rights::Settings(settings)) => {
                let refusal = restriction.refusal(settings);
                // The client may log in as a user who can ask.
                if !settings.starts_with(b"*") && !settings.starts_with(b"%") {
                    self.rights = Rights::Unknown;
                }
                refusal.map_or(Translation::Unchanged, |reason| {
                    Translation::Changed(command(&[reason.as_bytes()]))
                })
            }
        }
    }
}

/// Whether the name of a request has arrived, and is none of those that need a look.
#[inline]
fn is_harmless(request: &[u8]) -> bool {
    (Arguments::new(request).next()).is_some_and(|name| {
        !matches!(
            name.first().map(|it| it | 0x20),
            Some(b'c' | b'd' | b'm' | b'w')
        ) || !is_one_of(name, &NAMES)
    })
}

/// The same for an inline command whose quotes servers read in different ways.
fn starts_harmlessly(line: &[u8]) -> bool {
    let name = line.split(|&byte| byte == b' ').next().unwrap_or_default();
    !name.is_empty() && name.iter().all(u8::is_ascii_alphabetic) && !is_one_of(name, &NAMES)
}
