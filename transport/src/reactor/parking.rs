//! Keeping Valkey's RDMA links for reuse, since each one that is closed leaks in Valkey.
//!
//! A link is reset when it is *parked*, which ends its owner's subscriptions. It is reset again
//! when it is reused, which shows that it is alive, and takes away rights that it would not get
//! as a new connection.

use std::net::SocketAddr;

use rdmux_protocol::resp::encode_command;
use rdmux_protocol::ring::Phase;

use super::dial::Step;
use super::{Io, Reactor, Slot, State, StreamId};
use crate::{Address, Error, Options};

impl Reactor {
    /// Like [`close`](Self::close), but a link to Valkey's RDMA port is kept for a later
    /// [`connect`](Self::connect), which returns the same id.
    ///
    /// What has been written must be whole requests. None may be blocking still, or have left state
    /// that `RESET` does not clear. Their replies need not have been read.
    pub fn recycle(&mut self, id: StreamId) {
        let is_open = self
            .slots
            .get(id)
            .is_some_and(|it| matches!(it.state, State::Open) && it.is_parkable());
        // `RESET` leaves these two.
        let mut requests = Vec::new();
        for label in ["LIB-NAME", "LIB-VER"] {
            encode_command(
                &[b"CLIENT", b"SETINFO", label.as_bytes(), b""],
                &mut requests,
            );
        }
        match is_open && self.start_exchange(id, &requests, false).is_ok() {
            true => self.park_link(id),
            false => self.close(id),
        }
    }

    /// The parked links, and where they go.
    pub fn parked(&self) -> impl Iterator<Item = (StreamId, &Address)> {
        (self.parked.iter()).filter_map(|&id| Some((id, &self.slots[id].tenancy.as_ref()?.address)))
    }

    /// Closes the parked links, except to the addresses that are still wanted.
    pub fn close_parked(&mut self, is_wanted: impl Fn(&Address) -> bool) {
        for id in self.parked.clone() {
            if !self.slots[id]
                .tenancy
                .as_ref()
                .is_some_and(|it| is_wanted(&it.address))
            {
                self.parked.retain(|&it| it != id);
                self.slots[id].state = State::Open;
                self.close_carrier(id);
            }
        }
    }

    pub(super) fn park_link(&mut self, id: StreamId) {
        let slot = &mut self.slots[id];
        slot.state = State::Parked;
        slot.tenancy.as_ref().inspect(|it| it.claim.park());
        self.parked.push(id);
        self.mark_dirty(id);
    }

    /// Takes the parked link that best suits these options, if the budget lets it be used so.
    pub(super) fn take_parked(&mut self, address: &Address, options: &Options) -> Option<StreamId> {
        let rank = |&id: &StreamId| {
            let slot = &self.slots[id];
            let (Io::Link(_, link), Some(tenancy)) = (&slot.io, &slot.tenancy) else {
                return None;
            };
            let asked = &tenancy.options;
            let (is_busy, is_small) = (
                link.exchange_outcome().is_none(),
                asked.ring_size < options.ring_size,
            );
            let excess = asked.ring_size.bytes().abs_diff(options.ring_size.bytes());
            (tenancy.address == *address
                && (asked.source, asked.tos) == (options.source, options.tos))
                .then_some(((is_busy, is_small, excess), id, tenancy))
        };
        let ((is_busy, is_small, _), id, tenancy) =
            self.parked.iter().filter_map(rank).min_by_key(|it| it.0)?;
        tenancy.claim.lend(options, is_small, is_busy).then(|| {
            self.parked.retain(|&it| it != id);
            id
        })
    }

    /// Starts to reuse the link that a dial has taken, if its server's name still leads to it. Returns
    /// whether it has.
    pub(super) fn start_reuse(&mut self, id: StreamId, found: &[SocketAddr]) -> bool {
        let Some(tenancy) = &self.slots[id].tenancy else {
            return false;
        };
        if !tenancy.address.is_rdma() {
            return false;
        } else if found.contains(&tenancy.claim.server())
            && self.start_exchange(id, &[], false).is_ok()
        {
            self.set_step(id, Step::Resetting);
            self.note_admitting(id);
            return true;
        }
        self.drop_io(id);
        false
    }

    /// Returns whether the reset has ended.
    pub(super) fn finish_reuse(&mut self, id: StreamId) -> bool {
        let Io::Link(_, link) = &mut self.slots[id].io else {
            return false;
        };
        match link.exchange_outcome() {
            None => return false,
            Some(Err(error)) => self.fail_attempt(id, error),
            Some(Ok(_)) => {
                link.end_exchange();
                self.open(id);
            }
        }
        true
    }

    pub(super) fn start_exchange(
        &mut self,
        id: StreamId,
        requests: &[u8],
        keeps_replies: bool,
    ) -> Result<(), Error> {
        if let Io::Link(_, link) = &mut self.slots[id].io {
            link.start_exchange(requests, keeps_replies)?;
            self.mark_dirty(id);
        }
        Ok(())
    }
}

impl Slot {
    /// Whether it has a working link that counts in a Valkey's budget.
    pub(super) fn is_parkable(&self) -> bool {
        matches!(&self.io, Io::Link(_, link) if link.must_drain() && link.ring.phase() == Phase::Open)
            && self
                .tenancy
                .as_ref()
                .is_some_and(|it| it.claim.is_in_budget())
    }

    /// Whether it has a link that came from the parked ones, and that its new owner has not been given.
    pub(super) fn is_awaiting_reuse(&self) -> bool {
        self.is_parkable() && matches!(&self.io, Io::Link(_, link) if link.is_exchanging())
    }
}
