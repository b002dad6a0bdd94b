//! The arena that packed weights are allocated from: large mappings, so that they sit on huge pages.
//!
//! Decoding reads every weight once for each token, and on small pages that is bound by TLB misses. A freed buffer's
//! memory is used again, so an expert cache can replace its contents for ever with no page fault.

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::Mutex;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::isa::CACHE_LINE;

/// The minimum size of a mapping. Its unused end is never touched, and so takes no memory.
const MAPPING_BYTES: usize = 256 << 20;

static ARENA: Mutex<Arena> = Mutex::new(Arena::new());

/// A best-fit allocator of address ranges, which merges neighbouring holes.
struct Arena {
    /// Each mapping, by its first address.
    mappings: BTreeMap<usize, Mapping>,
    /// The end of each hole, by its first address. A hole is memory that has been used and freed.
    holes: BTreeMap<usize, usize>,
    /// The size and the first address of each hole.
    holes_by_size: BTreeSet<(usize, usize)>,
}

struct Mapping {
    memory: MmapRaw,
    /// The bytes from its start that have ever been allocated.
    used_bytes: usize,
}

impl Arena {
    const fn new() -> Self {
        Self { mappings: BTreeMap::new(), holes: BTreeMap::new(), holes_by_size: BTreeSet::new() }
    }

    /// Returns the address of `bytes` bytes. Untouched memory is taken only if no hole is large enough.
    fn allocate(&mut self, bytes: usize) -> usize {
        if let Some(&(size, start)) = self.holes_by_size.range((bytes, 0)..).next() {
            self.remove_hole(start..start + size);
            if size > bytes {
                self.add_hole(start + bytes..start + size);
            }
            return start;
        }
        let has_room = |mapping: &Mapping| mapping.memory.len() - mapping.used_bytes >= bytes;
        if let Some((start, mapping)) = self.mappings.iter_mut().find(|(_, mapping)| has_room(mapping)) {
            mapping.used_bytes += bytes;
            return start + mapping.used_bytes - bytes;
        }
        let memory = map_huge_pages(bytes.max(MAPPING_BYTES));
        let start = memory.as_mut_ptr().expose_provenance();
        self.mappings.insert(start, Mapping { memory, used_bytes: bytes });
        start
    }

    fn free(&mut self, mut hole: Range<usize>) {
        let (&start, mapping) = self.mappings.range(..=hole.start).next_back().expect("a buffer lies in a mapping");
        let used = start..start + mapping.used_bytes;
        if let Some((&start, &end)) = self.holes.range(used.start..hole.start).next_back()
            && end == hole.start
        {
            self.remove_hole(start..end);
            hole.start = start;
        }
        if let Some(&end) = self.holes.get(&hole.end).filter(|_| hole.end < used.end) {
            self.remove_hole(hole.end..end);
            hole.end = end;
        }
        if hole == used {
            self.mappings.remove(&used.start);
        } else {
            self.add_hole(hole);
        }
    }

    fn used_bytes(&self) -> usize {
        self.mappings.values().map(|mapping| mapping.used_bytes).sum()
    }

    fn add_hole(&mut self, hole: Range<usize>) {
        self.holes.insert(hole.start, hole.end);
        self.holes_by_size.insert((hole.len(), hole.start));
    }

    fn remove_hole(&mut self, hole: Range<usize>) {
        self.holes.remove(&hole.start);
        self.holes_by_size.remove(&(hole.len(), hole.start));
    }
}

/// Returns the memory that the arena has taken, which is that of its buffers and of the holes between them.
pub fn arena_bytes() -> usize {
    lock_arena().used_bytes()
}

fn map_huge_pages(bytes: usize) -> MmapRaw {
    let mapping = MmapOptions::new().len(bytes).map_anon().expect("out of memory for the weights");
    // This is only a hint, and it fails where the kernel has no transparent huge pages.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    mapping.into()
}

/// An owned slice in the arena, aligned to a cache line. A mapping is freed when its last buffer is dropped.
pub struct Buffer<T> {
    addresses: Range<usize>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// Returns a buffer that holds zeros, or whatever an earlier buffer left there.
    pub fn uninitialized(len: usize) -> Self {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes = size_of::<T>().checked_mul(len).expect("the size fits").max(1).next_multiple_of(CACHE_LINE);
        let start = lock_arena().allocate(bytes);
        Self { addresses: start..start + bytes, len, element: PhantomData }
    }

    pub fn collect(items: impl ExactSizeIterator<Item = T>) -> Self {
        let mut buffer = Self::uninitialized(items.len());
        buffer.iter_mut().zip(items).for_each(|(to, item)| *to = item);
        buffer
    }

    pub fn num_bytes(&self) -> usize {
        size_of::<T>() * self.len
    }

    fn start(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.addresses.start)
    }
}

/// A failure to map memory poisons the lock, but leaves the arena as it was.
fn lock_arena() -> std::sync::MutexGuard<'static, Arena> {
    ARENA.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        lock_arena().free(self.addresses.clone());
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave this aligned range to no other buffer, and keeps its mapping until `self` is dropped.
        // Mapped memory is always initialised, and any bytes are a valid `T`.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The buffers of an expert in Q4_K, in Q4_K with a Q6_K projection, and in FP8.
    const EXPERT_SIZES: [&[usize]; 3] = [
        &[1_446_144, 90_112, 90_112, 22_528, 22_528, 1_446_144, 90_112, 90_112, 22_528, 22_528, 1_806_592, 180_224],
        &[1_446_144, 90_112, 90_112, 22_528, 22_528, 1_446_144, 90_112, 90_112, 22_528, 22_528, 2_167_040, 180_224],
        &[2_887_936, 90_112, 2816, 2_887_936, 90_112, 2816, 2_887_936, 90_112, 2816],
    ];

    #[test]
    fn replacing_experts_at_random_overlaps_nothing_and_leaves_bounded_holes() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut arena = Arena::new();
        let mut experts: Vec<Vec<Range<usize>>> = Vec::new();
        let budget = 1 << 30;
        for _ in 0..20_000 {
            let sizes = EXPERT_SIZES[rng.usize(..EXPERT_SIZES.len())];
            while experts.iter().flatten().map(Range::len).chain(sizes.iter().copied()).sum::<usize>() > budget {
                experts.swap_remove(rng.usize(..experts.len())).into_iter().for_each(|buffer| arena.free(buffer));
            }
            let allocate = |&size: &usize| {
                let start = arena.allocate(size);
                start..start + size
            };
            experts.push(sizes.iter().map(allocate).collect());
        }
        // The expert store shrinks its cache to make up for holes, and can do so for up to a quarter.
        assert!(arena.used_bytes() < budget + budget / 4, "{}", arena.used_bytes());

        let mut buffers: Vec<_> = experts.into_iter().flatten().collect();
        buffers.sort_by_key(|buffer| buffer.start);
        assert!(buffers.windows(2).all(|pair| pair[0].end <= pair[1].start));
        rng.shuffle(&mut buffers);
        buffers.into_iter().for_each(|buffer| arena.free(buffer));
        assert!(arena.mappings.is_empty() && arena.holes.is_empty() && arena.holes_by_size.is_empty());
    }
}
