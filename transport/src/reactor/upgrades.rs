//! Polling the rings of upgraded connections. One that is idle is on neither list, and costs nothing.

use std::mem;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rdmux_channel::Offer;

use super::{Io, Reactor, State, StreamId};
use crate::fabric::IDLE_POLLS;
use crate::upgraded::Upgraded;

/// A reply that stays unread for one to two of these is moved to the socket.
const SWEEP: Duration = Duration::from_millis(5);

/// How many empty polls a sleep counts as.
const POLLS_PER_SLEEP: u32 = IDLE_POLLS / 8;

#[derive(Debug, Default)]
pub(super) struct Upgrades {
    /// The streams whose rings of requests are polled.
    awake: Vec<StreamId>,
    /// Those whose rings may hold replies.
    unread: Vec<StreamId>,
    pub(super) sweep_at: Option<Instant>,
    /// The awake streams' clients have been told to use their sockets.
    have_slept: bool,
}

/// An upgraded stream, and its places on those lists.
#[derive(Debug)]
pub(super) struct Listed {
    pub(super) stream: Upgraded,
    /// How many polls in a row found nothing, if it is awake.
    idle_polls: Option<u32>,
    is_unread: bool,
    /// Its half is to be ended once every reply has reached the socket.
    is_shut: bool,
}

impl Upgrades {
    pub(super) fn are_awake(&self) -> bool {
        !self.awake.is_empty()
    }
}

impl Reactor {
    /// Upgrades the accepted socket that an offer is for, if it is one of this reactor's. It is for rdmux's own use.
    #[doc(hidden)]
    pub fn take_offer(&mut self, offer: &Offer) {
        let found = self
            .slots
            .iter_mut()
            .find_map(|slot| match (&slot.state, &slot.io) {
                (State::Open, Io::Socket(socket))
                    if socket.inode() == Some(offer.inode()) && slot.tls.is_none() =>
                {
                    Some((offer.accept(socket.as_fd()), slot))
                }
                _ => None,
            });
        if let Some((Some(segment), slot)) = found
            && let Io::Socket(socket) = mem::replace(&mut slot.io, Io::None)
        {
            let stream = Upgraded::new(socket, segment);
            slot.io = Io::Upgraded(Box::new(Listed {
                stream,
                idle_polls: None,
                is_unread: false,
                is_shut: false,
            }));
        }
    }

    /// Whether a stream's peer is a program under `rdmux run` that uses shared memory. It is for rdmux's own use.
    #[doc(hidden)]
    pub fn is_upgraded(&self, id: StreamId) -> bool {
        matches!(self.slots.get(id).map(|slot| &slot.io), Some(Io::Upgraded(it)) if !it.stream.is_ended())
    }

    /// Follows a read or a write. More is likely to come soon.
    pub(super) fn note_upgraded_use(&mut self, id: StreamId) {
        let Io::Upgraded(listed) = &mut self.slots[id].io else {
            return;
        };
        if listed.idle_polls.replace(0).is_none() {
            listed.stream.start_polling();
            self.upgrades.awake.push(id);
        }
        if !listed.is_unread && listed.stream.has_unread_replies() {
            listed.is_unread = true;
            self.upgrades.unread.push(id);
            self.upgrades.sweep_at.get_or_insert(self.now + SWEEP);
        }
    }

    /// Polls each awake stream, and takes those off the list that have been idle for long. `is_sleepy` says that the thread
    /// is about to sleep.
    pub(super) fn poll_upgrades(&mut self, is_sleepy: bool) {
        let mut awake = mem::take(&mut self.upgrades.awake);
        awake.retain(|&id| {
            let Some(listed) = self.listed(id) else {
                return false;
            };
            let idle_polls =
                listed.idle_polls.unwrap_or(0) + if is_sleepy { POLLS_PER_SLEEP } else { 1 };
            let is_idle = idle_polls > IDLE_POLLS;
            let has_news =
                listed.stream.poll() || (is_sleepy || is_idle) && listed.stream.stop_polling();
            listed.idle_polls = if has_news {
                Some(0)
            } else {
                (!is_idle).then_some(idle_polls)
            };
            if has_news {
                listed.stream.start_polling();
                self.requeue(id);
            } else if is_idle && listed.stream.is_spent() {
                self.downgrade(id);
            }
            has_news || !is_idle
        });
        self.upgrades.awake = awake;
        self.upgrades.have_slept |= is_sleepy;
    }

    /// One client's wake-up serves for all that have lately been busy.
    pub(super) fn resume_upgrades(&mut self) {
        if mem::take(&mut self.upgrades.have_slept) {
            for at in 0..self.upgrades.awake.len() {
                self.listed(self.upgrades.awake[at])
                    .inspect(|it| it.stream.start_polling());
            }
        }
    }

    pub(super) fn sweep_upgrades(&mut self) {
        if self.upgrades.sweep_at.is_none_or(|at| self.now < at) {
            return;
        }
        let mut unread = mem::take(&mut self.upgrades.unread);
        unread.retain(|&id| {
            self.listed(id).is_some_and(|listed| {
                listed.is_unread = listed.stream.sweep();
                listed.is_unread
            })
        });
        self.upgrades.sweep_at = (!unread.is_empty()).then_some(self.now + SWEEP);
        self.upgrades.unread = unread;
    }

    /// For a stream that is being closed. It is a plain socket again, unless replies wait for room in that.
    pub(super) fn end_upgrade(&mut self, id: StreamId) {
        if self.listed(id).is_some_and(|it| it.stream.end()) {
            self.downgrade(id);
        }
    }

    /// Ends our half of an upgraded stream, behind the replies that it owes.
    pub(super) fn shut_upgraded(&mut self, id: StreamId) {
        if let Some(listed) = self.listed(id) {
            listed.is_shut = true;
            listed.stream.end();
            self.flush_upgraded(id);
        }
    }

    /// Takes an event of an upgraded stream's socket.
    pub(super) fn flush_upgraded(&mut self, id: StreamId) {
        let is_closing = matches!(self.slots[id].state, State::Closing(_));
        let Some(listed) = self.listed(id) else {
            return;
        };
        let is_blocked = listed
            .stream
            .flush()
            .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock);
        if !is_blocked && listed.is_shut {
            listed.stream.socket.shutdown();
            if is_closing {
                self.downgrade(id);
            }
        }
    }

    fn downgrade(&mut self, id: StreamId) {
        let io = &mut self.slots[id].io;
        if let Io::Upgraded(listed) = mem::replace(io, Io::None) {
            *io = Io::Socket(listed.stream.socket);
        }
    }

    fn listed(&mut self, id: StreamId) -> Option<&mut Listed> {
        match &mut self.slots.get_mut(id)?.io {
            Io::Upgraded(listed) => Some(listed),
            _ => None,
        }
    }
}
