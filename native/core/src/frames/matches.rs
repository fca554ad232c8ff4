//! Finds the repeats in a frame of token ids.
//!
//! zstd's own search tries every byte, though a repeat of ids begins and ends with an id. Here each
//! id is offered the last place where it and the next one occurred.

use wide::u8x32;

use crate::vectors::with_widest_vectors;

/// Those of a full frame, as shards are written. Their places fit 16 bits, and their bytes one
/// block of zstd.
pub const FRAME_IDS: usize = 1 << 15;
/// How many ids are compared before the first branch.
pub const COMPARED: usize = 16;
/// No match begins among the last ids, so that a comparison stays within the frame.
const SEARCHED: usize = FRAME_IDS - COMPARED;
const HASH_BITS: u32 = 13;
/// So many places are looked up before any of them is noted, since a read after a write is slow.
const LINKED: usize = 8;
const SHORTEST_MATCH: usize = 2;
/// With fewer different pairs, as in bytes of text, it takes four ids to tell what follows.
const FEWEST_PAIRS: usize = 3000;
/// With fewer different runs of four, as in DNA, zstd's own search does better.
const FEWEST_FOURS: usize = 1500;
/// A step waits for the one before it, so several parts of the frame take steps in turn.
const PARTS: usize = 4;

/// The ids of `start..end` repeat those from `source` on. Those of `literals..start` repeat none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Match {
    pub start: u16,
    pub end: u16,
    pub source: u16,
    /// Set when the literals are gathered, which has the end of the match before at hand.
    pub literals: u16,
}

/// What a thread keeps from one frame to the next. No result depends on it.
pub struct Finder {
    earlier: [u16; FRAME_IDS],
    matches: [Match; FRAME_IDS],
}

struct Part {
    at: usize,
    end: usize,
    /// Its matches are stored from the place of its first id on, and end here.
    stored: usize,
}

impl Finder {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            earlier: [0; _],
            matches: [Match::default(); _],
        })
    }

    /// Matches in order, none overlapping the next; `None` leaves the frame to zstd's own search.
    pub fn find<const WIDTH: usize>(&mut self, frame: &[u8]) -> Option<&mut [Match]> {
        with_widest_vectors(
            #[inline(always)]
            || {
                let is_linked = frame.len() == FRAME_IDS * WIDTH
                    && (self.link::<WIDTH, 2>(frame) >= FEWEST_PAIRS
                        || self.link::<WIDTH, 4>(frame) >= FEWEST_FOURS);
                if is_linked {
                    Some(self.follow::<WIDTH>(frame))
                } else {
                    None
                }
            },
        )
    }

    /// Notes where each run of `RUN` ids may have been before, and returns how many hashes occur.
    #[inline(always)]
    fn link<const WIDTH: usize, const RUN: usize>(&mut self, frame: &[u8]) -> usize {
        let mut latest = [0_u16; 1 << HASH_BITS];
        let groups = self.earlier[..SEARCHED].as_chunks_mut::<LINKED>().0;
        for (number, earlier) in groups.iter_mut().enumerate() {
            let first = number * LINKED;
            let ids = &frame[first * WIDTH..(first + LINKED + RUN) * WIDTH];
            let hashes: [usize; LINKED] =
                std::array::from_fn(|at| hash(&ids[at * WIDTH..(at + RUN) * WIDTH]));
            for at in 0..LINKED {
                earlier[at] = latest[hashes[at]];
            }
            for at in 0..LINKED {
                latest[hashes[at]] = (first + at) as u16;
            }
        }
        latest
            .iter()
            .map(|&at| u16::from(at > 0))
            .sum::<u16>()
            .into()
    }

    #[inline(always)]
    fn follow<const WIDTH: usize>(&mut self, frame: &[u8]) -> &mut [Match] {
        let edge = |part: usize| (part * SEARCHED / PARTS).max(1);
        let mut parts: [Part; PARTS] = std::array::from_fn(|part| {
            let (at, end) = (edge(part), edge(part + 1));
            let stored = at;
            Part { at, end, stored }
        });
        while parts.iter().any(|part| part.at < part.end) {
            let [first, second, third, fourth] = &mut parts;
            self.step::<WIDTH>(frame, first);
            self.step::<WIDTH>(frame, second);
            self.step::<WIDTH>(frame, third);
            self.step::<WIDTH>(frame, fourth);
        }
        let mut found = 0;
        for (number, mut part) in parts.into_iter().enumerate() {
            if part.at > part.end {
                // Its last match reaches into the next part.
                let last = &mut self.matches[part.stored - 1];
                last.end = part.end as u16;
                part.stored -= usize::from(usize::from(last.end - last.start) < SHORTEST_MATCH);
            }
            self.matches.copy_within(edge(number)..part.stored, found);
            found += part.stored - edge(number);
        }
        &mut self.matches[..found]
    }

    /// Passes a match or one id. A match is stored either way, and kept only if it is one.
    #[inline(always)]
    fn step<const WIDTH: usize>(&mut self, frame: &[u8], part: &mut Part) {
        if part.at >= part.end {
            return;
        }
        let (at, source) = (part.at, self.earlier[part.at]);
        let mut length = same_ids::<WIDTH>(frame, source.into(), at);
        let mut more = length;
        while more == COMPARED && at + length < part.end {
            more = same_ids::<WIDTH>(frame, usize::from(source) + length, at + length);
            length += more;
        }
        part.at += length.max(1);
        let found = &mut self.matches[part.stored % FRAME_IDS];
        (found.start, found.end, found.source) = (at as u16, part.at as u16, source);
        part.stored += usize::from(length >= SHORTEST_MATCH);
    }
}

/// Of at most 16 bytes.
#[inline(always)]
fn hash(ids: &[u8]) -> usize {
    let mut bytes = [0; 16];
    bytes[..ids.len()].copy_from_slice(ids);
    let [low, high] = bytemuck::cast::<_, [u64; 2]>(bytes).map(u64::from_le);
    ((low ^ high.rotate_left(16)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - HASH_BITS)) as usize
}

/// How many ids are alike from two places on, up to `COMPARED`.
#[inline(always)]
fn same_ids<const WIDTH: usize>(frame: &[u8], one: usize, other: usize) -> usize {
    let bytes = |at: usize| frame[at * WIDTH..(at + COMPARED) * WIDTH].as_chunks().0;
    let (one, other, mut are_alike) = (bytes(one), bytes(other), 0_u64);
    for at in 0..COMPARED * WIDTH / 32 {
        let alike = u8x32::from_array(one[at]).simd_eq(u8x32::from_array(other[at]));
        are_alike |= u64::from(alike.to_bitmask()) << (32 * at);
    }
    are_alike.trailing_ones() as usize / WIDTH
}
