//! The one `unsafe` call that the proxy needs and that is not about streams.

/// Gives the allocator's free pages back to the system. Unasked, glibc gives back only those above
/// the last block in use.
pub fn trim_heap() {
    // SAFETY: It takes the allocator's locks, and touches no block that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
