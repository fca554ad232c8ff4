//! BPE itself: again and again, merge the pair of lowest rank, the leftmost first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hint::select_unpredictable;

use super::pairs::NO_MERGE;
use super::table::MergeTable;

/// Up to this many symbols, a scan finds the next merge sooner than a heap does.
const SHORT: usize = 64;
/// Longer pieces are merged a window at a time, which keeps time linear and memory flat.
const WINDOW: usize = 4096;
/// The tokens in the end of a window may still change, so they are merged again in the next.
const OVERLAP: usize = WINDOW / 4;

#[derive(Default)]
pub struct Merger {
    symbols: Vec<u32>,
    links: Vec<Link>,
    heap: BinaryHeap<Reverse<u64>>,
}

#[derive(Clone, Copy)]
struct Link {
    id: u32,
    /// The rank of merging this symbol with the next.
    rank: u32,
    previous: u32,
    next: u32,
}

impl Merger {
    /// Appends the ids of `bytes` to `out`.
    #[inline]
    pub fn merge(&mut self, table: &MergeTable, bytes: &[u8], out: &mut Vec<u32>) {
        let mut symbols = std::mem::take(&mut self.symbols);
        symbols.clear();
        symbols.extend(bytes.iter().filter_map(|&b| table.byte_ids[usize::from(b)]));
        if symbols.len() <= WINDOW {
            self.merge_whole(table, &symbols, out);
            self.symbols = symbols;
        } else if !self.merge_windows(table, &symbols, out) {
            Self::default().merge_whole(table, &symbols, out);
        }
    }

    /// A row of tokens is what BPE gives if and only if each two neighbours are what it gives
    /// for their own bytes. Windows have that inside, so only their seams need a check. Returns
    /// false, with nothing appended, when one fails.
    #[cold]
    fn merge_windows(&mut self, table: &MergeTable, symbols: &[u32], out: &mut Vec<u32>) -> bool {
        let length = |id: u32| table.lengths[id as usize] as usize;
        let (first, mut at) = (out.len(), 0);
        let (mut ids, mut seam) = (vec![], vec![]);
        let mut window: &[u32] = &[];
        while at < symbols.len() {
            let next = &symbols[at..symbols.len().min(at + WINDOW)];
            if std::mem::replace(&mut window, next) != next {
                ids.clear();
                self.merge_whole(table, window, &mut ids);
            }
            if let Some(&last) = out[first..].last() {
                seam.clear();
                let both = &symbols[at - length(last)..at + length(ids[0])];
                self.merge_whole(table, both, &mut seam);
                if seam != [last, ids[0]] {
                    out.truncate(first);
                    return false;
                }
            }
            let settled = at + WINDOW - OVERLAP;
            for &id in &ids {
                out.push(id);
                at += length(id);
                if at >= settled {
                    break;
                }
            }
        }
        true
    }

    #[inline]
    fn merge_whole(&mut self, table: &MergeTable, symbols: &[u32], out: &mut Vec<u32>) {
        match symbols.len() {
            0 | 1 => out.extend(symbols),
            2..=16 => merge_by_scan::<16>(table, symbols, out),
            17..=SHORT => merge_by_scan::<SHORT>(table, symbols, out),
            _ => self.merge_by_heap(table, symbols, out),
        }
    }

    fn merge_by_heap(&mut self, table: &MergeTable, symbols: &[u32], out: &mut Vec<u32>) {
        let Self { links, heap, .. } = self;
        links.clear();
        links.extend(symbols.iter().zip(0_u32..).map(|(&id, at)| Link {
            id,
            rank: NO_MERGE,
            previous: at.wrapping_sub(1),
            next: at + 1,
        }));
        let rank_again = |links: &mut [Link], heap: &mut BinaryHeap<_>, at: u32| {
            let Some(&link) = links.get(at as usize) else {
                return;
            };
            let next = links.get(link.next as usize);
            let rank = next.map_or(NO_MERGE, |next| table.pairs.rank(link.id, next.id));
            links[at as usize].rank = rank;
            if rank != NO_MERGE {
                heap.push(Reverse(u64::from(rank) << 32 | u64::from(at)));
            }
        };
        for at in 0..symbols.len() as u32 {
            rank_again(links, heap, at);
        }
        while let Some(Reverse(entry)) = heap.pop() {
            let (rank, at) = ((entry >> 32) as u32, entry as u32);
            let left = links[at as usize];
            if left.rank != rank {
                continue;
            }
            let next = links[left.next as usize].next;
            links[left.next as usize].rank = NO_MERGE;
            let id = table.merged[rank as usize];
            links[at as usize] = Link { id, next, ..left };
            if let Some(after) = links.get_mut(next as usize) {
                after.previous = at;
            }
            rank_again(links, heap, left.previous);
            rank_again(links, heap, at);
        }
        let kept = std::iter::successors(links.first(), |link| links.get(link.next as usize));
        out.extend(kept.map(|link| link.id));
    }
}

/// For 2 to `N` symbols. A bit mask marks those that are left, so nothing has to move.
#[inline]
fn merge_by_scan<const N: usize>(table: &MergeTable, symbols: &[u32], out: &mut Vec<u32>) {
    const NONE: u32 = NO_MERGE << 8;
    let (mut ids, mut candidates) = ([0; N], [NONE; N]);
    // What each candidate would make, read early so that the read overlaps with others.
    let mut made = [0; N];
    ids[..symbols.len()].copy_from_slice(symbols);
    for (at, pair) in symbols.windows(2).enumerate() {
        (candidates[at], made[at]) = candidate(table, pair[0], pair[1], at);
    }
    let mut alive = u64::MAX >> (64 - symbols.len());
    let first = |bits: u64| bits.trailing_zeros() as usize % N;
    while let Some(best @ ..NONE) = candidates[..symbols.len()].iter().copied().reduce(u32::min) {
        let at = (best & 0xFF) as usize % N;
        let gone = first(alive & !1 << at);
        alive &= !(1 << gone);
        (ids[at], candidates[gone]) = (made[at], NONE);

        // At either end a neighbour is bogus and is overwritten, which is cheaper than a branch.
        let (before, after) = (alive & !(u64::MAX << at), alive & !1 << at);
        let previous = (before | 1).ilog2() as usize % N;
        let with_next = candidate(table, ids[at], ids[first(after)], at);
        (candidates[previous], made[previous]) = candidate(table, ids[previous], ids[at], previous);
        (candidates[at], made[at]) = select_unpredictable(after == 0, (NONE, 0), with_next);
    }
    while alive != 0 {
        out.push(ids[first(alive)]);
        alive &= alive - 1;
    }
}

/// The rank and position of a pair, so that the least is the leftmost of lowest rank, and its id.
#[inline(always)]
fn candidate(table: &MergeTable, left: u32, right: u32, at: usize) -> (u32, u32) {
    let rank = table.pairs.rank(left, right);
    let id = table.merged[(table.merged.len() - 1).min(rank as usize)];
    (rank << 8 | at as u32, id)
}
