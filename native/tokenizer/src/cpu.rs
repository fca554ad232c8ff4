//! What the hot loops need from the processor.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
#[cfg(target_arch = "x86_64")]
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use shardpipe_core::vectors::BIT_POSITIONS;
#[cfg(target_arch = "x86_64")]
use wide::bytemuck::cast;
use wide::u8x64;

/// Which instructions may be used. It is a constant in each copy of a hot loop.
#[derive(Clone, Copy)]
pub struct Cpu {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx2: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx512: bool,
}

impl Cpu {
    pub const PLAIN: Self = Self {
        has_avx2: false,
        has_avx512: false,
    };

    /// Each set of instructions that this processor can run, the plain one first.
    #[cfg(test)]
    pub fn all() -> [Self; 3] {
        let best = at_full_speed(|cpu| cpu);
        let has_avx512 = false;
        [Self::PLAIN, Self { has_avx512, ..best }, best]
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn has_avx2(self) -> bool {
        self.has_avx2
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn has_avx512(self) -> bool {
        self.has_avx512
    }

    /// The first 64 of `bytes`, with zeros for those that are missing.
    #[inline(always)]
    pub fn block(self, bytes: &[u8]) -> Block {
        Block(padded(bytes), self)
    }

    /// The positions of the set bits in order, and then anything: once after a zero, and once alone.
    /// The lowest bit must not be set.
    #[inline(always)]
    pub fn positions(self, bits: u64) -> [[u8; 64]; 2] {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx512 {
            let all = cast(std::array::from_fn::<u8, 64, _>(|at| at as u8));
            // SAFETY: the flag is set only where the processor has AVX-512.
            return cast(unsafe {
                [
                    _mm512_maskz_compress_epi8(bits | 1, all),
                    _mm512_maskz_compress_epi8(bits, all),
                ]
            });
        }
        let mut positions = [0; 80];
        for (byte, first) in bits.to_le_bytes().into_iter().zip((0..).step_by(8)) {
            let eight = BIT_POSITIONS[usize::from(byte)] + u64::from_le_bytes([first; 8]);
            let before = (bits & low_bits(first.into())).count_ones() as usize;
            positions[1 + before..][..8].copy_from_slice(&eight.to_le_bytes());
        }
        [padded(&positions), padded(&positions[1..])]
    }
}

/// Answers a question about each of 64 bytes, with one bit for each.
#[derive(Clone, Copy)]
pub struct Block([u8; 64], Cpu);

impl Block {
    #[inline(always)]
    pub fn is(self, byte: u8) -> u64 {
        self.within(byte, byte)
    }

    #[inline(always)]
    pub fn within(self, first: u8, last: u8) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.1.has_avx512 {
            // SAFETY: the flag is set only where the processor has AVX-512.
            return unsafe {
                let above_first = _mm512_sub_epi8(cast(self.0), cast([first; 64]));
                _mm512_cmple_epu8_mask(above_first, cast([last - first; 64]))
            };
        }
        let above_first = u8x64::from_array(self.0) - u8x64::splat(first);
        above_first.simd_le(u8x64::splat(last - first)).to_bitmask()
    }

    /// Each ASCII byte's entry in a table, and anything for the others.
    #[inline(always)]
    pub fn translate(self, table: &[u8; 128], out: &mut [u8; 64]) {
        #[cfg(target_arch = "x86_64")]
        if self.1.has_avx512 {
            let [low, high]: [__m512i; 2] = cast(*table);
            // SAFETY: the flag is set only where the processor has AVX-512.
            *out = cast(unsafe { _mm512_permutex2var_epi8(low, cast(self.0), high) });
            return;
        }
        #[cfg(target_arch = "x86_64")]
        if self.1.has_avx2 {
            let (rows, mut halves): ([__m128i; 8], [__m256i; 2]) = (cast(*table), cast(self.0));
            for half in &mut halves {
                let bytes = *half;
                for (row, before) in rows.into_iter().zip((-1..=i8::MAX).step_by(16)) {
                    // SAFETY: the flag is set only where the processor has AVX2.
                    *half = unsafe {
                        let entries = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(row), bytes);
                        _mm256_blendv_epi8(
                            *half,
                            entries,
                            _mm256_cmpgt_epi8(bytes, cast([before; 32])),
                        )
                    };
                }
            }
            *out = cast(halves);
            return;
        }
        for at in 0..64 {
            out[at] = table[usize::from(self.0[at] & 0x7F)];
        }
    }

    /// The bytes that have any of these bits.
    #[inline(always)]
    pub fn has(self, bits: u8) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.1.has_avx512 {
            // SAFETY: the flag is set only where the processor has AVX-512.
            return unsafe { _mm512_test_epi8_mask(cast(self.0), cast([bits; 64])) };
        }
        let kept = u8x64::from_array(self.0) & u8x64::splat(bits);
        !kept.simd_eq(u8x64::ZERO).to_bitmask()
    }
}

/// Runs `work` compiled for AVX-512 or AVX2 where the processor has them, and as it is elsewhere.
///
/// Only what is inlined gains, so mark `work` and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn at_full_speed<R>(work: impl FnOnce(Cpu) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        /// # Safety
        ///
        /// The processor must have these features.
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vbmi2")]
        fn with_avx512<R>(work: impl FnOnce(Cpu) -> R) -> R {
            work(Cpu {
                has_avx2: true,
                has_avx512: true,
            })
        }
        /// # Safety
        ///
        /// The processor must have these features.
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
        fn with_avx2<R>(work: impl FnOnce(Cpu) -> R) -> R {
            work(Cpu {
                has_avx2: true,
                has_avx512: false,
            })
        }
        match level() {
            // SAFETY: the processor has every one of these features.
            AVX512 => return unsafe { with_avx512(work) },
            // SAFETY: the processor has every one of these features.
            AVX2 => return unsafe { with_avx2(work) },
            _ => {}
        }
    }
    work(Cpu::PLAIN)
}

#[cfg(target_arch = "x86_64")]
const AVX2: u8 = 2;
#[cfg(target_arch = "x86_64")]
const AVX512: u8 = 3;

#[cfg(target_arch = "x86_64")]
#[inline]
fn level() -> u8 {
    static LEVEL: AtomicU8 = AtomicU8::new(0);
    #[cold]
    fn detect() -> u8 {
        let avx2 = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt");
        let avx512 = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && std::env::var_os("SHARDPIPE_NO_AVX512").is_none();
        1 + u8::from(avx2) + u8::from(avx2 && avx512)
    }
    if LEVEL.load(Relaxed) == 0 {
        LEVEL.store(detect(), Relaxed);
    }
    LEVEL.load(Relaxed)
}

#[inline(always)]
pub fn low_bits(count: usize) -> u64 {
    match count {
        64.. => u64::MAX,
        _ => (1 << count) - 1,
    }
}

/// The positions of the set bits, from the lowest.
#[inline(always)]
pub fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (bits != 0).then_some(bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        at
    })
}

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address only warms the CPU's cache, and every x86-64 has it.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The first `N` of `bytes`, with zeros for those that are missing.
#[inline(always)]
pub fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    match bytes.first_chunk() {
        Some(&whole) => whole,
        None => pad(bytes),
    }
}

#[cold]
fn pad<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    #[test]
    fn every_set_of_instructions_translates_and_lists_alike() {
        let table = from_fn(|at| (at as u8).wrapping_mul(37) ^ 0xA5);
        for cpu in Cpu::all() {
            for first in [0, 64] {
                let (bytes, mut found) = (from_fn::<_, 64, _>(|at| (first + at) as u8), [0; 64]);
                cpu.block(&bytes).translate(&table, &mut found);
                assert_eq!(found, table[first..first + 64]);
            }
            let mixed = (0..999_u64).map(|seed| seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            for bits in mixed.chain([u64::MAX, 1 << 63]).map(|bits| bits & !1) {
                let [after_zero, alone] = cpu.positions(bits);
                assert!(after_zero.starts_with(&Vec::from_iter(ones(bits | 1).map(|at| at as u8))));
                assert!(alone.starts_with(&Vec::from_iter(ones(bits).map(|at| at as u8))));
            }
        }
    }
}
