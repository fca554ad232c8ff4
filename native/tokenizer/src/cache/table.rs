//! Where the cache keeps its words: a fixed table of cache lines, and a bounded overflow.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::Word;
use crate::cpu::padded;
use crate::pages;

/// Words up to this long are their own key. Longer ones are keyed by hash, and compared.
pub const SHORT: usize = 15;
/// Longer words than this seldom recur.
const LONGEST: usize = 255;
pub const INLINE_IDS: usize = 4;

/// In place of a count of inline ids: they are `spilled_ids[ids[0]..ids[1]]`.
pub const SPILLED: u8 = 14;
/// The same, for the word `spilled_words[ids[2]..ids[3]]`, which its key does not spell.
pub const LONG: u8 = 15;

/// The last byte of a key has the word's length (0 if long), and in a slot its count of ids.
const COUNT_SHIFT: u32 = 124;
const KEY_BITS: u128 = (1 << COUNT_SHIFT) - 1;
/// One new word in this many may push out the first of its bucket.
const TURNOVER: u32 = 8;

#[derive(Clone, Copy)]
pub struct Slot {
    key: u128,
    pub ids: [u32; INLINE_IDS],
}

impl Slot {
    #[inline(always)]
    pub fn has(&self, key: u128) -> bool {
        self.key & KEY_BITS == key
    }

    #[inline(always)]
    pub fn count(&self) -> u8 {
        (self.key >> COUNT_SHIFT) as u8
    }
}

/// One cache line. Common words come early in any text, so the first slot tends to hold one.
#[repr(align(64))]
pub struct Bucket([Slot; 2]);

impl Bucket {
    /// The slot that has `key`, if either does.
    #[inline(always)]
    pub fn slot(&self, key: u128) -> &Slot {
        &self.0[usize::from(self.0[1].has(key))]
    }
}

pub struct Table<const BUCKETS: usize> {
    /// Plain integers come zeroed from the allocator, with no page touched.
    memory: Vec<u64>,
    /// The buckets start at this word of `memory`, on a huge page if they fill one.
    start: usize,
    pub spilled_ids: Vec<u32>,
    spilled_words: Vec<u8>,
    inserted: u32,
}

impl<const BUCKETS: usize> Default for Table<BUCKETS> {
    fn default() -> Self {
        let bytes = BUCKETS * size_of::<Bucket>();
        let alignment = bytes.min(pages::HUGE_PAGE);
        let mut memory = vec![0_u64; (bytes + alignment) / size_of::<u64>()];
        pages::prefer_huge(&mut memory);
        Self {
            start: memory.as_ptr().align_offset(alignment),
            memory,
            spilled_ids: Vec::with_capacity(bytes / size_of::<u32>()),
            spilled_words: Vec::with_capacity(bytes / 2),
            inserted: 0,
        }
    }
}

impl<const BUCKETS: usize> Table<BUCKETS> {
    #[inline(always)]
    pub fn buckets(&mut self) -> &mut [Bucket; BUCKETS] {
        // SAFETY: a bucket is integers alone, so any bits are a valid one.
        let (_, buckets, _) = unsafe { self.memory[self.start..].align_to_mut() };
        buckets.first_chunk_mut().expect("the memory is aligned")
    }

    /// Whether `slot`, which has the key of the long `word`, is for that very word.
    #[inline]
    pub fn spells(&self, slot: &Slot, word: &[u8]) -> bool {
        self.spilled_words[slot.ids[2] as usize..slot.ids[3] as usize] == *word
    }

    #[inline(always)]
    pub fn insert(&mut self, word: &[u8], key: u128, ids: &[u32]) {
        let (count, ids) = match word.len() <= SHORT {
            true if ids.len() <= INLINE_IDS => {
                let inline = std::array::from_fn(|i| ids.get(i).copied().unwrap_or(0));
                (ids.len() as u8, inline)
            }
            true => (SPILLED, self.spill(&[], ids)),
            false if word.len() <= LONGEST => (LONG, self.spill(word, ids)),
            false => return,
        };
        self.inserted = self.inserted.wrapping_add(1);
        let may_push_out = self.inserted.is_multiple_of(TURNOVER);
        let slots = &mut self.buckets()[hash(key) % BUCKETS].0;
        let is_second = slots[0].key != 0 && !may_push_out;
        slots[1] = slots[usize::from(slots[0].key == 0)];
        let key = key | u128::from(count) << COUNT_SHIFT;
        slots[usize::from(is_second)] = Slot { key, ids };
    }

    fn spill(&mut self, word: &[u8], ids: &[u32]) -> [u32; INLINE_IDS] {
        let (first, start) = (self.spilled_ids.len(), self.spilled_words.len());
        self.spilled_ids.extend_from_slice(ids);
        self.spilled_words.extend_from_slice(word);
        [first, first + ids.len(), start, start + word.len()].map(|at| at as u32)
    }

    /// Forgets the spilled words once they take as much memory as the buckets.
    #[inline]
    pub fn make_room(&mut self) {
        let spilled_bytes = size_of_val(&self.spilled_ids[..]) + self.spilled_words.len();
        if spilled_bytes > BUCKETS * size_of::<Bucket>() {
            self.spilled_ids.clear();
            self.spilled_words.clear();
            for slot in self.buckets().iter_mut().flat_map(|bucket| &mut bucket.0) {
                if slot.count() >= SPILLED {
                    slot.key = 0;
                }
            }
        }
    }
}

/// Never zero, which marks an empty slot. That of a known token matches no slot.
#[inline(always)]
pub fn key_of(text: &[u8], word: Word) -> u128 {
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
        return long_key(&text[word.span()]);
    };
    let start = if word.len == 0 { 0 } else { word.start } as usize;
    let bytes = match text.get(start..start + 16) {
        Some(bytes) => padded(bytes),
        None => padded(&text[start..]),
    };
    u128::from_le_bytes(bytes) & mask | tag
}

#[cold]
fn long_key(word: &[u8]) -> u128 {
    u128::from(FixedState::default().hash_one(&word[..LONGEST.min(word.len())])) | 1 << 64
}

#[inline(always)]
pub fn hash(key: u128) -> usize {
    let low = u128::from(key as u64 ^ 0x9E37_79B9_7F4A_7C15);
    let product = low * ((key >> 64) ^ 0xD6E8_FEB8_6659_FD93);
    (product as u64 ^ (product >> 64) as u64) as usize
}
