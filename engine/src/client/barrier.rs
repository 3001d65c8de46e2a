//! Making `WAIT` and `WAITAOF` speak for writes that went on other links.
//!
//! They wait for the last write of the connection that they come on, and on a fresh one would report
//! durability at once. So the lease first makes a write of its own, a *barrier*, which comes after
//! all of the client's. A `PUBLISH` touches no data, but reaches replicas only, and in a cluster not
//! even them. Failing that, a reserved key is set and deleted.

use rdmux_protocol::command::Behaviour;

use crate::LinkId;
use crate::binding::Binding;
use crate::context::Context;
use crate::order::{Note, Probe};
use crate::outcome::{Refusal, Stop, Wait};
use crate::relay::Uncovered;
use crate::resp::{OK, command, error_text};

/// The reserved channel, and the reserved key.
const NAME: &[u8] = b"rdmux:barrier";

#[derive(Debug, Default)]
pub(super) struct Barrier {
    /// The server's epoch when the client first wrote, if it has.
    first_write: Option<u64>,
    progress: Option<Box<Progress>>,
}

/// How far the barrier for the client's next request has come.
#[derive(Debug)]
struct Progress {
    link: LinkId,
    is_standalone: bool,
    has_published: Option<bool>,
    has_written: Option<Result<(), String>>,
}

impl Barrier {
    #[inline]
    pub(super) fn note_write(&mut self, cx: &Context) {
        self.first_write.get_or_insert(cx.server.epoch());
    }

    pub(super) fn has_writes(&self) -> bool {
        self.first_write.is_some()
    }

    /// Forgets the barrier of a request that is done with.
    #[inline]
    pub(super) fn end_request(&mut self) {
        self.progress = None;
    }

    /// Succeeds once the client's lease has made a write after all of the client's.
    pub(super) fn cover_wait(
        &mut self,
        behaviour: Behaviour,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        let refuse = |why: &str| {
            let error = format!("ERR rdmux cannot wait for this client's writes: {why}");
            Err(Refusal::Unsupported(error.into()).into())
        };
        match self.first_write {
            None => return Ok(()),
            Some(epoch) if epoch == cx.server.epoch() => {}
            Some(_) => {
                self.first_write = Some(cx.server.epoch());
                return refuse(
                    "a link to the server has been lost since, and they may have been too",
                );
            }
        }
        let link = binding.lease(cx.io.topology.home(), cx)?;
        if behaviour == Behaviour::Wait && self.publish(link, binding, cx)? {
            return Ok(());
        }
        match &self.progress(link).has_written {
            Some(Ok(())) => Ok(()),
            Some(Err(error)) => refuse(&format!(
                "it must write the key rdmux:barrier to do so, and got \"{error}\". \
                 Permit that, or use --mode dedicated"
            )),
            None => {
                probe(
                    Probe::Set,
                    &[b"SET", NAME, b"", b"PX", b"1000"],
                    link,
                    binding,
                    cx,
                );
                probe(Probe::Delete, &[b"DEL", NAME], link, binding, cx);
                Err(Wait::Answer.into())
            }
        }
    }

    /// Nothing can be added to a pinned link's requests later, so it gets the gentler barrier now.
    pub(super) fn cover_pin(
        &mut self,
        link: LinkId,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if self.first_write == Some(cx.server.epoch()) && !binding.session().is_in_multi() {
            self.publish(link, binding, cx)?;
        }
        Ok(())
    }

    /// The commands that would mislead the client once it is pinned.
    pub(super) fn uncovered(&self) -> Option<Uncovered> {
        self.first_write?;
        Some(
            match self.progress.as_ref().and_then(|it| it.has_published) {
                Some(true) => Uncovered::WaitAof,
                _ => Uncovered::Both,
            },
        )
    }

    /// Returns whether a `PUBLISH` has served as a barrier for `WAIT`.
    fn publish(
        &mut self,
        link: LinkId,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<bool, Stop> {
        if let Some(has_published) = self.progress(link).has_published {
            return Ok(has_published);
        }
        probe(Probe::Mode, &[b"HELLO"], link, binding, cx);
        probe(Probe::Publish, &[b"PUBLISH", NAME, b""], link, binding, cx);
        Err(Wait::Answer.into())
    }

    pub(super) fn handle_reply(&mut self, probe: Probe, link: LinkId, reply: &[u8]) {
        const STANDALONE: &[u8] = b"mode\r\n$10\r\nstandalone\r\n";
        let progress = self.progress(link);
        match probe {
            Probe::Mode => {
                progress.is_standalone = reply.windows(STANDALONE.len()).any(|it| it == STANDALONE);
            }
            Probe::Publish => {
                progress.has_published = Some(progress.is_standalone && reply.starts_with(b":"));
            }
            Probe::Set if reply == OK => progress.has_written = Some(Ok(())),
            Probe::Set => progress.has_written = Some(Err(error_text(reply))),
            Probe::Delete => {}
        }
    }

    /// A barrier that was made on another link must be made again.
    fn progress(&mut self, link: LinkId) -> &mut Progress {
        self.progress.take_if(|progress| progress.link != link);
        self.progress.get_or_insert_with(|| {
            Box::new(Progress {
                link,
                is_standalone: false,
                has_published: None,
                has_written: None,
            })
        })
    }
}

fn probe(probe: Probe, words: &[&[u8]], link: LinkId, binding: &mut Binding, cx: &mut Context) {
    binding.send(link, &command(words), Some(Note::Barrier(probe)), cx);
}
