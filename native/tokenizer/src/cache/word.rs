//! The words of a text, as the splitters queue them for the cache.

use std::ops::Range;

use crate::cpu::Cpu;

/// A stretch of a text, or a token whose id is already known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Word {
    pub(super) start: u32,
    pub(super) len: u32,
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

/// Queues the words that follow each other from `start`: bit `i` says that one ends `i` bytes on.
/// Returns where the last ends.
#[inline(always)]
pub fn push_words(cpu: Cpu, start: usize, ends: u64, words: &mut Vec<Word>) -> usize {
    // Rounds of a fixed size, with the excess dropped, keep the branches predictable.
    let (count, last) = (ends.count_ones() as usize, ends.ilog2() as usize);
    let total = words.len() + count;
    let [starts, ends] = cpu.positions(ends);
    let word = |at: usize| Word {
        start: start as u32 + u32::from(starts[at]),
        len: ends[at].wrapping_sub(starts[at]).into(),
    };
    words.extend((0..32).map(word));
    if count > 32 {
        words.extend((32..64).map(word));
    }
    words.truncate(total);
    start + last
}
