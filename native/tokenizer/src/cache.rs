//! A bounded cache from words to their ids. Nearly all of a real text is served from it.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::FixedState;

use crate::error::Result;
use crate::pages;

/// Words up to this long are their own key. Longer ones are keyed by hash, and compared.
const SHORT: usize = 15;
/// Longer words than this seldom recur.
const LONGEST: usize = 255;
const INLINE_IDS: usize = 4;
/// Words are looked up this many at a time, so that their memory reads overlap.
const GROUP: usize = 64;

/// The last byte of a key has the word's length (0 if long), and in a slot its count of ids.
const COUNT_SHIFT: u32 = 124;
const KEY_BITS: u128 = (1 << COUNT_SHIFT) - 1;
const SPILLED: usize = 15;

/// A stretch of a text, or a token whose id is already known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Word {
    start: u32,
    len: u32,
}

impl Word {
    #[inline]
    pub fn new(span: Range<usize>) -> Self {
        let (start, len) = (span.start as u32, (span.end - span.start) as u32);
        Self { start, len }
    }

    pub fn token(id: u32) -> Self {
        Self { start: id, len: 0 }
    }

    #[inline]
    fn span(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

#[derive(Clone, Copy)]
struct Slot {
    key: u128,
    /// The ids; or, when spilled, where they start and end and where the word starts and ends.
    ids: [u32; INLINE_IDS],
}

/// One cache line, with the more recently used word first.
#[repr(align(64))]
struct Bucket([Slot; 2]);

pub struct WordCache<const BUCKETS: usize> {
    /// Plain integers come zeroed from the allocator, with no page touched.
    memory: Vec<u64>,
    spilled_ids: Vec<u32>,
    spilled_words: Vec<u8>,
}

impl<const BUCKETS: usize> Default for WordCache<BUCKETS> {
    fn default() -> Self {
        let mut memory = vec![0; (BUCKETS + 1) * size_of::<Bucket>() / size_of::<u64>()];
        pages::prefer_huge(&mut memory);
        Self {
            spilled_ids: Vec::with_capacity(memory.len() * 2),
            spilled_words: Vec::with_capacity(memory.len() * 4),
            memory,
        }
    }
}

impl<const BUCKETS: usize> WordCache<BUCKETS> {
    /// Appends the ids of `words` to `out`. `compute` appends those of a word not seen before.
    #[inline]
    pub fn encode(
        &mut self,
        text: &[u8],
        words: &[Word],
        out: &mut Vec<u32>,
        mut compute: impl FnMut(Range<usize>, &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        let mut probes = [(0, 0); GROUP];
        for group in words.chunks(GROUP) {
            let buckets = self.buckets();
            for (probe, &word) in probes.iter_mut().zip(group) {
                let key = key_of(text, word);
                *probe = (key, hash(key) % BUCKETS);
                prefetch(&buckets[probe.1]);
            }
            let mut done = 0;
            loop {
                done += self.copy_hits(&probes[done..group.len()], out);
                let Some(&word) = group.get(done) else { break };
                if word.len == 0 {
                    out.push(word.start);
                } else if !self.find(&text[word.span()], probes[done], out) {
                    let first = out.len();
                    compute(word.span(), out)?;
                    self.insert(&text[word.span()], probes[done], &out[first..]);
                }
                done += 1;
            }
        }
        Ok(())
    }

    #[inline]
    fn buckets(&mut self) -> &mut [Bucket] {
        // SAFETY: a bucket is integers alone, so any bits are a valid one.
        let (_, buckets, _) = unsafe { self.memory.align_to_mut() };
        &mut buckets[..BUCKETS]
    }

    /// The hot loop: serves words from the front slots until one is not there. Returns how many.
    #[inline]
    fn copy_hits(&mut self, probes: &[(u128, usize)], out: &mut Vec<u32>) -> usize {
        let buckets = self.buckets();
        out.reserve(probes.len() * INLINE_IDS);
        let (mut hits, mut len) = (0, out.len());
        for &(key, bucket) in probes {
            let slot = &buckets[bucket % BUCKETS].0[0];
            let count = (slot.key >> COUNT_SHIFT) as usize;
            if slot.key & KEY_BITS != key || count > INLINE_IDS {
                break;
            }
            // SAFETY: there is room for `INLINE_IDS` ids a probe, and none keeps more.
            unsafe { (out.as_mut_ptr().add(len).cast::<[u32; INLINE_IDS]>()).write(slot.ids) };
            len += count;
            hits += 1;
        }
        // SAFETY: the loop wrote every id up to `len`.
        unsafe { out.set_len(len) };
        hits
    }

    #[inline]
    fn find(&mut self, word: &[u8], (key, bucket): (u128, usize), out: &mut Vec<u32>) -> bool {
        let slots = &mut self.buckets()[bucket].0;
        if slots[1].key & KEY_BITS == key {
            slots.swap(0, 1);
        } else if slots[0].key & KEY_BITS != key {
            return false;
        }
        let slot = slots[0];
        let count = (slot.key >> COUNT_SHIFT) as usize;
        let [first, last, start, end] = slot.ids.map(|at| at as usize);
        if count != SPILLED {
            out.extend_from_slice(&slot.ids[..count]);
        } else if word.len() <= SHORT || self.spilled_words[start..end] == *word {
            out.extend_from_slice(&self.spilled_ids[first..last]);
        } else {
            return false;
        }
        true
    }

    #[inline]
    fn insert(&mut self, word: &[u8], (key, bucket): (u128, usize), ids: &[u32]) {
        if word.len() > LONGEST {
            return;
        }
        let (count, ids) = if word.len() <= SHORT && ids.len() <= INLINE_IDS {
            let inline = std::array::from_fn(|i| ids.get(i).copied().unwrap_or(0));
            (ids.len(), inline)
        } else {
            (SPILLED, self.spill(word, ids))
        };
        let key = key | (count as u128) << COUNT_SHIFT;
        let slots = &mut self.buckets()[bucket].0;
        *slots = [Slot { key, ids }, slots[0]];
    }

    fn spill(&mut self, word: &[u8], ids: &[u32]) -> [u32; INLINE_IDS] {
        let spilled_bytes = size_of_val(&self.spilled_ids[..]) + self.spilled_words.len();
        if spilled_bytes > BUCKETS * size_of::<Bucket>() {
            self.forget_spilled();
        }
        let (first, start) = (self.spilled_ids.len(), self.spilled_words.len());
        self.spilled_ids.extend_from_slice(ids);
        if word.len() > SHORT {
            self.spilled_words.extend_from_slice(word);
        }
        [first, first + ids.len(), start, self.spilled_words.len()].map(|at| at as u32)
    }

    #[cold]
    fn forget_spilled(&mut self) {
        self.spilled_ids.clear();
        self.spilled_words.clear();
        for slot in self.buckets().iter_mut().flat_map(|bucket| &mut bucket.0) {
            if (slot.key >> COUNT_SHIFT) as usize == SPILLED {
                slot.key = 0;
            }
        }
    }
}

/// Never zero, which marks an empty slot. That of a known token matches no slot.
#[inline]
fn key_of(text: &[u8], word: Word) -> u128 {
    /// By length: the bits of the word, and what the key has besides.
    static SHAPES: [(u128, u128); SHORT + 1] = {
        let mut shapes = [(0, u128::MAX); SHORT + 1];
        let mut len = 1;
        while len <= SHORT {
            shapes[len] = ((1 << (8 * len)) - 1, (len as u128) << 120);
            len += 1;
        }
        shapes
    };
    let Some(&(mask, tag)) = SHAPES.get(word.len as usize) else {
        let head = &text[word.span()][..LONGEST.min(word.len as usize)];
        return u128::from(FixedState::default().hash_one(head)) | 1 << 64;
    };
    let start = if word.len == 0 { 0 } else { word.start };
    u128::from_le_bytes(padded(&text[start as usize..])) & mask | tag
}

/// The first `N` of `bytes`, with zeros for those that are missing.
#[inline]
pub fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        std::hint::cold_path();
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    })
}

#[inline]
fn hash(key: u128) -> usize {
    let low = u128::from(key as u64 ^ 0x9E37_79B9_7F4A_7C15);
    let product = low * ((key >> 64) ^ 0xD6E8_FEB8_6659_FD93);
    (product as u64 ^ (product >> 64) as u64) as usize
}

#[inline]
fn prefetch(bucket: &Bucket) {
    let address = std::ptr::from_ref(bucket);
    // SAFETY: a prefetch only warms the CPU's cache, and every x86-64 has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two buckets evict and forget all the time; the ids of a word are its bytes.
    #[test]
    fn a_tiny_cache_stays_exact() {
        let text = b"\0\0\0aab\0aab".repeat(40);
        let mut cache = WordCache::<2>::default();
        let (mut words, mut expected) = (vec![], vec![]);
        for n in 0..5000 {
            let (start, len) = (n / 3 % 4, [1, 2, 4, 5, 15, 16, 17, 255, 256][n / 7 % 9]);
            words.extend([Word::new(start..start + len), Word::token(n as u32)]);
            expected.extend(text[start..start + len].iter().map(|&b| u32::from(b)));
            expected.push(n as u32);
        }
        let (mut ids, mut computed) = (vec![], 0);
        let outcome = cache.encode(&text, &words, &mut ids, |span, out| {
            computed += 1;
            out.extend(text[span].iter().map(|&byte| u32::from(byte)));
            Ok(())
        });
        assert!(outcome.is_ok() && computed < 4000);
        assert_eq!(ids, expected);
    }
}
