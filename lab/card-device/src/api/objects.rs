//! Making, changing and destroying verbs objects.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::*;
use rustix::io::{Errno, Result};

use super::device::VECTORS;
use super::{Handle, code, create, free, object, pointer};
use crate::completion::{Channel, CompletionQueue, MAX_ENTRIES};
use crate::domain::Domain;
use crate::queue_pair::QueuePair;
use crate::queue_pair::attributes::STATE;
use crate::settings::SETTINGS;

/// Frees a handle if `end` lets its object go.
///
/// # Safety
///
/// `handle` must be live, and not be used again after a success.
unsafe fn destroy<H: Handle>(handle: *mut H, end: impl FnOnce(&H::Object) -> Result<()>) -> c_int {
    // SAFETY: The caller's promise.
    unsafe { code(end(object(handle)).map(|()| free(handle))) }
}

fn unless_busy(is_busy: bool) -> Result<()> {
    (!is_busy).then_some(()).ok_or(Errno::BUSY)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    let domain = Domain::new(Arc::clone(unsafe { object(context) }));
    create(domain, |raw: &mut ibv_pd, domain| {
        (raw.context, raw.handle) = (context, domain.number());
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    let end =
        |domain: &Arc<Domain>| unless_busy(domain.is_busy()).map(|()| SETTINGS.await_firmware());
    // SAFETY: The contract.
    unsafe { destroy(pd, end) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: The contract.
    unsafe { ibv_reg_mr_iova2(pd, start, length, start.addr() as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    base: u64,
    access: c_uint,
) -> *mut ibv_mr {
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    let (domain, context) = unsafe { (object(pd), (*pd).context) };
    // SAFETY: The contract, and the limits on registered memory that lab/README.md states.
    let key = unsafe { domain.register(start.cast(), length, base, access) };
    pointer(key.map(|key| {
        create(Arc::clone(domain), |raw: &mut ibv_mr, _| {
            (raw.context, raw.pd, raw.addr, raw.length) = (context, pd, start, length);
            (raw.handle, raw.lkey, raw.rkey) = (key, key, key);
        })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    unsafe { destroy(mr, |domain| domain.deregister((*mr).handle)) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    pointer(Channel::new().map(|channel| {
        create(channel, |raw: &mut ibv_comp_channel, channel| {
            (raw.context, raw.fd) = (context, channel.fd());
        })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: The contract.
    unsafe { destroy(channel, |channel| unless_busy(channel.is_busy())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    tag: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    if !(1..=MAX_ENTRIES).contains(&entries) || !(0..VECTORS).contains(&vector) {
        return pointer(Err(Errno::INVAL));
    }
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    let (owner, events) = unsafe {
        (
            object(context),
            (!channel.is_null()).then(|| object(channel)),
        )
    };
    let queue = CompletionQueue::new(Arc::clone(owner), events.cloned(), entries as usize);
    pointer(queue.map(|queue| {
        let raw = create(Arc::clone(&queue), |raw: &mut ibv_cq, _| {
            (raw.context, raw.channel, raw.cq_context, raw.cqe) = (context, channel, tag, entries);
        });
        queue.handle.store(raw.expose_provenance(), Relaxed);
        raw
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: The contract.
    unsafe {
        destroy(cq, |queue| {
            queue.destroy().map(|()| SETTINGS.await_firmware())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, wish: &mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: The contract.
    pointer(unsafe { create_queue_pair(pd, wish) })
}

/// # Safety
///
/// As for `ibv_create_qp`.
pub(super) unsafe fn create_queue_pair(
    pd: *mut ibv_pd,
    wish: &mut ibv_qp_init_attr,
) -> Result<*mut ibv_qp> {
    if wish.qp_type != ibv_qp_type::IBV_QPT_RC || !wish.srq.is_null() {
        return Err(Errno::OPNOTSUPP);
    }
    if pd.is_null() || wish.send_cq.is_null() || wish.recv_cq.is_null() {
        return Err(Errno::INVAL);
    }
    SETTINGS.await_firmware();
    // SAFETY: The caller's promise.
    let (domain, context, queues) = unsafe {
        let queues = [wish.send_cq, wish.recv_cq].map(|cq| Arc::clone(object(cq)));
        (Arc::clone(object(pd)), (*pd).context, queues)
    };
    let pair = QueuePair::new(domain, queues, wish.cap, wish.sq_sig_all != 0)?;
    wish.cap = pair.capacity();
    let raw = create(Arc::clone(&pair), |raw: &mut ibv_qp, _| {
        (raw.context, raw.pd, raw.qp_context) = (context, pd, wish.qp_context);
        (raw.send_cq, raw.recv_cq) = (wish.send_cq, wish.recv_cq);
        (raw.qp_num, raw.qp_type) = (pair.number(), wish.qp_type);
    });
    pair.handle.store(raw.expose_provenance(), Relaxed);
    Ok(raw)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, new: &ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: The contract.
    code(unsafe { modify_queue_pair(qp, new, mask as u32) })
}

/// # Safety
///
/// `qp` must be live.
pub(super) unsafe fn modify_queue_pair(
    qp: *mut ibv_qp,
    new: &ibv_qp_attr,
    mask: u32,
) -> Result<()> {
    SETTINGS.await_firmware();
    // SAFETY: The caller's promise.
    unsafe {
        object(qp).modify(new, mask)?;
        if mask & STATE != 0 {
            (*qp).state = new.qp_state;
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _mask: c_int,
    wish: *mut ibv_qp_init_attr,
) -> c_int {
    SETTINGS.await_firmware();
    // SAFETY: The contract. Zeros are a valid `ibv_qp_attr`.
    unsafe {
        let pair = object(qp);
        let (state, attributes) = pair.query();
        out.write_bytes(0, 1);
        attributes.describe(&mut *out);
        ((*out).qp_state, (*out).cur_qp_state, (*qp).state) = (state, state, state);
        (*out).cap = pair.capacity();
        wish.write(ibv_qp_init_attr {
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            srq: (*qp).srq,
            cap: pair.capacity(),
            qp_type: (*qp).qp_type,
            sq_sig_all: pair.signals_all().into(),
        });
    }
    0
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    unsafe {
        object(qp).destroy();
        free(qp);
    }
    0
}

/// Like most cards, this one has no enhanced connection establishment.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_ece(_: *mut ibv_qp, _: *mut c_void) -> c_int {
    code(Err(Errno::OPNOTSUPP))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_set_ece(_: *mut ibv_qp, _: *mut c_void) -> c_int {
    code(Err(Errno::OPNOTSUPP))
}
