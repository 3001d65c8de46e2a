//! What the server remembers of a connection, followed from its replies.

use std::collections::{HashSet, VecDeque};

use bytes::Bytes;
use rdmux_protocol::command::{Behaviour, Table};
use rdmux_protocol::resp::{Arguments, parse_integer};

use crate::{Command, Config, Error, Pipeline, Protocol, Result};

/// The commands that subscribe and unsubscribe, by kind of subscription.
const SUBSCRIBING: [[&str; 2]; 3] = [
    ["subscribe", "unsubscribe"],
    ["psubscribe", "punsubscribe"],
    ["ssubscribe", "sunsubscribe"],
];

#[derive(Debug)]
pub(crate) struct Session {
    /// Its login, database and protocol follow the commands that change them.
    pub(crate) config: Config,
    /// The arguments of the `AUTH` that gives a new link its login. Unlike the config's, they can be
    /// any bytes.
    login: Vec<Vec<u8>>,
    state: State,
    /// A link that has ended carried writes that no `WAIT` can now speak for.
    has_lost_writes: bool,
    pushes: VecDeque<Bytes>,
    pushed_bytes: usize,
}

/// What a new link would not have.
#[derive(Debug, Default)]
struct State {
    is_in_multi: bool,
    is_watching: bool,
    has_flags: bool,
    has_written: bool,
    subscriptions: [HashSet<Vec<u8>>; 3],
    /// How many confirmations the current command has had, and needs.
    confirmations: Option<(usize, usize)>,
}

/// What a batch of requests involves.
#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) count: usize,
    /// It has a timeout of its own.
    pub(crate) may_block: bool,
    /// It has a command that the client does not know, which could hold up a shared link.
    pub(crate) has_unknown: bool,
    /// It must get through while the server is running a script or is paused.
    pub(crate) is_urgent: bool,
    has_wait: bool,
    has_written: bool,
    /// It leaves state on its connection, or depends on some.
    pub(crate) is_stateful: bool,
}

impl Survey {
    /// Refuses the batches whose replies could not be told apart.
    pub(crate) fn of(mut batch: &[u8], mut is_in_multi: bool) -> Result<Self> {
        use Behaviour::*;
        let mut survey = Self::default();
        while !batch.is_empty() {
            let request = crate::command::split_request(&mut batch)?;
            survey.count += 1;
            match Behaviour::of(request) {
                Read | SetName | GetName | SetInfo | Unwatch | Apart | Pause => {}
                Write | Script => survey.has_written = true,
                Unknown => {
                    survey.has_unknown |= !Table::is_shareable_module_command(request);
                    survey.has_written = true;
                }
                Block => {
                    survey.may_block |= !is_in_multi;
                    survey.has_written = true;
                }
                Urgent | Unpause => survey.is_urgent = true,
                Wait | WaitAof => {
                    survey.may_block |= !is_in_multi;
                    survey.is_stateful |= !survey.has_written;
                    survey.has_wait = true;
                }
                Multi => is_in_multi = true,
                Exec => is_in_multi = false,
                // Unlike EXEC, it leaves the transaction open if it is refused.
                Discard => (is_in_multi, survey.is_stateful) = (false, true),
                Pin if is_uncountable(request) => {
                    return Err(Error::Misuse(
                        "this command does not get one reply; send it on a Stream",
                    ));
                }
                Auth | Hello | Select if is_in_multi => {
                    return Err(Error::Misuse(
                        "send AUTH, HELLO and SELECT outside a transaction",
                    ));
                }
                Pin if is_in_multi && subscribing(request).is_some() => {
                    return Err(Error::Misuse("subscribe outside a transaction"));
                }
                _ => survey.is_stateful = true,
            }
        }
        survey.is_stateful |= is_in_multi;
        Ok(survey)
    }
}

impl Session {
    pub(crate) fn new(config: Config) -> Self {
        let login = match (config.user.as_deref(), config.password.as_deref()) {
            (Some(user), password) => vec![user.into(), password.unwrap_or("").into()],
            (None, password) => password.into_iter().map(Into::into).collect(),
        };
        Self {
            config,
            login,
            state: State::default(),
            has_lost_writes: false,
            pushes: VecDeque::new(),
            pushed_bytes: 0,
        }
    }

    pub(crate) fn survey(&self, batch: &[u8]) -> Result<Survey> {
        Survey::of(batch, self.state.is_in_multi)
    }

    /// Call just before a batch is sent. A `WAIT` on a new link would vouch for the old one's writes.
    pub(crate) fn check_wait(&mut self, survey: &Survey) -> Result<()> {
        if survey.has_wait && std::mem::take(&mut self.has_lost_writes) {
            return Err(Error::StateLost);
        }
        self.state.has_written |= survey.has_written;
        Ok(())
    }

    /// The commands that give a new link its login, protocol and database.
    pub(crate) fn greeting(&self) -> Pipeline {
        let (config, mut greeting) = (&self.config, Pipeline::new());
        if !self.login.is_empty() {
            greeting.push(self.login.iter().fold(Command::new("AUTH"), Command::arg));
        }
        if config.protocol == Protocol::Resp3 {
            greeting.push(["HELLO", "3"]);
        }
        if config.database != 0 {
            greeting.push(Command::new("SELECT").number(config.database));
        }
        greeting
    }

    /// Forgets the link's state, and says whether it had any.
    pub(crate) fn handle_loss(&mut self) -> bool {
        let had_subscriptions = self.is_subscribed();
        let state = std::mem::take(&mut self.state);
        self.has_lost_writes |= state.has_written;
        state.is_in_multi || state.is_watching || state.has_flags || had_subscriptions
    }

    /// Takes a frame that arrived while `request` awaited its reply. Returns it if it is that reply.
    pub(crate) fn handle_frame(
        &mut self,
        request: Option<&[u8]>,
        frame: Bytes,
    ) -> Result<Option<Bytes>> {
        let asked = request.and_then(subscribing);
        let is_aside = match frame.first() {
            Some(b'>') => true,
            Some(b'*') => {
                self.config.protocol == Protocol::Resp2 && (self.is_subscribed() || asked.is_some())
            }
            _ => false,
        };
        let mut words = Arguments::new(&frame);
        let kind = is_aside.then(|| words.next()).flatten().unwrap_or_default();
        if let Some((set, action)) = position(kind) {
            let subscriptions = &mut self.state.subscriptions[set];
            let named = request.map_or(0, |request| Arguments::new(request).remaining() - 1);
            let needed = if named == 0 {
                subscriptions.len().max(1)
            } else {
                named
            };
            match (words.next(), action) {
                (Some(name), 0) => subscriptions.insert(name.into()),
                (name, _) => subscriptions.remove(name.unwrap_or_default()),
            };
            if asked == Some((set, action)) {
                let (had, needed) = self.state.confirmations.take().unwrap_or((0, needed));
                self.state.confirmations = (had + 1 < needed).then_some((had + 1, needed));
                return Ok(self.state.confirmations.is_none().then_some(frame));
            }
        } else if let (Some(request), false) = (
            request,
            is_aside && (frame[0] == b'>' || kind.ends_with(b"message")),
        ) {
            self.handle_reply(request, &frame);
            return Ok(Some(frame));
        } else if !is_aside {
            return Err(Error::unasked(&frame));
        }
        self.pushed_bytes += frame.len();
        self.pushes.push_back(frame);
        match self.pushed_bytes > self.config.max_reply_size {
            true => Err(Error::Reply(
                "unread pushes pass Config::max_reply_size".into(),
            )),
            false => Ok(None),
        }
    }

    pub(crate) fn take_push(&mut self) -> Option<Bytes> {
        self.pushes
            .pop_front()
            .inspect(|push| self.pushed_bytes -= push.len())
    }

    pub(crate) fn has_push(&self) -> bool {
        !self.pushes.is_empty()
    }

    fn handle_reply(&mut self, request: &[u8], reply: &[u8]) {
        use Behaviour::*;
        let (config, state) = (&mut self.config, &mut self.state);
        let text = |word: &[u8]| String::from_utf8_lossy(word).into_owned();
        let arguments = || Arguments::new(request).skip(1).collect::<Vec<_>>();
        match Behaviour::of(request) {
            Exec if state.is_in_multi => (state.is_in_multi, state.is_watching) = (false, false),
            _ if reply.starts_with(b"-") => {}
            Discard => (state.is_in_multi, state.is_watching) = (false, false),
            Multi => state.is_in_multi = true,
            Watch => state.is_watching = true,
            Unwatch if !state.is_in_multi => state.is_watching = false,
            Pin => state.has_flags |= !matches!(reply, [b':' | b'$' | b'=', ..]),
            Select => {
                let number = arguments().first().and_then(|number| parse_integer(number));
                config.database = number
                    .and_then(|number| number.try_into().ok())
                    .unwrap_or(0);
            }
            Auth => {
                self.login = arguments().into_iter().map(Into::into).collect();
                let mut words = arguments().into_iter().rev().map(text);
                (config.password, config.user) = (words.next(), words.next());
            }
            Hello => {
                config.protocol = if reply.starts_with(b"%") {
                    Protocol::Resp3
                } else {
                    Protocol::Resp2
                };
                let arguments = arguments();
                let mut options = arguments.get(1..).unwrap_or_default();
                while let [option, first, rest @ ..] = options {
                    options = rest;
                    if let (true, [password, rest @ ..]) =
                        (option.eq_ignore_ascii_case(b"auth"), rest)
                    {
                        self.login = vec![first.to_vec(), password.to_vec()];
                        (config.user, config.password, options) =
                            (Some(text(first)), Some(text(password)), rest);
                    }
                }
            }
            Reset => {
                self.login.clear();
                (config.user, config.password) = (None, None);
                (config.database, config.protocol) = (0, Protocol::Resp2);
                *state = State::default();
            }
            _ => {}
        }
    }

    fn is_subscribed(&self) -> bool {
        self.state
            .subscriptions
            .iter()
            .any(|names| !names.is_empty())
    }
}

/// Which kind of subscription a request changes, and how.
fn subscribing(request: &[u8]) -> Option<(usize, usize)> {
    position(Arguments::new(request).next()?)
}

fn position(word: &[u8]) -> Option<(usize, usize)> {
    let mut names = SUBSCRIBING.as_flattened().iter();
    let index = names.position(|name| word.eq_ignore_ascii_case(name.as_bytes()))?;
    Some((index / 2, index % 2))
}

fn is_uncountable(request: &[u8]) -> bool {
    const NAMES: [&str; 6] = ["monitor", "sync", "psync", "replconf", "reply", "syncslots"];
    let is_listed = |word: &[u8]| {
        NAMES
            .iter()
            .any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
    };
    subscribing(request).is_none() && Arguments::new(request).take(2).any(is_listed)
}
