//! The cache's three hot loops for AVX-512, with four keys or entries in each register.

use std::arch::x86_64::*;
use std::array::from_fn;

use wide::bytemuck::cast;

use super::table::{Bucket, Entry, INLINE_IDS, Key, SHORT};
use super::{GROUP, Probes, Word, key_starts};
use crate::cpu::prefetch;

/// Swaps the halves of each key.
const SWAP: i32 = 0b0100_1110;

/// Works out where `words` would be. Returns false if one lies too near the end of the text.
///
/// # Safety
///
/// The processor must have AVX-512.
#[inline(always)]
pub unsafe fn aim(bits: u32, text: &[u8], words: &[Word; GROUP], probes: &mut Probes) -> bool {
    let Some(starts) = key_starts(text, words) else {
        return false;
    };
    let positions: __m512i = cast(from_fn::<u8, 64, _>(|at| at as u8 % 16));
    let length_bytes: __m512i = cast(from_fn::<u8, 64, _>(|at| at as u8 / 16 * 8 + 4));
    let first_fields: __m512i = cast(from_fn::<u32, 16, _>(|at| at as u32 % 4 * 4));
    for at in (0..GROUP).step_by(4) {
        // SAFETY: the text has 16 bytes from every start, and each array has four items from `at`.
        unsafe {
            let bytes: [__m128i; 4] = from_fn(|n| {
                let start = text.as_ptr().add(starts[at + n] as usize);
                start.cast::<__m128i>().read_unaligned()
            });
            // A known token or a long word gets a length that no stored key has.
            let (four, one) = (
                _mm256_loadu_si256(words.as_ptr().add(at).cast()),
                _mm256_set1_epi32(1),
            );
            let less =
                _mm256_min_epu32(_mm256_sub_epi32(four, one), _mm256_set1_epi32(SHORT as i32));
            let lengths = _mm512_zextsi256_si512(_mm256_add_epi32(less, one));
            let lengths = _mm512_permutexvar_epi8(length_bytes, lengths);
            let keys =
                _mm512_maskz_mov_epi8(_mm512_cmplt_epu8_mask(positions, lengths), joined(bytes));
            let keys = _mm512_mask_mov_epi8(keys, 0x8000_8000_8000_8000, lengths);
            _mm512_storeu_si512(probes.keys.as_mut_ptr().add(at).cast(), keys);

            let halves = _mm512_mullo_epi64(keys, cast([Key::FACTORS; 4]));
            let hashes = _mm512_add_epi64(halves, _mm512_shuffle_epi32::<SWAP>(halves));
            let places = _mm512_srlv_epi64(hashes, _mm512_set1_epi64((64 - bits).into()));
            let places = _mm512_castsi512_si128(_mm512_permutexvar_epi32(first_fields, places));
            _mm_storeu_si128(probes.places.as_mut_ptr().add(at).cast(), places);
        }
    }
    true
}

/// # Safety
///
/// The processor must have AVX-512.
#[inline(always)]
unsafe fn joined([a, b, c, d]: [__m128i; 4]) -> __m512i {
    // SAFETY: the caller vouches for the processor.
    unsafe {
        let two = _mm512_inserti32x4::<1>(_mm512_zextsi128_si512(a), b);
        _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(two, c), d)
    }
}

/// Notes what the buckets have for `probes`, and starts to fetch those of `next`. Returns a bit
/// for each word that was not found.
///
/// # Safety
///
/// The processor must have AVX-512, and every place of `probes` must be one of `buckets`.
#[inline(always)]
pub unsafe fn read(
    buckets: &[Bucket],
    probes: &Probes,
    next: &Probes,
    found: &mut [Entry; GROUP],
) -> u64 {
    let mut hits = [0_u8; GROUP / 4];
    for at in (0..GROUP).step_by(4) {
        for &place in &next.places[at..at + 4] {
            prefetch(buckets.as_ptr().wrapping_add(place as usize));
        }
        // SAFETY: the places are in range, a bucket is two slots of a key and then an entry, and
        // each array has four items from `at`.
        unsafe {
            let lines: [_; 4] = from_fn(|n| {
                buckets
                    .as_ptr()
                    .add(probes.places[at + n] as usize)
                    .cast::<__m256i>()
            });
            let keys = _mm512_loadu_si512(probes.keys.as_ptr().add(at).cast());
            let (mut entries, mut is_hit) = (_mm512_setzero_si512(), 0);
            for slot in 0..2 {
                let [a, b, c, d] = lines.map(|line| line.add(slot).read());
                let low = _mm512_inserti64x4::<1>(_mm512_zextsi256_si512(a), b);
                let high = _mm512_inserti64x4::<1>(_mm512_zextsi256_si512(c), d);
                let differs = _mm512_xor_si512(_mm512_shuffle_i64x2::<0x88>(low, high), keys);
                let differs = _mm512_or_si512(differs, _mm512_shuffle_epi32::<SWAP>(differs));
                let has_key = _mm512_testn_epi64_mask(differs, differs);
                entries = _mm512_mask_shuffle_i64x2::<0xDD>(entries, has_key, low, high);
                is_hit |= has_key;
            }
            _mm512_storeu_si512(found.as_mut_ptr().add(at).cast(), entries);
            hits[at / 4] = is_hit;
        }
    }
    let [low, high]: [u64; 2] = cast(hits);
    // SAFETY: every processor with AVX-512 has BMI2.
    unsafe { !(_pext_u64(low, u64::MAX / 3) | _pext_u64(high, u64::MAX / 3) << 32) }
}

/// Writes the ids of the first entries, for as long as they hold their ids and four are left.
/// Returns how many entries and how many ids those are.
///
/// # Safety
///
/// The processor must have AVX-512, and `out` room for [`INLINE_IDS`] ids for each entry.
#[inline(always)]
pub unsafe fn emit(entries: &[Entry], out: *mut u32) -> (usize, usize) {
    let positions: __m512i = cast(from_fn::<u32, 16, _>(|at| at as u32 % 4));
    let (mut done, mut written) = (0, 0);
    while done + 4 <= entries.len() {
        // SAFETY: four entries are left, and so is room for their ids.
        unsafe {
            let four = _mm512_loadu_si512(entries.as_ptr().add(done).cast());
            let counts =
                _mm512_srli_epi32::<{ Entry::COUNT_SHIFT }>(_mm512_shuffle_epi32::<0xFF>(four));
            let ids = _mm512_and_si512(four, cast([Entry::ID_BITS; 4]));
            let used = _mm512_cmplt_epu32_mask(positions, counts);
            _mm512_storeu_si512(
                out.add(written).cast(),
                _mm512_maskz_compress_epi32(used, ids),
            );
            let elsewhere = _mm512_cmpgt_epu32_mask(counts, _mm512_set1_epi32(INLINE_IDS as i32));
            if elsewhere != 0 {
                let before = (used & !elsewhere & (elsewhere - 1)).count_ones() as usize;
                return (
                    done + elsewhere.trailing_zeros() as usize / 4,
                    written + before,
                );
            }
            (done, written) = (done + 4, written + used.count_ones() as usize);
        }
    }
    (done, written)
}
