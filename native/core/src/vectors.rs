//! Picks the widest vector instructions that the processor has. The results are the same on all.

/// Only what is inlined gains, so mark `work` and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn with_widest_vectors<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! try_with {
            ($($feature:tt),*) => {{
                /// # Safety
                ///
                /// The processor must have these features.
                $(#[target_feature(enable = $feature)])*
                fn compiled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                if $(is_x86_feature_detected!($feature))&&* {
                    // SAFETY: the processor has every one of these features.
                    return unsafe { compiled(work) };
                }
            }};
        }
        try_with!("avx512bw", "avx512dq", "avx512vl", "bmi1", "bmi2", "popcnt");
        try_with!("avx2", "bmi1", "bmi2", "popcnt");
    }
    work()
}

/// For each byte, the positions of its set bits, from the lowest byte of the entry on.
pub static BIT_POSITIONS: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 1_usize);
    while byte < 256 {
        table[byte] = table[byte & (byte - 1)] << 8 | byte.trailing_zeros() as u64;
        byte += 1;
    }
    table
};
