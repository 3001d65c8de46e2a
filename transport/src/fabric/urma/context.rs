//! An open device, and the objects that are made from it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, poll};

use super::abi::*;
use super::library::{Api, Devices};
use crate::Error;
use crate::fabric::shape::Limits;

/// What the guide promises of any reliable connection, for a device that does not say.
const GUARANTEED: Limits = Limits {
    queue_depth: 128,
    completions: 512,
    message_size: 64 << 10,
};

/// One of the library's objects. Whatever it was made from must outlive it.
#[derive(Debug)]
pub(super) struct Owned {
    pub(super) raw: Handle,
    free: unsafe extern "C" fn(Handle) -> Status,
}

// SAFETY: liburma is thread-safe, and its objects are tied to no thread.
unsafe impl Send for Owned {}
// SAFETY: As above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    ///
    /// `make` must return null, or an object of the caller's own that `free` undoes.
    pub(super) unsafe fn new(
        step: &'static str,
        make: impl FnOnce() -> Handle,
        free: unsafe extern "C" fn(Handle) -> Status,
    ) -> Result<Self, Error> {
        // Some failures leave `errno` as it was, so it is cleared first.
        // SAFETY: It is this thread's own.
        unsafe { *libc::__errno_location() = 0 };
        let raw = make();
        match (raw.is_null(), io::Error::last_os_error().raw_os_error()) {
            (false, _) => Ok(Self { raw, free }),
            (true, code) => Err(refusal(step, code.unwrap_or(FAILED))),
        }
    }

    /// Frees it, and says whether that worked.
    pub(super) fn release(&mut self) -> bool {
        let raw = std::mem::replace(&mut self.raw, ptr::null_mut());
        if raw.is_null() {
            return true;
        }
        // SAFETY: As promised to `new`, and it is done once.
        let status = unsafe { (self.free)(raw) };
        if status != 0 {
            tracing::warn!(
                "liburma did not free a part of a link (status {status}), which is left"
            );
        }
        status == 0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.release();
    }
}

/// A status is zero, or most often a value of `errno`.
pub(super) fn check(step: &'static str, status: Status) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        code => Err(refusal(step, code.saturating_abs())),
    }
}

fn refusal(step: &'static str, code: i32) -> Error {
    match code {
        0 | FAILED => Error::NoUrma(format!(
            "liburma could not {step}. It gives its reason in syslog"
        )),
        code => Error::Os { step, code },
    }
}

#[derive(Debug)]
pub(super) struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: Owned,
    _devices: Arc<Devices>,
    /// The name that it was asked for by.
    pub(super) wanted: Option<String>,
    pub(super) limits: Limits,
    /// The highest priority that allows the reliable transport protocol.
    pub(super) priority: u8,
}

/// An asynchronous event, already acknowledged.
#[derive(Debug)]
pub(super) enum AsyncEvent {
    /// This Jetty, JFR or JFC has failed.
    ObjectFailed(Handle),
    /// Nothing on the device can be relied on any more.
    Fatal,
    PortDown,
    Other,
}

impl Context {
    /// Opens the device of this name, or the first that has an entity id.
    pub(super) fn open(wanted: Option<&str>) -> Result<Self, Error> {
        let api = Api::get()?;
        let all = Devices::get(api);
        let mut devices = all
            .describe()?
            .into_iter()
            .filter(|(_, device)| !device.eids.is_empty());
        let Some((raw, device)) =
            devices.find(|(_, device)| wanted.is_none_or(|name| name == device.name))
        else {
            let which = wanted.map_or(String::new(), |name| format!(" named {name}"));
            return Err(Error::NoUrma(format!(
                "no device{which} has an entity id. See `urma_admin show`"
            )));
        };
        let mut found = Box::<DeviceAttributes>::default();
        // SAFETY: The device is the library's, and `found` is larger than what it writes. If it fails,
        // that stays zero.
        let handle = unsafe {
            (api.query_device)(raw, &mut *found);
            Owned::new(
                "open the URMA device",
                || (api.create_context)(raw, device.eid_index),
                api.delete_context,
            )?
        };
        let least = |limits: &[u64], otherwise: u32| {
            let known = limits.iter().filter(|&&limit| limit > 0);
            known
                .min()
                .map_or(otherwise, |&limit| limit.min(u32::MAX.into()) as u32)
        };
        let allows_rtp =
            |priority: &u8| found.priorities[usize::from(*priority)][1] & ALLOWS_RTP != 0;
        let priority = (0..=MAX_PRIORITY).rfind(allows_rtp);
        if priority.is_none() {
            tracing::warn!(
                "{} names no priority for reliable connections. If links fail, set --urma-priority",
                device.name
            );
        }
        Ok(Self {
            api,
            handle,
            _devices: all,
            wanted: wanted.map(Into::into),
            limits: Limits {
                queue_depth: least(
                    &[found.max_jfs_depth.into(), found.max_jfr_depth.into()],
                    GUARANTEED.queue_depth,
                ),
                // The device adds records of its own when a Jetty stops.
                completions: least(&[found.max_jfc_depth.into()], GUARANTEED.completions)
                    .saturating_sub(2),
                message_size: least(
                    &[found.max_message_size, found.max_write_size.into()],
                    GUARANTEED.message_size,
                ),
            },
            priority: priority.unwrap_or(MAX_PRIORITY),
        })
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: A context starts with these fields, and keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw.cast::<ContextHead>()).async_fd) }
    }

    pub(super) fn next_async_event(&self) -> Option<AsyncEvent> {
        // `get_async_event` would block if there were no event.
        let fd = self.async_fd();
        poll(
            &mut [PollFd::new(&fd, PollFlags::IN)],
            Some(&Default::default()),
        )
        .ok()
        .filter(|&ready| ready > 0)?;
        let mut event = super::abi::AsyncEvent::default();
        // SAFETY: The context is open, and the event is acknowledged once.
        unsafe {
            // The library takes the news of a reset for itself, and then reports a failure.
            if (self.api.get_async_event)(self.handle.raw, &mut event) != 0 {
                return Some(AsyncEvent::Fatal);
            }
            (self.api.ack_async_event)(&mut event);
        }
        Some(match event.kind {
            EVENT_JFC_ERROR | EVENT_JFR_ERROR | EVENT_JETTY_ERROR => {
                AsyncEvent::ObjectFailed(event.element)
            }
            EVENT_DEVICE_FATAL | EVENT_EID_CHANGE => AsyncEvent::Fatal,
            EVENT_PORT_DOWN => AsyncEvent::PortDown,
            _ => AsyncEvent::Other,
        })
    }
}
