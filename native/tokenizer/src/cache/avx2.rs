//! The cache's search for AVX2, with two keys or entries in each register.
//!
//! Four such registers fold into one with a field for each word: the even words, then the odd.

use std::arch::x86_64::*;
use std::array::from_fn;

use wide::bytemuck::cast;

use super::table::{Bucket, Entry, Key, SHORT};
use super::{GROUP, Probes, Word, key_starts};
use crate::cpu::prefetch;

const TO_FOLDED: [u32; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
const FROM_FOLDED: [u32; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Works out where `words` would be. Returns false if one lies too near the end of the text.
///
/// # Safety
///
/// The processor must have AVX2.
#[inline(always)]
pub unsafe fn aim(bits: u32, text: &[u8], words: &[Word; GROUP], probes: &mut Probes) -> bool {
    let Some(starts) = key_starts(text, words) else {
        return false;
    };
    let mut lengths = [0_u32; GROUP];
    for (length, word) in lengths.iter_mut().zip(words) {
        // A known token or a long word gets a length that no stored key has.
        *length = word.len.wrapping_sub(1).min(SHORT as u32) + 1;
    }
    let positions: __m256i = cast(from_fn::<u8, 32, _>(|at| at as u8 % 16));
    let last_bytes: __m256i = cast([0xFF_u128 << 120; 2]);
    for at in (0..GROUP).step_by(8) {
        // SAFETY: the text has 16 bytes from every start, and each array has eight items from `at`.
        unsafe {
            let lengths = _mm256_loadu_si256(lengths.as_ptr().add(at).cast());
            let lengths = _mm256_permutevar8x32_epi32(lengths, cast(TO_FOLDED));
            let mut keys = [_mm256_setzero_si256(); 4];
            for pair in 0..4 {
                let start = |n: usize| text.as_ptr().add(starts[at + 2 * pair + n] as usize).cast();
                let length = _mm256_shuffle_epi8(lengths, _mm256_set1_epi8(4 * pair as i8));
                let bytes = _mm256_loadu2_m128i(start(1), start(0));
                let bytes = _mm256_and_si256(bytes, _mm256_cmpgt_epi8(length, positions));
                keys[pair] = _mm256_blendv_epi8(bytes, length, last_bytes);
            }
            probes
                .keys
                .as_mut_ptr()
                .add(at)
                .cast::<[__m256i; 4]>()
                .write_unaligned(keys);
            let places =
                _mm256_srlv_epi32(top_of_hashes(keys), _mm256_set1_epi32(32 - bits as i32));
            let places = _mm256_permutevar8x32_epi32(places, cast(FROM_FOLDED));
            _mm256_storeu_si256(probes.places.as_mut_ptr().add(at).cast(), places);
        }
    }
    true
}

/// The upper 32 bits of what [`Key::place`] computes, folded. AVX2 multiplies only halves.
///
/// # Safety
///
/// The processor must have AVX2.
#[inline(always)]
unsafe fn top_of_hashes([a, b, c, d]: [__m256i; 4]) -> __m256i {
    let factors: __m256i = cast([Key::FACTORS; 2]);
    let swapped: __m256i = cast([Key::FACTORS.map(|factor| factor.rotate_left(32)); 2]);
    // SAFETY: the caller vouches for the processor.
    unsafe {
        let (mut lows, mut crossed) = ([a; 2], [a; 2]);
        for (half, (one, other)) in [(a, b), (c, d)].into_iter().enumerate() {
            let (x, y) = (
                _mm256_mul_epu32(one, factors),
                _mm256_mul_epu32(other, factors),
            );
            lows[half] = _mm256_add_epi64(_mm256_unpacklo_epi64(x, y), _mm256_unpackhi_epi64(x, y));
            crossed[half] = _mm256_hadd_epi32(
                _mm256_mullo_epi32(one, swapped),
                _mm256_mullo_epi32(other, swapped),
            );
        }
        let carried = _mm256_shuffle_ps::<0b1101_1101>(cast(lows[0]), cast(lows[1]));
        _mm256_add_epi32(cast(carried), _mm256_hadd_epi32(crossed[0], crossed[1]))
    }
}

/// Notes what the buckets have for `probes`, and starts to fetch those of `next`. Returns a bit
/// for each word that was not found.
///
/// # Safety
///
/// The processor must have AVX2, and every place of `probes` must be one of `buckets`.
#[inline(always)]
pub unsafe fn read(
    buckets: &[Bucket],
    probes: &Probes,
    next: &Probes,
    found: &mut [Entry; GROUP],
) -> u64 {
    let mut hits = 0;
    for at in (0..GROUP).step_by(8) {
        // SAFETY: the places are in range, a bucket is two slots of a key and then an entry, and
        // each array has eight items from `at`.
        unsafe {
            let mut alike = [_mm256_setzero_si256(); 4];
            for (pair, alike) in alike.iter_mut().enumerate() {
                let at = at + 2 * pair;
                prefetch(buckets.as_ptr().wrapping_add(next.places[at] as usize));
                prefetch(buckets.as_ptr().wrapping_add(next.places[at + 1] as usize));
                let line = |n: usize| {
                    buckets
                        .as_ptr()
                        .add(probes.places[at + n] as usize)
                        .cast::<__m128i>()
                };
                let (one, other) = (line(0), line(1));
                let keys = _mm256_loadu_si256(probes.keys.as_ptr().add(at).cast());
                let first = _mm256_cmpeq_epi64(keys, _mm256_loadu2_m128i(other, one));
                let second =
                    _mm256_cmpeq_epi64(keys, _mm256_loadu2_m128i(other.add(2), one.add(2)));
                // As in `Bucket::slot`, the first half of a key picks the slot.
                let is_second = _mm256_unpacklo_epi64(second, second);
                let entries = _mm256_blendv_epi8(
                    _mm256_loadu2_m128i(other.add(1), one.add(1)),
                    _mm256_loadu2_m128i(other.add(3), one.add(3)),
                    is_second,
                );
                _mm256_storeu_si256(found.as_mut_ptr().add(at).cast(), entries);
                *alike = _mm256_blendv_epi8(first, second, is_second);
            }
            let [a, b, c, d] = alike;
            let folded = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let is_hit = _mm256_cmpeq_epi32(folded, _mm256_set1_epi32(-1));
            let is_hit = _mm256_permutevar8x32_epi32(is_hit, cast(FROM_FOLDED));
            hits |= (_mm256_movemask_ps(cast(is_hit)) as u64) << at;
        }
    }
    !hits
}
