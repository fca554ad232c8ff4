//! Snappy, in which text is short literals and short copies in no order that a CPU can predict.
//!
//! The stream lies in the same buffer as its output. So both kinds are one copy of a fixed size
//! from some place in that buffer, with no branch between them.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::integers::varint;
use crate::back_reference;

/// The longest copy. So many bytes must follow both the output and the stream.
pub const SLACK: usize = 64;
/// Few elements are longer than this.
const STRIDE: usize = SLACK / 2;
/// The length of a longer literal is in the next bytes.
const SHORT_LITERAL: usize = 60;
const LITERAL: usize = 0;
const NEAR_COPY: usize = 1;
const FAR_COPY: usize = 3;

/// What the first byte of an element says.
#[derive(Clone, Copy)]
struct Tag {
    length: u8,
    /// From this distance on, the element is one plain copy.
    least_distance: u32,
    /// The bits of the distance that it holds, and those that the next bytes hold.
    distance: u16,
    distance_mask: u16,
}

static TAGS: [Tag; 256] = {
    let mut tags = [Tag::of(0); 256];
    let mut byte = 0;
    while byte < 256 {
        tags[byte] = Tag::of(byte);
        byte += 1;
    }
    tags
};

impl Tag {
    const fn of(byte: usize) -> Self {
        let (kind, upper) = (byte & 3, byte >> 2);
        let (length, distance, distance_mask) = match kind {
            LITERAL => (upper + 1, 0, 0),
            NEAR_COPY => ((upper & 7) + 4, upper >> 3 << 8, 0xFF),
            _ => (upper + 1, 0, 0xFFFF),
        };
        let least_distance = match kind {
            LITERAL if length <= SHORT_LITERAL => 0,
            LITERAL | FAR_COPY => u32::MAX,
            _ => length as u32,
        };
        Self {
            length: length as u8,
            least_distance,
            distance: distance as u16,
            distance_mask,
        }
    }
}

/// Decodes `buffer[stream]` to `buffer[..size]`. After a failure the buffer may hold anything.
#[inline(always)]
pub fn decode(buffer: &mut [u8], stream: Range<usize>, size: usize) -> Option<()> {
    let mut rest = buffer.get(stream.clone())?;
    (varint(&mut rest)? == size as u64).then_some(())?;
    let (mut at, mut filled) = (stream.end - rest.len(), 0_usize);
    let last = buffer
        .len()
        .checked_sub(SLACK)
        .filter(|&last| stream.end <= last)?;
    while at < stream.end {
        let word = u64::from_le_bytes(*buffer[at..].first_chunk()?) as usize;
        let (tag, kind, next) = (&TAGS[word & 0xFF], word & 3, word >> 8);
        let (is_literal, mut length) = (kind == LITERAL, usize::from(tag.length));
        let distance = usize::from(tag.distance | next as u16 & tag.distance_mask);
        if distance >= tag.least_distance as usize {
            let from = select_unpredictable(is_literal, at + 1, filled.wrapping_sub(distance));
            (from <= last && filled <= last).then_some(())?;
            let bytes: [u8; STRIDE] = *buffer[from..].first_chunk()?;
            *buffer[filled..].first_chunk_mut()? = bytes;
            if length > STRIDE {
                buffer.copy_within(from + STRIDE..from + SLACK, filled + STRIDE);
            }
            at += 1 + select_unpredictable(is_literal, (word >> 2 & 63) + 1, kind);
        } else if is_literal {
            let length_bytes = length - SHORT_LITERAL;
            length = 1 + (next & ((1 << (8 * length_bytes)) - 1));
            let from = at + 1 + length_bytes;
            at = from + length;
            (at <= stream.end && filled + length <= size).then_some(())?;
            buffer.copy_within(from..at, filled);
        } else {
            let (distance, distance_bytes) = match kind {
                FAR_COPY => (next & 0xFFFF_FFFF, 4),
                _ => (distance, kind),
            };
            let from = filled.checked_sub(distance).filter(|_| distance > 0)?;
            repeat(buffer.get_mut(from..filled + SLACK)?, distance, length);
            at += 1 + distance_bytes;
        }
        filled += length;
    }
    (at == stream.end && filled == size).then_some(())
}

/// Goes on with the pattern of the first `distance` bytes. Mostly that is one space.
fn repeat(bytes: &mut [u8], distance: usize, length: usize) {
    match bytes {
        [only, rest @ ..] if distance == 1 => rest[..SLACK].fill(*only),
        _ => back_reference::copy(bytes, 0, distance..distance + length),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(stream: &[u8], size: usize) -> Option<Vec<u8>> {
        let mut buffer = [&vec![0; size + SLACK], stream, &[0; SLACK]].concat();
        let start = size + SLACK;
        decode(&mut buffer, start..start + stream.len(), size)?;
        Some(buffer[..size].to_vec())
    }

    #[test]
    fn elements_that_compressors_do_not_write_decode_too() {
        let long_literal = [63 << 2, 2, 0, 0, 0, b'a', b'b', b'c'];
        let far_copy = [4 << 2 | 3, 2, 0, 0, 0];
        let stream = [&[8][..], &long_literal, &far_copy].concat();
        assert_eq!(decoded(&stream, 8).unwrap(), b"abcbcbcb");
    }

    #[test]
    fn a_copy_from_nowhere_or_a_stream_of_another_size_is_refused() {
        assert_eq!(decoded(&[5, 0, b'a', 1, 1], 5).unwrap(), b"aaaaa");
        for stream in [
            &[5, 0, b'a', 1, 0][..],
            &[5, 0, b'a', 1, 2],
            &[5, 0, b'a', 1],
            &[5, 0, b'a', 5, 1],
            &[5, 0, b'a', 1, 1, 0, b'b'],
            &[5, 4 << 2, b'a'],
            &[6, 0, b'a', 1, 1],
        ] {
            assert_eq!(decoded(stream, 5), None, "{stream:?}");
        }
    }
}
