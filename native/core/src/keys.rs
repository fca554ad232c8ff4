//! 128-bit digests of dedup keys, and the set that remembers them.

use xxhash_rust::xxh3::xxh3_128;

/// The low and the high half of a 128-bit hash.
pub type Digest = [u64; 2];

const EMPTY: Digest = [0, 0];
const TABLES: usize = 256;

pub fn digest(bytes: &[u8]) -> Digest {
    let hash = xxh3_128(bytes);
    [hash as u64, (hash >> 64) as u64]
}

/// A user's stage may give keys that are no hashes, such as row numbers, which would pile up.
fn spread(key: Digest) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let fold = |value: u64| {
        let product = u128::from(value) * u128::from(ODD);
        product as u64 ^ (product >> 64) as u64
    };
    fold(fold(key[0]) ^ key[1])
}

/// A set of digests that takes at most 30 bytes a key.
///
/// It is many small tables, so growing never holds two copies of the whole set.
pub struct KeySet {
    tables: Vec<Table>,
    holds_empty: bool,
}

impl Default for KeySet {
    fn default() -> Self {
        Self {
            tables: (0..TABLES).map(|_| Table::default()).collect(),
            holds_empty: false,
        }
    }
}

impl KeySet {
    /// Adds `key` and tells whether it is new.
    pub fn insert(&mut self, key: Digest) -> bool {
        if key == EMPTY {
            return !std::mem::replace(&mut self.holds_empty, true);
        }
        self.tables[spread(key) as usize % TABLES].insert(key)
    }

    /// The bytes held by the tables.
    pub fn bytes(&self) -> usize {
        let slots: usize = self.tables.iter().map(|table| table.slots.len()).sum();
        slots * size_of::<Digest>()
    }
}

#[derive(Default)]
struct Table {
    slots: Vec<Digest>,
    len: usize,
}

impl Table {
    fn insert(&mut self, key: Digest) -> bool {
        if self.len * 5 >= self.slots.len() * 4 {
            self.grow();
        }
        let slot = self.slot_of(key);
        let is_new = self.slots[slot] == EMPTY;
        self.slots[slot] = key;
        self.len += usize::from(is_new);
        is_new
    }

    /// The slot that holds `key`, or the free one where it belongs.
    fn slot_of(&self, key: Digest) -> usize {
        let size = self.slots.len();
        let mut slot = ((u128::from(spread(key)) * size as u128) >> 64) as usize;
        while self.slots[slot] != EMPTY && self.slots[slot] != key {
            slot = if slot + 1 == size { 0 } else { slot + 1 };
        }
        slot
    }

    fn grow(&mut self) {
        let size = (self.slots.len() * 3 / 2).max(8);
        for key in std::mem::replace(&mut self.slots, vec![EMPTY; size]) {
            if key != EMPTY {
                let slot = self.slot_of(key);
                self.slots[slot] = key;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn agrees_with_a_hash_set_in_thirty_bytes_a_key() {
        let (mut ours, mut plain) = (KeySet::default(), HashSet::new());
        for number in 0..300_000u64 {
            let key = digest(&(number * number % 200_003).to_le_bytes());
            assert_eq!(ours.insert(key), plain.insert(key));
        }
        assert!(ours.bytes() <= 30 * plain.len());
    }

    #[test]
    fn keys_that_are_no_hashes_spread_over_the_tables() {
        let mut keys = KeySet::default();
        assert!((1..=256_000).all(|number| keys.insert([number, 0])));
        assert!(keys.tables.iter().all(|table| table.len < 1500));
    }

    #[test]
    fn the_all_zero_digest_is_a_key_like_any_other() {
        let mut keys = KeySet::default();
        assert!(keys.insert(EMPTY));
        assert!(!keys.insert(EMPTY));
    }
}
