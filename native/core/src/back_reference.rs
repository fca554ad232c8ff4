//! The copy from earlier output that LZ4 and Snappy both have.

use std::ops::Range;

/// Fills `bytes[target]` from `from` on, which lies before it. The two may overlap, so each round
/// doubles what there is to copy from.
#[inline(always)]
pub fn copy(bytes: &mut [u8], from: usize, mut target: Range<usize>) {
    while !target.is_empty() {
        let size = (target.start - from).min(target.len());
        bytes.copy_within(from..from + size, target.start);
        target.start += size;
    }
}
