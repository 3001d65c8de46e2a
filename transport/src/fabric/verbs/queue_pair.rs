//! A link's queue pair, with the memory that it uses.

use std::sync::Arc;
use std::{mem, ptr};

use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::{Operation, Role, Work};

use super::cm::CmId;
use super::handle::Handle;
use super::jobs::Reservation;
use super::library::*;
use super::objects::{CompletionQueue, MemoryRegion, ProtectionDomain};
use super::{WorkId, check};
use crate::fabric::Memory;
use crate::fabric::shape::Shape;
use crate::memory::Region;
use crate::{Error, Options};

const NO_IMMEDIATE: &str = "this iWARP device cannot write with immediate data, which Valkey's protocol needs. \
                            Use its RoCE mode if it has one, or else tcp://";

/// The most work requests in one call to the device.
const CHAIN: usize = 16;

#[derive(Debug)]
pub(super) struct QueuePair {
    /// The queue pair is destroyed before the memory below is deregistered, unless a job still
    /// holds it. In that case the memory's keys are withdrawn first.
    handle: Arc<Handle>,
    link: WorkId,
    shape: Shape,
    /// Receives complete in order, so the slots to repost are always the next `unposted`.
    next_slot: u32,
    unposted: u32,
    /// The only memory that the peer may write.
    receive: MemoryRegion,
    local: MemoryRegion,
}

impl QueuePair {
    /// Makes a queue pair in the INIT state, with its receives posted.
    pub(super) fn new(
        link: WorkId,
        cm: &CmId,
        shape: Shape,
        completions: Arc<CompletionQueue>,
        options: &Options,
    ) -> Result<Self, Error> {
        let domain = ProtectionDomain::new(completions.context())
            .map_err(Error::at("allocate a protection domain"))?;
        let register = |size, access| {
            MemoryRegion::new(&domain, Region::private(size)?, access)
                .map_err(Error::at("register memory"))
        };
        let local_write = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let remote_write = local_write | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let receive = register(shape.ring as usize, remote_write)?;
        let local = register(shape.local_size(), local_write)?;
        let mut queue_pair = Self {
            handle: Arc::new(Handle::new(link, cm, shape, domain, completions, options)?),
            link,
            shape,
            next_slot: 0,
            unposted: shape.receives,
            receive,
            local,
        };
        queue_pair.post_receives()?;
        Ok(queue_pair)
    }

    pub(super) fn handle(&self) -> Arc<Handle> {
        Arc::clone(&self.handle)
    }

    pub(super) fn number(&self) -> u32 {
        self.handle.number()
    }

    pub(super) fn reservation(&self) -> Reservation {
        Reservation {
            queue: self.completions().key(),
            entries: self.shape.completions(),
        }
    }

    pub(super) fn completions(&self) -> &CompletionQueue {
        self.handle.completions()
    }

    /// What the ring needs to run on this queue pair.
    pub(super) fn memory(&self, role: Role) -> Memory {
        let address = self.receive.element(0, self.shape.ring).addr;
        self.shape.memory(
            role,
            &self.local.memory,
            &self.receive.memory,
            address,
            self.receive.remote_key,
        )
    }

    /// Posts the requests in chains, so that each chain rings the doorbell once.
    pub(super) fn post(&self, work: &[Work]) -> Result<(), Error> {
        for chain in work.chunks(CHAIN) {
            let mut slots = [const { mem::MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; CHAIN];
            let mut next = ptr::null_mut();
            for (work, slot) in chain.iter().zip(&mut slots).rev() {
                let (request, element) = slot.write(self.describe(work));
                request.sg_list = element;
                request.next = next;
                next = request;
            }
            // SAFETY: The chain is in `slots`, which the device reads only during the call. The
            // bytes that it names stay registered until the queue pair is destroyed.
            check(unsafe { ibv_post_send(self.handle.as_ptr(), next, &mut ptr::null_mut()) })
                .map_err(|error| match self.handle.capabilities().is_iwarp {
                    true => Error::Unsupported(NO_IMMEDIATE),
                    false => Error::at("post a work request")(error),
                })?;
        }
        Ok(())
    }

    fn describe(&self, work: &Work) -> (ibv_send_wr, ibv_sge) {
        // SAFETY: The structure is all integers and pointers.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        let element = match work.operation {
            Operation::Send(message) => {
                let slot = self.shape.send_slot(work.id);
                self.local.memory.write(slot, &message);
                request.opcode = ibv_wr_opcode::IBV_WR_SEND;
                self.local.element(slot, MESSAGE_SIZE as u32)
            }
            Operation::Write { source, target } => {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
                request.imm_data_invalidated_rkey_union.imm_data = target.length.to_be();
                request.wr.rdma = rdma_t {
                    remote_addr: target.address,
                    rkey: target.key,
                };
                self.local.element(source as usize, target.length)
            }
        };
        request.wr_id = self.link.send(work.id);
        request.num_sge = 1;
        if work.signalled {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if element.length <= self.handle.inline_size() {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        (request, element)
    }

    /// Copies out the message that a SEND left in a receive's slot.
    pub(super) fn message(&self, slot: u16) -> [u8; MESSAGE_SIZE] {
        let mut message = [0; MESSAGE_SIZE];
        (self.local.memory).read(self.shape.receive_slot(slot.into()), &mut message);
        message
    }

    /// Gives back the oldest receive's slot. Slots are reposted a chain at a time.
    pub(super) fn recycle_receive(&mut self) -> Result<(), Error> {
        self.unposted += 1;
        match self.unposted >= (CHAIN as u32).min(self.shape.receives / 2) {
            true => self.post_receives(),
            false => Ok(()),
        }
    }

    fn post_receives(&mut self) -> Result<(), Error> {
        while self.unposted > 0 {
            let count = self.unposted.min(CHAIN as u32);
            let mut slots = [const { mem::MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; CHAIN];
            let mut next = ptr::null_mut();
            for (position, place) in (0..count).zip(&mut slots).rev() {
                let slot = (self.next_slot + position) % self.shape.receives;
                let request = ibv_recv_wr {
                    wr_id: self.link.receive(slot as u16),
                    next,
                    sg_list: ptr::null_mut(),
                    num_sge: 1,
                };
                let element =
                    (self.local).element(self.shape.receive_slot(slot), MESSAGE_SIZE as u32);
                let (request, element) = place.write((request, element));
                request.sg_list = element;
                next = request;
            }
            // SAFETY: As in `post`. A slot is read only between its completion and its reposting.
            check(unsafe { ibv_post_recv(self.handle.as_ptr(), next, &mut ptr::null_mut()) })
                .map_err(Error::at("post a receive"))?;
            self.next_slot = (self.next_slot + count) % self.shape.receives;
            self.unposted -= count;
        }
        Ok(())
    }
}
