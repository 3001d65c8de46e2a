//! Polling the rings of [upgraded](crate::upgraded) connections.
//!
//! A stream is *awake* while the reactor polls its ring of requests, so that its client need not
//! write to the socket. An idle stream is on neither of the lists here, and costs nothing.

use std::io::ErrorKind;
use std::mem;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rdmux_channel::Offer;

use super::{Io, Slot, Slots, State, StreamId};
use crate::fabric::IDLE_POLLS;
use crate::upgraded::Upgraded;

/// The time between sweeps. A reply that stays unread for one to two of these is moved to the socket.
const SWEEP: Duration = Duration::from_millis(5);

/// How many empty polls a sleep counts as.
const POLLS_PER_SLEEP: u32 = IDLE_POLLS / 8;

#[derive(Debug, Default)]
pub(super) struct Upgrades {
    awake: Vec<StreamId>,
    /// The streams whose rings may hold replies.
    unread: Vec<StreamId>,
    sweep_at: Option<Instant>,
    /// The thread has prepared to sleep, so the awake streams' clients have been told to use their
    /// sockets.
    have_slept: bool,
}

/// An upgraded stream, and which lists of [`Upgrades`] it is on.
#[derive(Debug)]
pub(super) struct Listed {
    pub(super) stream: Upgraded,
    /// How many polls in a row found nothing, if the stream is awake.
    idle_polls: Option<u32>,
    is_unread: bool,
    /// Our half is to be ended once every reply has reached the socket.
    is_shut: bool,
}

impl Upgrades {
    pub(super) fn are_awake(&self) -> bool {
        !self.awake.is_empty()
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.sweep_at
    }

    /// Wakes a stream that has just been read or written, since more traffic is likely to follow.
    pub(super) fn note_use(&mut self, id: StreamId, listed: &mut Listed, now: Instant) {
        if listed.idle_polls.replace(0).is_none() {
            listed.stream.start_polling();
            self.awake.push(id);
        }
        if !listed.is_unread && listed.stream.has_unread_replies() {
            listed.is_unread = true;
            self.unread.push(id);
            self.sweep_at.get_or_insert(now + SWEEP);
        }
    }

    /// Polls each awake stream, and takes those off the list that have been idle for long.
    /// `will_sleep` says that the thread is about to sleep.
    pub(super) fn poll(&mut self, slots: &mut Slots, will_sleep: bool) {
        self.awake.retain(|&id| {
            let Some(listed) = listed(slots, id) else {
                return false;
            };
            let idle_polls =
                listed.idle_polls.unwrap_or(0) + if will_sleep { POLLS_PER_SLEEP } else { 1 };
            let is_idle = idle_polls > IDLE_POLLS;
            let has_news =
                listed.stream.poll() || (will_sleep || is_idle) && listed.stream.stop_polling();
            listed.idle_polls = if has_news {
                Some(0)
            } else {
                (!is_idle).then_some(idle_polls)
            };
            if has_news {
                listed.stream.start_polling();
                slots.mark_ready(id);
            } else if is_idle && listed.stream.can_downgrade() {
                downgrade(&mut slots[id].io);
            }
            has_news || !is_idle
        });
        self.have_slept |= will_sleep;
    }

    /// After a sleep, tells every awake stream's client that its ring is polled again. So the client
    /// that woke the thread saves the others their system calls.
    pub(super) fn resume(&mut self, slots: &mut Slots) {
        if mem::take(&mut self.have_slept) {
            for &id in &self.awake {
                if let Some(listed) = listed(slots, id) {
                    listed.stream.start_polling();
                }
            }
        }
    }

    /// If a sweep is due, moves the replies that clients have left unread to their sockets.
    pub(super) fn sweep(&mut self, slots: &mut Slots, now: Instant) {
        if self.sweep_at.is_none_or(|at| now < at) {
            return;
        }
        self.unread.retain(|&id| {
            listed(slots, id).is_some_and(|listed| {
                listed.is_unread = listed.stream.sweep();
                listed.is_unread
            })
        });
        self.sweep_at = (!self.unread.is_empty()).then_some(now + SWEEP);
    }
}

/// Upgrades the accepted socket that an offer is for, if it is among `slots`.
pub(super) fn take_offer(slots: &mut Slots, offer: &Offer) {
    let found = (slots.iter_mut()).find_map(|slot| match (&slot.state, &slot.io) {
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
        slot.io = Io::Upgraded(Box::new(Listed {
            stream: Upgraded::new(socket, segment),
            idle_polls: None,
            is_unread: false,
            is_shut: false,
        }));
    }
}

/// Ends the upgrade of a stream that is being closed. The stream is then a plain socket again, unless
/// replies still wait for room in the socket.
pub(super) fn end(slot: &mut Slot) {
    if let Io::Upgraded(listed) = &mut slot.io
        && listed.stream.end()
    {
        downgrade(&mut slot.io);
    }
}

/// Ends our half of an upgraded stream, once its remaining replies have reached the socket.
pub(super) fn shutdown(slot: &mut Slot) {
    if let Io::Upgraded(listed) = &mut slot.io {
        listed.is_shut = true;
        listed.stream.end();
        flush(slot);
    }
}

/// Writes the replies that wait for room in an upgraded stream's socket, and then completes any
/// [`shutdown`] that was waiting for them.
pub(super) fn flush(slot: &mut Slot) {
    let Io::Upgraded(listed) = &mut slot.io else {
        return;
    };
    let is_blocked = (listed.stream.flush()).is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
    if !is_blocked && listed.is_shut {
        listed.stream.socket.shutdown();
        if let State::Closing(_) = slot.state {
            downgrade(&mut slot.io);
        }
    }
}

/// Turns an upgraded stream back into its socket. `io` must be an upgraded stream.
fn downgrade(io: &mut Io) {
    if let Io::Upgraded(listed) = mem::replace(io, Io::None) {
        *io = Io::Socket(listed.stream.socket);
    }
}

fn listed(slots: &mut Slots, id: StreamId) -> Option<&mut Listed> {
    match &mut slots.get_mut(id)?.io {
        Io::Upgraded(listed) => Some(listed),
        _ => None,
    }
}
