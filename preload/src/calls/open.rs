//! The calls that open a descriptor. The library needs to know only that one was made.

use std::ffi::{c_long, c_void};

use crate::connection::note_opening;
use crate::real::{self, Place};

/// None takes more than four words or returns more than one. Linux's 64-bit ABIs pass those in the same registers
/// whatever their types are, and whether or not the function is variadic.
macro_rules! opening {
    ($($name:ident)*) => {
        mod places {
            $(#[allow(non_upper_case_globals)]
            pub(super) static $name: super::Place = super::Place::new(concat!(stringify!($name), "\0"));)*
        }

        /// As [`real::find_all`].
        pub(crate) fn find_all() {
            $(places::$name.address();)*
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: c_long, b: c_long, c: c_long, d: c_long) -> c_long {
            // SAFETY: The program's own call.
            unsafe { pass_on(&places::$name, [a, b, c, d]) }
        })*
    };
}

opening! {
    open open64 __open_2 __open64_2 openat openat64 __openat_2 __openat64_2 fopen fopen64 tmpfile tmpfile64
    mkstemp mkstemp64 memfd_create socket socketpair accept accept4 pipe pipe2 eventfd timerfd_create signalfd
    inotify_init inotify_init1
}

unsafe fn pass_on(place: &Place, [a, b, c, d]: [c_long; 4]) -> c_long {
    type Function = unsafe extern "C" fn(c_long, ...) -> c_long;
    // SAFETY: That type will do for each of them.
    let function = unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(place.address()) };
    let Some(function) = function else {
        return real::report(|| Err(rustix::io::Errno::NOSYS)) as c_long;
    };
    // SAFETY: The caller's promise.
    let result = unsafe { function(a, b, c, d) };
    note_opening();
    result
}
