//! A link's queue pair, with the memory that it uses.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use rdma_sys::*;
use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::{Operation, Role, Work};

use super::cm::{CmId, RETRIES, RNR_RETRIES};
use super::objects::{CompletionQueue, MemoryRegion, ProtectionDomain};
use super::{WorkId, check, created};
use crate::Error;
use crate::fabric::Memory;
use crate::fabric::shape::Shape;
use crate::memory::Region;

/// A packet is resent after 4.096 µs × 2¹⁸ = 1.07 s, so six tries take 6.4 s, or twice that on
/// cards that round up.
///
/// It must exceed the 655 ms that a stalled Valkey asks us to wait, or Soft-RoCE counts each of
/// those waits as a lost packet.
const ACK_TIMEOUT: u8 = 18;

/// Asks a peer that finds no receive posted to try again in 0.64 ms. The default means 655 ms.
const RNR_TIMER: u8 = 12;

/// Inline sizes to ask for, in turn. No query tells what a device allows. With their headers, these
/// fill a whole number of 64-byte queue entries.
const INLINE_SIZES: [u32; 3] = [220, 92, 0];

/// The most work requests in one call to the device.
const CHAIN: usize = 16;

#[derive(Debug)]
pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    link: WorkId,
    shape: Shape,
    inline_size: u32,
    /// Receives complete in order, so the slots to repost are always the next `unposted`.
    next_slot: u32,
    unposted: u32,
    /// The only memory that the peer may write.
    receive: MemoryRegion,
    local: MemoryRegion,
    completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Makes a queue pair in the INIT state, with its receives posted.
    pub(super) fn new(
        link: WorkId,
        cm: &CmId,
        shape: Shape,
        completions: Arc<CompletionQueue>,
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

        let mut result = Err(io::ErrorKind::Unsupported.into());
        for inline_size in INLINE_SIZES {
            result = result.or_else(|_| create(link, &domain, &completions, shape, inline_size));
        }
        let (raw, inline_size) = result.map_err(Error::at("create a queue pair"))?;
        let mut queue_pair = Self {
            raw,
            link,
            shape,
            inline_size,
            next_slot: 0,
            unposted: shape.receives,
            receive,
            local,
            completions,
        };
        (queue_pair.enter(cm, ibv_qp_state::IBV_QPS_INIT, None))
            .map_err(Error::at("initialise a queue pair"))?;
        queue_pair.post_receives()?;
        Ok(queue_pair)
    }

    /// Makes it ready to receive and to send, once the peer's parameters are known.
    pub(super) fn activate(&self, cm: &CmId, tos: Option<u8>) -> Result<(), Error> {
        use ibv_qp_state::*;
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| self.enter(cm, state, tos))
            .map_err(Error::at("connect a queue pair"))
    }

    fn enter(&self, cm: &CmId, state: ibv_qp_state::Type, tos: Option<u8>) -> io::Result<()> {
        // The mask picks, from these, the ones that belong to `state`.
        let (mut attributes, mask) = cm.attributes(state)?;
        attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        attributes.max_rd_atomic = 1;
        attributes.max_dest_rd_atomic = 1;
        attributes.min_rnr_timer = RNR_TIMER;
        attributes.timeout = ACK_TIMEOUT;
        attributes.retry_cnt = RETRIES;
        // Valkey asks for no RNR retries, which would end the link whenever it stalls for long.
        attributes.rnr_retry = RNR_RETRIES;
        if let Some(tos) = tos {
            attributes.ah_attr.grh.traffic_class = tos;
        }
        // SAFETY: The queue pair is alive, and the attributes hold no pointer.
        check(unsafe { ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask) })
    }

    /// Enters the error state. Whatever has arrived is in the completion queue afterwards.
    pub(super) fn stop(&self) {
        // SAFETY: The attributes are all integers, and the queue pair is alive. It fails only if
        // the device has gone, which has stopped it too.
        unsafe {
            let mut attributes: ibv_qp_attr = mem::zeroed();
            attributes.qp_state = ibv_qp_state::IBV_QPS_ERR;
            let mask = ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int;
            ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask);
        }
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: The queue pair is alive.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    pub(super) fn completions(&self) -> &CompletionQueue {
        &self.completions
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
            check(unsafe { ibv_post_send(self.raw.as_ptr(), next, &mut ptr::null_mut()) })
                .map_err(Error::at("post a work request"))?;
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
        if element.length <= self.inline_size {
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
            check(unsafe { ibv_post_recv(self.raw.as_ptr(), next, &mut ptr::null_mut()) })
                .map_err(Error::at("post a receive"))?;
            self.next_slot = (self.next_slot + count) % self.shape.receives;
            self.unposted -= count;
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: It goes before the fields that hold its memory and queue. Every asynchronous
        // event is acknowledged as it is read, so this does not wait.
        unsafe { ibv_destroy_qp(self.raw.as_ptr()) };
    }
}

/// Returns the queue pair and the most bytes that it takes inline.
fn create(
    link: WorkId,
    domain: &ProtectionDomain,
    completions: &CompletionQueue,
    shape: Shape,
    inline_size: u32,
) -> io::Result<(NonNull<ibv_qp>, u32)> {
    let mut attributes = ibv_qp_init_attr {
        qp_context: ptr::without_provenance_mut(link.index()),
        send_cq: completions.as_ptr(),
        recv_cq: completions.as_ptr(),
        srq: ptr::null_mut(),
        cap: ibv_qp_cap {
            max_send_wr: shape.sends,
            max_recv_wr: shape.receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline_size,
        },
        qp_type: ibv_qp_type::IBV_QPT_RC,
        sq_sig_all: 0,
    };
    // SAFETY: The domain and the queue are alive, and the caller keeps them so.
    let raw = created(unsafe { ibv_create_qp(domain.as_ptr(), &mut attributes) })?;
    Ok((raw, attributes.cap.max_inline_data))
}
