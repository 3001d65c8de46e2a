//! rdma_cm's channels, identifiers and events.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustix::io::{Errno, Result};

use super::{addresses, connections, create, device, free, object, pointer, status};
use crate::cm::{Event, Route, manager};
use crate::settings::SETTINGS;
use crate::threads::{Unacknowledged, lock};

/// The address of each `rdma_cm_id`, by its key. This is locked after the manager.
static HANDLES: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());

pub(super) struct Identifier {
    pub(super) key: u32,
    unacknowledged: Unacknowledged,
    /// What `route.path_rec` points to.
    path: Mutex<ibv_sa_path_rec>,
}

/// What an event keeps until it is acknowledged.
pub(super) struct Delivered {
    owner: Arc<Identifier>,
    private_data: Vec<u8>,
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    let channel = shared_context().and_then(|_| manager().create_channel());
    pointer(channel.map(|channel| {
        create(channel, |raw: &mut rdma_event_channel, channel| {
            raw.fd = channel.fd()
        })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: The contract.
    unsafe { free(channel) };
}

/// The context that all of a process's identifiers share.
fn shared_context() -> Result<*mut ibv_context> {
    static CONTEXT: Mutex<usize> = Mutex::new(0);
    let mut context = lock(&CONTEXT);
    if *context == 0 {
        *context = device::open()?.expose_provenance();
    }
    Ok(ptr::with_exposed_provenance_mut(*context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    tag: *mut c_void,
    space: c_uint,
) -> c_int {
    if channel.is_null() || space != rdma_port_space::RDMA_PS_TCP {
        return status(Err(Errno::OPNOTSUPP));
    }
    // SAFETY: The contract.
    status(unsafe {
        let key = manager().create_id(Arc::clone(object(channel)));
        key.map(|key| out.write(create_handle(key, channel, tag)))
    })
}

fn create_handle(key: u32, channel: *mut rdma_event_channel, tag: *mut c_void) -> *mut rdma_cm_id {
    let identifier = Arc::new(Identifier {
        key,
        unacknowledged: Unacknowledged::default(),
        // SAFETY: It is a C structure of numbers.
        path: Mutex::new(unsafe { mem::zeroed() }),
    });
    let raw = create(identifier, |raw: &mut rdma_cm_id, _| {
        (raw.channel, raw.context) = (channel, tag);
        (raw.ps, raw.qp_type) = (rdma_port_space::RDMA_PS_TCP, ibv_qp_type::IBV_QPT_RC);
    });
    lock(&HANDLES).insert(key, raw.expose_provenance());
    raw
}

fn handle(key: u32) -> *mut rdma_cm_id {
    ptr::with_exposed_provenance_mut(lock(&HANDLES)[&key])
}

/// Shows the program the identifier's addresses, device and path.
///
/// # Safety
///
/// `id` must be live, and no other thread may be using it.
pub(super) unsafe fn publish(id: *mut rdma_cm_id, route: Route) -> Result<()> {
    // SAFETY: The caller's promise. The path lives as long as the identifier.
    unsafe {
        (*id).route.addr.src_addr_union.src_storage = addresses::storage(route.local);
        (*id).route.addr.dst_addr_union.dst_storage = addresses::storage(route.remote);
        if route
            .local
            .is_some_and(|local| !local.ip().is_unspecified())
        {
            ((*id).verbs, (*id).port_num) = (shared_context()?, 1);
        }
        // iWARP has no path records.
        if let Some(mtu) = route.mtu.filter(|_| !SETTINGS.is_iwarp) {
            let mut path = lock(&object(id).path);
            (path.mtu, path.numb_path, path.reversible) = (mtu, 1, 1);
            ((*id).route.path_rec, (*id).route.num_paths) = (&raw mut *path, 1);
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: The contract.
    let identifier = unsafe { object(id) };
    manager().destroy_id(identifier.key);
    identifier.unacknowledged.await_none();
    lock(&HANDLES).remove(&identifier.key);
    // SAFETY: The contract.
    unsafe { free(id) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    if channel.is_null() {
        return status(Err(Errno::OPNOTSUPP));
    }
    // SAFETY: The contract.
    status(unsafe {
        let result = manager().migrate(object(id).key, object(channel));
        result.map(|()| {
            (*id).channel = channel;
            object(id).unacknowledged.await_none();
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: The contract.
    status(unsafe { next_event(channel).map(|event| out.write(event)) })
}

/// # Safety
///
/// `channel` must be live.
unsafe fn next_event(channel: *mut rdma_event_channel) -> Result<*mut rdma_cm_event> {
    // SAFETY: The caller's promise.
    let events = unsafe { object(channel) };
    let (mut manager, (mut event, owner)) = loop {
        let mut manager = manager();
        if let Some(next) = manager.next_event(events) {
            break (manager, next);
        }
        drop(manager);
        events.wait()?;
    };
    // SAFETY: An identifier that has an event is live while the manager is locked, and then until that event is
    // acknowledged. A request's new identifier is known to nobody else yet.
    unsafe {
        let owner = handle(owner);
        object(owner).unacknowledged.add();
        let id = match event.listener {
            Some(_) => create_handle(event.id, channel, (*owner).context),
            None => owner,
        };
        let route = manager.id(event.id)?.route;
        drop(manager);
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED
            | RDMA_CM_EVENT_ROUTE_RESOLVED
            | RDMA_CM_EVENT_CONNECT_REQUEST => {
                publish(id, route)?;
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE if !(*id).qp.is_null() => {
                (event.kind, event.status) = match connections::finish_connecting(id) {
                    Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                    Err(error) => (RDMA_CM_EVENT_CONNECT_ERROR, -error.raw_os_error()),
                };
            }
            RDMA_CM_EVENT_REJECTED => connections::stop_queue_pair(id)?,
            _ => {}
        }
        Ok(deliver(event, id, owner, Arc::clone(object(owner))))
    }
}

fn deliver(
    event: Event,
    id: *mut rdma_cm_id,
    listener: *mut rdma_cm_id,
    owner: Arc<Identifier>,
) -> *mut rdma_cm_event {
    let terms = event.terms;
    let delivered = Delivered {
        owner,
        private_data: terms.private_data,
    };
    create(delivered, |raw: &mut rdma_cm_event, delivered| {
        let data = &delivered.private_data;
        (raw.id, raw.event, raw.status) = (id, event.kind, event.status);
        raw.listen_id = event.listener.map_or(ptr::null_mut(), |_| listener);
        raw.param.conn = rdma_conn_param {
            private_data: if data.is_empty() {
                ptr::null()
            } else {
                data.as_ptr().cast()
            },
            private_data_len: data.len() as u8,
            responder_resources: terms.reads_out,
            initiator_depth: terms.reads_in,
            flow_control: 0,
            retry_count: terms.retries,
            rnr_retry_count: terms.rnr_retries,
            srq: 0,
            qp_num: terms.queue_pair,
        };
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: The contract.
    unsafe {
        object(event).owner.unacknowledged.acknowledge(1);
        free(event);
    }
    0
}
