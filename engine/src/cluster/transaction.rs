//! A client's transaction in a cluster.
//!
//! `MULTI` does not say which node it is for. So the commands are held here, and go as one job at
//! `EXEC`. `WATCH` takes a lease to its slot's node, and the transaction then goes on that lease.
//! With `--split-writes`, one that has no `WATCH` may span slots, and becomes a job for each.
//! Whether a transaction is open is for the client's session to say, as it is with one server.

use std::borrow::Cow;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::session::Change;

use super::queued::Queued;
use super::{CROSS_SLOT, UNSPLIT};
use crate::binding::Binding;
use crate::context::Context;
use crate::driver::LinkId;
use crate::driver::scripts::Verb;
use crate::io::{Refusal, Stop, unsupported};
use crate::links::Setup;
use crate::replies::{Kind, Merger, Target, Task};
use crate::resp::{EXEC, MULTI, OK, command, error_line, error_text, is_error, printable_name};
use crate::routing::{Hop, Placement};

const ABORTED: &[u8] = b"-EXECABORT Transaction discarded because of previous errors.\r\n";

#[derive(Debug, Default)]
pub(super) struct Transaction {
    queued: Queued,
    /// One of the commands was refused, so `EXEC` must run none.
    is_dirty: bool,
    watch: Option<Watch>,
    /// A key that the client asked to have watched is not, or has moved. Nobody can say whether it
    /// changed, so `EXEC` acts as if it had.
    is_watch_broken: bool,
    /// The key of the first `WATCH`, while it is the only key that is watched or queued. If that `WATCH` was
    /// sent on to a node that is importing the slot, no other key is known to have arrived there.
    sole_key: Option<Vec<u8>>,
}

/// Where keys are watched.
#[derive(Clone, Copy, Debug)]
struct Watch {
    slot: u16,
    lease: LinkId,
    hop: Hop,
}

/// What to do for a request.
#[derive(Debug)]
pub(super) enum Next {
    Reply(Cow<'static, [u8]>),
    Job(Task, Vec<u8>),
    Parts(Vec<(Task, Vec<u8>)>, Merger),
}

impl Transaction {
    pub(super) fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// Takes one of the five commands of transactions, or any request after `MULTI`.
    pub(super) fn dispatch(
        &mut self,
        placement: Placement<'_>,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<Next, Stop> {
        use Behaviour::*;
        let (is_in_multi, change) = (binding.session().is_in_multi(), Change::of(request));
        let reply = |error: &str| Ok(Next::Reply(error_line(error).into()));
        let name = || printable_name(request);
        let arity = || format!("ERR wrong number of arguments for '{}' command", name());
        match (behaviour, change) {
            (Multi | Discard | Watch | Unwatch, None) if is_in_multi => refuse(&arity()),
            (Multi | Discard | Watch | Unwatch, None) => reply(&arity()),
            (Exec, _) if is_in_multi => Ok(self.commit(request, binding, cx)),
            // Only the node knows whether its `EXEC` takes arguments.
            (Exec, _) if !is_plain(request) => {
                self.end(binding, cx);
                Ok(Next::Job(Task::default(), request.into()))
            }
            (Discard, _) if is_in_multi => {
                self.end(binding, cx);
                Ok(Next::Reply(OK.into()))
            }
            (Exec, _) => reply("ERR EXEC without MULTI"),
            (Discard, _) => reply("ERR DISCARD without MULTI"),
            (Multi | Watch, _) if is_in_multi => match cx.io.topology.commands() {
                Some(table) if table.is_refused_in_multi(request) => refuse(&format!(
                    "ERR Command '{}' not allowed inside a transaction",
                    name()
                )),
                _ if behaviour == Multi => reply("ERR MULTI calls can not be nested"),
                _ => reply("ERR WATCH inside MULTI is not allowed"),
            },
            _ if is_in_multi => self.queue(placement, behaviour, request, binding, cx),
            (Multi, _) if cx.links.permissions(binding.pool()).may_multi(cx.io.now) => {
                binding.apply(&Change::Multi, OK, cx);
                Ok(Next::Reply(OK.into()))
            }
            (Multi, _) => Ok(Next::Job(
                Task::of(Kind::MultiCheck),
                [MULTI, EXEC].concat(),
            )),
            (Watch, _) => Ok(self.watch(placement, request, binding, cx)),
            _ => {
                self.end(binding, cx);
                Ok(Next::Reply(OK.into()))
            }
        }
    }

    fn watch(
        &mut self,
        placement: Placement<'_>,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Next {
        match placement {
            Placement::Slot(slot, key) if self.watch.is_none_or(|watch| watch.slot == slot) => {
                match self.watch {
                    None => self.sole_key = key.map(Into::into),
                    Some(_) => self.note_key(key),
                }
                let task = Task {
                    target: Target::Slot(slot),
                    kind: Kind::Watch,
                    needs_lease: true,
                    ..Task::default()
                };
                Next::Job(task, request.into())
            }
            _ => {
                self.is_watch_broken = true;
                binding.apply(&Change::Watch, OK, cx);
                Next::Reply(error_line(CROSS_SLOT).into())
            }
        }
    }

    fn queue(
        &mut self,
        placement: Placement<'_>,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<Next, Stop> {
        use Behaviour::*;
        let ours = self.queued.slot().or(self.watch.map(|watch| watch.slot));
        let is_watched = self.watch.is_some() || self.is_watch_broken;
        match (behaviour, placement) {
            // The other nodes are given the script when they need it.
            _ if Verb::of(request).0 == Verb::Load => cx.io.learn_script(request),
            (Read | Write | Script | Block | Unwatch, Placement::Home | Placement::Unknown) => {}
            (Read | Write | Script | Block, Placement::Slot(slot, key))
                if ours.is_none_or(|it| it == slot) =>
            {
                self.note_key(key);
            }
            (Read | Write | Script | Block, Placement::Slot(..) | Placement::Split(..))
                if !is_watched =>
            {
                if !cx.io.settings.splits_writes {
                    return refuse(UNSPLIT);
                }
            }
            (
                Read | Write | Script | Block,
                Placement::Slot(..) | Placement::Split(..) | Placement::CrossSlot,
            ) => {
                return refuse(CROSS_SLOT);
            }
            _ => {
                let reason = "a transaction is for one slot, and may not change its connection";
                return Err(unsupported(request, reason));
            }
        }
        let account = binding.replies_mut().account(&cx.io);
        self.queued.push(request, behaviour, placement, account);
        Ok(Next::Reply(b"+QUEUED\r\n".into()))
    }

    fn note_key(&mut self, key: Option<&[u8]>) {
        self.sole_key.take_if(|sole| key != Some(sole));
        self.is_watch_broken |=
            self.sole_key.is_none() && self.watch.is_some_and(|it| it.hop.is_asking);
    }

    fn commit(&mut self, exec: &[u8], binding: &mut Binding, cx: &mut Context) -> Next {
        let queued = std::mem::take(&mut self.queued);
        let largest = cx.io.settings.thresholds.shared_request;
        let is_watched = self.watch.is_some() || self.is_watch_broken;
        let slot = queued.slot().or(self.watch.map(|watch| watch.slot));
        let next = match (queued.is_across_slots(), is_plain(exec)) {
            _ if self.is_dirty => Next::Reply(ABORTED.into()),
            // A condition cannot hold for several transactions at once.
            (true, false) => Next::Reply(error_line(CROSS_SLOT).into()),
            (true, true) => {
                let (parts, merger) = queued.into_parts(largest);
                Next::Parts(parts, merger)
            }
            (false, _) => {
                let target = slot.map_or(Target::Unknown, Target::Slot);
                let (task, request) = queued.into_job(target, exec, is_watched, largest);
                Next::Job(task, request)
            }
        };
        // A watched transaction holds its lease until it has been answered.
        if !is_watched || !matches!(next, Next::Job(..)) {
            self.end(binding, cx);
        }
        next
    }

    /// Where a job must go because keys are watched there. The error is the reply for one that need
    /// not go, since the watch is of no more use.
    pub(super) fn watched_at(
        &mut self,
        kind: Kind,
        binding: &Binding,
    ) -> Result<Option<Hop>, Vec<u8>> {
        if kind != Kind::Watch && !matches!(kind, Kind::Exec { is_watched, .. } if is_watched) {
            return Ok(None);
        }
        let lease = binding.current_lease();
        self.is_watch_broken |= self.watch.is_some_and(|it| lease != Some(it.lease));
        match kind {
            _ if !self.is_watch_broken => Ok(self.watch.map(|watch| watch.hop)),
            Kind::Watch => Err(OK.into()),
            _ if binding.session().identity().is_resp3 => Err(b"_\r\n".into()),
            _ => Err(b"*-1\r\n".into()),
        }
    }

    /// Fails, with the job's reply, if a job that has been redirected cannot leave its watch behind.
    pub(super) fn handle_redirect(&mut self, kind: Kind, binding: &Binding) -> Result<(), Vec<u8>> {
        self.is_watch_broken |= self.watched_at(kind, binding)?.is_some();
        self.watched_at(kind, binding).map(drop)
    }

    /// Acts on a job's final reply, which came from `hop` or is the proxy's `own`. Returns the reply that
    /// the client is to get instead, if any.
    pub(super) fn handle_job_end(
        &mut self,
        number: u32,
        own: Option<&[u8]>,
        hop: Option<Hop>,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let job = &binding.replies()[number];
        let (task, reply) = (*job.task(), own.unwrap_or(job.reply()));
        let preamble_error = job.preamble_error().filter(|_| own.is_none());
        match (task.kind, preamble_error) {
            (Kind::MultiCheck, Some(preamble_error)) => Some(preamble_error.into()),
            (Kind::MultiCheck, None) => {
                if let Some(permissions) = cx.links.permissions_mut(binding.pool()) {
                    permissions.allow_multi(cx.io.now);
                }
                binding.apply(&Change::Multi, OK, cx);
                Some(OK.into())
            }
            // The user may not run `WATCH`. On a direct connection its transaction would go on
            // unwatched, so it does here too.
            (Kind::Watch, _) if reply.starts_with(b"-NOPERM") => None,
            (Kind::Watch, _) => {
                match (task.target, binding.current_lease().zip(hop)) {
                    (Target::Slot(slot), Some((lease, hop))) if reply == OK => {
                        self.watch.get_or_insert(Watch { slot, lease, hop });
                    }
                    _ => self.is_watch_broken = true,
                }
                binding.apply(&Change::Watch, OK, cx);
                None
            }
            (Kind::Exec { is_watched, .. }, preamble_error) => {
                // The client was told that the command was queued, so this is its one chance to
                // learn why not.
                let cause = preamble_error
                    .filter(|_| reply.starts_with(b"-EXECABORT"))
                    .map(error_text);
                if is_watched {
                    // A node that has run EXEC has forgotten the keys.
                    self.watch
                        .take_if(|_| hop.is_some() && !is_error(reply) && !self.is_watch_broken);
                    self.end(binding, cx);
                }
                cause.map(|it| {
                    error_line(&format!("EXECABORT Transaction discarded because of: {it}"))
                })
            }
            _ => None,
        }
    }

    /// Ends the transaction and the watch, in the session and on the lease.
    fn end(&mut self, binding: &mut Binding, cx: &mut Context) {
        if let Some(watch) = self.watch
            && binding.current_lease() == Some(watch.lease)
        {
            cx.links[watch.lease].set_up(&command(&[b"UNWATCH"]), Setup::State, &mut cx.io);
        }
        *self = Self::default();
        binding.apply(&Change::Exec, ABORTED, cx);
    }
}

/// Whether an `EXEC` has no arguments. Valkey's may have conditions.
fn is_plain(exec: &[u8]) -> bool {
    exec.starts_with(b"*1\r")
}

/// Refuses a command inside `MULTI`. The dispatcher then marks the transaction dirty, so that
/// `EXEC` runs none of it.
fn refuse(error: &str) -> Result<Next, Stop> {
    Err(Refusal::Unsupported(error.into()).into())
}
