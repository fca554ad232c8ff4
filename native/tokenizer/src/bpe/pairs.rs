//! A flat table from a pair of ids to the rank of their merge.

use std::hint::select_unpredictable;

use crate::cpu::prefetch;

/// Ids and ranks each take this many bits of an entry.
const BITS: u32 = 21;
/// The rank of a pair that does not merge. Every id and every real rank is lower.
pub const NO_MERGE: u32 = (1 << BITS) - 1;
const EMPTY: u64 = u64::MAX;

/// A cuckoo table: a pair is in one of two places, so a lookup needs no branch.
pub struct PairRanks {
    entries: Vec<u64>,
    /// Eight bits of each entry's hash. They stay in the CPU's cache, which the entries do not,
    /// and most lookups need no more.
    tags: Vec<u8>,
    seed: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Probe {
    key: u64,
    places: [u32; 2],
}

impl PairRanks {
    /// A pair's rank is its position; the last one, if it is listed twice.
    pub fn new(pairs: &[(u32, u32)]) -> Self {
        let size = (pairs.len() * 9 / 4).next_power_of_two();
        let attempt = |attempt: u64| {
            let mut table = Self {
                entries: vec![EMPTY; size << (attempt / 4)],
                tags: vec![0; size << (attempt / 4)],
                seed: 0x9E37_79B9_7F4A_7C15_u64.wrapping_mul(2 * attempt + 1),
            };
            let mut ranked = pairs.iter().zip(0..);
            let fits = ranked.all(|(&(left, right), rank)| table.insert(key(left, right), rank));
            fits.then_some(table)
        };
        (0..).find_map(attempt).expect("a larger table fits")
    }

    #[inline(always)]
    pub fn rank(&self, left: u32, right: u32) -> u32 {
        self.read(self.probe(left, right))
    }

    /// Starts to fetch the entries that may be this pair's.
    #[inline(always)]
    pub fn probe(&self, left: u32, right: u32) -> Probe {
        let key = key(left, right);
        let ([first, second], tag) = self.locate(key);
        let places = [
            select_unpredictable(self.tags[first] == tag, first, 0) as u32,
            select_unpredictable(self.tags[second] == tag, second, 0) as u32,
        ];
        prefetch(&self.entries[places[0] as usize]);
        prefetch(&self.entries[places[1] as usize]);
        Probe { key, places }
    }

    #[inline(always)]
    pub fn read(&self, Probe { key, places }: Probe) -> u32 {
        // The entry of this pair leaves just its rank; any other leaves high bits too.
        let read = |at: u32| self.entries[at as usize] ^ key << BITS;
        read(places[0]).min(read(places[1])).min(NO_MERGE.into()) as u32
    }

    #[inline]
    fn locate(&self, key: u64) -> ([usize; 2], u8) {
        let product = u128::from(key ^ 0xD6E8_FEB8_6659_FD93) * u128::from(self.seed);
        let hash = product as u64 ^ (product >> 64) as u64;
        let place = |bits: u64| bits as usize & (self.entries.len() - 1);
        ([place(hash >> 8), place(hash >> 36)], hash as u8)
    }

    fn insert(&mut self, key: u64, rank: u64) -> bool {
        let mut entry = key << BITS | rank;
        let [mut at, other] = self.locate(key).0;
        if self.entries[other] >> BITS == key {
            at = other;
        }
        for _ in 0..200 {
            self.tags[at] = self.locate(entry >> BITS).1;
            let evicted = std::mem::replace(&mut self.entries[at], entry);
            if evicted == EMPTY || evicted >> BITS == entry >> BITS {
                return true;
            }
            entry = evicted;
            let [first, second] = self.locate(entry >> BITS).0;
            at = if at == first { second } else { first };
        }
        false
    }
}

#[inline]
fn key(left: u32, right: u32) -> u64 {
    u64::from(left) << BITS | u64::from(right)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_last_rank_of_each_pair_and_no_other() {
        let pairs: Vec<_> = (0..30_000).map(|n| (n % 20_000 / 100, n % 100)).collect();
        let table = PairRanks::new(&pairs);
        for n in 0..20_000 {
            let last = if n < 10_000 { n + 20_000 } else { n };
            assert_eq!(table.rank(n / 100, n % 100), last);
            assert_eq!(table.rank(n / 100, n % 100 + 100), NO_MERGE);
        }
        assert_eq!(PairRanks::new(&[]).rank(0, 0), NO_MERGE);
    }
}
