//! Loading liburma when it is first needed, so that one binary serves hosts with and without it.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::{ptr, slice};

use libloading::Library;

use super::abi::*;
use crate::Error;

const NAME: &str = "liburma.so.0";

/// The first release that has this has the layouts in `abi`. The version number never changed.
const MARK_OF_LAYOUT: &str = "urma_get_rjetty";

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        /// Each is the library's function whose name is `urma_` and this.
        #[derive(Debug)]
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Api {
            fn resolve(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: These are the types in urma_api.h, and the library is never unloaded.
                Ok(unsafe { Self { $($name: *library.get(concat!("urma_", stringify!($name)).as_bytes())?,)+ } })
            }
        }
    };
}

functions! {
    init(Handle) -> Status;
    get_device_list(*mut c_int) -> *mut *mut DeviceHead;
    free_device_list(*mut *mut DeviceHead);
    get_eid_list(*mut DeviceHead, *mut u32) -> *mut EidInfo;
    free_eid_list(*mut EidInfo);
    query_device(*mut DeviceHead, *mut DeviceAttributes) -> Status;
    create_context(*mut DeviceHead, u32) -> Handle;
    delete_context(Handle) -> Status;
    get_async_event(Handle, *mut AsyncEvent) -> Status;
    ack_async_event(*mut AsyncEvent);

    create_jfce(Handle) -> Handle;
    delete_jfce(Handle) -> Status;
    create_jfc(Handle, *mut JfcConfig) -> Handle;
    delete_jfc(Handle) -> Status;
    create_jfr(Handle, *mut JfrConfig) -> Handle;
    delete_jfr(Handle) -> Status;
    create_jetty(Handle, *mut JettyConfig) -> Handle;
    modify_jetty(Handle, *mut JettyAttributes) -> Status;
    delete_jetty(Handle) -> Status;
    register_seg(Handle, *mut SegmentConfig) -> Handle;
    unregister_seg(Handle) -> Status;

    get_rjetty(Handle, *mut Handle, *mut u32) -> Status;
    put_rjetty(Handle);
    get_seg_ctx(Handle, *mut Handle, *mut u32) -> Status;
    put_seg_ctx(Handle);
    import_jetty(Handle, Handle, *mut u32) -> Handle;
    unimport_jetty(Handle) -> Status;
    import_seg(Handle, Handle, *mut u32, u64, u32) -> Handle;
    unimport_seg(Handle) -> Status;
    bind_jetty(Handle, Handle) -> Status;
    unbind_jetty(Handle) -> Status;

    post_jetty_send_wr(Handle, *mut SendRequest, *mut *mut SendRequest) -> Status;
    post_jetty_recv_wr(Handle, *mut ReceiveRequest, *mut *mut ReceiveRequest) -> Status;
    poll_jfc(Handle, c_int, *mut Record) -> c_int;
    rearm_jfc(Handle, bool) -> Status;
    wait_jfc(Handle, u32, c_int, *mut Handle) -> c_int;
    ack_jfc(*mut Handle, *mut u32, u32);
}

/// Its provider trusts a peer's descriptors, and keeps only 20 bits of an immediate. Its members serve.
const BONDING: &str = "bonding_dev";

/// The library's devices. Listing them again frees any that it fails to find, even one that is in use.
/// So there is one list, for as long as anything holds it.
#[derive(Debug)]
pub(super) struct Devices {
    api: &'static Api,
    all: Vec<*mut DeviceHead>,
}

// SAFETY: liburma is thread-safe, and its devices are tied to no thread.
unsafe impl Send for Devices {}
// SAFETY: As above.
unsafe impl Sync for Devices {}

/// A UnifiedBus device.
#[derive(Clone, Debug)]
pub struct UrmaDevice {
    /// Its name.
    pub name: String,
    /// Its entity ids, which have the form of IPv6 addresses. Without one it cannot be used.
    pub eids: Vec<Ipv6Addr>,
    /// The index of the first.
    pub(super) eid_index: u32,
}

/// This host's URMA devices. The error says whether the library is missing, too old, or has none.
pub fn urma_devices() -> Result<Vec<UrmaDevice>, Error> {
    let found = Devices::get(Api::get()?).describe()?;
    Ok(found.into_iter().map(|(_, device)| device).collect())
}

impl Api {
    /// A failure is final, since after a failed start the library's other functions may hang.
    pub(super) fn get() -> Result<&'static Self, Error> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::load)
            .as_ref()
            .map_err(|reason| Error::NoUrma(reason.clone()))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: Its constructors only set up its own state.
        let library = unsafe { Library::new(NAME) }.map_err(|error| {
            format!("its library is missing ({error}). Install UMDK's liburma, or add its folder to LD_LIBRARY_PATH")
        })?;
        let api = Self::resolve(Box::leak(Box::new(library))).map_err(|_| {
            format!("{NAME} has an older layout, from before {MARK_OF_LAYOUT}. Install UMDK 26.06 or later")
        })?;
        // SAFETY: The argument may be null.
        match unsafe { (api.init)(ptr::null_mut()) } {
            0 | libc::EEXIST => Ok(api),
            status => Err(format!(
                "{NAME} did not start (status {status}), as when it has no provider. Install the device's, \
                 such as liburma-udma.so, in the folder urma beside it"
            )),
        }
    }
}

impl Devices {
    pub(super) fn get(api: &'static Api) -> Arc<Self> {
        static HELD: Mutex<Weak<Devices>> = Mutex::new(Weak::new());
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        held.upgrade().unwrap_or_else(|| {
            let mut count = 0;
            // SAFETY: The library has started, and no device of an earlier list is in use.
            let all = unsafe {
                take_list(
                    (api.get_device_list)(&mut count),
                    count.max(0) as usize,
                    api.free_device_list,
                )
            };
            let this = Arc::new(Self { api, all });
            *held = Arc::downgrade(&this);
            this
        })
    }

    /// Those that can be used, of which there is at least one. The pointers last as long as `self`.
    pub(super) fn describe(&self) -> Result<Vec<(*mut DeviceHead, UrmaDevice)>, Error> {
        let describe = |&raw: &*mut DeviceHead| {
            let mut count = 0;
            // SAFETY: The device is alive, and its name ends in a zero.
            let (name, entries) = unsafe {
                let entries = (self.api.get_eid_list)(raw, &mut count);
                (
                    CStr::from_ptr((&raw const (*raw).name).cast()),
                    take_list(entries, count as usize, self.api.free_eid_list),
                )
            };
            let device = UrmaDevice {
                name: name.to_string_lossy().into(),
                eids: entries.iter().map(|entry| entry.eid.bytes.into()).collect(),
                eid_index: entries.first().map_or(0, |entry| entry.index),
            };
            (!device.name.starts_with(BONDING)).then_some((raw, device))
        };
        let devices: Vec<_> = self.all.iter().filter_map(describe).collect();
        match devices.is_empty() {
            true => Err(Error::NoUrma("there is no device. Load its drivers (ubcore, uburma and udma), and see `urma_admin show`".into())),
            false => Ok(devices),
        }
    }
}

/// # Safety
///
/// `list` must be null, or have `count` items and be the caller's to `free`.
unsafe fn take_list<T: Copy>(
    list: *mut T,
    count: usize,
    free: unsafe extern "C" fn(*mut T),
) -> Vec<T> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: As the caller has promised.
    unsafe {
        let items = slice::from_raw_parts(list, count).to_vec();
        free(list);
        items
    }
}
