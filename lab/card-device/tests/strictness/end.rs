//! One end of a connection. Its objects last until the process ends, unless a test destroys them.

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use rdma_sys::ibv_qp_state::*;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;

use crate::cm::{Id, PATIENCE_MILLIS, is_readable, ok};

pub(crate) const LOCAL_WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
pub(crate) const WRITABLE: u32 = LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
pub(crate) const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
pub(crate) const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
pub(crate) const SIZE: usize = 20_000;

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) entries: c_int,
    pub(crate) rnr_timer: u8,
    /// What the accepting side asks of the other.
    pub(crate) rnr_retries: u8,
    pub(crate) ack_timeout: u8,
}

pub(crate) const PLAN: Plan = Plan {
    entries: 255,
    rnr_timer: 12,
    rnr_retries: 7,
    ack_timeout: 18,
};

/// Registered memory that neither starts nor ends with a page, as `malloc` gives.
#[derive(Clone, Copy)]
pub(crate) struct Memory(pub(crate) *mut ibv_mr);

impl Memory {
    pub(crate) fn register(pd: *mut ibv_pd, length: usize, access: u32) -> io::Result<Self> {
        let block = vec![0u8; length + 8192].leak();
        let start = block.as_ptr().align_offset(4096) + 100;
        // SAFETY: The domain is live, and the memory is never freed.
        let mr = unsafe {
            ibv_reg_mr(
                pd,
                block[start..].as_mut_ptr().cast(),
                length,
                access as c_int,
            )
        };
        (!mr.is_null())
            .then_some(Self(mr))
            .ok_or_else(io::Error::last_os_error)
    }

    pub(crate) fn at(self, offset: usize, length: usize) -> ibv_sge {
        // SAFETY: The region is live.
        let mr = unsafe { &*self.0 };
        ibv_sge {
            addr: (mr.addr.addr() + offset) as u64,
            length: length as u32,
            lkey: mr.lkey,
        }
    }

    /// The address and key by which a peer names this offset.
    pub(crate) fn remote(self, offset: usize) -> Option<(u64, u32)> {
        // SAFETY: The region is live.
        Some((self.at(offset, 0).addr, unsafe { (*self.0).rkey }))
    }

    pub(crate) fn bytes(self) -> &'static mut [u8] {
        // SAFETY: The memory is never freed, and tests do not hold two of these across a change.
        unsafe { std::slice::from_raw_parts_mut((*self.0).addr.cast(), (*self.0).length) }
    }

    pub(crate) fn deregister(self) {
        // SAFETY: The region is live.
        ok(unsafe { ibv_dereg_mr(self.0) });
    }
}

pub(crate) struct End {
    pub(crate) id: Id,
    pub(crate) pd: *mut ibv_pd,
    pub(crate) channel: *mut ibv_comp_channel,
    pub(crate) cq: *mut ibv_cq,
    pub(crate) qp: *mut ibv_qp,
    pub(crate) capacity: ibv_qp_cap,
    pub(crate) memory: Memory,
    plan: Plan,
}

/// Returns the connecting end and the accepting end.
pub(crate) fn pair(plan: Plan) -> (End, End) {
    let (listener, port) = Id::listen();
    let near = End::request(port, plan);
    let far = End::accept(listener, plan);
    near.finish_connecting();
    far.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (near, far)
}

impl End {
    /// The queue pair is left in RESET.
    pub(crate) fn new(id: Id, plan: Plan) -> Self {
        let context = id.raw().verbs;
        let cap = ibv_qp_cap {
            max_send_wr: 15,
            max_recv_wr: 15,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 64,
        };
        // SAFETY: Each object is checked before it is used, and zeros are valid attributes.
        unsafe {
            let (pd, channel) = (ibv_alloc_pd(context), ibv_create_comp_channel(context));
            assert!(!pd.is_null() && !channel.is_null());
            let cq = ibv_create_cq(context, plan.entries, ptr::null_mut(), channel, 0);
            assert!(!cq.is_null());
            let qp_type = ibv_qp_type::IBV_QPT_RC;
            let mut wish = ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                cap,
                qp_type,
                ..mem::zeroed()
            };
            let qp = ibv_create_qp(pd, &mut wish);
            assert!(!qp.is_null());
            let memory = Memory::register(pd, SIZE, WRITABLE).unwrap();
            Self {
                id,
                pd,
                channel,
                cq,
                qp,
                capacity: wish.cap,
                memory,
                plan,
            }
        }
    }

    pub(crate) fn request(port: u16, plan: Plan) -> Self {
        let end = Self::new(Id::towards(port), plan);
        end.enter(&[IBV_QPS_INIT]);
        end.id.connect(end.number());
        end
    }

    pub(crate) fn accept(listener: Id, plan: Plan) -> Self {
        let end = Self::new(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST), plan);
        end.enter(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
        end.id.accept(end.number(), plan.rnr_retries);
        end
    }

    pub(crate) fn finish_connecting(&self) {
        if self.id.is_iwarp() {
            self.id.expect(RDMA_CM_EVENT_ESTABLISHED);
            return;
        }
        self.id.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
        self.enter(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
        self.id.establish();
    }

    pub(crate) fn enter(&self, states: &[u32]) {
        for state in states {
            let (mut attributes, mask) = self.id.attributes(*state);
            attributes.qp_access_flags = WRITABLE;
            attributes.min_rnr_timer = self.plan.rnr_timer;
            attributes.timeout = self.plan.ack_timeout;
            ok(self.modify(attributes, mask));
        }
    }

    pub(crate) fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> c_int {
        // SAFETY: The queue pair is live.
        unsafe { ibv_modify_qp(self.qp, &mut attributes, mask) }
    }

    pub(crate) fn stop(&self) {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..self.query()
        };
        ok(self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int));
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        // SAFETY: The queue pair is live, and zeros are valid attributes.
        unsafe {
            let (mut attributes, mut wish) = mem::zeroed();
            ok(ibv_query_qp(
                self.qp,
                &mut attributes,
                ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int,
                &mut wish,
            ));
            attributes
        }
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The queue pair is live.
        unsafe { (*self.qp).qp_num }
    }

    /// The test must not use the queue pair again.
    pub(crate) fn destroy_queue_pair(&self) {
        // SAFETY: The queue pair is live.
        ok(unsafe { ibv_destroy_qp(self.qp) });
    }

    pub(crate) fn receive(&self, wr_id: u64, mut element: ibv_sge) -> c_int {
        let mut work = ibv_recv_wr {
            wr_id,
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
        };
        // SAFETY: The queue pair is live, and the device checks the element.
        unsafe { ibv_post_recv(self.qp, &mut work, &mut ptr::null_mut()) }
    }

    /// Posts a SEND, or with a target a WRITE_WITH_IMM whose immediate is its id.
    pub(crate) fn post(
        &self,
        id: u64,
        mut element: ibv_sge,
        target: Option<(u64, u32)>,
        flags: u32,
    ) -> c_int {
        // SAFETY: Zeros are a valid request, the queue pair is live, and inline elements are our own memory.
        unsafe {
            let mut work: ibv_send_wr = mem::zeroed();
            (work.wr_id, work.sg_list, work.num_sge, work.send_flags) =
                (id, &mut element, 1, flags);
            work.opcode = ibv_wr_opcode::IBV_WR_SEND;
            if let Some((remote_addr, rkey)) = target {
                work.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
                work.wr.rdma = rdma_t { remote_addr, rkey };
                work.imm_data_invalidated_rkey_union.imm_data = id as u32;
            }
            ibv_post_send(self.qp, &mut work, &mut ptr::null_mut())
        }
    }

    /// Sends this many bytes, and returns the completion's status.
    pub(crate) fn send(&self, length: usize, target: Option<(u64, u32)>) -> u32 {
        ok(self.post(1, self.memory.at(0, length), target, SIGNALLED));
        self.completion().status
    }

    pub(crate) fn poll(&self) -> Result<Option<ibv_wc>, c_int> {
        // SAFETY: Zeros are a valid completion, and the queue is live.
        unsafe {
            let mut completion = mem::zeroed();
            match ibv_poll_cq(self.cq, 1, &mut completion) {
                error @ ..0 => Err(error),
                count => Ok((count == 1).then_some(completion)),
            }
        }
    }

    pub(crate) fn completion(&self) -> ibv_wc {
        eventually("a completion", || self.poll().unwrap())
    }

    pub(crate) fn arm(&self) {
        // SAFETY: The queue is live.
        ok(unsafe { ibv_req_notify_cq(self.cq, 0) });
    }

    /// Takes a wake-up, without acknowledging it, if one comes in this time.
    pub(crate) fn is_woken(&self, millis: c_int) -> bool {
        let (mut cq, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is live.
        unsafe {
            is_readable((*self.channel).fd, millis)
                && ibv_get_cq_event(self.channel, &mut cq, &mut tag) == 0
                && cq == self.cq
        }
    }

    /// Waits for an asynchronous event about this end. Those of other tests' ends are dropped.
    pub(crate) fn async_event(&self) -> ibv_event_type {
        let context = self.id.raw().verbs;
        loop {
            // SAFETY: The context is live, zeros are a valid event, and its element is only compared.
            unsafe {
                assert!(
                    is_readable((*context).async_fd, PATIENCE_MILLIS),
                    "no event came"
                );
                let mut event: ibv_async_event = mem::zeroed();
                ok(ibv_get_async_event(context, &mut event));
                ibv_ack_async_event(&mut event);
                if event.element.qp == self.qp || event.element.cq == self.cq {
                    return event.event_type;
                }
            }
        }
    }
}

pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_millis(PATIENCE_MILLIS as u64);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        thread::sleep(Duration::from_micros(200));
    }
}
