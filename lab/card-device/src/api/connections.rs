//! rdma_cm's steps in making and ending a connection. As librdmacm does, they also move a queue pair that
//! `rdma_create_qp` made through its states.

use std::ffi::{c_int, c_uint, c_void};
use std::mem;

use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;
use rustix::io::{Errno, Result};

use super::ids::publish;
use super::objects::{self, create_queue_pair, modify_queue_pair};
use super::{addresses, items, object, status};
use crate::cm::{Terms, manager};
use crate::queue_pair::attributes::{FOR_INIT, FOR_RTR, FOR_RTS, MAX_READS, STATE};
use crate::settings::SETTINGS;

// From rdma_cma.h.
const LEVEL_ID: c_int = 0;
const OPTION_TOS: c_int = 0;
const OPTION_REUSEADDR: c_int = 1;
const OPTION_AFONLY: c_int = 2;
const OPTION_ACK_TIMEOUT: c_int = 3;
/// As `responder_resources` or `initiator_depth`, this asks for the most that the device allows.
const MOST_READS: u8 = 0xff;

/// # Safety
///
/// `id` must be live. The same holds for every function here that takes one.
unsafe fn key(id: *mut rdma_cm_id) -> u32 {
    // SAFETY: The caller's promise.
    unsafe { object(id) }.key
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const u8,
    size: usize,
) -> c_int {
    // SAFETY: The contract.
    let (key, value) = unsafe { (key(id), items(value, size)) };
    status(manager().id(key).and_then(|id| {
        match (level, name, value) {
            (LEVEL_ID, OPTION_TOS, &[class]) => id.options.traffic_class = class,
            (LEVEL_ID, OPTION_AFONLY, [_, _, _, _]) => id.options.is_only_v6 = value != [0; 4],
            (LEVEL_ID, OPTION_ACK_TIMEOUT, &[code]) => id.options.ack_timeout = Some(code),
            // A port is free as soon as its identifier has gone.
            (LEVEL_ID, OPTION_REUSEADDR, [_, _, _, _]) => {}
            (LEVEL_ID, OPTION_TOS..=OPTION_ACK_TIMEOUT, _) => return Err(Errno::INVAL),
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const libc::sockaddr) -> c_int {
    // SAFETY: The contract.
    status(unsafe {
        addresses::read(address).and_then(|address| {
            let mut manager = manager();
            let bound = manager.id(key(id))?;
            bound.bind(address)?;
            publish(id, bound.route)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    let mut manager = manager();
    // SAFETY: The contract.
    status(unsafe {
        manager
            .listen(key(id))
            .and_then(|()| publish(id, manager.id(key(id))?.route))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const libc::sockaddr,
    target: *const libc::sockaddr,
    _millis: c_int,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe {
        addresses::read(target).and_then(|target| {
            let source = (!source.is_null())
                .then(|| addresses::read(source))
                .transpose()?;
            manager().id(key(id))?.resolve_address(source, target)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, _millis: c_int) -> c_int {
    // SAFETY: The contract.
    status(
        manager()
            .id(unsafe { key(id) })
            .and_then(|id| id.resolve_route()),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    out: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe {
        attributes(id, (*out).qp_state).map(|(attributes, bits)| {
            out.write(attributes);
            mask.write(bits as c_int);
        })
    })
}

/// The attributes and the mask that take a queue pair to `state`.
unsafe fn attributes(id: *mut rdma_cm_id, state: u32) -> Result<(ibv_qp_attr, u32)> {
    // SAFETY: The caller's promise, and zeros are a valid `ibv_qp_attr`.
    let (key, has_device, mut out): (_, _, ibv_qp_attr) =
        unsafe { (key(id), !(*id).verbs.is_null(), mem::zeroed()) };
    let known = manager().id(key)?.attributes();
    let mask = match (state, SETTINGS.is_iwarp) {
        _ if !has_device => return Err(Errno::INVAL),
        (IBV_QPS_INIT | IBV_QPS_RTR, true) => {
            STATE | (FOR_INIT & !ibv_qp_attr_mask::IBV_QP_PKEY_INDEX.0)
        }
        (IBV_QPS_RTS, true) => 0,
        (IBV_QPS_INIT, false) => STATE | FOR_INIT,
        (IBV_QPS_RTR, false) if known.is_some() => STATE | FOR_RTR,
        (IBV_QPS_RTS, false) if known.is_some() => STATE | FOR_RTS,
        _ => return Err(Errno::INVAL),
    };
    known.unwrap_or_default().describe(&mut out);
    out.qp_state = state;
    Ok((out, mask))
}

unsafe fn advance(id: *mut rdma_cm_id, states: &[u32]) -> Result<()> {
    // SAFETY: The caller's promise, and that the identifier has a queue pair.
    states.iter().try_for_each(|state| unsafe {
        let (attributes, mask) = attributes(id, *state)?;
        modify_queue_pair((*id).qp, &attributes, mask)
    })
}

/// Answers a reply, for an identifier that has a queue pair.
pub(super) unsafe fn finish_connecting(id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: The caller's promise.
    unsafe {
        let result = advance(id, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
        let result = result.and_then(|()| manager().id(key(id))?.establish());
        result.or_else(|error| stop_queue_pair(id).and(Err(error)))
    }
}

/// Moves the identifier's own queue pair, if it has one, to the error state.
pub(super) unsafe fn stop_queue_pair(id: *mut rdma_cm_id) -> Result<()> {
    // SAFETY: The caller's promise, and zeros are a valid `ibv_qp_attr`.
    unsafe {
        if (*id).qp.is_null() {
            return Ok(());
        }
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..mem::zeroed()
        };
        modify_queue_pair((*id).qp, &attributes, STATE)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    wish: &mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe {
        if !(*id).qp.is_null() || pd.as_ref().is_none_or(|pd| pd.context != (*id).verbs) {
            return status(Err(Errno::INVAL));
        }
        create_queue_pair(pd, wish).and_then(|qp| {
            ((*id).qp, (*id).pd) = (qp, pd);
            advance(id, &[IBV_QPS_INIT]).inspect_err(|_| rdma_destroy_qp(id))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: The contract.
    unsafe { objects::ibv_destroy_qp(mem::take(&mut (*id).qp)) };
}

/// What the program offers. With no parameters, it asks for the most retries.
unsafe fn offer(id: *mut rdma_cm_id, parameters: Option<&rdma_conn_param>) -> Result<Terms> {
    // SAFETY: The caller's promise.
    let own = unsafe { (*id).qp.as_ref() }.map(|qp| qp.qp_num);
    let Some(given) = parameters else {
        let queue_pair = own.ok_or(Errno::INVAL)?;
        return Ok(Terms {
            queue_pair,
            retries: 7,
            rnr_retries: 7,
            ..Terms::default()
        });
    };
    let reads = |count| match count {
        MOST_READS => Ok(MAX_READS),
        0..=MAX_READS => Ok(count),
        _ => Err(Errno::INVAL),
    };
    Ok(Terms {
        queue_pair: own.unwrap_or(given.qp_num),
        retries: given.retry_count,
        rnr_retries: given.rnr_retry_count,
        reads_in: reads(given.responder_resources)?,
        reads_out: reads(given.initiator_depth)?,
        // SAFETY: The contract.
        private_data: unsafe { items(given.private_data.cast(), given.private_data_len.into()) }
            .to_vec(),
        ..Terms::default()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(
    id: *mut rdma_cm_id,
    parameters: Option<&rdma_conn_param>,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe { offer(id, parameters).and_then(|offer| manager().connect(key(id), offer)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(
    id: *mut rdma_cm_id,
    parameters: Option<&rdma_conn_param>,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe {
        offer(id, parameters).and_then(|offer| {
            if !(*id).qp.is_null() && !SETTINGS.is_iwarp {
                advance(id, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
            }
            manager().id(key(id))?.accept(offer)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const u8, length: u8) -> c_int {
    // SAFETY: The contract.
    let (key, data) = unsafe { (key(id), items(data, length.into())) };
    status(manager().id(key).and_then(|id| id.reject(data.to_vec())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: The contract.
    status(
        manager()
            .id(unsafe { key(id) })
            .and_then(|id| id.establish()),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: c_uint) -> c_int {
    if event != ibv_event_type::IBV_EVENT_COMM_EST as c_uint {
        return status(Err(Errno::INVAL));
    }
    // SAFETY: The contract.
    status(manager().id(unsafe { key(id) }).and_then(|id| id.notify()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: The contract.
    status(unsafe { stop_queue_pair(id).and_then(|()| manager().disconnect(key(id))) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(_: *mut rdma_cm_id, _: *mut c_void) -> c_int {
    status(Err(Errno::OPNOTSUPP))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(_: *mut rdma_cm_id, _: *mut c_void) -> c_int {
    status(Err(Errno::OPNOTSUPP))
}
