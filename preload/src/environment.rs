//! The library's settings, and its place in the `LD_PRELOAD` of the programs that this one starts.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr, slice};

use rdmux_channel::program::Program;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::{host, real, verbose};

/// A list of strings that ends with a null, such as `envp`.
pub(crate) type List = *const *const c_char;

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// The path that the library was loaded by.
static PATH: OnceLock<&CStr> = OnceLock::new();

/// Whether the library's file could be read when the library was last allowed to try.
static IS_LOADABLE: AtomicBool = AtomicBool::new(true);

unsafe extern "C" {
    static mut environ: List;
}

/// Asking the loader is not safe in a signal handler or a forked child, so it is done at the start.
pub(crate) fn start() {
    // SAFETY: The structure is all pointers. The loader keeps the name for as long as the library is loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if real::exists(libc::dladdr as *const c_void)
            && libc::dladdr((&raw const PATH).cast(), &mut info) != 0
        {
            PATH.get_or_init(|| CStr::from_ptr(info.dli_fname));
        }
    }
}

pub(crate) fn own() -> List {
    // SAFETY: It is read as the C library's own functions do.
    unsafe { environ }
}

/// The value is good until the program changes its environment.
pub(crate) fn variable(name: &CStr) -> Option<&[u8]> {
    // SAFETY: The program's environment is such a list.
    let mut entries = unsafe { strings(own()) };
    entries.find_map(|it| it.strip_prefix(name.to_bytes())?.strip_prefix(b"="))
}

pub(crate) fn is_set(name: &CStr) -> bool {
    variable(name).is_some_and(|it| !it.is_empty() && it != b"0")
}

/// Calls `start` with the environment for a new program. That is `None` if `given` will do, and otherwise a copy with
/// the library left out, because the program's loader would complain of it.
///
/// # Safety
///
/// `given` is null or a valid list.
pub(crate) unsafe fn for_program<T>(
    name: &[u8],
    open: impl FnOnce() -> Option<Program>,
    given: List,
    start: impl FnOnce(Option<List>) -> T,
) -> T {
    // SAFETY: The caller's promise.
    let entry = unsafe { strings(given) }.find(|it| names_library(it));
    let objection = real::uncancelled(|| {
        entry?;
        note_whether_loadable();
        let program = host::may_call().then(open).flatten();
        let objection = match IS_LOADABLE.load(Ordering::Relaxed) {
            true => program.as_ref().and_then(Program::objection),
            false => Some("the library's file is out of its reach"),
        };
        if verbose::is_on() {
            let reason = objection.or_else(|| program?.obstacle());
            reason.inspect(|it| verbose::cannot_serve(name, it));
        }
        objection
    });
    match objection.and(entry) {
        // SAFETY: The caller's promise.
        Some(entry) => unsafe { without_library(given, entry, |it| start(Some(it))) },
        None => start(None),
    }
}

/// For the calls that start a shell with the process's own environment. If the shell could not load the library, takes
/// that out of the environment.
pub(crate) fn prepare_for_shell() {
    note_whether_loadable();
    if IS_LOADABLE.load(Ordering::Relaxed) {
        return;
    }
    // SAFETY: The program's environment is such a list.
    let found = unsafe { strings(own()) }
        .enumerate()
        .find(|it| names_library(it.1));
    if let Some((at, entry)) = found {
        let rest = vec![0; entry.len() + 1].leak();
        copy_others(entry, rest);
        // SAFETY: The list has that entry, and `setenv` would replace it in the same way.
        unsafe { own().cast_mut().add(at).write(rest.as_ptr().cast()) };
    }
}

/// The process may have changed its root, its user or its mounts since the library was loaded.
pub(crate) fn note_whether_loadable() {
    if host::may_call() {
        let file = fs::openat(fs::CWD, library(), OFlags::CLOEXEC, Mode::empty());
        let is_loadable = matches!(file, Ok(_) | Err(Errno::MFILE | Errno::NFILE));
        IS_LOADABLE.store(is_loadable, Ordering::Relaxed);
    }
}

fn library() -> &'static CStr {
    PATH.get().unwrap_or(&c"")
}

fn libraries(entry: &[u8]) -> impl Iterator<Item = &[u8]> {
    let list = entry.strip_prefix(PRELOAD).unwrap_or_default();
    let names = list.split(|it| b" :".contains(it));
    names.filter(|it| !it.is_empty())
}

/// The loader searches for a name that has no slash.
fn is_library(name: &[u8]) -> bool {
    let path = library().to_bytes();
    name == path || path.rsplit(|&it| it == b'/').next() == Some(name)
}

fn names_library(entry: &[u8]) -> bool {
    libraries(entry).any(is_library)
}

/// Writes `entry` without the library into `room`, which is all zeroes and is longer. Returns whether any other is left.
fn copy_others(entry: &[u8], room: &mut [u8]) -> bool {
    let others = || libraries(entry).filter(|it| !is_library(it));
    let list = others().flat_map(|it| b":".iter().chain(it)).skip(1);
    for (place, byte) in room.iter_mut().zip(PRELOAD.iter().chain(list)) {
        *place = *byte;
    }
    others().next().is_some()
}

/// # Safety
///
/// `given` is a valid list.
#[cold]
#[inline(never)]
unsafe fn without_library<T>(given: List, entry: &[u8], start: impl FnOnce(List) -> T) -> T {
    // SAFETY: The caller's promise.
    let others = || unsafe { strings(given) }.filter(|&it| it != entry);
    with_room(entry.len() + 1, 0, |text| {
        let rest = copy_others(entry, text).then_some(text.as_ptr());
        with_room(others().count() + 2, ptr::null(), |list| {
            for (place, string) in list
                .iter_mut()
                .zip(others().map(<[u8]>::as_ptr).chain(rest))
            {
                *place = string.cast();
            }
            start(list.as_ptr())
        })
    })
}

/// Uses the stack if it can, since what a child of `vfork` has allocated at its `exec` is lost to its parent.
fn with_room<I: Copy, T>(length: usize, blank: I, job: impl FnOnce(&mut [I]) -> T) -> T {
    match [blank; 512].get_mut(..length) {
        Some(room) => job(room),
        None => job(&mut vec![blank; length]),
    }
}

/// # Safety
///
/// The list is null, or is valid for `'a`.
pub(crate) unsafe fn pointers<'a>(list: List) -> &'a [*const c_char] {
    if list.is_null() {
        return &[];
    }
    // SAFETY: The caller's promise. Nothing is read beyond the null.
    unsafe {
        slice::from_raw_parts(
            list,
            (0..).take_while(|&at| !(*list.add(at)).is_null()).count(),
        )
    }
}

/// Each string is followed in memory by its zero.
///
/// # Safety
///
/// As for [`pointers`].
unsafe fn strings<'a>(list: List) -> impl Iterator<Item = &'a [u8]> {
    // SAFETY: The caller's promise.
    unsafe {
        pointers(list)
            .iter()
            .map(|&it| CStr::from_ptr(it).to_bytes())
    }
}
