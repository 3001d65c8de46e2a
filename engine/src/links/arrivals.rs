//! What links hear that is for no client: the replies to their own setup, and to what was sent for the proxy's sake.

use std::borrow::Cow;
use std::sync::Arc;

use super::signature::Question;
use super::{Links, Piece, Role, Server, Setup, Signature, Taker};
use crate::driver::LinkId;
use crate::io::{Io, Refusal};
use crate::resp::hello_field;

/// How much is read of a reply to one of the engine's own requests.
const MAX_OWN_REPLY: usize = 64 << 10;

/// What the engine must do about such a reply.
#[derive(Debug)]
pub(crate) enum Notice<'a> {
    Nothing,
    /// Give it to the checker.
    Answer(Cow<'a, [u8]>),
    /// The server has refused to set the link up.
    Refused(Refusal),
    /// The link has reached another server than those with these signatures, which must be left.
    Replaced(Vec<Arc<Signature>>),
    /// See whether a run of this many jobs [has been refused](Links::pop_refused).
    Run(u32),
}

impl Links {
    /// Notes that a link has been read from.
    #[inline]
    pub(crate) fn note_activity(&mut self, id: LinkId, io: &mut Io) {
        // If it had stalled, clients may be waiting for another lane to open in its stead, and no longer need to.
        if self[id].note_activity(io.now) {
            self.wake_waiters(io);
        }
    }

    /// Takes a piece of a reply whose taker is no client. After an error the link must be closed.
    pub(crate) fn take_own_piece<'a>(
        &mut self,
        id: LinkId,
        taker: Taker,
        piece: Piece<'a>,
        server: &mut Server,
        io: &mut Io,
    ) -> Result<Notice<'a>, String> {
        let link = &mut self[id];
        let is_read = matches!(taker, Taker::Setup(_) | Taker::Checker | Taker::Script);
        let reply = is_read.then(|| link.incoming().gather(piece, MAX_OWN_REPLY));
        match (taker, reply.flatten()) {
            (Taker::Late, _) => self.wake_waiters(io),
            (Taker::Run(count), _) => {
                if link.handle_framing(count, piece)?
                    && let Some(pool) = link.role().pool()
                    && let Some(permissions) = self.permissions_mut(pool)
                {
                    permissions.forbid_runs(io.now);
                }
                return Ok(Notice::Run(count));
            }
            (Taker::Setup(step), Some(reply)) => {
                return Ok(self.continue_setup(id, step, &reply, server, io));
            }
            (Taker::Script, Some(reply)) => link.scripts().handle_load_reply(&reply),
            (_, Some(reply)) => return Ok(Notice::Answer(reply)),
            (_, None) => {}
        }
        Ok(Notice::Nothing)
    }

    /// If a node has refused a whole run, its commands get no replies. Returns the taker of the
    /// next such command, and with the first the node's reason.
    pub(crate) fn pop_refused(
        &mut self,
        id: LinkId,
        io: &mut Io,
    ) -> Option<(Taker, Option<Vec<u8>>)> {
        let refused = self.get_mut(id)?.pop_refused()?;
        if refused.0 == Taker::Late {
            self.wake_waiters(io);
        }
        Some(refused)
    }

    fn continue_setup(
        &mut self,
        id: LinkId,
        step: Setup,
        reply: &[u8],
        server: &mut Server,
        io: &mut Io,
    ) -> Notice<'static> {
        if let Setup::Ask(question) = step {
            self.learn_signature(id, question, reply, server, io);
        } else if let Some(name) = hello_field(reply, b"server") {
            server.set_valkey(name == b"valkey");
        }
        match self[id].handle_setup_reply(step, reply) {
            Err(refusal) => return Notice::Refused(refusal),
            Ok(false) => return Notice::Nothing,
            Ok(true) => self.handle_ready(id, io),
        }
        let outdated = self[id].sign(server.signatures(), io);
        if outdated.is_empty() {
            Notice::Nothing
        } else {
            Notice::Replaced(outdated)
        }
    }

    /// Takes the answer to a question, and asks the next one unless that answer is known.
    fn learn_signature(
        &mut self,
        id: LinkId,
        question: Question,
        reply: &[u8],
        server: &mut Server,
        io: &mut Io,
    ) {
        let link = self.table.get_mut(id).expect("it has been read from");
        // A server that is running a script answers no question. It is asked again later.
        link.unsigned().take_if(|_| reply.starts_with(b"-BUSY"));
        let pool = link.role().pool().and_then(|it| self.pools.get_mut(it));
        let (Some(signature), Some(pool)) = (link.unsigned(), pool) else {
            return;
        };
        let (was_blind, permissions) = (pool.permissions().is_blind(), pool.permissions_mut());
        if !signature.learn(question, reply) {
            permissions.deny(question);
        }
        if permissions.is_blind() && !was_blind {
            server.note_blind_user(io);
        }
        let next = permissions.questions().find(|&it| it > question);
        if let Some(next) = next.filter(|_| !server.signatures().complete(signature)) {
            link.ask(next, io);
        }
    }

    /// Signs the lanes and spares that were set up while the server was running a script.
    pub(crate) fn sign_late(&mut self, io: &mut Io) {
        for id in self.select(|it| {
            it.signature().is_none() && it.is_set_up() && it.node() == io.topology.home()
        }) {
            if let Role::Lane(pool, _) | Role::Spare(pool) = self[id].role() {
                let question = self.permissions(pool).questions().next();
                self[id].ask_again(question, io);
            }
        }
    }
}
