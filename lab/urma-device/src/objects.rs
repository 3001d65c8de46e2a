//! The objects behind the handles.
//!
//! Every handle is looked up in one table, so a stale or wrong one is refused and never followed.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::abi::*;

pub(crate) const EID: Eid = Eid {
    bytes: [0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1],
};
pub(crate) const MAX_DEPTH: u32 = 512;
pub(crate) const MAX_MESSAGE: u32 = 64 << 10;
/// The only priority at which it has the reliable transport protocol.
pub(crate) const PRIORITY: u8 = 6;

pub(crate) static MISUSES: AtomicU32 = AtomicU32::new(0);
static OBJECTS: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());

/// A rule that a call broke.
pub(crate) type Outcome<T = ()> = Result<T, &'static str>;

struct Entry {
    object: Arc<dyn Any + Send + Sync>,
    /// What it was made from, none of which may be deleted before it.
    parents: Vec<usize>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn require(holds: bool, rule: &'static str) -> Outcome {
    holds.then_some(()).ok_or(rule)
}

pub(crate) fn complain(rule: &str) {
    MISUSES.fetch_add(1, Ordering::Relaxed);
    eprintln!("URMA misuse: {rule}");
}

pub(crate) fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn publish<T: Send + Sync + 'static>(object: Arc<T>, parents: &[Handle]) -> Handle {
    let handle = Arc::as_ptr(&object).cast_mut().cast::<std::ffi::c_void>();
    let parents = parents.iter().map(|parent| parent.addr()).collect();
    lock(&OBJECTS).insert(handle.addr(), Entry { object, parents });
    handle
}

pub(crate) fn find<T: Send + Sync + 'static>(handle: Handle) -> Outcome<Arc<T>> {
    let object = lock(&OBJECTS)
        .get(&handle.addr())
        .map(|entry| Arc::clone(&entry.object));
    object
        .and_then(|object| object.downcast().ok())
        .ok_or("a handle is stale, or of the wrong kind")
}

pub(crate) fn search<T: Send + Sync + 'static>(is_it: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    let objects = lock(&OBJECTS);
    let mut all = objects
        .values()
        .filter_map(|entry| Arc::clone(&entry.object).downcast().ok());
    all.find(|object: &Arc<T>| is_it(object))
}

/// Deletes an object, if nothing depends on it and it passes `check`.
pub(crate) fn delete<T: Send + Sync + 'static>(
    handle: Handle,
    check: impl FnOnce(&T) -> Outcome,
) -> Outcome {
    let is_parent = lock(&OBJECTS)
        .values()
        .any(|entry| entry.parents.contains(&handle.addr()));
    require(
        !is_parent,
        "an object is deleted before what was made from it",
    )?;
    check(&*find::<T>(handle)?)?;
    lock(&OBJECTS).remove(&handle.addr());
    Ok(())
}

/// Events behind a descriptor that is readable while there are any.
pub(crate) struct Mailbox<T> {
    fd: OwnedFd,
    events: Mutex<VecDeque<T>>,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Outcome<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        Ok(Self {
            fd: eventfd(0, flags).map_err(|_| "there is no descriptor to spare")?,
            events: Mutex::default(),
        })
    }

    pub(crate) fn fd(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    pub(crate) fn raise(&self, event: T) {
        let mut events = lock(&self.events);
        events.push_back(event);
        let _ = rustix::io::write(&self.fd, &1_u64.to_ne_bytes());
    }

    pub(crate) fn take(&self) -> Option<T> {
        let mut events = lock(&self.events);
        let event = events.pop_front()?;
        if rustix::io::read(&self.fd, &mut [0; 8]).is_err() {
            complain("an event descriptor was read directly");
        }
        Some(event)
    }
}

/// It starts as [`ContextHead`] does.
#[repr(C)]
pub(crate) struct Context {
    pub(crate) _unused: [u32; 5],
    pub(crate) async_fd: i32,
    /// Each is a kind and an object's address.
    pub(crate) events: Mailbox<(u32, usize)>,
}

/// It starts as [`JfceHead`] does.
#[repr(C)]
pub(crate) struct Jfce {
    pub(crate) _unused: usize,
    pub(crate) fd: i32,
    pub(crate) events: Mailbox<usize>,
}

pub(crate) struct Jfc {
    pub(crate) jfce: Arc<Jfce>,
    pub(crate) depth: usize,
    pub(crate) state: Mutex<JfcState>,
}

#[derive(Default)]
pub(crate) struct JfcState {
    pub(crate) records: VecDeque<Record>,
    pub(crate) is_armed: bool,
    /// Events that have been raised, and not yet both taken and acknowledged.
    pub(crate) unacknowledged: u32,
}

impl Jfc {
    /// Only a record that comes after the arming raises an event.
    pub(crate) fn push(self: &Arc<Self>, record: Record) {
        let mut state = lock(&self.state);
        if state.records.len() == self.depth {
            return complain("a JFC has overflowed");
        }
        state.records.push_back(record);
        if std::mem::take(&mut state.is_armed) {
            state.unacknowledged += 1;
            self.jfce
                .events
                .raise(Arc::as_ptr(self).expose_provenance());
        }
    }
}

pub(crate) struct Jfr {
    pub(crate) jfc: Arc<Jfc>,
    pub(crate) depth: usize,
    pub(crate) token: u32,
    pub(crate) posted: Mutex<VecDeque<(Span, u64)>>,
    pub(crate) changed: Condvar,
}

/// Memory of this process's.
pub(crate) struct Registration {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) access: u32,
    pub(crate) token_id: u32,
    pub(crate) token: u32,
    /// It is held while the memory is touched, and false once that may be gone.
    pub(crate) is_live: Mutex<bool>,
}

/// The token is not checked until it is used, as on hardware.
pub(crate) struct ImportedSegment {
    pub(crate) token_id: u32,
    pub(crate) token: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct ImportedJetty {
    pub(crate) id: JettyId,
    pub(crate) token: u32,
}

/// A part of a registration.
#[derive(Clone)]
pub(crate) struct Span {
    owner: Arc<Registration>,
    address: u64,
    pub(crate) length: usize,
}

impl Span {
    pub(crate) fn new(owner: Arc<Registration>, address: u64, length: usize) -> Option<Self> {
        let end = address
            .checked_sub(owner.address)?
            .checked_add(length as u64)?;
        (end <= owner.length).then_some(Self {
            owner,
            address,
            length,
        })
    }

    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        let (is_live, mut bytes) = (lock(&self.owner.is_live), vec![0; self.length]);
        // SAFETY: Whoever registered it promised that it stays mapped until it is unregistered.
        is_live.then(|| unsafe {
            self.pointer()
                .copy_to_nonoverlapping(bytes.as_mut_ptr(), self.length)
        })?;
        Some(bytes)
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> Option<()> {
        let is_live = lock(&self.owner.is_live);
        // SAFETY: As in `read`, and the bytes fit.
        (*is_live && bytes.len() <= self.length).then(|| unsafe {
            self.pointer()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        })
    }

    fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}
