//! Finds which of some items a text shares a run of normalised words with.
//!
//! A look-up is a cache miss, so a text is not looked up at every word. A shared run of 13 words
//! holds six of 8 words, so it is enough to probe every sixth of those in a Bloom filter.

use std::collections::BTreeSet;

use foldhash::HashMap;

use shardpipe_core::vectors::with_widest_vectors;

use crate::words::{Span, Words};

const FILTER_BITS_PER_PROBE: usize = 16;
/// Unrelated texts too often share fewer words than this.
const SHORTEST_PROBE: usize = 7;
const LONGEST_STRIDE: usize = 6;

pub struct NgramIndex {
    /// The items that are looked for whole are apart, so that they do not shorten the others' stride.
    groups: Vec<Group>,
    /// The items that were too short to be looked for.
    pub too_short: Vec<usize>,
}

impl NgramIndex {
    /// An item of fewer than `ngram` words is looked for whole, if it has `min_words` or more.
    pub fn new(items: &[&str], ngram: usize, min_words: usize) -> Self {
        let (mut long, mut whole, mut too_short) = (Vec::new(), Vec::new(), Vec::new());
        let mut words = Words::default();
        for (number, &text) in items.iter().enumerate() {
            words.read(text);
            let item = Item {
                number,
                text,
                words: words.count(),
            };
            match item.words {
                count if count >= ngram.max(1) => long.push(item),
                count if count >= min_words.max(1) => whole.push(item),
                _ => too_short.push(number),
            }
        }
        let groups = [long, whole].map(|items| Group::new(&items, ngram.max(1)));
        let groups = groups.into_iter().flatten().collect();
        Self { groups, too_short }
    }

    /// For each text, the item of the first shared run in it.
    pub fn find(&self, texts: &[&str]) -> Vec<Option<usize>> {
        let mut words = Words::default();
        let find = |text: &&str| {
            with_widest_vectors(
                #[inline(always)]
                || words.read(text),
            );
            let found = self.groups.iter().filter_map(|group| group.find(&words));
            found.min().map(|(_, item)| item)
        };
        texts.iter().map(find).collect()
    }
}

struct Item<'a> {
    number: usize,
    text: &'a str,
    words: usize,
}

struct Group {
    /// The first item that has each run.
    runs: HashMap<u64, usize>,
    /// The lengths of the runs, shortest first.
    spans: Vec<Span>,
    probe: Span,
    stride: usize,
    filter: Vec<u64>,
}

impl Group {
    fn new(items: &[Item], ngram: usize) -> Option<Self> {
        let lengths: BTreeSet<_> = items.iter().map(|item| item.words.min(ngram)).collect();
        let shortest = *lengths.first()?;
        let stride = (shortest.saturating_sub(SHORTEST_PROBE) + 1).min(LONGEST_STRIDE);
        let probes: usize = items.iter().map(|item| item.words).sum();
        let mut group = Self {
            runs: HashMap::default(),
            spans: lengths.into_iter().map(Span::of).collect(),
            probe: Span::of(shortest + 1 - stride),
            stride,
            filter: vec![0; probes * FILTER_BITS_PER_PROBE / 64 + 1],
        };
        let mut words = Words::default();
        for item in items {
            words.read(item.text);
            for hash in words.ngrams(Span::of(item.words.min(ngram))) {
                group.runs.entry(hash).or_insert(item.number);
            }
            for hash in words.ngrams(group.probe) {
                let (at, bits) = group.filter_bits(hash);
                group.filter[at] |= bits;
            }
        }
        Some(group)
    }

    /// Where the first shared run starts, and its item.
    fn find(&self, words: &Words) -> Option<(usize, usize)> {
        let mut probed = self.stride - 1;
        while let Some(hash) = words.ngram_at(probed, self.probe) {
            let (at, bits) = self.filter_bits(hash);
            if self.filter[at] & bits == bits
                && let Some(found) = self.run_around(words, probed)
            {
                return Some(found);
            }
            probed += self.stride;
        }
        None
    }

    /// The first shared run that starts after the probe before this one.
    #[cold]
    fn run_around(&self, words: &Words, probed: usize) -> Option<(usize, usize)> {
        (probed + 1 - self.stride..=probed).find_map(|start| {
            let hashes = (self.spans.iter()).map_while(|&span| words.ngram_at(start, span));
            let item = hashes.filter_map(|hash| self.runs.get(&hash)).min()?;
            Some((start, *item))
        })
    }

    /// Which word of the filter a hash falls in, and its four bits there.
    fn filter_bits(&self, hash: u64) -> (usize, u64) {
        let bit = |shift: u32| 1 << (hash >> shift & 63);
        let at = ((hash >> 32) * self.filter.len() as u64) >> 32;
        (at as usize, bit(8) | bit(14) | bit(20) | bit(26))
    }
}
