//! Free memory, sorted by size.

use std::collections::{BTreeMap, VecDeque};

/// Rounds up to one of eight sizes in each doubling, which wastes at most an eighth.
pub(super) fn size_class(bytes: usize) -> usize {
    let step = 1 << bytes.ilog2().saturating_sub(3);
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

pub(super) struct Shelves<T> {
    /// For each size, the items with the tick at which they were put, oldest first.
    by_size: BTreeMap<usize, VecDeque<(u64, T)>>,
    bytes: usize,
    tick: u64,
}

impl<T> Default for Shelves<T> {
    fn default() -> Self {
        Self { by_size: BTreeMap::new(), bytes: 0, tick: 0 }
    }
}

impl<T> Shelves<T> {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn put(&mut self, size: usize, item: T) {
        self.tick += 1;
        self.bytes += size;
        self.by_size.entry(size).or_default().push_back((self.tick, item));
    }

    /// The newest item of this size, which is the likeliest to be in a cache.
    pub fn take(&mut self, size: usize) -> Option<T> {
        let (_, item) = self.by_size.get_mut(&size)?.pop_back()?;
        self.bytes -= size;
        Some(item)
    }

    /// Takes out the oldest items until at most `most` bytes are left.
    pub fn trim(&mut self, most: usize) -> Vec<T> {
        let mut evicted = Vec::new();
        while self.bytes > most {
            self.by_size.retain(|_, shelf| !shelf.is_empty());
            let oldest = self.by_size.iter_mut().min_by_key(|(_, shelf)| shelf[0].0);
            let (size, shelf) = oldest.expect("bytes are counted only for items on a shelf");
            self.bytes -= size;
            evicted.extend(shelf.pop_front().map(|(_, item)| item));
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_at_most_an_eighth() {
        for bytes in (1..5_000).chain([usize::MAX / 2, usize::MAX]) {
            assert!(size_class(bytes) - bytes <= bytes / 8, "{bytes}");
        }
        assert_eq!([1024, 1025, 1152].map(size_class), [1024, 1152, 1152]);
    }

    #[test]
    fn the_newest_is_reused_and_the_oldest_evicted() {
        let mut shelves = Shelves::default();
        for (size, name) in [(8, 'a'), (16, 'b'), (8, 'c'), (8, 'd')] {
            shelves.put(size, name);
        }
        assert_eq!((shelves.take(8), shelves.take(4)), (Some('d'), None));
        assert_eq!((shelves.trim(10), shelves.bytes()), (vec!['a', 'b'], 8));
    }
}
