//! A protection domain, and the memory that is registered in it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use rdma_sys::{ibv_access_flags as Access, ibv_sge};
use rustix::io::{Errno, Result};
use rustix::mm::{MsyncFlags, msync};
use rustix::param::page_size;

use crate::context::Context;
use crate::locked::Locked;
use crate::port::fresh_number;
use crate::threads::lock;
use crate::window::{Bounds, Window};

pub(crate) const LOCAL_WRITE: u32 = Access::IBV_ACCESS_LOCAL_WRITE.0;
pub(crate) const REMOTE_WRITE: u32 = Access::IBV_ACCESS_REMOTE_WRITE.0;
const REMOTE_ATOMIC: u32 = Access::IBV_ACCESS_REMOTE_ATOMIC.0;
/// Flags that a card may ignore, such as relaxed ordering.
const OPTIONAL: u32 = 0x3ff0_0000;
const KNOWN: u32 =
    LOCAL_WRITE | REMOTE_WRITE | REMOTE_ATOMIC | Access::IBV_ACCESS_REMOTE_READ.0 | OPTIONAL;

#[derive(Debug)]
pub(crate) struct Domain {
    number: u32,
    context: Arc<Context>,
    regions: Mutex<Regions>,
    /// Each queue pair holds a clone.
    users: Arc<()>,
}

/// A domain's regions, by key. They stay registered while this is borrowed.
#[derive(Debug, Default)]
pub(crate) struct Regions(BTreeMap<u32, Region>);

#[derive(Debug)]
struct Region {
    start: usize,
    bounds: Bounds,
    /// Memory that nobody may write is not shared.
    window: Option<Window>,
    _locked: Locked,
}

impl Domain {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            number: fresh_number(),
            context,
            regions: Mutex::default(),
            users: Arc::default(),
        })
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The domain is busy until the result is dropped.
    pub(crate) fn add_user(&self) -> Arc<()> {
        Arc::clone(&self.users)
    }

    pub(crate) fn is_busy(&self) -> bool {
        Arc::strong_count(&self.users) > 1 || !self.regions().0.is_empty()
    }

    pub(crate) fn regions(&self) -> MutexGuard<'_, Regions> {
        lock(&self.regions)
    }

    /// Returns the key, which is both local and remote.
    ///
    /// # Safety
    ///
    /// If the memory is mapped, it must allow `access` and stay mapped until it is deregistered. It must not
    /// be written while it is being registered or deregistered.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        base: u64,
        access: u32,
    ) -> Result<u32> {
        let is_writable = access & LOCAL_WRITE != 0;
        let must_be_writable = access & (REMOTE_WRITE | REMOTE_ATOMIC) != 0;
        let lead = start.addr() % page_size();
        if access & !KNOWN != 0
            || (must_be_writable && !is_writable)
            || !(1..=isize::MAX as usize).contains(&length)
            || base as usize % page_size() != lead
        {
            return Err(Errno::INVAL);
        }
        let locked = Locked::new(lead + length)?;
        // SAFETY: This changes nothing, and fails if any of the range is not mapped.
        unsafe {
            msync(
                start.wrapping_sub(lead).cast(),
                lead + length,
                MsyncFlags::ASYNC,
            )
        }
        .map_err(|_| Errno::FAULT)?;
        // Keys are not neighbours, so one that is off by a little opens nothing.
        let key = fresh_number().wrapping_mul(0x0001_0101);
        let bounds = Bounds {
            domain: self.number,
            access,
            base,
            length,
        };
        // SAFETY: The caller's promise.
        let window = is_writable.then(|| unsafe { Window::share(key, start, bounds) });
        let region = Region {
            start: start.expose_provenance(),
            bounds,
            window: window.transpose()?,
            _locked: locked,
        };
        self.regions().0.insert(key, region);
        Ok(key)
    }

    pub(crate) fn deregister(&self, key: u32) -> Result<()> {
        let region = self.regions().0.remove(&key).ok_or(Errno::INVAL)?;
        let Some(window) = &region.window else {
            return Ok(());
        };
        // SAFETY: `register` was promised that the memory is still mapped, and is not being written.
        unsafe {
            window.settle(region.pointer(0));
            window.withdraw(region.pointer(0))
        }
    }
}

impl Regions {
    /// The bytes that an element names, if its key allows them.
    pub(crate) fn find(&self, element: &ibv_sge) -> Option<*const u8> {
        let region = self.0.get(&element.lkey)?;
        let offset = region
            .bounds
            .offset(element.addr, element.length as usize)?;
        Some(region.pointer(offset))
    }

    /// Copies the bytes that peers have staged into place.
    pub(crate) fn settle(&self) {
        for region in self.0.values() {
            if let Some(window) = &region.window {
                // SAFETY: The region is registered.
                unsafe { window.settle(region.pointer(0)) };
            }
        }
    }
}

impl Region {
    fn pointer(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }
}
