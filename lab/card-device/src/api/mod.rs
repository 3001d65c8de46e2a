//! The exported functions. Each has the contract of its manual page in rdma-core: the pointers that it is given
//! are valid, and objects are ones that this library made and that have not been destroyed. The safety notes
//! call that "the contract".

mod addresses;
mod connections;
mod device;
mod ids;
mod names;
mod objects;
mod work;

use std::ffi::c_int;
use std::sync::Arc;
use std::{mem, ptr, slice};

use rdma_sys::*;
use rustix::io::Result;

use crate::completion::{Channel, CompletionQueue};
use crate::context::Context;
use crate::domain::Domain;
use crate::queue_pair::QueuePair;

/// A C structure that the program holds, and behind which we keep an object of our own.
trait Handle: Sized {
    type Object;
}

macro_rules! handles {
    ($($handle:ty => $object:ty),+ $(,)?) => {
        $(impl Handle for $handle { type Object = $object; })+
    };
}

handles! {
    ibv_context => Arc<Context>,
    ibv_pd => Arc<Domain>,
    ibv_mr => Arc<Domain>,
    ibv_comp_channel => Arc<Channel>,
    ibv_cq => Arc<CompletionQueue>,
    ibv_qp => Arc<QueuePair>,
    rdma_event_channel => Arc<crate::cm::Channel>,
    rdma_cm_id => Arc<ids::Identifier>,
    rdma_cm_event => ids::Delivered,
}

#[repr(C)]
struct Boxed<H: Handle> {
    handle: H,
    object: H::Object,
}

/// Makes a handle, which starts as zeros and is then filled in.
fn create<H: Handle>(object: H::Object, fill: impl FnOnce(&mut H, &H::Object)) -> *mut H {
    // SAFETY: Every handle is a C structure of numbers and nullable pointers.
    let mut handle = unsafe { mem::zeroed() };
    fill(&mut handle, &object);
    Box::into_raw(Box::new(Boxed::<H> { handle, object })).cast()
}

/// # Safety
///
/// `handle` must come from [`create`], and not be freed during `'a`.
unsafe fn object<'a, H: Handle + 'a>(handle: *mut H) -> &'a H::Object {
    // SAFETY: The handle is the first field of its box.
    unsafe { &(*handle.cast::<Boxed<H>>()).object }
}

/// # Safety
///
/// `handle` must come from [`create`], and not be used again.
unsafe fn free<H: Handle>(handle: *mut H) {
    // SAFETY: The handle is the first field of its box.
    drop(unsafe { Box::from_raw(handle.cast::<Boxed<H>>()) });
}

/// # Safety
///
/// Unless `count` is 0 or `start` is null, that many items must be readable during `'a`.
unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    match start.is_null() || count == 0 {
        true => &[],
        // SAFETY: The caller's promise.
        false => unsafe { slice::from_raw_parts(start, count) },
    }
}

/// For calls that return the error's number.
fn code(result: Result<()>) -> c_int {
    let Err(error) = result else { return 0 };
    // SAFETY: Every thread has an `errno`.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    error.raw_os_error()
}

/// For calls that return -1 and set `errno`.
fn status(result: Result<()>) -> c_int {
    -code(result).signum()
}

/// For calls that return null and set `errno`.
fn pointer<T>(result: Result<*mut T>) -> *mut T {
    result.unwrap_or_else(|error| {
        code(Err(error));
        ptr::null_mut()
    })
}
