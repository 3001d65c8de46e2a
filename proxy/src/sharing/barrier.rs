//! Making `WAIT` and `WAITAOF` speak for writes that went on other links.
//!
//! They wait for the last write of the connection that they come on, and on a fresh one would report
//! durability at once. So the lease first makes a write of its own, a *barrier*, which comes after
//! all of the client's. A `PUBLISH` touches no data, but reaches replicas only, and in a cluster not
//! even them. Failing that, a reserved key is set and deleted.

use rdmux_protocol::command::Behaviour;

use super::client::Head;
use super::dispatch::{Delay, Step};
use super::identity::command;
use super::link::Purpose;
use super::{Refusal, Sharing, error_text};
use crate::guard::Waits;

/// The reserved channel, and the reserved key.
const NAME: &[u8] = b"rdmux:barrier";

/// Whether a client may have changed data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Writes {
    None,
    /// The count of lost links when it first wrote.
    Since(u64),
}

/// How far the head request's barrier has come.
#[derive(Debug, Default)]
pub(super) struct Barrier {
    is_standalone: bool,
    has_published: Option<bool>,
    has_written: Option<Result<(), Box<str>>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Probe {
    Mode,
    Publish,
    Set,
    Delete,
}

impl Sharing {
    #[inline]
    pub(super) fn note_write(&mut self, key: usize) {
        let writes = &mut self.clients[key].writes;
        if *writes == Writes::None {
            *writes = Writes::Since(self.losses);
        }
    }

    pub(super) fn dispatch_wait(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        let refuse = |why: &str| {
            let reason = format!("ERR rdmux cannot wait for this client's writes: {why}");
            Err(Delay::Refused(Refusal::NoLink(reason)))
        };
        let client = &mut self.clients[key];
        match client.writes {
            Writes::None => return self.send_on_lease(key, behaviour, request),
            // No barrier can be made inside a transaction.
            _ if client.lease.as_ref().is_some_and(|lease| lease.is_in_multi) => {
                return self.try_pin(key);
            }
            Writes::Since(losses) if losses != self.losses => {
                client.writes = Writes::Since(self.losses);
                return refuse(
                    "a link to the server has been lost since, and they may have been too",
                );
            }
            Writes::Since(_) => {}
        }
        let link = self.lease(key)?;
        let is_published = behaviour == Behaviour::Wait && self.publish_barrier(key, link)?;
        match &self.barrier(key).has_written {
            _ if is_published => {}
            Some(Ok(())) => {}
            Some(Err(error)) => {
                return refuse(&format!(
                    "it must write the key rdmux:barrier to do so, and got \"{error}\". \
                     Permit that, or use --mode dedicated"
                ));
            }
            None => {
                let set = command(&[b"SET", NAME, b"", b"PX", b"1000"]);
                self.send(key, link, &set, Purpose::Barrier(Probe::Set));
                self.send(
                    key,
                    link,
                    &command(&[b"DEL", NAME]),
                    Purpose::Barrier(Probe::Delete),
                );
                self.clients[key].is_suspended = true;
                return Err(Delay::Later);
            }
        }
        self.send_on_lease(key, behaviour, request)
    }

    /// Returns whether a `PUBLISH` has served as a barrier for `WAIT`.
    fn publish_barrier(&mut self, key: usize, link: usize) -> Result<bool, Delay> {
        if let Some(has_published) = self.barrier(key).has_published {
            return Ok(has_published);
        }
        self.send(
            key,
            link,
            &command(&[b"HELLO"]),
            Purpose::Barrier(Probe::Mode),
        );
        self.send(
            key,
            link,
            &command(&[b"PUBLISH", NAME, b""]),
            Purpose::Barrier(Probe::Publish),
        );
        self.clients[key].is_suspended = true;
        Err(Delay::Later)
    }

    pub(super) fn handle_barrier_reply(&mut self, key: usize, probe: Probe, reply: &[u8]) {
        const STANDALONE: &[u8] = b"mode\r\n$10\r\nstandalone\r\n";
        let barrier = self.barrier(key);
        match probe {
            Probe::Mode => {
                barrier.is_standalone = reply
                    .windows(STANDALONE.len())
                    .any(|part| part == STANDALONE)
            }
            Probe::Publish => {
                barrier.has_published = Some(barrier.is_standalone && reply.starts_with(b":"))
            }
            Probe::Set if reply == b"+OK\r\n" => barrier.has_written = Some(Ok(())),
            Probe::Set => barrier.has_written = Some(Err(error_text(reply).into())),
            Probe::Delete => {}
        }
        let client = &mut self.clients[key];
        client.is_suspended = client.in_flight > 0;
    }

    /// Nothing can be added to a pinned link's requests later, so it gets the gentler barrier now.
    pub(super) fn cover_writes_for_pin(&mut self, key: usize, link: usize) -> Result<(), Delay> {
        let client = &self.clients[key];
        let is_in_multi = client.lease.as_ref().is_some_and(|lease| lease.is_in_multi);
        if client.writes == Writes::Since(self.losses) && !is_in_multi {
            self.publish_barrier(key, link)?;
        }
        Ok(())
    }

    /// The commands that would mislead a client once it is pinned.
    pub(super) fn uncovered_waits(&self, key: usize) -> Option<Waits> {
        let client = &self.clients[key];
        match &client.head {
            _ if client.writes == Writes::None => None,
            Head::Barrier(barrier) if barrier.has_published == Some(true) => Some(Waits::Aof),
            _ => Some(Waits::Both),
        }
    }

    fn barrier(&mut self, key: usize) -> &mut Barrier {
        let head = &mut self.clients[key].head;
        if !matches!(head, Head::Barrier(_)) {
            *head = Head::Barrier(Barrier::default());
        }
        match head {
            Head::Barrier(barrier) => barrier,
            _ => unreachable!("it was just set"),
        }
    }
}
