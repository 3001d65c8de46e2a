//! rdma-sys, with libibverbs and librdmacm loaded when they are first needed, so that one program or wheel serves
//! hosts with and without them. Posting and polling go through the device's own table, and cost nothing more.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
pub(super) use rdma_sys::*;

use crate::Error;

/// Loading librdmacm loads libibverbs too.
const NAME: &str = "librdmacm.so.1";

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Loads the libraries. No function here may be called until it has succeeded.
pub(super) fn load() -> Result<(), Error> {
    if FUNCTIONS.get().is_none() {
        // SAFETY: Their constructors are sound to run at any time, and they are never unloaded.
        let library = unsafe { Library::open(Some(NAME), RTLD_NOW | RTLD_GLOBAL) };
        let functions = library.and_then(|it| Functions::resolve(&std::mem::ManuallyDrop::new(it)));
        let functions = functions.map_err(|error| Error::NoVerbsLibrary(error.to_string()))?;
        FUNCTIONS.get_or_init(|| functions);
    }
    Ok(())
}

/// Each function hides the one of the same name in rdma-sys, which would have to be linked. After `else` is what stands
/// in for one that an older rdma-core lacks.
macro_rules! functions {
    ($($name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? $(, else $absent:ident)?;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($kind),*) $(-> $result)?,)+
        }

        /// The compiler checks each type against the headers', and emits nothing.
        const _: Functions = Functions { $($name: rdma_sys::$name,)+ };

        impl Functions {
            fn resolve(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: The types have been checked above.
                Ok(unsafe { Self { $($name: match library.get::<unsafe extern "C" fn($($kind),*) $(-> $result)?>(stringify!($name).as_bytes()) {
                    $(Err(_) => $absent,)?
                    found => *found?,
                },)+ } })
            }
        }

        $(
            /// # Safety
            ///
            /// As for the C function.
            pub(super) unsafe fn $name($($argument: $kind),*) $(-> $result)? {
                let functions = FUNCTIONS.get().expect("every verbs object comes from an event channel");
                // SAFETY: The caller's promise.
                unsafe { (functions.$name)($($argument),*) }
            }
        )+
    };
}

functions! {
    ibv_ack_async_event(event: *mut ibv_async_event);
    ibv_ack_cq_events(cq: *mut ibv_cq, nevents: c_uint);
    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    ibv_close_device(context: *mut ibv_context) -> c_int;
    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    ibv_create_cq(context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: c_int) -> *mut ibv_cq;
    ibv_create_qp(pd: *mut ibv_pd, qp_init_attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    ibv_fork_init() -> c_int;
    ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void) -> c_int;
    ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    ibv_is_fork_initialized() -> ibv_fork_status, else no_fork_support;
    ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, attr_mask: c_int) -> c_int;
    ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    ibv_query_device(context: *mut ibv_context, device_attr: *mut ibv_device_attr) -> c_int;
    ibv_query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int, else no_ece;
    ibv_query_port(context: *mut ibv_context, port_num: u8, port_attr: *mut _compat_ibv_port_attr) -> c_int;
    ibv_reg_mr_iova2(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint) -> *mut ibv_mr;
    ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int, else no_ece;
    ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char;
    rdma_accept(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) -> c_int;
    rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
    rdma_bind_addr(id: *mut rdma_cm_id, addr: *mut libc::sockaddr) -> c_int;
    rdma_connect(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) -> c_int;
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_create_id(channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, context: *mut c_void, ps: rdma_port_space::Type) -> c_int;
    rdma_destroy_event_channel(channel: *mut rdma_event_channel);
    rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
    rdma_disconnect(id: *mut rdma_cm_id) -> c_int;
    rdma_establish(id: *mut rdma_cm_id) -> c_int;
    rdma_event_str(event: rdma_cm_event_type::Type) -> *const c_char;
    rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int;
    rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int, else no_ece;
    rdma_init_qp_attr(id: *mut rdma_cm_id, qp_attr: *mut ibv_qp_attr, qp_attr_mask: *mut c_int) -> c_int;
    rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int;
    rdma_notify(id: *mut rdma_cm_id, event: ibv_event_type) -> c_int;
    rdma_resolve_addr(id: *mut rdma_cm_id, src_addr: *mut libc::sockaddr, dst_addr: *mut libc::sockaddr, timeout_ms: c_int) -> c_int;
    rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int;
    rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int, else no_ece;
    rdma_set_option(id: *mut rdma_cm_id, level: c_int, optname: c_int, optval: *mut c_void, optlen: usize) -> c_int;
}

extern "C" fn no_fork_support() -> ibv_fork_status {
    IBV_FORK_DISABLED
}

extern "C" fn no_ece<T>(_: *mut T, _: *mut ibv_ece) -> c_int {
    libc::EOPNOTSUPP
}
