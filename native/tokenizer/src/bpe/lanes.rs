//! Merges many short words in turns, so that their reads of the pair table overlap.

use std::hint::select_unpredictable;

use super::pairs::NO_MERGE;
use super::table::MergeTable;
use crate::cache::Miss;
use crate::cpu::{at_full_speed, padded};

/// A candidate is the rank of a pair, then its position: the least is the one to merge.
const NONE: u32 = NO_MERGE << 8;

/// Words of up to `N` bytes, at most 64, that wait to be merged.
#[derive(Default)]
pub struct Lanes<const N: usize> {
    lanes: Vec<Lane<N>>,
    active: Vec<u32>,
}

struct Lane<const N: usize> {
    ids: [u32; N],
    candidates: [u32; N],
    /// Marks the symbols that are left, so nothing has to move.
    alive: u64,
    best: u32,
    miss: u32,
}

impl<const N: usize> Lanes<N> {
    /// Sets the ids of the `chosen` misses, each of whose bytes must have a token.
    pub fn merge(
        &mut self,
        table: &MergeTable,
        text: &[u8],
        (misses, chosen): (&mut [Miss], &[u32]),
        out: &mut Vec<u32>,
    ) {
        let Self { lanes, active } = self;
        at_full_speed(
            #[inline(always)]
            || {
                lanes.clear();
                for &miss in chosen {
                    let span = misses[miss as usize].word.span();
                    let bytes = padded(&text[span.start..]);
                    lanes.push(Lane::new(table, &bytes, span.len(), miss));
                }
                active.clear();
                active.extend(0..lanes.len() as u32);
                while !active.is_empty() {
                    let mut kept = 0;
                    for at in 0..active.len() {
                        active[kept] = active[at];
                        kept += usize::from(lanes[active[at] as usize].choose());
                    }
                    active.truncate(kept);
                    for &lane in active.iter() {
                        lanes[lane as usize].step(table);
                    }
                }
                for lane in lanes.iter() {
                    let (first, mut alive) = (out.len(), lane.alive);
                    while alive != 0 {
                        out.push(lane.ids[alive.trailing_zeros() as usize % N]);
                        alive &= alive - 1;
                    }
                    misses[lane.miss as usize].ids = first..out.len();
                }
            },
        );
    }
}

impl<const N: usize> Lane<N> {
    #[inline(always)]
    fn new(table: &MergeTable, bytes: &[u8; N], len: usize, miss: u32) -> Self {
        let (mut ids, mut candidates) = ([0; N], [NONE; N]);
        for at in 0..N {
            let byte = usize::from(bytes[at]);
            ids[at] = table.byte_ids[byte];
            // Past the end, a pair that is sure to be in the CPU's cache is read and not used.
            let is_pair = at + 1 < len;
            let pair = byte << 8 | usize::from(bytes[(at + 1) % N]);
            let rank = table.byte_ranks[select_unpredictable(is_pair, pair, 0)];
            candidates[at] = select_unpredictable(is_pair, rank << 8 | at as u32, NONE);
        }
        Self {
            ids,
            candidates,
            alive: u64::MAX >> (64 - len),
            best: NONE,
            miss,
        }
    }

    /// Picks the next merge. Returns whether there is one.
    #[inline(always)]
    fn choose(&mut self) -> bool {
        self.best = self.candidates.iter().copied().fold(NONE, u32::min);
        self.best < NONE
    }

    #[inline(always)]
    fn step(&mut self, table: &MergeTable) {
        let first = |bits: u64| bits.trailing_zeros() as usize % N;
        let (at, id) = (
            self.best as usize % N,
            table.merged[self.best as usize >> 8],
        );
        let gone = first(self.alive & !1 << at);
        self.alive &= !(1 << gone);
        (self.ids[at], self.candidates[gone]) = (id, NONE);

        // At either end a neighbour is bogus and is overwritten, which is cheaper than a branch.
        let (before, after) = (self.alive & !(u64::MAX << at), self.alive & !1 << at);
        let previous = (before | 1).ilog2() as usize % N;
        let with_next = table.pairs.rank(id, self.ids[first(after)]) << 8 | at as u32;
        self.candidates[previous] = table.pairs.rank(self.ids[previous], id) << 8 | previous as u32;
        self.candidates[at] = select_unpredictable(after == 0, NONE, with_next);
    }
}
