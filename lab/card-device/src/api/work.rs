//! The data path: posting, polling and waking.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;
use rustix::io::{Errno, Result};

use super::{code, items, object, status};
use crate::completion::Completion;
use crate::queue_pair::{QueuePair, Request};

/// What an unsuccessful completion has in the fields that mean nothing, so that a program that reads them fails.
const UNDEFINED: u32 = 0xdead_beef;

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    while !next.is_null() {
        // SAFETY: The contract.
        unsafe {
            if let Err(error) = post_one(object(qp), next) {
                bad.write(next);
                return code(Err(error));
            }
            next = (*next).next;
        }
    }
    0
}

/// # Safety
///
/// `work` must be a request whose fields are set as far as its opcode needs.
unsafe fn post_one(pair: &Arc<QueuePair>, work: *const ibv_send_wr) -> Result<()> {
    // SAFETY: The caller's promise. Only the fields that the opcode needs are read.
    unsafe {
        let (is_write, has_immediate) = match (*work).opcode {
            IBV_WR_SEND => (false, false),
            IBV_WR_SEND_WITH_IMM => (false, true),
            IBV_WR_RDMA_WRITE => (true, false),
            IBV_WR_RDMA_WRITE_WITH_IMM => (true, true),
            _ => return Err(Errno::OPNOTSUPP),
        };
        let has = |flag: ibv_send_flags| (*work).send_flags & flag.0 != 0;
        let request = Request {
            id: (*work).wr_id,
            target: is_write.then(|| ((*work).wr.rdma.remote_addr, (*work).wr.rdma.rkey)),
            immediate: has_immediate.then(|| (*work).imm_data_invalidated_rkey_union.imm_data),
            is_signalled: has(ibv_send_flags::IBV_SEND_SIGNALED),
            is_solicited: has(ibv_send_flags::IBV_SEND_SOLICITED),
            is_inline: has(ibv_send_flags::IBV_SEND_INLINE),
        };
        let count = usize::try_from((*work).num_sge).map_err(|_| Errno::INVAL)?;
        pair.post_send(request, items((*work).sg_list, count))
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: The contract.
    unsafe {
        while let Some(work) = next.as_ref() {
            let count = usize::try_from(work.num_sge).map_err(|_| Errno::INVAL);
            let post = |count| object(qp).post_receive(work.wr_id, items(work.sg_list, count));
            if let Err(error) = count.and_then(post) {
                bad.write(next);
                return code(Err(error));
            }
            next = work.next;
        }
    }
    0
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    let mut count = 0;
    // SAFETY: The contract: `out` has room for `most`.
    let result = unsafe {
        object(cq).poll(most.max(0) as usize, |completion| {
            out.add(count).write(describe(completion));
            count += 1;
        })
    };
    result.map_or_else(|error| -error.raw_os_error(), |()| count as c_int)
}

fn describe(completion: &Completion) -> ibv_wc {
    let is_success = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
    let defined = |value| if is_success { value } else { UNDEFINED };
    ibv_wc {
        wr_id: completion.id,
        status: completion.status,
        opcode: defined(completion.opcode),
        vendor_err: 0,
        byte_len: defined(completion.length),
        imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t {
            imm_data: completion.immediate.unwrap_or(UNDEFINED),
        },
        qp_num: completion.queue_pair,
        src_qp: 0,
        wc_flags: completion
            .immediate
            .map_or(0, |_| ibv_wc_flags::IBV_WC_WITH_IMM.0),
        pkey_index: 0,
        slid: 0,
        sl: 0,
        dlid_path_bits: 0,
    }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, only_solicited: c_int) -> c_int {
    // SAFETY: The contract.
    unsafe { object(cq) }.arm(only_solicited != 0);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    tag: *mut *mut c_void,
) -> c_int {
    // SAFETY: The contract. A queue is not freed while it has an event to be acknowledged.
    status(unsafe {
        object(channel).next_event().map(|queue| {
            let raw = ptr::with_exposed_provenance_mut::<ibv_cq>(queue.handle.load(Relaxed));
            cq.write(raw);
            tag.write((*raw).cq_context);
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    // SAFETY: The contract. The clone outlives a destruction that this sets off.
    Arc::clone(unsafe { object(cq) })
        .unacknowledged
        .acknowledge(count);
}
