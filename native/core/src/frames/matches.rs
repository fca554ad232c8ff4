//! Finds the repeats in a frame of token ids, for zstd to encode.
//!
//! zstd's own search tries every byte, though a repeat of ids begins and ends with an id. Here each
//! id is offered the last place where it and the next one occurred.

use std::hint::select_unpredictable;

use wide::u8x32;

use crate::vectors::with_widest_vectors;

/// Those of a full frame, as shards are written. Their places fit 16 bits, and their bytes one
/// block of zstd.
const FRAME_IDS: usize = 1 << 15;
const HASH_BITS: u32 = 13;
const SHORTEST_MATCH: usize = 2;
/// With fewer different pairs, as in bytes of text or in DNA, a pair tells little of what follows.
const FEWEST_PAIRS: usize = 3000;
/// How many ids are compared before the first branch.
const COMPARED: usize = 16;
/// A step waits for the one before it, so several parts of the frame take steps in turn.
const PARTS: usize = 4;

/// The ids from `at` on repeat those from `from` on.
#[derive(Clone, Copy, Default)]
pub struct Match {
    pub at: u16,
    pub from: u16,
    pub length: u16,
}

/// What a thread keeps from one frame to the next. No result depends on it.
#[derive(Default)]
pub struct Finder {
    earlier: Vec<u16>,
    matches: Vec<Match>,
}

struct Part {
    at: usize,
    end: usize,
    /// Its matches are stored from the place of its first id on, and end here.
    stored: usize,
}

impl Finder {
    /// Matches in order, none overlapping the next; `None` leaves the frame to zstd's own search.
    pub fn find(&mut self, frame: &[u8], id_bytes: usize) -> Option<&[Match]> {
        with_widest_vectors(
            #[inline(always)]
            || match id_bytes {
                2 => self.find_in::<2>(frame),
                4 => self.find_in::<4>(frame),
                _ => None,
            },
        )
    }

    #[inline(always)]
    fn find_in<const WIDTH: usize>(&mut self, frame: &[u8]) -> Option<&[Match]> {
        // No match begins among the last ids, so that a comparison stays within the frame.
        let count = FRAME_IDS - COMPARED;
        if frame.len() != FRAME_IDS * WIDTH || self.link::<WIDTH>(frame, count) < FEWEST_PAIRS {
            return None;
        }
        self.matches.resize(count, Match::default());
        let edge = |part: usize| (part * count / PARTS).max(1);
        let mut parts: [Part; PARTS] = std::array::from_fn(|part| {
            let (at, end) = (edge(part), edge(part + 1));
            let stored = at;
            Part { at, end, stored }
        });
        let (earlier, matches) = (&self.earlier[..count], &mut self.matches[..count]);
        while parts.iter().all(|part| part.at < part.end) {
            let [first, second, third, fourth] = &mut parts;
            first.step::<WIDTH>(frame, earlier, matches);
            second.step::<WIDTH>(frame, earlier, matches);
            third.step::<WIDTH>(frame, earlier, matches);
            fourth.step::<WIDTH>(frame, earlier, matches);
        }
        let mut found = 0;
        for (number, mut part) in parts.into_iter().enumerate() {
            while part.at < part.end {
                part.step::<WIDTH>(frame, earlier, matches);
            }
            matches.copy_within(edge(number)..part.stored, found);
            found += part.stored - edge(number);
        }
        Some(&self.matches[..found])
    }

    /// Notes where each pair may have been before, and returns how many hashes occur.
    #[inline(always)]
    fn link<const WIDTH: usize>(&mut self, frame: &[u8], count: usize) -> usize {
        let mut latest = [0_u16; 1 << HASH_BITS];
        self.earlier.resize(count, 0);
        for (at, earlier) in self.earlier.iter_mut().enumerate() {
            let mut pair = [0; 8];
            pair[..2 * WIDTH].copy_from_slice(&frame[at * WIDTH..at * WIDTH + 2 * WIDTH]);
            let hash = u64::from_le_bytes(pair).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            *earlier =
                std::mem::replace(&mut latest[(hash >> (64 - HASH_BITS)) as usize], at as u16);
        }
        latest.iter().filter(|&&at| at > 0).count()
    }
}

impl Part {
    /// Passes a match or one id. A match is stored either way, and kept only if it is one.
    #[inline(always)]
    fn step<const WIDTH: usize>(&mut self, frame: &[u8], earlier: &[u16], matches: &mut [Match]) {
        let (at, from) = (self.at, earlier[self.at]);
        let mut length = same_ids::<WIDTH>(frame, from.into(), at);
        let mut more = length;
        while more == COMPARED && at + length < self.end {
            more = same_ids::<WIDTH>(frame, usize::from(from) + length, at + length);
            length += more;
        }
        length = length.min(self.end - at);
        let is_match = length >= SHORTEST_MATCH;
        matches[self.stored] = Match {
            at: at as u16,
            from,
            length: length as u16,
        };
        self.stored += usize::from(is_match);
        self.at += select_unpredictable(is_match, length, 1);
    }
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
