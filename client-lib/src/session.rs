//! A connection's state as it outlives its links, and the pushes that wait to be read.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use rdmux_protocol::command::{self, Behaviour, Table};
use rdmux_protocol::session::{self, Arrival, Change, Identity, Login};

use crate::{Command, Config, Error, Pipeline, Protocol, Result};

#[derive(Debug)]
pub(crate) struct Session {
    /// Its login, database and protocol are a copy of the tracker's, as text.
    pub(crate) config: Config,
    tracker: session::Session,
    /// The present link has carried writes.
    has_written: bool,
    /// An earlier link carried writes. A `WAIT` on the present link does not cover them.
    has_lost_writes: bool,
    pushes: VecDeque<Bytes>,
    pushed_bytes: usize,
}

/// What a batch of requests involves.
#[derive(Debug, Default)]
pub(crate) struct Summary {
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

impl Summary {
    /// For a handle whose callers share its links.
    pub(crate) fn of_shared(batch: &[u8]) -> Result<Self> {
        Some(Self::of(batch, false)?)
            .filter(|it| !it.is_stateful)
            .ok_or(Error::Misuse(
                "this command needs a connection of its own; send it on a Connection",
            ))
    }

    /// Refuses the batches whose replies could not be told apart.
    pub(crate) fn of(mut batch: &[u8], mut is_in_multi: bool) -> Result<Self> {
        use Behaviour::*;
        let mut summary = Self::default();
        while !batch.is_empty() {
            let request = crate::command::split_request(&mut batch)?;
            summary.count += 1;
            let command = command::Command::of(request);
            match command.behaviour() {
                Read | SetName | GetName | SetInfo | Unwatch | Apart | Pause => {}
                Write | Script => summary.has_written = true,
                Unknown => {
                    summary.has_unknown |= !Table::is_shareable_module_command(request);
                    summary.has_written = true;
                }
                Block => {
                    summary.may_block |= !is_in_multi;
                    summary.has_written = true;
                }
                Urgent | Unpause => summary.is_urgent = true,
                Wait | WaitAof => {
                    summary.may_block |= !is_in_multi;
                    summary.is_stateful |= !summary.has_written;
                    summary.has_wait = true;
                }
                Multi => is_in_multi = true,
                Exec => is_in_multi = false,
                // Unlike EXEC, it leaves the transaction open if it is refused.
                Discard => (is_in_multi, summary.is_stateful) = (false, true),
                Pin if command.breaks_reply_order() => {
                    return Err(Error::Misuse(
                        "this command does not get one reply; send it on a Stream",
                    ));
                }
                Auth | Hello | Select if is_in_multi => {
                    return Err(Error::Misuse(
                        "send AUTH, HELLO and SELECT outside a transaction",
                    ));
                }
                Pin if is_in_multi
                    && matches!(Change::of(request), Some(Change::Subscription(_))) =>
                {
                    return Err(Error::Misuse("subscribe outside a transaction"));
                }
                _ => summary.is_stateful = true,
            }
        }
        summary.is_stateful |= is_in_multi;
        Ok(summary)
    }
}

impl Session {
    pub(crate) fn new(config: Config) -> Self {
        let mut identity = Identity::default();
        identity.login = config.login();
        identity.is_resp3 = config.protocol == Protocol::Resp3;
        identity.database = config.database;
        Self {
            config,
            tracker: session::Session::new(identity),
            has_written: false,
            has_lost_writes: false,
            pushes: VecDeque::new(),
            pushed_bytes: 0,
        }
    }

    pub(crate) fn summarize(&self, batch: &[u8]) -> Result<Summary> {
        Summary::of(batch, self.tracker.is_in_multi())
    }

    /// How long a batch's replies may take.
    pub(crate) fn timeout(&self, summary: &Summary) -> Option<Duration> {
        self.config.reply_timeout.filter(|_| !summary.may_block)
    }

    /// Call just before a batch is sent. A `WAIT` on a new link would report success without covering the old link's writes.
    pub(crate) fn check_wait(&mut self, summary: &Summary) -> Result<()> {
        if summary.has_wait && std::mem::take(&mut self.has_lost_writes) {
            return Err(Error::StateLost);
        }
        self.has_written |= summary.has_written;
        Ok(())
    }

    /// The commands that give a new link its login, protocol and database.
    pub(crate) fn setup_commands(&self) -> Pipeline {
        let (identity, mut setup) = (self.tracker.identity(), Pipeline::new());
        if let Some(login) = &identity.login {
            let arguments = login.user().into_iter().chain([login.password()]);
            setup.push(arguments.fold(Command::new("AUTH"), Command::arg));
        }
        if identity.is_resp3 {
            setup.push(["HELLO", "3"]);
        }
        if identity.database != 0 {
            setup.push(Command::new("SELECT").number(identity.database));
        }
        setup
    }

    /// Forgets the link's state, and says whether it had any.
    pub(crate) fn handle_loss(&mut self) -> bool {
        self.has_lost_writes |= std::mem::take(&mut self.has_written);
        let fresh = session::Session::new(self.tracker.identity().clone());
        std::mem::replace(&mut self.tracker, fresh).has_state()
    }

    /// Takes a frame that arrived while `request` awaited its reply. Returns it if it is that reply.
    pub(crate) fn handle_frame(
        &mut self,
        request: Option<&[u8]>,
        frame: Bytes,
    ) -> Result<Option<Bytes>> {
        let change = request.and_then(Change::of);
        match self.tracker.handle_frame(change.as_ref(), &frame) {
            Arrival::Reply if request.is_none() => return Err(Error::unasked(&frame)),
            Arrival::Reply => {
                if change.is_some() {
                    self.update_config();
                }
                return Ok(Some(frame));
            }
            Arrival::Confirmation => return Ok(None),
            _ => {}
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

    fn update_config(&mut self) {
        let (identity, config) = (self.tracker.identity(), &mut self.config);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let login = identity.login.as_ref();
        config.user = login.and_then(Login::user).map(text);
        config.password = login.map(Login::password).map(text);
        config.database = identity.database;
        config.protocol = match identity.is_resp3 {
            true => Protocol::Resp3,
            false => Protocol::Resp2,
        };
    }
}
