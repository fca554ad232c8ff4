//! Copies spans of tokens out of many shards at once.

use std::mem;
use std::ops::Range;

use crate::frames;

const PREFETCHED_LINES: usize = 64;
/// A frame is decoded whole, so its stated size is allocated. The format allows 2^22 ids of 4 bytes.
const MAX_FRAME_BYTES: usize = 1 << 24;

/// Some tokens of the shard at position `shard` in a list.
pub struct Span {
    pub shard: usize,
    pub tokens: Range<usize>,
}

/// A shard's file. With `frame_tokens` 0 it is plain, and has no `frame_offsets`.
pub struct Shard<'a> {
    pub file: &'a [u8],
    pub tokens: usize,
    pub frame_tokens: usize,
    pub frame_offsets: &'a [i64],
}

/// A value for each token: run `i` begins at token `starts[i]` with `values[i]`.
pub struct Runs<'a> {
    pub starts: &'a [i64],
    pub values: &'a [i64],
}

#[derive(Debug, PartialEq)]
pub enum Error {
    /// A span lies outside its shard, or the spans do not fill the output exactly.
    Bounds,
    Frame {
        shard: usize,
        frame: usize,
        cause: &'static str,
    },
}

/// The piece of a span that lies in one frame, from byte `start` of its content.
struct Piece<'a> {
    shard: usize,
    frame: usize,
    start: usize,
    output: &'a mut [u8],
}

/// Fills `output` with the spans end to end. Each frame is decoded once; returns how many were.
pub fn ids(
    shards: &[Shard],
    spans: &[Span],
    id_bytes: usize,
    mut output: &mut [u8],
) -> Result<usize, Error> {
    let bytes = |tokens: usize| tokens.checked_mul(id_bytes).ok_or(Error::Bounds);
    let mut pieces = Vec::new();
    for (number, span) in spans.iter().enumerate() {
        let shard = shards.get(span.shard).ok_or(Error::Bounds)?;
        if span.tokens.start > span.tokens.end || span.tokens.end > shard.tokens {
            return Err(Error::Bounds);
        }
        let (mut at, end) = (bytes(span.tokens.start)?, bytes(span.tokens.end)?);
        let frame_bytes = bytes(shard.frame_tokens)?;
        if frame_bytes == 0 {
            if let Some(later) = spans.get(number + 2) {
                prefetch(shards, later, id_bytes);
            }
            let source = shard.file.get(at..end).ok_or(Error::Bounds)?;
            cut(&mut output, source.len())?.copy_from_slice(source);
            continue;
        }
        while at < end {
            let start = at % frame_bytes;
            let size = (frame_bytes - start).min(end - at);
            pieces.push(Piece {
                shard: span.shard,
                frame: at / frame_bytes,
                start,
                output: cut(&mut output, size)?,
            });
            at += size;
        }
    }
    if !output.is_empty() {
        return Err(Error::Bounds);
    }
    decode_pieces(shards, pieces, id_bytes)
}

/// Shuffled rows lie far apart, so each would otherwise begin with a wait for memory.
fn prefetch(shards: &[Shard], span: &Span, id_bytes: usize) {
    let [start, end] = [span.tokens.start, span.tokens.end].map(|at| at.saturating_mul(id_bytes));
    let bytes = (shards.get(span.shard)).and_then(|shard| shard.file.get(start..end));
    for _line in bytes.unwrap_or_default().chunks(64).take(PREFETCHED_LINES) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory, and needs only SSE, which every x86-64 has.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(_line.as_ptr().cast());
        }
    }
}

fn decode_pieces(
    shards: &[Shard],
    mut pieces: Vec<Piece>,
    id_bytes: usize,
) -> Result<usize, Error> {
    pieces.sort_unstable_by_key(|piece| (piece.shard, piece.frame));
    let (mut content, mut decoded) = (Vec::new(), 0);
    for group in pieces.chunk_by_mut(|a, b| (a.shard, a.frame) == (b.shard, b.frame)) {
        let (shard, frame) = (group[0].shard, group[0].frame);
        let source = &shards[shard];
        let tokens_left = source.tokens - frame * source.frame_tokens;
        let size = tokens_left.min(source.frame_tokens) * id_bytes;
        (source.frame_offsets.get(frame..frame + 2))
            .and_then(|edges| source.file.get(edges[0] as usize..edges[1] as usize))
            .ok_or("it lies outside the file")
            .and_then(|bytes| {
                if size > MAX_FRAME_BYTES {
                    return Err("it is larger than the format allows");
                }
                content.resize(size, 0);
                frames::decode(bytes, &mut content)
            })
            .map_err(|cause| Error::Frame {
                shard,
                frame,
                cause,
            })?;
        for Piece { start, output, .. } in group {
            output.copy_from_slice(&content[*start..][..output.len()]);
        }
        decoded += 1;
    }
    Ok(decoded)
}

/// Fills `output` with the values of the spans. Within a run, each token adds `step`.
pub fn run_values(
    shards: &[Runs],
    spans: &[Span],
    step: i64,
    mut output: &mut [i64],
) -> Result<(), Error> {
    for span in spans.iter().filter(|span| !span.tokens.is_empty()) {
        let Runs { starts, values } = shards.get(span.shard).ok_or(Error::Bounds)?;
        let mut at = span.tokens.start;
        let begun = starts.partition_point(|&start| start as usize <= at);
        let mut run = begun.checked_sub(1).ok_or(Error::Bounds)?;
        while at < span.tokens.end {
            let next = starts.get(run + 1).map_or(usize::MAX, |&at| at as usize);
            let size = next.min(span.tokens.end).checked_sub(at);
            let skipped = (at as i64).wrapping_sub(starts[run]);
            let first = values.get(run).ok_or(Error::Bounds)?;
            let mut value = first.wrapping_add(skipped.wrapping_mul(step));
            for slot in cut(&mut output, size.ok_or(Error::Bounds)?)? {
                *slot = value;
                value = value.wrapping_add(step);
            }
            (at, run) = (next, run + 1);
        }
    }
    output.is_empty().then_some(()).ok_or(Error::Bounds)
}

/// Where `run_values` with a step of 1 would give 0, without making the other values.
pub fn run_zeros(shards: &[Runs], spans: &[Span]) -> Result<Vec<i64>, Error> {
    let (mut zeros, mut passed) = (Vec::new(), 0_usize);
    for Span { shard, tokens } in spans {
        let Runs { starts, values } = shards.get(*shard).ok_or(Error::Bounds)?;
        let begun = starts.partition_point(|&start| start as usize <= tokens.start);
        for (run, (&start, &value)) in starts
            .iter()
            .zip(*values)
            .enumerate()
            .skip(begun.max(1) - 1)
        {
            if start as usize >= tokens.end {
                break;
            }
            let zero = start.wrapping_sub(value);
            let is_in_run = value <= 0 && starts.get(run + 1).is_none_or(|&next| zero < next);
            if is_in_run && tokens.contains(&(zero as usize)) {
                zeros.push(passed.wrapping_add(zero as usize - tokens.start) as i64);
            }
        }
        passed = passed.wrapping_add(tokens.len());
    }
    Ok(zeros)
}

/// Takes `size` items off the front of `rest`.
fn cut<'a, T>(rest: &mut &'a mut [T], size: usize) -> Result<&'a mut [T], Error> {
    let (front, back) = (mem::take(rest).split_at_mut_checked(size)).ok_or(Error::Bounds)?;
    *rest = back;
    Ok(front)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(tokens: Range<usize>) -> Span {
        Span { shard: 0, tokens }
    }

    #[test]
    fn spans_outside_the_shard_or_the_output_are_refused() {
        let shards = [Shard {
            file: &[1, 2, 3, 4],
            tokens: 2,
            frame_tokens: 0,
            frame_offsets: &[],
        }];
        let mut output = [0; 2];
        assert_eq!(ids(&shards, &[span(1..2)], 2, &mut output), Ok(0));
        assert_eq!(output, [3, 4]);
        for tokens in [2..3, 0..2, 0..0, 0..usize::MAX] {
            let outcome = ids(&shards, &[span(tokens)], 2, &mut output);
            assert_eq!(outcome, Err(Error::Bounds));
        }
    }

    #[test]
    fn only_a_frame_that_the_format_allows_is_decoded() {
        let content = vec![7; MAX_FRAME_BYTES];
        let file = zstd::bulk::compress(&content, 1).unwrap();
        let read = |tokens| {
            let shards = [Shard {
                file: &file,
                tokens,
                frame_tokens: tokens,
                frame_offsets: &[0, file.len() as i64],
            }];
            ids(&shards, &[span(0..1)], 4, &mut [0; 4])
        };
        assert_eq!(read(1 << 22), Ok(1));
        for tokens in [(1 << 22) + 1, 1 << 60] {
            let refusal = Error::Frame {
                shard: 0,
                frame: 0,
                cause: "it is larger than the format allows",
            };
            assert_eq!(read(tokens), Err(refusal));
        }
    }

    #[test]
    fn a_span_may_begin_inside_a_run() {
        let runs = [Runs {
            starts: &[0, 3, 3],
            values: &[10, 7, 0],
        }];
        let mut output = [0; 4];
        run_values(&runs, &[span(1..5)], 1, &mut output).unwrap();
        assert_eq!(output, [11, 12, 0, 1]);
        assert_eq!(run_zeros(&runs, &[span(1..5), span(3..4)]), Ok(vec![2, 4]));
    }
}
