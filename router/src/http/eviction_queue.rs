//! A bound on what slow clients hold.
//!
//! Refusing newcomers at the bound would let a few stalled clients shut everyone out. Evicting the
//! client that has taken longest costs a prompt one nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub struct EvictionQueue {
    /// The most that the entries' weights may add up to.
    capacity: usize,
    /// No entry is evicted sooner, so a burst may exceed the capacity for this long.
    min_age: Duration,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Keys rise, so the first entry is the oldest.
    by_age: BTreeMap<u64, Entry>,
    next_key: u64,
    weight: usize,
}

struct Entry {
    weight: usize,
    since: Instant,
    evicted: Arc<Notify>,
}

/// An entry in a waitlist, which is removed when this is dropped.
pub struct EntryGuard {
    queue: Arc<EvictionQueue>,
    key: u64,
}

impl EvictionQueue {
    pub fn new(capacity: usize, min_age: Duration) -> Arc<Self> {
        Arc::new(Self { capacity, min_age, entries: Mutex::default() })
    }

    /// Evicts older entries to make room. `evicted` is notified if this one is evicted in its turn.
    pub fn insert(self: &Arc<Self>, weight: usize, evicted: &Arc<Notify>) -> EntryGuard {
        let mut entries = self.lock();
        while entries.weight + weight > self.capacity && entries.evict_oldest(self.min_age) {}
        let key = entries.next_key;
        entries.next_key += 1;
        entries.weight += weight;
        entries.by_age.insert(key, Entry { weight, since: Instant::now(), evicted: evicted.clone() });
        EntryGuard { queue: self.clone(), key }
    }

    /// Returns whether there was an entry old enough to evict.
    pub fn evict_oldest(&self) -> bool {
        self.lock().evict_oldest(self.min_age)
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    fn evict_oldest(&mut self, min_age: Duration) -> bool {
        let Some(oldest) = self.by_age.first_entry().filter(|oldest| oldest.get().since.elapsed() >= min_age) else {
            return false;
        };
        let Entry { weight, evicted, .. } = oldest.remove();
        self.weight -= weight;
        evicted.notify_one();
        true
    }
}

impl EntryGuard {
    /// Adds to the entry's weight, and evicts the oldest to make room. That may be this one.
    pub fn grow(&self, weight: usize) {
        let mut entries = self.queue.lock();
        let Some(entry) = entries.by_age.get_mut(&self.key) else { return };
        entry.weight += weight;
        entries.weight += weight;
        while entries.weight > self.queue.capacity && entries.evict_oldest(self.queue.min_age) {}
    }
}

impl Drop for EntryGuard {
    fn drop(&mut self) {
        let mut entries = self.queue.lock();
        if let Some(entry) = entries.by_age.remove(&self.key) {
            entries.weight -= entry.weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn evictions<const N: usize>(signals: &[Arc<Notify>; N]) -> [bool; N] {
        signals.each_ref().map(|signal| signal.notified().now_or_never().is_some())
    }

    #[test]
    fn the_oldest_make_room_and_one_that_left_counts_for_nothing() {
        let (queue, signals) = (EvictionQueue::new(10, Duration::ZERO), [(); 5].map(|()| Arc::default()));
        let _first = queue.insert(3, &signals[0]);
        drop(queue.insert(7, &signals[1]));
        let _others = [queue.insert(3, &signals[2]), queue.insert(4, &signals[3])];
        assert_eq!(evictions(&signals), [false; 5]);
        let _last = queue.insert(5, &signals[4]);
        assert_eq!(evictions(&signals), [true, false, true, false, false]);
    }

    #[test]
    fn growing_does_not_make_an_entry_younger() {
        let (queue, signals) = (EvictionQueue::new(10, Duration::ZERO), [(); 2].map(|()| Arc::default()));
        let [old, young] = signals.each_ref().map(|signal| queue.insert(5, signal));
        old.grow(1);
        young.grow(5);
        assert_eq!(evictions(&signals), [true, false]);
    }

    #[test]
    fn none_is_evicted_within_its_grace() {
        let (queue, signals) = (EvictionQueue::new(1, Duration::MAX), [(); 2].map(|()| Arc::default()));
        let _places = signals.each_ref().map(|signal| queue.insert(1, signal));
        assert!(!queue.evict_oldest());
        assert_eq!(evictions(&signals), [false; 2]);
    }
}
