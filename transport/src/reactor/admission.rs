//! Opening an RDMA stream as the [owner of Valkey's connections](crate::valkey) orders.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use rdmux_protocol::ring::Phase;

use super::dial::Step;
use super::{Io, Reactor, Slot, State, StreamId};
use crate::options::Grants;
use crate::valkey::{Account, Applicant, Claim, Guard, Order, Report};
use crate::{Address, Error, Options};

/// A stream's claim in its server's account, and the address that it really goes to.
#[derive(Debug)]
pub(super) struct Tenancy {
    pub(super) claim: Arc<Claim>,
    pub(super) address: Address,
    /// What its first owner asked for.
    pub(super) options: Options,
    pub(super) guard: Option<Box<Guard>>,
}

impl Slot {
    #[inline]
    pub(super) fn guard(&mut self) -> Option<&mut Guard> {
        self.tenancy.as_mut()?.guard.as_deref_mut()
    }
}

impl Reactor {
    /// The address that a stream goes to in place of Valkey's RDMA port, if it has overflowed.
    pub fn overflow_address(&self, id: StreamId) -> Option<&Address> {
        let tenancy = self.slots.get(id)?.tenancy.as_ref()?;
        Some(&tenancy.address).filter(|it| !it.is_rdma())
    }

    /// Whether a stream has overflowed, and a new one for the same use would now go by RDMA.
    pub fn has_rdma_room(&self, id: StreamId) -> bool {
        let tenancy = self.slots.get(id).and_then(|it| it.tenancy.as_ref());
        tenancy.is_some_and(|it| it.claim.has_room())
    }

    /// Whether a stream has one of Valkey's RDMA links, and had better be recycled and opened again by TCP.
    pub fn is_misplaced(&self, id: StreamId) -> bool {
        let tenancy = self.slots.get(id).and_then(|it| it.tenancy.as_ref());
        tenancy.is_some_and(|it| it.claim.is_misplaced(&it.options))
    }

    pub(super) fn apply(&mut self, id: StreamId, server: SocketAddr) -> Result<(), Error> {
        let (account, waker) = (Account::of(server)?, self.waker());
        let is_encrypted = self.slots[id].tls.is_some();
        if let Some(dial) = self.dial(id) {
            let applicant = Applicant::apply(account, dial.options(), is_encrypted, waker);
            dial.begin_application(applicant);
            self.note_admitting(id);
            self.advance_admission(id);
        }
        Ok(())
    }

    pub(super) fn note_admitting(&mut self, id: StreamId) {
        if !self.admitting.contains(&id) {
            self.admitting.push(id);
        }
    }

    /// Moves on the RDMA streams that are being opened.
    #[inline]
    pub(super) fn advance_admissions(&mut self) {
        if self.admitting.is_empty() {
            return;
        }
        for id in mem::take(&mut self.admitting) {
            self.advance_admission(id);
            if self
                .dial(id)
                .is_some_and(|it| !matches!(it.step(), Step::Plain))
            {
                self.note_admitting(id);
            }
        }
    }

    fn advance_admission(&mut self, id: StreamId) {
        loop {
            match self.take_step(id) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.fail_attempt(id, error),
            }
        }
    }

    /// Returns whether it has moved on.
    fn take_step(&mut self, id: StreamId) -> Result<bool, Error> {
        let Some(step) = self.dial(id).map(|it| it.step()) else {
            return Ok(false);
        };
        let link = match &mut self.slots[id].io {
            Io::Link(_, link) => Some(link),
            _ => None,
        };
        match (step, link) {
            (Step::Pinging(sibling, grants), _) => {
                let sibling = self.slots.get(sibling).map(|it| &it.io);
                if matches!(sibling, Some(Io::Link(_, it)) if it.end.is_none() && it.ring.awaits_pong())
                {
                    return Ok(false);
                }
                self.request_link(id, grants)?;
            }
            (Step::Opening, Some(link)) if link.is_usable() && link.ring.has_negotiated() => {
                let grant = link.ring.window().map_or(0, |it| it.length);
                let report = match link.ring.peer_is_extended() {
                    true => Report::Gateway,
                    false => Report::Valkey(grant),
                };
                self.handle_opened(id, report);
            }
            (Step::Asking, Some(link)) => {
                let Some(bytes) = link.exchange_outcome().transpose()?.map(Vec::from) else {
                    return Ok(false);
                };
                let is_split = link.end_exchange();
                self.report(id, Report::Replies { bytes, is_split });
            }
            (Step::Resetting, _) => return Ok(self.finish_reuse(id)),
            (Step::Waiting, _) => match self.dial(id).and_then(|it| it.poll_order()) {
                Some(order) => self.obey(id, order)?,
                None => return Ok(false),
            },
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn obey(&mut self, id: StreamId, order: Order) -> Result<(), Error> {
        match order {
            Order::Open(claim, grants) => {
                if let Some(dial) = self.dial(id) {
                    dial.end_application();
                }
                self.ping_and_request(id, claim, grants)?;
            }
            Order::Scout(claim, grants) => self.ping_and_request(id, claim, grants)?,
            Order::Ask(requests) => {
                self.start_exchange(id, &requests, true)?;
                self.set_step(id, Step::Asking);
            }
            Order::Keep => self.open(id),
            Order::Discard => self.drop_io(id),
            Order::Overflow(claim, address, guard) => {
                self.enter(id, claim, Some(&address));
                if let Some(tenancy) = &mut self.slots[id].tenancy {
                    tenancy.guard = guard;
                }
                self.redirect(id, &address);
            }
            Order::Refuse(error) => return Err(error),
        }
        Ok(())
    }

    /// Valkey crashes if a request is withdrawn while it is stalled, as when this process is killed. So
    /// if a link to it is open, the request waits until Valkey has answered on that.
    fn ping_and_request(
        &mut self,
        id: StreamId,
        claim: Arc<Claim>,
        grants: Grants,
    ) -> Result<(), Error> {
        let server = claim.server();
        let sibling = claim.locks_valkey().then(|| {
            self.slots.iter_mut().find_map(|slot| {
                match (&mut slot.io, &slot.tenancy, &slot.state) {
                    (Io::Link(_, link), Some(tenancy), State::Open | State::Parked)
                        if tenancy.claim.server() == server
                            && link.must_drain()
                            && link.ring.phase() == Phase::Open =>
                    {
                        link.ring.ping();
                        Some(slot.id)
                    }
                    _ => None,
                }
            })
        });
        self.enter(id, claim, None);
        match sibling.flatten() {
            Some(sibling) => {
                self.mark_dirty(sibling);
                self.set_step(id, Step::Pinging(sibling, grants));
                Ok(())
            }
            None => self.request_link(id, grants),
        }
    }

    /// Gives a stream its claim, for a link to `overflow` or else to the address that was asked for.
    fn enter(&mut self, id: StreamId, claim: Arc<Claim>, overflow: Option<&Address>) {
        let slot = &mut self.slots[id];
        if let State::Connecting(dial) = &slot.state {
            let (address, options) = (overflow.or(dial.address()).cloned(), dial.options().clone());
            slot.tenancy = address.map(|address| {
                Box::new(Tenancy {
                    claim,
                    address,
                    options,
                    guard: None,
                })
            });
        }
    }

    fn request_link(&mut self, id: StreamId, grants: Grants) -> Result<(), Error> {
        let slot = &mut self.slots[id];
        if let (State::Connecting(dial), Some(tenancy)) = (&mut slot.state, &slot.tenancy) {
            let options = Options {
                grants,
                ..dial.options().clone()
            };
            let claim = Arc::clone(&tenancy.claim);
            slot.io = Io::Handshake(self.fabrics.connect_rdma(
                id,
                claim,
                &options,
                self.waiter.registry(),
            )?);
            dial.set_step(Step::Opening);
        }
        Ok(())
    }

    fn handle_opened(&mut self, id: StreamId, report: Report) {
        let Some(claim) = self.slots[id]
            .tenancy
            .as_ref()
            .map(|it| Arc::clone(&it.claim))
        else {
            return;
        };
        if self.dial(id).is_some_and(|it| it.is_scout()) {
            self.report(id, report);
        } else if matches!(report, Report::Valkey(_)) == claim.locks_valkey() {
            self.open(id);
        } else {
            // A gateway has taken Valkey's place, or the reverse. The next attempt is a scout.
            claim.note_loss();
            self.retry_at(id, claim.server());
        }
    }

    /// Call when a stream's RDMA link, or its attempt at one, is over. A stream that has overflowed keeps its claim.
    pub(super) fn end_tenancy(&mut self, id: StreamId) {
        let slot = &mut self.slots[id];
        if let Some(tenancy) = slot.tenancy.take_if(|it| it.address.is_rdma())
            && matches!(slot.io, Io::Link(..))
            && tenancy.claim.locks_valkey()
        {
            tenancy.claim.note_leak();
        }
    }

    /// Call when a stream's guard has stopped a login. If nothing has been sent, the stream is opened again
    /// by a route that takes logins. Otherwise it fails, and its owner's next one gets such a route.
    pub(super) fn divert_login(&mut self, id: StreamId) {
        let Some(mut tenancy) = self.slots[id].tenancy.take() else {
            return;
        };
        tenancy.claim.note_login();
        if tenancy.guard.take().is_some_and(|it| it.has_written()) {
            self.fail_to_open(id, Error::Unproven(tenancy.address.to_string()));
            self.slots[id].tenancy = Some(tenancy);
        } else {
            self.dial_again(id, tenancy.claim.server(), &tenancy.options);
        }
    }

    /// Call when a stream's RDMA link has failed, so that the next one looks at who is there.
    pub(super) fn note_loss(&self, id: StreamId) {
        let tenancy = self.slots[id]
            .tenancy
            .as_ref()
            .filter(|it| it.address.is_rdma());
        tenancy.inspect(|it| it.claim.note_loss());
    }

    fn report(&mut self, id: StreamId, report: Report) {
        if let Some(dial) = self.dial(id) {
            dial.report(report);
        }
    }

    pub(super) fn set_step(&mut self, id: StreamId, step: Step) {
        if let Some(dial) = self.dial(id) {
            dial.set_step(step);
        }
    }
}
