//! The calls that start a program. The C library's do not call each other in a way that can be taken over.

use std::ffi::{CStr, c_char, c_int, c_void};

use libc::{FILE, pid_t};
use rdmux_channel::program::Program;

use crate::environment::{self, List, for_program};
use crate::{arch, real};

/// How a call names the program.
#[derive(Clone, Copy)]
enum Named {
    ByPath(*const c_char),
    /// It is looked for in `PATH`.
    ByName(*const c_char),
    /// A path from a folder's descriptor, or with an empty path the file's own.
    At(c_int, *const c_char),
}

unsafe fn start(named: Named, given: List, call: impl FnOnce(Option<List>) -> c_int) -> c_int {
    let (Named::ByPath(name) | Named::ByName(name) | Named::At(_, name)) = named;
    if name.is_null() {
        return call(None);
    }
    // SAFETY: It is the program's string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let open = || match named {
        Named::ByName(_) => Program::find(name, environment::variable(c"PATH")),
        Named::At(fd, _) if fd != libc::AT_FDCWD && !name.starts_with(b"/") => {
            let (place, slash) = (format!("/proc/self/fd/{fd}"), &b"/"[..name.len().min(1)]);
            Program::open(&[place.as_bytes(), slash, name].concat())
        }
        _ => Program::open(name),
    };
    // SAFETY: It is the program's list.
    unsafe { for_program(name, open, given, call) }
}

/// Defines calls that are given the environment.
macro_rules! with_environment {
    ($(fn $name:ident($($argument:ident: $type:ty),*) starts $named:expr, with $list:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: The program's own call, or that with a copy of its list.
            unsafe {
                start($named, $list, |changed| {
                    let $list = changed.unwrap_or($list);
                    real::$name($($argument),*)
                })
            }
        }
    )*};
}

with_environment! {
    fn execve(path: *const c_char, words: List, list: List) starts Named::ByPath(path), with list;
    fn execvpe(name: *const c_char, words: List, list: List) starts Named::ByName(name), with list;
    fn fexecve(fd: c_int, words: List, list: List) starts Named::At(fd, c"".as_ptr()), with list;
    fn execveat(fd: c_int, path: *const c_char, words: List, list: List, flags: c_int) starts Named::At(fd, path), with list;
    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const c_void, settings: *const c_void, words: List, list: List)
        starts Named::ByPath(path), with list;
    fn posix_spawnp(child: *mut pid_t, name: *const c_char, actions: *const c_void, settings: *const c_void, words: List, list: List)
        starts Named::ByName(name), with list;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, words: List) -> c_int {
    // SAFETY: The program's own call, or that with a copy of its environment.
    unsafe {
        start(Named::ByPath(path), environment::own(), |it| match it {
            Some(changed) => real::execve(path, words, changed),
            None => real::execv(path, words),
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, words: List) -> c_int {
    // SAFETY: The program's own call, or that with a copy of its environment.
    unsafe {
        start(Named::ByName(name), environment::own(), |it| match it {
            Some(changed) => real::execvpe(name, words, changed),
            None => real::execvp(name, words),
        })
    }
}

arch::listed!(execl => execv);
arch::listed!(execlp => execvp);
arch::listed!(execle => execve_listed);

unsafe extern "C" fn execve_listed(path: *const c_char, words: List) -> c_int {
    // SAFETY: The program's own call, in which the environment follows the null that ends the words.
    unsafe {
        let after = words.add(environment::pointers(words).len() + 1);
        execve(path, words, after.read().cast())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: *const c_char) -> c_int {
    real::uncancelled(environment::prepare_for_shell);
    // SAFETY: The program's own call.
    unsafe { real::system(command) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
    real::uncancelled(environment::prepare_for_shell);
    // SAFETY: The program's own call.
    unsafe { real::popen(command, mode) }
}
