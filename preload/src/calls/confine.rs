//! The calls by which a program confines itself, and `syscall`, by which it can make any other.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint};

use super::descriptors::close_among;
use crate::connection::note_opening;
use crate::real::{self, uncancelled};
use crate::{descriptors, host};

// These two are variadic. On Linux's 64-bit ABIs the words that follow arrive as fixed arguments would.

#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(option: c_int, a: c_long, b: c_long, c: c_long, d: c_long) -> c_int {
    prepare_for_prctl(option, a, b);
    // SAFETY: The program's own call.
    unsafe { real::prctl(option, a, b, c, d) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    // SAFETY: The program's own call.
    let original = || unsafe { real::system_call(number, [a, b, c, d, e, f]) };
    match number {
        libc::SYS_close => descriptors::forget(a as c_int),
        libc::SYS_close_range => {
            return close_among(a as c_uint..=b as c_uint, c as c_int, || {
                original() as c_int
            })
            .into();
        }
        libc::SYS_prctl => prepare_for_prctl(a as c_int, b, c),
        libc::SYS_seccomp => match (a as c_uint, b as c_uint, c) {
            // With no filter, a program is only asking what the kernel supports.
            (libc::SECCOMP_SET_MODE_STRICT, 0, _) | (libc::SECCOMP_SET_MODE_FILTER, _, 1..) => {
                uncancelled(host::prepare_for_filter);
            }
            _ => {}
        },
        _ => {}
    }
    let result = original();
    // Which calls may open a descriptor grows with each kernel. This one does not, and locks make it often.
    if number != libc::SYS_futex {
        note_opening();
    }
    result
}

fn prepare_for_prctl(option: c_int, value: c_long, filter: c_long) {
    uncancelled(|| match (option, value as c_uint, filter) {
        (libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, 0) => {}
        (libc::PR_SET_SECCOMP, ..) => host::prepare_for_filter(),
        // A filter usually follows, and may come by an instruction of the program's own.
        (libc::PR_SET_NO_NEW_PRIVS, 1, _) => host::withdraw("it is confining itself"),
        (libc::PR_SET_TSC, ..) => host::withdraw("it is restricting the clock"),
        _ => {}
    });
}

/// AddressSanitizer refuses to start behind another preloaded library, unless this says otherwise. It is for when the
/// program is started by one that the library is not in, and so cannot be left out.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    const OPTIONS: &CStr = c"verify_asan_link_order=0";
    OPTIONS.as_ptr()
}
