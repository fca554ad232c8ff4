//! Decodes the plain escapes of a long string with no branch for each.
//!
//! Source code has a few in every window, and a loop over them would be mispredicted every time.

#![expect(
    clippy::missing_safety_doc,
    reason = "the private functions need only their caller's features"
)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::WINDOW;
use crate::vectors::BIT_POSITIONS;

const ODD_BITS: u64 = u64::MAX / 3 * 2;
/// The letters that stand for another byte. A quote, a backslash and a slash stand for themselves.
const LETTERS: [(u8, u8); 3] = [(b'n', b'\n'), (b't', b'\t'), (b'r', b'\r')];

/// Decodes whole windows until one has the string's end, a rare escape or a fault. Returns how
/// many bytes it has read.
///
/// # Safety
///
/// The processor must have these features.
#[target_feature(enable = "avx2,popcnt")]
pub fn unescape_plain_text(data: &[u8], out: &mut Vec<u8>) -> usize {
    // The carry is 1 if the window before ends with the backslash of an escape.
    let (mut read, mut carry, mut escapes_before) = (0, 0, 0);
    for window in data.as_chunks::<WINDOW>().0 {
        let halves: [__m256i; 2] = cast(*window);
        let (backslashes, quotes) = (places_of(b'\\', halves), places_of(b'"', halves));
        let escapes = first_of_pairs(backslashes & !carry);
        let escaped = escapes << 1 | carry;
        if (quotes | controls(halves)) & !escaped != 0 {
            break;
        }
        // The window before counts too, so that this branch goes one way for long.
        if escapes | escapes_before == 0 {
            out.extend_from_slice(window);
        } else {
            let (meanings, letters) = translated(halves, escaped);
            if escaped & !(letters | backslashes | quotes | places_of(b'/', halves)) != 0 {
                break;
            }
            append(cast(meanings), !escapes, out);
        }
        (read, carry, escapes_before) = (read + WINDOW, escapes >> 63, escapes);
    }
    read - carry as usize
}

/// The first, third, fifth bit and so on of each run.
fn first_of_pairs(bits: u64) -> u64 {
    // Adding a run's first bit clears the run. That tells the runs that begin at an odd place.
    let odd_starts = bits & !(bits << 1) & ODD_BITS;
    let odd_runs = bits & !bits.wrapping_add(odd_starts);
    bits & (odd_runs ^ !ODD_BITS)
}

#[target_feature(enable = "avx2")]
fn bits_of(low: __m256i, high: __m256i) -> u64 {
    u64::from(_mm256_movemask_epi8(low) as u32) | (_mm256_movemask_epi8(high) as u64) << 32
}

#[target_feature(enable = "avx2")]
fn places_of(byte: u8, [low, high]: [__m256i; 2]) -> u64 {
    let byte = cast([byte; 32]);
    bits_of(_mm256_cmpeq_epi8(low, byte), _mm256_cmpeq_epi8(high, byte))
}

#[target_feature(enable = "avx2")]
fn controls([low, high]: [__m256i; 2]) -> u64 {
    let upper_bits = cast([0xE0_u8; 32]);
    places_of(
        0,
        [
            _mm256_and_si256(low, upper_bits),
            _mm256_and_si256(high, upper_bits),
        ],
    )
}

/// The window with each escaped letter's meaning in its place, and the places of all such letters.
#[inline]
#[target_feature(enable = "avx2")]
fn translated(mut halves: [__m256i; 2], escaped: u64) -> ([__m256i; 2], u64) {
    let own_bytes = cast(std::array::from_fn::<u8, 32, _>(|at| at as u8 / 8));
    let own_bits = cast(std::array::from_fn::<u8, 32, _>(|at| 1 << (at % 8)));
    let mut changes = [_mm256_setzero_si256(); 2];
    for at in 0..2 {
        for (letter, meaning) in LETTERS {
            let is_letter = _mm256_cmpeq_epi8(halves[at], cast([letter; 32]));
            let change = _mm256_and_si256(is_letter, cast([letter ^ meaning; 32]));
            changes[at] = _mm256_or_si256(changes[at], change);
        }
        let bits = _mm256_shuffle_epi8(_mm256_set1_epi32((escaped >> (32 * at)) as i32), own_bytes);
        let is_escaped = _mm256_cmpeq_epi8(_mm256_and_si256(bits, own_bits), own_bits);
        halves[at] = _mm256_xor_si256(halves[at], _mm256_and_si256(changes[at], is_escaped));
    }
    (halves, !places_of(0, changes))
}

/// Appends the bytes whose bit is set, eight at a time.
#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn append(eights: [i64; 8], kept: u64, out: &mut Vec<u8>) {
    out.reserve(WINDOW);
    let (start, mut len) = (out.as_mut_ptr(), out.len());
    for (eight, kept) in eights.into_iter().zip(kept.to_le_bytes()) {
        let positions = _mm_cvtsi64_si128(BIT_POSITIONS[usize::from(kept)] as i64);
        let bytes = _mm_shuffle_epi8(_mm_cvtsi64_si128(eight), positions);
        // SAFETY: there is room for a window, and each round takes at most its own eighth.
        unsafe { _mm_storel_epi64(start.add(len).cast(), bytes) };
        len += kept.count_ones() as usize;
    }
    // SAFETY: `len` grew only by bytes that were written, within the capacity.
    unsafe { out.set_len(len) };
}
