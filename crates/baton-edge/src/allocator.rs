//! Makes glibc's allocator give freed memory back. It keeps an arena for each few threads, and by default each
//! stays near the most that it has ever held, so a process grows to a multiple of what it uses at any time.
//! With another C library, these do nothing.
#![allow(unsafe_code, reason = "no safe crate wraps these two calls")]

/// Has large blocks, and the free end of each arena, go back to the system as they are freed. It applies to the
/// whole process, so it is not for a library to call, nor for a process where large blocks come and go on a hot path.
pub fn limit_kept_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: it takes no pointer, and changes only when memory is mapped and unmapped.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Gives back the free pages within the arenas. It can take some milliseconds.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, locks each arena, and touches no block that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
