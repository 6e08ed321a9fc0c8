//! Gives freed memory back to the kernel.
//!
//! glibc keeps what lies between live allocations, so the agent would stay as large as its worst burst made it.

/// It locks each of the allocator's arenas in turn, so it is for after a burst, and not for every tick.
pub(crate) fn release_freed() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "there is no safe wrapper")]
    // SAFETY: it takes no pointer, touches only memory that is free, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}
