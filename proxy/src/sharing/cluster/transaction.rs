//! Transactions in a cluster.
//!
//! `MULTI` does not say which node it is for. So the commands are held here, and go as one job at
//! `EXEC`. `WATCH` takes a lease to its slot's node, and the transaction then goes on that.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Arguments;

use super::job::{Kind, Target};
use crate::io::{error_line, error_text};
use crate::routing::Plan;
use crate::sharing::Sharing;
use crate::sharing::dispatch::Step;
use crate::sharing::identity::command;
use crate::sharing::input::MAX_SHARED_REQUEST;
use crate::sharing::link::Setup;

const OK: &[u8] = b"+OK\r\n";
const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
pub(super) const CROSS_SLOT: &[u8] = b"-CROSSSLOT Keys in request don't hash to the same slot\r\n";

/// How long a user is taken to be allowed `MULTI`, once the server has said so.
const TRUST: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Transaction {
    commands: Vec<u8>,
    count: u32,
    slot: Option<u16>,
    /// Were `MULTI` refused after all, one of its commands would hold a shared link up.
    may_block: bool,
    has_script: bool,
    is_doomed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Watch {
    slot: u16,
    /// The keys are on a node that is importing them.
    is_asking: bool,
    /// They have moved, so nobody can say whether they changed.
    is_broken: bool,
}

impl Sharing {
    pub(super) fn dispatch_transaction_start(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Step {
        let (plan, watch) = (
            self.cluster().topology.plan(request),
            self.routing(key).watch,
        );
        let is_bare = Arguments::new(request).remaining() == 1;
        let is_trusted =
            self.pools[self.clients[key].pool].may_multi_until > Some(self.io.reactor.now());
        let job = match (behaviour, plan) {
            (Behaviour::Multi, _) if is_bare && is_trusted => {
                self.routing(key).transaction = Some(Transaction::default());
                return self.answer(key, OK);
            }
            (Behaviour::Multi, _) if is_bare => {
                let mut job = self.new_job(Target::Home, &[MULTI, EXEC].concat());
                (job.kind, job.preamble) = (Kind::Trial, 1);
                job
            }
            (Behaviour::Unwatch, _) if is_bare => {
                self.end_watch(key, false);
                return self.answer(key, OK);
            }
            (Behaviour::Watch, Plan::Slot(slot, _))
                if watch.is_some_and(|watch| watch.slot != slot) =>
            {
                self.break_watch(key);
                return self.answer(key, CROSS_SLOT);
            }
            (Behaviour::Watch, Plan::CrossSlot) => {
                self.break_watch(key);
                return self.answer(key, CROSS_SLOT);
            }
            (Behaviour::Watch, Plan::Slot(slot, _)) => {
                let mut job = self.new_job(Target::Slot(slot), request);
                (job.kind, job.needs_lease) = (Kind::Watch, true);
                job
            }
            _ => return self.answer(key, &wrong_arity(request)),
        };
        self.start(key, [job])
    }

    pub(super) fn dispatch_in_transaction(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Step {
        use Behaviour::*;
        let plan = self.cluster().topology.plan(request);
        let is_refused = self.cluster().topology.is_refused_in_multi(request);
        let routing = self.routing(key);
        let watched = routing.watch.map(|watch| watch.slot);
        let transaction = routing.transaction.get_or_insert_default();
        let is_bare = Arguments::new(request).remaining() == 1;
        let was_doomed = std::mem::replace(&mut transaction.is_doomed, true);
        let slot = match (behaviour, plan) {
            (Exec | Discard, _) if is_bare => {
                transaction.is_doomed = was_doomed;
                return self.end_transaction(key, behaviour);
            }
            (Exec, _) => {
                self.take_transaction(key);
                self.end_watch(key, false);
                let error = "EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command";
                return self.answer(key, &error_line(error));
            }
            (Discard | Multi | Watch, _) if is_bare == (behaviour == Watch) => {
                return self.answer(key, &wrong_arity(request));
            }
            (Multi | Watch, _) if is_refused => {
                let name = if behaviour == Multi { "multi" } else { "watch" };
                let error = format!("ERR Command '{name}' not allowed inside a transaction");
                return self.answer(key, &error_line(&error));
            }
            (Multi | Watch, _) => {
                transaction.is_doomed = was_doomed;
                let error = match behaviour {
                    Multi => "ERR MULTI calls can not be nested",
                    _ => "ERR WATCH inside MULTI is not allowed",
                };
                return self.answer(key, &error_line(error));
            }
            (Read | Write | Script | Block | Unwatch, Plan::Home | Plan::Unknown) => {
                transaction.slot
            }
            (Read | Write | Script | Block, Plan::Slot(slot, _))
                if transaction.slot.or(watched).is_none_or(|ours| ours == slot) =>
            {
                Some(slot)
            }
            (Read | Write | Script | Block, Plan::Slot(..) | Plan::Split(..) | Plan::CrossSlot) => {
                return self.answer(key, CROSS_SLOT);
            }
            _ => {
                return self.refuse_in_cluster(
                    key,
                    request,
                    "a transaction is for one slot, and may not change its connection",
                );
            }
        };
        (transaction.slot, transaction.is_doomed) = (slot, was_doomed);
        transaction.may_block |= behaviour == Block;
        transaction.has_script |= behaviour == Script;
        transaction.commands.extend_from_slice(request);
        transaction.count += 1;
        self.recount(key, 0, request.len());
        self.answer(key, b"+QUEUED\r\n")
    }

    fn end_transaction(&mut self, key: usize, behaviour: Behaviour) -> Step {
        let transaction = self.take_transaction(key);
        if behaviour == Behaviour::Discard || transaction.is_doomed {
            self.end_watch(key, false);
            let aborted = b"-EXECABORT Transaction discarded because of previous errors.\r\n";
            return self.answer(
                key,
                if behaviour == Behaviour::Discard {
                    OK
                } else {
                    aborted
                },
            );
        }
        let watched = self.routing(key).watch.map(|watch| watch.slot);
        let mut job = self.new_job(
            transaction
                .slot
                .or(watched)
                .map_or(Target::Unknown, Target::Slot),
            MULTI,
        );
        job.request.extend_from_slice(&transaction.commands);
        job.request.extend_from_slice(EXEC);
        (job.kind, job.preamble) = (Kind::Exec, transaction.count + 1);
        job.needs_lease =
            watched.is_some() || transaction.may_block || job.request.len() > MAX_SHARED_REQUEST;
        (job.is_watched, job.has_script) = (watched.is_some(), transaction.has_script);
        self.start(key, [job])
    }

    /// Has the next `EXEC` fail, since a key that it depends on is not being watched.
    pub(super) fn break_watch(&mut self, key: usize) {
        let (slot, is_asking, is_broken) = (0, false, true);
        let watch = Watch {
            slot,
            is_asking,
            is_broken,
        };
        self.routing(key).watch.get_or_insert(watch).is_broken = true;
    }

    /// Has the open transaction abort, if there is one.
    pub(in crate::sharing) fn doom_transaction(&mut self, key: usize) {
        if let Some(transaction) = &mut self.routing(key).transaction {
            transaction.is_doomed = true;
        }
    }

    fn take_transaction(&mut self, key: usize) -> Transaction {
        let transaction = self.routing(key).transaction.take().unwrap_or_default();
        self.recount(key, transaction.commands.len(), 0);
        transaction
    }

    /// For `RESET`, which has given the lease up.
    pub(in crate::sharing) fn reset_routing(&mut self, key: usize) {
        if self.clients[key].routing.is_some() {
            self.take_transaction(key);
            self.routing(key).watch = None;
            self.close_feeds(key, true);
        }
    }

    /// Where a job must go because keys are watched there. The error is the reply for one that need
    /// not go, since the watch has been lost: to the client, a key has changed.
    pub(super) fn watched_node(
        &mut self,
        key: usize,
        index: usize,
    ) -> Result<Option<(usize, bool)>, Vec<u8>> {
        let routing = self.routing(key);
        let job = &routing.jobs[index];
        let kind = job.kind;
        let Some(watch) = routing
            .watch
            .filter(|_| job.is_watched || kind == Kind::Watch)
        else {
            return Ok(None);
        };
        match self.clients[key]
            .lease
            .as_ref()
            .filter(|lease| lease.has_state() && !watch.is_broken)
        {
            Some(lease) => Ok(Some((self.links[lease.link].node, watch.is_asking))),
            None if kind == Kind::Watch => Err(OK.into()),
            None => Err(self.nil(key).into()),
        }
    }

    /// Deals with a redirect of a job that cannot leave its watch behind. Returns whether it is one.
    pub(super) fn handle_watch_moved(&mut self, key: usize, index: usize) -> bool {
        let routing = self.routing(key);
        let job = &mut routing.jobs[index];
        let Some(watch) = routing
            .watch
            .as_mut()
            .filter(|_| job.is_watched || job.kind == Kind::Watch)
        else {
            return false;
        };
        (watch.is_broken, job.objection) = (true, None);
        let reply = if job.kind == Kind::Watch {
            OK
        } else {
            self.nil(key)
        };
        self.set_reply(key, index, reply);
        true
    }

    /// Acts on the node's last word on a job that has to do with a transaction.
    pub(super) fn settle_transaction(&mut self, key: usize, index: usize) {
        let routing = self.routing(key);
        let job = &mut routing.jobs[index];
        match (job.kind, job.objection.take(), job.target) {
            (Kind::Trial, Some(objection), _) => self.set_reply(key, index, &objection),
            (Kind::Trial, None, _) => {
                routing.transaction = Some(Transaction::default());
                self.pools[self.clients[key].pool].may_multi_until =
                    Some(self.io.reactor.now() + TRUST);
                self.set_reply(key, index, OK);
            }
            (Kind::Watch, _, Target::Slot(slot)) if job.reply == OK => {
                let is_asking = job
                    .detour
                    .as_ref()
                    .is_some_and(|detour| matches!(detour.to, Some((_, true))));
                routing.watch.get_or_insert(Watch {
                    slot,
                    is_asking,
                    is_broken: false,
                });
                if let Some(lease) = &mut self.clients[key].lease {
                    lease.is_watching = true;
                }
            }
            // The client was told that the command was queued, so this is its one chance to learn why not.
            (Kind::Exec, Some(objection), _) if job.reply.starts_with(b"-EXECABORT") => {
                let error = format!(
                    "EXECABORT Transaction discarded because of: {}",
                    error_text(&objection)
                );
                self.set_reply(key, index, &error_line(&error));
            }
            _ => {}
        }
    }

    /// `has_run_exec` means that the node has forgotten the keys already.
    pub(super) fn end_watch(&mut self, key: usize, has_run_exec: bool) {
        self.routing(key).watch = None;
        if let Some(lease) = &mut self.clients[key].lease
            && std::mem::take(&mut lease.is_watching)
            && !has_run_exec
        {
            let link = lease.link;
            self.set_up(link, &command(&[b"UNWATCH"]), Setup::State);
        }
    }

    fn nil(&self, key: usize) -> &'static [u8] {
        if self.identity(key).is_resp3 {
            b"_\r\n"
        } else {
            b"*-1\r\n"
        }
    }
}

fn wrong_arity(request: &[u8]) -> Vec<u8> {
    let name = Arguments::new(request)
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase();
    error_line(&format!(
        "ERR wrong number of arguments for '{}' command",
        name.escape_ascii()
    ))
}
