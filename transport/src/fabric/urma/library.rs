//! Loading liburma when it is first needed, so that one binary serves hosts with and without it.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::sync::OnceLock;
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

/// A UnifiedBus device.
#[derive(Clone, Debug)]
#[non_exhaustive]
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
    Ok(Api::get()?
        .devices()?
        .into_iter()
        .map(|(_, device)| device)
        .collect())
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

    /// There is at least one. Each pointer is the library's, and outlives the list that it came in.
    pub(super) fn devices(&self) -> Result<Vec<(*mut DeviceHead, UrmaDevice)>, Error> {
        let (mut count, mut devices) = (0, Vec::new());
        // SAFETY: The library has started. Each list has the length that it is said to, and is freed
        // after its last use. A name ends in a zero.
        unsafe {
            let list = (self.get_device_list)(&mut count);
            if !list.is_null() {
                for &raw in slice::from_raw_parts(list, count.max(0) as usize) {
                    let mut length = 0;
                    let found = (self.get_eid_list)(raw, &mut length);
                    let entries = if found.is_null() {
                        &[]
                    } else {
                        slice::from_raw_parts(found, length as usize)
                    };
                    let device = UrmaDevice {
                        name: CStr::from_ptr((&raw const (*raw).name).cast())
                            .to_string_lossy()
                            .into(),
                        eids: entries.iter().map(|entry| entry.eid.bytes.into()).collect(),
                        eid_index: entries.first().map_or(0, |entry| entry.index),
                    };
                    devices.push((raw, device));
                    if !found.is_null() {
                        (self.free_eid_list)(found);
                    }
                }
                (self.free_device_list)(list);
            }
        }
        match devices.is_empty() {
            true => Err(Error::NoUrma("there is no device. Load its drivers (ubcore, uburma and udma), and see `urma_admin show`".into())),
            false => Ok(devices),
        }
    }
}
