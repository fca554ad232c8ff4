//! Working memory that outlives a call, lent to one thread at a time.

use std::sync::Mutex;

const SLOTS: usize = 256;

/// Nothing ever waits for a slot, so one that a fork leaves locked is merely skipped.
pub struct Pool<T>(Vec<Mutex<Option<Box<T>>>>);

impl<T: Default> Pool<T> {
    pub fn new() -> Self {
        Self((0..SLOTS).map(|_| Mutex::default()).collect())
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        match self.0.iter().find_map(|slot| slot.try_lock().ok()) {
            Some(mut slot) => work(slot.get_or_insert_default()),
            None => work(&mut T::default()),
        }
    }

    /// Frees whatever is not in use.
    pub fn clear(&self) {
        for mut slot in self.0.iter().filter_map(|slot| slot.try_lock().ok()) {
            *slot = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_persists_and_a_busy_slot_is_skipped() {
        let pool = Pool::<u32>::new();
        pool.with(|first| *first = 7);
        pool.with(|first| pool.with(|second| assert_eq!((*first, *second), (7, 0))));
    }
}
