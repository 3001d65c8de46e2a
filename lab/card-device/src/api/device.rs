//! The one device, its contexts and their asynchronous events.

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use rdma_sys::*;
use rustix::io::{Errno, Result};

use super::{code, create, free, object, pointer, status, work};
use crate::completion::MAX_ENTRIES;
use crate::context::{AsyncEvent, Context};
use crate::queue_pair::attributes::{MAX_READS, port_mtu};
use crate::queue_pair::{MAX_DEPTH, MAX_ELEMENTS, MAX_MESSAGE};
use crate::settings::SETTINGS;

pub(super) const VECTORS: c_int = 4;
const ETHERNET: u8 = 2;
const LINK_UP: u8 = 5;

static IS_FORK_READY: AtomicBool = AtomicBool::new(false);

fn device() -> *mut ibv_device {
    static DEVICE: LazyLock<ibv_device> = LazyLock::new(|| {
        // SAFETY: It is a C structure of numbers and nullable pointers.
        let mut device: ibv_device = unsafe { mem::zeroed() };
        (device.node_type, device.transport_type) = match SETTINGS.is_iwarp {
            true => (
                ibv_node_type::IBV_NODE_RNIC,
                ibv_transport_type::IBV_TRANSPORT_IWARP,
            ),
            false => (
                ibv_node_type::IBV_NODE_CA,
                ibv_transport_type::IBV_TRANSPORT_IB,
            ),
        };
        for (place, byte) in device.name.iter_mut().zip(b"card0") {
            *place = *byte as c_char;
        }
        device
    });
    ptr::from_ref(&*DEVICE).cast_mut()
}

pub(super) fn open() -> Result<*mut ibv_context> {
    Ok(create(
        Context::open()?,
        |raw: &mut ibv_context, context| {
            raw.device = device();
            raw.cmd_fd = -1;
            raw.async_fd = context.fd();
            raw.num_comp_vectors = VECTORS;
            raw.ops.post_send = Some(work::post_send);
            raw.ops.post_recv = Some(work::post_recv);
            raw.ops.poll_cq = Some(work::poll_cq);
            raw.ops.req_notify_cq = Some(work::req_notify_cq);
        },
    ))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: The contract.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = 1;
    }
    Box::into_raw(Box::new([device(), ptr::null_mut()])).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut [*mut ibv_device; 2]) {
    // SAFETY: The contract.
    drop(unsafe { Box::from_raw(list) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(_: *mut ibv_device) -> *mut ibv_context {
    SETTINGS.await_firmware();
    pointer(open())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    SETTINGS.await_firmware();
    // SAFETY: The contract.
    unsafe { free(context) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(_: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    let attributes = ibv_device_attr {
        max_mr_size: u64::MAX,
        page_size_cap: rustix::param::page_size() as u64,
        max_qp: 1 << 17,
        max_qp_wr: MAX_DEPTH as c_int,
        max_sge: MAX_ELEMENTS as c_int,
        max_cq: 1 << 24,
        max_cqe: MAX_ENTRIES,
        max_mr: 1 << 24,
        max_pd: 1 << 23,
        max_qp_rd_atom: MAX_READS.into(),
        max_qp_init_rd_atom: MAX_READS.into(),
        max_pkeys: 1,
        phys_port_cnt: 1,
        // SAFETY: It is a C structure of numbers.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: The contract.
    unsafe { out.write(attributes) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    _: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    if port != 1 {
        return code(Err(Errno::INVAL));
    }
    let attributes = ibv_port_attr {
        state: ibv_port_state::IBV_PORT_ACTIVE,
        max_mtu: ibv_mtu::IBV_MTU_4096,
        active_mtu: port_mtu(),
        gid_tbl_len: 1,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: 1,
        phys_state: LINK_UP,
        link_layer: ETHERNET,
        // SAFETY: It is a C structure of numbers.
        ..unsafe { mem::zeroed() }
    };
    let length = mem::offset_of!(ibv_port_attr, port_cap_flags2);
    // SAFETY: The contract. The exported function knows only the structure's older, shorter form.
    unsafe { ptr::copy_nonoverlapping((&raw const attributes).cast::<u8>(), out.cast(), length) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe { object(context) }.next_event().map(|event| {
        let (element, event_type) = match event {
            AsyncEvent::Overrun(queue) => {
                let cq = ptr::with_exposed_provenance_mut(queue.handle.load(Relaxed));
                (
                    ibv_async_event_element_t { cq },
                    ibv_event_type::IBV_EVENT_CQ_ERR,
                )
            }
            AsyncEvent::QueuePair(pair, kind) => {
                let qp = ptr::with_exposed_provenance_mut(pair.handle.load(Relaxed));
                (ibv_async_event_element_t { qp }, kind)
            }
        };
        // SAFETY: The contract.
        unsafe {
            out.write(ibv_async_event {
                element,
                event_type,
            })
        };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: The type says which object the event has. The clone outlives a destruction that this sets off.
    unsafe {
        match event.event_type {
            ibv_event_type::IBV_EVENT_CQ_ERR => object(event.element.cq)
                .clone()
                .unacknowledged
                .acknowledge(1),
            _ => object(event.element.qp)
                .clone()
                .unacknowledged
                .acknowledge(1),
        }
    }
}

/// Registered pages are kept from a child whether or not this is called.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    IS_FORK_READY.store(true, Relaxed);
    0
}

/// Returns `IBV_FORK_ENABLED` or `IBV_FORK_DISABLED`.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    IS_FORK_READY.load(Relaxed).into()
}
