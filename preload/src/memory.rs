//! The library's allocator. A signal handler may call `close` or `poll` in the middle of a `malloc`, so the C library's
//! cannot be used. This one takes no lock. Each allocation has its own pages, since the library makes few.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::host;

const PAGE: usize = 4096;

/// Freed pages, kept so that a `poll` makes no system call for its memory.
struct Pages([AtomicPtr<u8>; 16]);

#[global_allocator]
static PAGES: Pages = Pages([const { AtomicPtr::new(ptr::null_mut()) }; 16]);

// SAFETY: A mapping is aligned to a page, and has one owner at a time, since only a swap takes it from a slot.
unsafe impl GlobalAlloc for Pages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() > PAGE {
            return ptr::null_mut();
        }
        let slots = self.0.iter().filter(|_| layout.size() <= PAGE);
        let kept = slots
            .map(|slot| slot.swap(ptr::null_mut(), Ordering::Acquire))
            .find(|page| !page.is_null());
        kept.unwrap_or_else(|| {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: The kernel chooses an address that is not in use.
            let start = unsafe {
                mm::mmap_anonymous(ptr::null_mut(), layout.size(), access, MapFlags::PRIVATE)
            };
            start.map_or(ptr::null_mut(), |it| it.cast())
        })
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let keep = |slot: &AtomicPtr<u8>| {
            slot.compare_exchange(ptr::null_mut(), start, Ordering::Release, Ordering::Relaxed)
                .is_ok()
        };
        if (layout.size() > PAGE || !self.0.iter().any(keep)) && host::may_free() {
            // SAFETY: The caller has finished with it.
            let _ = unsafe { mm::munmap(start.cast(), layout.size()) };
        }
    }
}
