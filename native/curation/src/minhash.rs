//! MinHash over word n-grams, cut into bands.
//!
//! Two texts whose n-grams have Jaccard similarity `s` share a band's key with chance `s ^ rows`.

use xxhash_rust::xxh3::xxh3_64;

use shardpipe_core::vectors::with_widest_vectors;

use crate::hashing::combine;
use crate::words::{Span, Words};

/// So many hash functions run side by side: seven vectors of 512 bits.
const LANES: usize = 112;

pub struct MinHash {
    ngram: usize,
    bands: usize,
    rows: usize,
    factors: Vec<[u32; LANES]>,
}

impl MinHash {
    /// All three numbers must be at least 1.
    pub fn new(ngram: usize, bands: usize, rows: usize) -> Self {
        let factor = |number: usize| combine(combine(number as u64, 1), 2) as u32 | 1;
        let group = |number: usize| std::array::from_fn(|lane| factor(number * LANES + lane));
        let factors = (0..(bands * rows).div_ceil(LANES)).map(group).collect();
        Self {
            ngram,
            bands,
            rows,
            factors,
        }
    }

    /// For each text, a key for each band. The keys of different bands are unrelated.
    pub fn band_keys(&self, texts: &[&str]) -> Vec<u64> {
        let mut keys = Vec::with_capacity(texts.len() * self.bands);
        let (mut words, mut shingles) = (Words::default(), Vec::new());
        let mut minima = vec![[0; LANES]; self.factors.len()];
        for text in texts {
            with_widest_vectors(
                #[inline(always)]
                || self.shingle(text, &mut words, &mut shingles),
            );
            for (factors, minima) in self.factors.iter().zip(&mut minima) {
                with_widest_vectors(
                    #[inline(always)]
                    || *minima = least_hashes(factors, &shingles),
                );
            }
            let bands = minima.as_flattened().chunks(self.rows).take(self.bands);
            keys.extend(bands.zip(0..).map(|(band, number)| {
                let start = combine(number, 0);
                (band.iter()).fold(start, |key, &least| combine(key, least.into()))
            }));
        }
        keys
    }

    /// A text of fewer than `ngram` words is one shingle. So is one of none, by its characters.
    #[inline(always)]
    fn shingle(&self, text: &str, words: &mut Words, shingles: &mut Vec<u64>) {
        words.read(text);
        shingles.clear();
        match words.count().min(self.ngram) {
            0 => shingles.push(xxh3_64(text.trim().as_bytes())),
            size => shingles.extend(words.ngrams(Span::of(size)).map(|hash| combine(hash, 0))),
        }
    }
}

/// Each function takes in both halves of a shingle. With 32 bits of it alone, a million short
/// texts would already hold a hundred false pairs.
#[inline(always)]
fn least_hashes(factors: &[u32; LANES], shingles: &[u64]) -> [u32; LANES] {
    let mut minima = [u32::MAX; LANES];
    for &shingle in shingles {
        let (low, high) = (shingle as u32, (shingle >> 32) as u32);
        for (least, factor) in minima.iter_mut().zip(factors) {
            *least = (*least).min(factor.wrapping_mul(low) ^ high);
        }
    }
    minima
}
