//! A seeded permutation of `0..size` that takes constant memory.
//!
//! Checkpoints store positions in this order, so it must never change.

use crate::vectors::with_widest_vectors;

const ROUNDS: u64 = 8;

/// A Feistel network over the next power of four, walked until it lands below `size`.
pub struct Permutation {
    size: u64,
    half_bits: u32,
    round_keys: [u64; ROUNDS as usize],
}

impl Permutation {
    pub fn new(size: u64, seed: u64) -> Self {
        // With fewer than three bits on each side, the network leaves small orders visibly uneven.
        let bits = u64::BITS - size.saturating_sub(1).leading_zeros();
        let key = |round: usize| splitmix64(splitmix64(seed).wrapping_add(round as u64));
        Self {
            size,
            half_bits: bits.div_ceil(2).max(3),
            round_keys: std::array::from_fn(key),
        }
    }

    /// The value at each position, or `None` if one is past the end.
    ///
    /// All take each step of their walks together, so that no round waits for the one before it.
    pub fn at(&self, mut values: Vec<u64>) -> Option<Vec<u64>> {
        if values.iter().any(|&position| position >= self.size) {
            return None;
        }
        let (mut walking, mut steps) = (Vec::from_iter(0..values.len()), values.clone());
        while !walking.is_empty() {
            with_widest_vectors(
                #[inline(always)]
                || {
                    for value in &mut steps {
                        *value = self.scramble(*value);
                    }
                },
            );
            let mut left = 0;
            for at in 0..walking.len() {
                values[walking[at]] = steps[at];
                (walking[left], steps[left]) = (walking[at], steps[at]);
                left += usize::from(steps[at] >= self.size);
            }
            walking.truncate(left);
            steps.truncate(left);
        }
        Some(values)
    }

    #[inline(always)]
    fn scramble(&self, value: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let (mut left, mut right) = (value >> self.half_bits, value & mask);
        for key in self.round_keys {
            (left, right) = (right, left ^ (splitmix64(right ^ key) & mask));
        }
        (left << self.half_bits) | right
    }
}

/// Hashes a number, as the SplitMix64 generator does to its state.
#[inline(always)]
pub(crate) fn splitmix64(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visits_every_value_once() {
        for size in [0, 1, 2, 3, 63, 64, 65, 1000, 4097] {
            let order = Permutation::new(size, size + 7);
            let mut values: Vec<_> = order.at((0..size).collect()).unwrap();
            values.sort_unstable();
            assert_eq!(values, (0..size).collect::<Vec<_>>());
            assert_eq!(order.at(vec![size]), None);
        }
    }

    #[test]
    fn any_value_is_as_likely_to_come_first() {
        let mut firsts = [0; 5];
        for seed in 0..10_000 {
            firsts[Permutation::new(5, seed).at(vec![0]).unwrap()[0] as usize] += 1;
        }
        assert!(firsts.iter().all(|count| (1850..2150).contains(count)));
    }
}
