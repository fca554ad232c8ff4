//! A bounded cache from words to their ids. Nearly all of a real text is served from it.
//!
//! Waiting for memory is its main cost. So each step is done for many words before the next,
//! with no branch that depends on what was read, and their reads overlap.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod table;
mod word;

use std::hint::select_unpredictable;
use std::ops::Range;

use crate::cpu::{Cpu, at_full_speed, ones, prefetch};
use crate::error::Result;
pub use table::SHORT;
use table::{Entry, INLINE_IDS, Key, Table};
pub use word::{Word, push_words};

/// Enough words for one call that many are new, and few enough to stay in the CPU's cache.
pub const BATCH: usize = 4096;
/// The buckets of this many words are fetched while those of as many others are read.
const GROUP: usize = 64;
/// Copying this many ids and dropping the excess is faster than a copy of the right length.
const STRIDE: usize = 16;

/// A word that the cache lacks. Whoever computes its ids sets where they are.
pub struct Miss {
    key: Key,
    pub word: Word,
    pub ids: Range<usize>,
    pub is_worth_keeping: bool,
}

impl Miss {
    pub fn new(word: Word) -> Self {
        Self {
            key: Key::ABSENT,
            word,
            ids: 0..0,
            is_worth_keeping: true,
        }
    }
}

struct Probes {
    keys: [Key; GROUP],
    places: [u32; GROUP],
}

const NO_PROBES: Probes = Probes {
    keys: [Key::ABSENT; GROUP],
    places: [0; GROUP],
};

/// From where to load 16 bytes for each word, unless one lies too near the end of the text.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn key_starts(text: &[u8], words: &[Word; GROUP]) -> Option<[u32; GROUP]> {
    let mut starts = [0; GROUP];
    for (start, word) in starts.iter_mut().zip(words) {
        *start = if word.len == 0 { 0 } else { word.start };
    }
    let last = starts.iter().fold(0, |last, &start| start.max(last));
    (last as usize + 16 <= text.len()).then_some(starts)
}

pub struct WordCache<const MOST_BUCKETS: usize> {
    table: Table<MOST_BUCKETS>,
    /// One for each word of the batch.
    found: Vec<Entry>,
    /// The numbers of the words that are known tokens, long, or not in the table.
    unsettled: Vec<u32>,
    long: Vec<(usize, Key)>,
    misses: Vec<Miss>,
    missed_ids: Vec<u32>,
    /// By hash, a guess at the same word among `misses`.
    recent: [u32; BATCH],
}

impl<const MOST_BUCKETS: usize> Default for WordCache<MOST_BUCKETS> {
    fn default() -> Self {
        Self {
            table: Table::default(),
            found: vec![],
            unsettled: vec![],
            long: vec![],
            misses: vec![],
            missed_ids: vec![],
            recent: [0; BATCH],
        }
    }
}

impl<const MOST_BUCKETS: usize> WordCache<MOST_BUCKETS> {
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
            prefetch(self.table.bucket(&miss.key));
        }
        for miss in kept {
            let ids = &self.missed_ids[miss.ids.clone()];
            self.table.insert(&text[miss.word.span()], miss.key, ids);
        }
        Ok(())
    }

    /// Appends the ids of a run of the words that were last resolved.
    pub fn emit(&self, words: Range<usize>, out: &mut Vec<u32>) {
        at_full_speed(
            #[inline(always)]
            |cpu| self.emit_entries(cpu, &self.found[words], out),
        );
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn emit_entries(&self, cpu: Cpu, mut entries: &[Entry], out: &mut Vec<u32>) {
        let room = entries.len() * STRIDE;
        out.reserve(room);
        let (mut start, mut len) = (out.as_mut_ptr(), out.len());
        loop {
            #[cfg(target_arch = "x86_64")]
            if cpu.has_avx512() {
                // SAFETY: `out` has spare room for `STRIDE` ids for each word that is left.
                let (done, written) = unsafe { avx512::emit(entries, start.add(len)) };
                (entries, len) = (&entries[done..], len + written);
            }
            let Some(entry) = entries.split_off_first() else {
                break;
            };
            if entry.count() <= INLINE_IDS {
                // SAFETY: `out` has spare room for `STRIDE` ids for each word that is left, and
                // this writes `INLINE_IDS` of them, which is fewer.
                unsafe {
                    start
                        .add(len)
                        .cast::<[_; INLINE_IDS]>()
                        .write(entry.fields())
                };
                len += entry.count();
                continue;
            }
            let [first, end, ..] = entry.0.map(|field| field as usize);
            let (source, ids) = match entry.count() {
                Entry::MISSED => (&self.missed_ids, self.misses[first].ids.clone()),
                _ => (&self.table.spilled, first..end),
            };
            match source[ids.start..].first_chunk() {
                Some(&stride) if ids.len() <= STRIDE => {
                    // SAFETY: `out` has spare room for `STRIDE` ids for each word that is left.
                    unsafe { start.add(len).cast::<[u32; STRIDE]>().write(stride) };
                    len += ids.len();
                }
                _ => {
                    // SAFETY: `len` grew only by ids that were written, within the capacity.
                    unsafe { out.set_len(len) };
                    out.reserve(ids.len() + room);
                    out.extend_from_slice(&source[ids]);
                    (start, len) = (out.as_mut_ptr(), out.len());
                }
            }
        }
        // SAFETY: `len` grew only by ids that were written, within the capacity.
        unsafe { out.set_len(len) };
    }

    fn look_up(&mut self, text: &[u8], words: &[Word]) {
        self.table.make_room();
        self.misses.clear();
        self.unsettled.clear();
        if self.found.len() < words.len() {
            self.found.resize(words.len(), Entry::default());
        }
        at_full_speed(
            #[inline(always)]
            |cpu| {
                let mut probes = [NO_PROBES; 2];
                let [current, next] = &mut probes;
                let (mut current, mut next) = (current, next);
                self.aim(cpu, text, words, current);
                for (first, group) in (0..).step_by(GROUP).zip(words.chunks(GROUP)) {
                    self.aim(cpu, text, &words[first + group.len()..], next);
                    self.read(cpu, first..first + group.len(), current, next);
                    std::mem::swap(&mut current, &mut next);
                }
            },
        );
        at_full_speed(
            #[inline(always)]
            |_| self.settle(text, words),
        );
    }

    /// Works out where the first group of `words` would be.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn aim(&self, cpu: Cpu, text: &[u8], words: &[Word], probes: &mut Probes) {
        let bits = self.table.bits;
        #[cfg(target_arch = "x86_64")]
        if let Some(group) = words.first_chunk().filter(|_| cpu.has_avx2()) {
            // SAFETY: the processor has the instructions that are picked.
            let is_done = unsafe {
                match cpu.has_avx512() {
                    true => avx512::aim(bits, text, group, probes),
                    false => avx2::aim(bits, text, group, probes),
                }
            };
            if is_done {
                return;
            }
        }
        let Probes { keys, places } = probes;
        for (key, &word) in keys.iter_mut().zip(words) {
            *key = Key::of_short(text, word);
        }
        for (place, key) in places.iter_mut().zip(&keys[..words.len().min(GROUP)]) {
            *place = key.place(bits) as u32;
        }
    }

    /// Notes what the table has for a group of the batch, and starts to fetch that of the next.
    #[inline(always)]
    fn read(&mut self, cpu: Cpu, group: Range<usize>, probes: &Probes, next: &Probes) {
        let buckets = self.table.buckets();
        let number = |at: usize| (group.start + at) as u32;
        #[cfg(target_arch = "x86_64")]
        if let Some(found) = self.found[group.clone()]
            .first_chunk_mut()
            .filter(|_| cpu.has_avx2())
        {
            // SAFETY: the processor has the instructions that are picked, and the table has not
            // changed since `aim`.
            let unsettled = unsafe {
                match cpu.has_avx512() {
                    true => avx512::read(buckets, probes, next, found),
                    false => avx2::read(buckets, probes, next, found),
                }
            };
            return ones(unsettled).for_each(|at| self.unsettled.push(number(at)));
        }
        let mut is_settled = [1; GROUP];
        for (at, entry) in (0..GROUP).zip(&mut self.found[group.clone()]) {
            prefetch(buckets.as_ptr().wrapping_add(next.places[at] as usize));
            let key = &probes.keys[at];
            let slot = buckets[probes.places[at] as usize].slot(key);
            (*entry, is_settled[at]) = (slot.entry, u8::from(slot.has(key)));
        }
        ones(cpu.block(&is_settled).is(0)).for_each(|at| self.unsettled.push(number(at)));
    }

    #[inline(always)]
    fn settle(&mut self, text: &[u8], words: &[Word]) {
        self.long.clear();
        for index in 0..self.unsettled.len() {
            let at = self.unsettled[index] as usize;
            let word = words[at];
            match word.len as usize {
                0 => self.found[at] = Entry::new([word.start, 0, 0, 0], 1),
                1..=SHORT => self.found[at] = self.miss(text, word, Key::of_short(text, word)),
                _ => {
                    let key = Key::of_long(&text[word.span()]);
                    prefetch(self.table.bucket(&key));
                    self.long.push((at, key));
                }
            }
        }
        for &(at, key) in &self.long {
            let slot = *self.table.bucket(&key).slot(&key);
            let entry = select_unpredictable(slot.has(&key), slot.entry, Entry::default());
            let [_, end, start, _] = entry
                .0
                .map(|at| self.table.spilled.as_ptr().wrapping_add(at as usize));
            prefetch(start);
            prefetch(end);
            self.found[at] = entry;
        }
        for index in 0..self.long.len() {
            let (at, key) = self.long[index];
            if !self.table.is_for(&self.found[at], &text[words[at].span()]) {
                self.found[at] = self.miss(text, words[at], key);
            }
        }
    }

    #[inline(always)]
    fn miss(&mut self, text: &[u8], word: Word, key: Key) -> Entry {
        let recent = &mut self.recent[key.place(BATCH.ilog2())];
        let is_short = word.len as usize <= SHORT;
        let is_repeat = self.misses.get(*recent as usize).is_some_and(|miss| {
            miss.key == key && (is_short || text[miss.word.span()] == text[word.span()])
        });
        if !is_repeat {
            *recent = self.misses.len() as u32;
            self.misses.push(Miss {
                key,
                ..Miss::new(word)
            });
        }
        Entry::new([*recent, 0, 0, 0], Entry::MISSED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two buckets evict and forget all the time.
    #[test]
    fn a_tiny_cache_stays_exact() {
        check(|word| word.iter().map(|&byte| byte.into()).collect());
    }

    #[test]
    fn ids_may_take_all_32_bits() {
        check(|word| word.iter().map(|&byte| !u32::from(byte)).collect());
    }

    #[test]
    fn a_word_may_have_no_ids_or_more_than_bytes() {
        check(|word| vec![word.len() as u32; word.len() * usize::from(word[word.len() - 1] % 97)]);
        check(|word| vec![7; word.len() * 3]);
    }

    /// A wrong place would only slow encoding down, so the ids cannot show it.
    #[test]
    fn every_set_of_instructions_finds_the_same_entries() {
        let text = Vec::from_iter((0..999_u32).map(|at| (at * at / 7) as u8));
        let word = |n: usize| match n % 19 {
            0 => Word::token(u32::MAX - n as u32),
            len => Word::new(n % 900..n % 900 + len),
        };
        let mut cache = WordCache::<1024>::default();
        let known = Vec::from_iter((0..3000).filter(|n| n % 3 > 0).map(word));
        let outcome = cache.resolve(&text, &known, |misses, ids| {
            for miss in misses {
                ids.extend([miss.word.start, miss.word.len]);
                miss.ids = ids.len() - 2..ids.len();
            }
            Ok(())
        });
        assert!(outcome.is_ok());
        for first in (0..3000).step_by(GROUP) {
            let words = Vec::from_iter((first..first + GROUP).map(word));
            let [plain, others @ ..] = Cpu::all().map(|cpu| {
                let mut probes = NO_PROBES;
                cache.unsettled.clear();
                cache.aim(cpu, &text, &words, &mut probes);
                cache.read(cpu, 0..GROUP, &probes, &NO_PROBES);
                let hits = (0..GROUP).filter(|&at| !cache.unsettled.contains(&(at as u32)));
                let hits = Vec::from_iter(hits);
                for &at in &hits {
                    let [start, len, ..] = cache.found[at].0;
                    assert_eq!(text[Word { start, len }.span()], text[words[at].span()]);
                }
                hits
            });
            assert!((8..GROUP - 8).contains(&plain.len()), "{}", plain.len());
            // AVX-512 compares both slots whole, so it may find a word more.
            assert!(
                others
                    .iter()
                    .all(|hits| plain.iter().all(|at| hits.contains(at)))
            );
        }
    }

    fn check(ids_of: fn(&[u8]) -> Vec<u32>) {
        let text = b"\0\0\0aab\0aab".repeat(40);
        let (mut words, mut expected) = (vec![], vec![]);
        for n in 0..5000 {
            let (start, len) = (n / 3 % 4, [1, 2, 4, 5, 15, 16, 17, 255, 256][n / 7 % 9]);
            words.extend([Word::new(start..start + len), Word::token(n as u32)]);
            expected.extend(ids_of(&text[start..start + len]));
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
                        out.extend(ids_of(&text[miss.word.span()]));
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
