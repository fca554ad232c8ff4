//! LZ4 blocks. liblz4 decodes most; those that hardly shrank, such as noisy frames, are done here.
//!
//! These are long runs of literals, of any length, between short matches. liblz4 mispredicts about
//! two branches for each. Copying a fixed number of bytes, and keeping those that count, has none.

use std::hint::select_unpredictable;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::back_reference;
use crate::vectors::with_widest_vectors;

/// With more matches than leave this share of a block, liblz4 is as fast.
const LEAST_SPARSE_PERCENT: usize = 96;
const SHORTEST_MATCH: usize = 4;
/// A length of so much goes on in the next bytes.
const LONG: usize = 15;
const LINE: usize = 64;
const USUAL_LITERALS: usize = 4 * LINE;
/// Two bytes of length give 524 at most.
const MOST_LITERALS: usize = 9 * LINE;
const USUAL_MATCH: usize = 16;
/// A usual sequence touches no more than this, of the stream and of the target.
const REACH: usize = MOST_LITERALS + LINE;
/// The format ends a block with literals: no match begins or ends nearer to the end than this.
const LAST_MATCH_START: usize = 12;
const LAST_MATCH_END: usize = 5;

/// Returns how many bytes of `target` the stream fills, or `None` if it is damaged.
pub fn decode(stream: &[u8], target: &mut [u8]) -> Option<usize> {
    if stream.len() / LEAST_SPARSE_PERCENT < target.len() / 100 {
        return with_liblz4(stream, target);
    }
    with_widest_vectors(
        #[inline(always)]
        || sparse(stream, target),
    )
}

fn with_liblz4(stream: &[u8], target: &mut [u8]) -> Option<usize> {
    let (length, capacity) = (stream.len().try_into().ok()?, target.len().try_into().ok()?);
    let (stream, target) = (stream.as_ptr().cast(), target.as_mut_ptr().cast());
    // SAFETY: whatever the stream holds, this function stays within the two lengths.
    let written = unsafe { lz4_sys::LZ4_decompress_safe(stream, target, length, capacity) };
    written.try_into().ok()
}

#[inline(always)]
fn sparse(mut stream: &[u8], target: &mut [u8]) -> Option<usize> {
    let mut filled = 0;
    loop {
        while let Some((read, written)) = usual_sequence(stream, target, filled) {
            (stream, filled) = (&stream[read..], filled + written);
        }
        let token = usize::from(*stream.split_off_first()?);
        let count = length(token >> 4, &mut stream)?;
        (target[filled..].get_mut(..count)?).copy_from_slice(stream.split_off(..count)?);
        filled += count;
        if stream.is_empty() {
            return Some(filled);
        }
        let distance = u16::from_le_bytes(*stream.split_off(..2)?.first_chunk()?);
        let count = SHORTEST_MATCH + length(token & LONG, &mut stream)?;
        let room = target.len() - filled;
        if distance == 0 || room < LAST_MATCH_START.max(count + LAST_MATCH_END) {
            return None;
        }
        let from = filled.checked_sub(distance.into())?;
        back_reference::copy(target, from, filled..filled + count);
        filled += count;
    }
}

/// The bytes read and written, unless the sequence is unusual or near an end.
#[inline(always)]
fn usual_sequence(stream: &[u8], target: &mut [u8], filled: usize) -> Option<(usize, usize)> {
    let input = stream.first_chunk::<REACH>()?;
    let output = target.get_mut(filled..)?.first_chunk_mut::<REACH>()?;
    let [token, second, third] = [input[0], input[1], input[2]].map(usize::from);
    let is_long = token >> 4 == LONG;
    let mut literals = select_unpredictable(is_long, LONG + second, token >> 4);
    let mut start = 1 + usize::from(is_long);
    if literals == LONG + 255 {
        (literals, start) = (literals + (third < 255).then_some(third)?, 3);
    }
    let mut copy_line = |at: usize| {
        output[at..][..LINE].copy_from_slice(&input[start + at..][..LINE]);
        compiler_fence(Ordering::SeqCst); // or the lines are joined into a call of `memcpy`
    };
    (0..USUAL_LITERALS / LINE).for_each(|line| copy_line(line * LINE));
    if literals > USUAL_LITERALS {
        (USUAL_LITERALS / LINE..MOST_LITERALS / LINE).for_each(|line| copy_line(line * LINE));
    }
    let (end, at) = (start + literals, filled + literals);
    let distance = usize::from(u16::from_le_bytes([input[end], input[end + 1]]));
    let count = SHORTEST_MATCH + (token & LONG);
    if count > USUAL_MATCH || distance < count {
        return None;
    }
    let from = at.checked_sub(distance)?;
    target.copy_within(from..from + USUAL_MATCH, at);
    Some((end + 2, literals + count))
}

#[inline(always)]
fn length(mut length: usize, stream: &mut &[u8]) -> Option<usize> {
    let mut goes_on = length == LONG;
    while goes_on {
        let byte = *stream.split_off_first()?;
        (length, goes_on) = (length + usize::from(byte), byte == u8::MAX);
    }
    Some(length)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::permutation::splitmix64;

    /// Noise between repeats of every length and distance, and its stream.
    fn sample(seed: u64) -> (Vec<u8>, Vec<u8>) {
        let mut draws = (seed << 32..).map(splitmix64);
        let mut below = |limit: usize| draws.next().unwrap() as usize % limit;
        let mut plain = vec![0];
        for _ in 0..below(60) {
            let [noise, repeat, reach] = [[20, 300, 900], [8, 24, 400], [4, 40, 9999]].map(|x| {
                let limit = x[below(3)];
                below(limit)
            });
            plain.extend((0..noise).map(|_| below(256) as u8));
            let distance = 1 + reach % plain.len();
            (0..repeat).for_each(|_| plain.push(plain[plain.len() - distance]));
        }
        let mut stream = vec![0_u8; 2 * plain.len() + 64];
        let (from, to) = (plain.as_ptr().cast(), stream.as_mut_ptr().cast());
        // SAFETY: both lengths are those of the vectors.
        let size = unsafe {
            lz4_sys::LZ4_compress_HC(from, to, plain.len() as i32, stream.len() as i32, 3)
        };
        stream.truncate(size as usize);
        (plain, stream)
    }

    #[test]
    fn any_stream_gives_what_was_compressed() {
        for (plain, stream) in (0..500).map(sample) {
            let mut target = vec![0; plain.len()];
            assert_eq!(sparse(&stream, &mut target), Some(plain.len()));
            assert_eq!(target, plain);
        }
    }

    #[test]
    fn a_changed_stream_is_refused_or_read_as_liblz4_reads_it() {
        let mut refused = 0;
        for (plain, stream) in (0..40).map(sample) {
            for at in 0..stream.len().min(1500) {
                let mut changed = stream.clone();
                changed[at] = splitmix64(at as u64) as u8;
                let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; plain.len()]);
                if sparse(&changed, &mut ours) == Some(plain.len()) {
                    assert_eq!(with_liblz4(&changed, &mut theirs), Some(plain.len()));
                    assert_eq!(ours, theirs);
                } else {
                    refused += 1;
                }
                assert_ne!(sparse(&stream[..at], &mut ours), Some(plain.len()));
            }
        }
        assert!(refused > 100);
    }
}
