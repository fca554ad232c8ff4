//! Huge pages for large buffers, which save most page faults and TLB misses.

pub const HUGE_PAGE: usize = 2 << 20;

/// Asks the kernel to back the memory of `buffer` with huge pages. Only a hint.
pub fn prefer_huge<T>(buffer: &mut [T]) {
    let memory = buffer.as_mut_ptr_range();
    let start = (memory.start as usize).next_multiple_of(HUGE_PAGE);
    let end = memory.end as usize / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        // SAFETY: the range lies within `buffer`, and this advice changes none of its bytes.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE);
        }
    }
}
