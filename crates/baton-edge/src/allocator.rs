//! Makes glibc's allocator give freed memory back. glibc keeps many arenas, and by default each stays near its
//! peak size, so a process grows to a multiple of what it uses at any one time. With another C library, these
//! functions do nothing.
#![allow(unsafe_code, reason = "no safe crate wraps these two calls")]

/// Returns large blocks, and the free end of each arena, to the system as soon as they are freed. This applies to the
/// whole process, so a library must not call it. It slows a process that allocates large blocks on a hot path.
pub fn limit_kept_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: `mallopt` takes no pointer, and changes only when memory is mapped and unmapped.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Gives back the free pages within the arenas. It can take some milliseconds.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointer, locks each arena, and touches no block that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
