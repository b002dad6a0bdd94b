//! `SlowClientQueue`, which bounds the resources that slow clients hold by evicting the oldest.
//!
//! Refusing new clients at the bound would let a few stalled ones shut everyone out. Evicting the client that has taken
//! longest costs a fast client nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// A queue of weighted entries in order of age, from which the oldest are evicted when the total weight is too high.
pub struct SlowClientQueue {
    /// The limit on the entries' total weight.
    capacity: usize,
    /// No younger entry is evicted, so a burst may exceed the capacity for this long.
    min_age: Duration,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Keys rise, so the first entry is the oldest.
    by_age: BTreeMap<u64, Entry>,
    next_key: u64,
    total_weight: usize,
}

struct Entry {
    weight: usize,
    inserted: Instant,
    evicted: Arc<Notify>,
}

/// A handle on an entry of a `SlowClientQueue`, which removes the entry when it is dropped.
pub struct EntryGuard {
    queue: Arc<SlowClientQueue>,
    key: u64,
}

impl SlowClientQueue {
    pub fn new(capacity: usize, min_age: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, min_age, entries: Mutex::default() })
    }

    /// Adds an entry, evicting older ones to make room. `evicted` is notified if this entry is evicted later.
    pub fn insert(self: &Arc<Self>, weight: usize, evicted: &Arc<Notify>) -> EntryGuard {
        let mut entries = self.lock();
        while entries.total_weight + weight > self.capacity && entries.evict_oldest(self.min_age) {}
        let key = entries.next_key;
        entries.next_key += 1;
        entries.total_weight += weight;
        entries.by_age.insert(key, Entry { weight, inserted: Instant::now(), evicted: evicted.clone() });
        EntryGuard { queue: self.clone(), key }
    }

    /// Evicts the oldest entry. Returns false if none is old enough.
    pub fn evict_oldest(&self) -> bool {
        self.lock().evict_oldest(self.min_age)
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn evict_oldest(&mut self, min_age: Duration) -> bool {
        let Some(oldest) = self.by_age.first_entry().filter(|oldest| oldest.get().inserted.elapsed() >= min_age) else {
            return false;
        };
        let Entry { weight, evicted, .. } = oldest.remove();
        self.total_weight -= weight;
        evicted.notify_one();
        true
    }
}

impl EntryGuard {
    /// Adds to the entry's weight, and evicts the oldest entries to make room, which may include this one.
    pub fn grow(&self, weight: usize) {
        let mut entries = self.queue.lock();
        let Some(entry) = entries.by_age.get_mut(&self.key) else { return };
        entry.weight += weight;
        entries.total_weight += weight;
        while entries.total_weight > self.queue.capacity && entries.evict_oldest(self.queue.min_age) {}
    }
}

impl Drop for EntryGuard {
    fn drop(&mut self) {
        let mut entries = self.queue.lock();
        if let Some(entry) = entries.by_age.remove(&self.key) {
            entries.total_weight -= entry.weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn signals<const N: usize>() -> [Arc<Notify>; N] {
        std::array::from_fn(|_| Arc::default())
    }

    /// Which of the signals have been notified of an eviction.
    fn evictions<const N: usize>(signals: &[Arc<Notify>; N]) -> [bool; N] {
        signals.each_ref().map(|signal| signal.notified().now_or_never().is_some())
    }

    #[test]
    fn the_oldest_are_evicted_and_a_dropped_entry_weighs_nothing() {
        let queue = SlowClientQueue::new(10, Duration::ZERO);
        let signals = signals::<5>();
        let _first = queue.insert(3, &signals[0]);
        drop(queue.insert(7, &signals[1]));
        let _others = [queue.insert(3, &signals[2]), queue.insert(4, &signals[3])];
        assert_eq!(evictions(&signals), [false; 5]);
        let _last = queue.insert(5, &signals[4]);
        assert_eq!(evictions(&signals), [true, false, true, false, false]);
    }

    #[test]
    fn growing_does_not_make_an_entry_younger() {
        let queue = SlowClientQueue::new(10, Duration::ZERO);
        let signals = signals::<2>();
        let [old, young] = signals.each_ref().map(|signal| queue.insert(5, signal));
        old.grow(1);
        young.grow(5);
        assert_eq!(evictions(&signals), [true, false]);
    }

    #[test]
    fn no_entry_is_evicted_before_the_minimum_age() {
        let queue = SlowClientQueue::new(1, Duration::MAX);
        let signals = signals::<2>();
        let _entries = signals.each_ref().map(|signal| queue.insert(1, signal));
        assert!(!queue.evict_oldest());
        assert_eq!(evictions(&signals), [false; 2]);
    }
}
