//! Casts to float16 on the calling thread, which note in the same pass whether all stays finite.
//!
//! 16-bit floats are passed as their bits.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

/// Few enough values that they are checked while they are still in the first cache.
const CHUNK: usize = 2048;

pub fn all_finite(halves: &[u16]) -> bool {
    // Signed, since SSE2 has a 16-bit maximum only for that.
    let magnitudes = halves.iter().map(|&bits| (bits & 0x7FFF) as i16);
    magnitudes.fold(0, i16::max) < f16::INFINITY.to_bits() as i16
}

/// Rounds to nearest, ties to even. The slices must be equally long.
pub fn from_f32(values: &[f32], halves: &mut [u16]) -> bool {
    let mut is_finite = true;
    for (values, halves) in values.chunks(CHUNK).zip(halves.chunks_mut(CHUNK)) {
        (halves.reinterpret_cast_mut::<f16>()).convert_from_f32_slice(values);
        is_finite &= all_finite(halves);
    }
    is_finite
}

pub fn from_bf16(values: &[u16], halves: &mut [u16]) -> bool {
    let mut is_finite = true;
    let mut widened = [0.0; CHUNK];
    for (values, halves) in values.chunks(CHUNK).zip(halves.chunks_mut(CHUNK)) {
        for (wide, &bits) in widened.iter_mut().zip(values) {
            *wide = f32::from_bits(u32::from(bits) << 16);
        }
        is_finite &= from_f32(&widened[..values.len()], halves);
    }
    is_finite
}
