//! A bounded cache from words to their ids. Nearly all of a real text is served from it.
//!
//! Waiting for memory is its main cost. So each step is done for many words before the next,
//! with no branch that depends on what was read, and their reads overlap.

mod table;

use std::ops::Range;

use crate::cpu::{at_full_speed, prefetch};
use crate::error::Result;
pub use table::SHORT;
use table::{INLINE_IDS, LONG, SPILLED, Table, hash, key_of};

/// Enough words for one call that many are new, and few enough to stay in the CPU's cache.
pub const BATCH: usize = 4096;
/// The buckets of this many words are fetched while those of as many others are read.
const GROUP: usize = 64;
/// In place of a count of inline ids: they are those of `misses[ids[0]]`.
const MISSED: u8 = u8::MAX;

/// A stretch of a text, or a token whose id is already known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Word {
    start: u32,
    len: u32,
}

impl Word {
    #[inline(always)]
    pub fn new(span: Range<usize>) -> Self {
        let (start, len) = (span.start as u32, span.end.wrapping_sub(span.start) as u32);
        Self { start, len }
    }

    pub fn token(id: u32) -> Self {
        Self { start: id, len: 0 }
    }

    #[inline(always)]
    pub fn span(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// A word that the cache lacks. Whoever computes its ids sets where they are.
pub struct Miss {
    key: u128,
    pub word: Word,
    pub ids: Range<usize>,
    pub is_worth_keeping: bool,
}

struct Probes {
    keys: [u128; GROUP],
    places: [u32; GROUP],
}

const NO_PROBES: Probes = Probes {
    keys: [0; GROUP],
    places: [0; GROUP],
};

pub struct WordCache<const BUCKETS: usize> {
    table: Table<BUCKETS>,
    /// For each word of the batch, what its slot holds.
    found: Vec<[u32; INLINE_IDS]>,
    counts: Vec<u8>,
    misses: Vec<Miss>,
    missed_ids: Vec<u32>,
    /// By hash, a guess at the same word among `misses`.
    recent: [u32; BATCH],
}

impl<const BUCKETS: usize> Default for WordCache<BUCKETS> {
    fn default() -> Self {
        Self {
            table: Table::default(),
            found: vec![],
            counts: vec![],
            misses: vec![],
            missed_ids: vec![],
            recent: [0; BATCH],
        }
    }
}

impl<const BUCKETS: usize> WordCache<BUCKETS> {
    /// Finds the ids of `words` for [`Self::emit`]. `compute` appends those of the new ones.
    pub fn resolve(
        &mut self,
        text: &[u8],
        words: &[Word],
        compute: impl FnOnce(&mut [Miss], &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        self.look_up(text, words);
        self.missed_ids.clear();
        if !self.misses.is_empty() {
            compute(&mut self.misses, &mut self.missed_ids)?;
        }
        let kept = self.misses.iter().filter(|miss| miss.is_worth_keeping);
        for miss in kept.clone() {
            prefetch(&self.table.buckets()[hash(miss.key) % BUCKETS]);
        }
        for miss in kept {
            let ids = &self.missed_ids[miss.ids.clone()];
            self.table.insert(&text[miss.word.span()], miss.key, ids);
        }
        Ok(())
    }

    /// Appends the ids of a run of the words that were last resolved.
    #[inline]
    pub fn emit(&self, words: Range<usize>, out: &mut Vec<u32>) {
        let room = words.len() * INLINE_IDS;
        out.reserve(room);
        let (mut start, mut len) = (out.as_mut_ptr(), out.len());
        for (ids, &count) in self.found[words.clone()].iter().zip(&self.counts[words]) {
            if usize::from(count) <= INLINE_IDS {
                // SAFETY: there is room for `INLINE_IDS` ids a word, and none here keeps more.
                unsafe { start.add(len).cast::<[u32; INLINE_IDS]>().write(*ids) };
                len += usize::from(count);
                continue;
            }
            let ids = match count {
                MISSED => &self.missed_ids[self.misses[ids[0] as usize].ids.clone()],
                _ => &self.table.spilled_ids[ids[0] as usize..ids[1] as usize],
            };
            // SAFETY: every id up to `len` is written.
            unsafe { out.set_len(len) };
            out.reserve(ids.len() + room);
            out.extend_from_slice(ids);
            (start, len) = (out.as_mut_ptr(), out.len());
        }
        // SAFETY: as above.
        unsafe { out.set_len(len) };
    }

    fn look_up(&mut self, text: &[u8], words: &[Word]) {
        self.table.make_room();
        self.misses.clear();
        if self.found.len() < words.len() {
            self.found.resize(words.len(), [0; INLINE_IDS]);
            self.counts.resize(words.len(), 0);
        }
        at_full_speed(
            #[inline(always)]
            || {
                let mut probes = [NO_PROBES; 2];
                let [current, next] = &mut probes;
                let (mut current, mut next) = (current, next);
                self.fetch(text, words, current);
                for (first, group) in (0..).step_by(GROUP).zip(words.chunks(GROUP)) {
                    self.fetch(text, &words[first + group.len()..], next);
                    self.read(text, (first, group), current);
                    std::mem::swap(&mut current, &mut next);
                }
            },
        );
    }

    /// Starts to fetch the buckets of the first group of `words`.
    #[inline(always)]
    fn fetch(&mut self, text: &[u8], words: &[Word], Probes { keys, places }: &mut Probes) {
        for ((key, place), &word) in keys.iter_mut().zip(places.iter_mut()).zip(words) {
            *key = key_of(text, word);
            *place = hash(*key) as u32;
        }
        let buckets = self.table.buckets();
        for &place in places.iter().take(words.len()) {
            prefetch(&buckets[place as usize % BUCKETS]);
        }
    }

    /// Notes what the table has for a group that begins at word `first` of the batch.
    #[inline(always)]
    fn read(&mut self, text: &[u8], (first, group): (usize, &[Word]), probes: &Probes) {
        let buckets = self.table.buckets();
        let found = &mut self.found[first..][..group.len()];
        let counts = &mut self.counts[first..][..group.len()];
        let mut unsettled = 0_u64;
        for at in 0..group.len().min(GROUP) {
            let key = probes.keys[at];
            let slot = buckets[probes.places[at] as usize % BUCKETS].slot(key);
            (found[at], counts[at]) = (slot.ids, slot.count());
            unsettled |= u64::from(!slot.has(key) | (slot.count() == LONG)) << at;
        }
        while unsettled != 0 {
            let at = unsettled.trailing_zeros() as usize;
            unsettled &= unsettled - 1;
            let probe = (probes.keys[at], probes.places[at] as usize);
            (self.found[first + at], self.counts[first + at]) = self.settle(text, group[at], probe);
        }
    }

    /// The ids and count of a word that is a known token, long, or not in the table.
    #[inline(always)]
    fn settle(
        &mut self,
        text: &[u8],
        word: Word,
        (key, place): (u128, usize),
    ) -> ([u32; INLINE_IDS], u8) {
        if word.len == 0 {
            return ([word.start; INLINE_IDS], 1);
        }
        let is_short = word.len as usize <= SHORT;
        if !is_short {
            let slot = *self.table.buckets()[place % BUCKETS].slot(key);
            if slot.has(key) && self.table.spells(&slot, &text[word.span()]) {
                return (slot.ids, SPILLED);
            }
        }
        let recent = &mut self.recent[place % BATCH];
        let is_repeat = self.misses.get(*recent as usize).is_some_and(|miss| {
            miss.key == key && (is_short || text[miss.word.span()] == text[word.span()])
        });
        if !is_repeat {
            *recent = self.misses.len() as u32;
            self.misses.push(Miss {
                key,
                word,
                ids: 0..0,
                is_worth_keeping: true,
            });
        }
        ([*recent; INLINE_IDS], MISSED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two buckets evict and forget all the time; the ids of a word are its bytes.
    #[test]
    fn a_tiny_cache_stays_exact() {
        let text = b"\0\0\0aab\0aab".repeat(40);
        let (mut words, mut expected) = (vec![], vec![]);
        for n in 0..5000 {
            let (start, len) = (n / 3 % 4, [1, 2, 4, 5, 15, 16, 17, 255, 256][n / 7 % 9]);
            words.extend([Word::new(start..start + len), Word::token(n as u32)]);
            expected.extend(text[start..start + len].iter().map(|&b| u32::from(b)));
            expected.push(n as u32);
        }
        for batch in [1, 7, 700] {
            let mut cache = WordCache::<2>::default();
            let (mut ids, mut computed) = (vec![], 0);
            for words in words.chunks(batch) {
                let outcome = cache.resolve(&text, words, |misses, out| {
                    computed += misses.len();
                    for miss in misses {
                        let first = out.len();
                        out.extend(text[miss.word.span()].iter().map(|&b| u32::from(b)));
                        miss.ids = first..out.len();
                    }
                    Ok(())
                });
                assert!(outcome.is_ok());
                cache.emit(0..words.len(), &mut ids);
            }
            assert!(computed < 4000);
            assert_eq!(ids, expected);
        }
    }
}
