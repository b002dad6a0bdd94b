//! The arena that packed weights are allocated from: large mappings, so that they sit on huge pages.
//!
//! Decoding reads every weight once for each token, and on small pages that is bound by TLB misses.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::isa::CACHE_LINE;

/// The minimum size of a mapping. Its unused end is never touched, and so takes no memory.
const MAPPING_BYTES: usize = 256 << 20;

/// The mapping that buffers are being allocated from, and how many of its bytes are taken.
static CURRENT: Mutex<Option<(Arc<MmapRaw>, usize)>> = Mutex::new(None);

/// An owned slice in the arena, aligned to a cache line. A mapping is freed when its last buffer is dropped.
pub struct Buffer<T> {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Self {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let bytes = size_of::<T>().checked_mul(len).expect("the size fits").next_multiple_of(CACHE_LINE);
        let mut current = CURRENT.lock().unwrap();
        let with_room = current.take().filter(|(mapping, taken)| bytes <= mapping.len() - taken);
        let (mapping, offset) = with_room.unwrap_or_else(|| (Arc::new(map_huge_pages(bytes.max(MAPPING_BYTES))), 0));
        *current = Some((Arc::clone(&mapping), offset + bytes));
        Self { mapping, offset, len, element: PhantomData }
    }

    pub fn collect(items: impl ExactSizeIterator<Item = T>) -> Self {
        let mut buffer = Self::zeroed(items.len());
        buffer.iter_mut().zip(items).for_each(|(to, item)| *to = item);
        buffer
    }

    pub fn num_bytes(&self) -> usize {
        size_of::<T>() * self.len
    }

    fn start(&self) -> *mut T {
        self.mapping.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

fn map_huge_pages(bytes: usize) -> MmapRaw {
    let mapping = MmapOptions::new().len(bytes).map_anon().expect("out of memory for the weights");
    // This is only a hint, and it fails where the kernel has no transparent huge pages.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    mapping.into()
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` gave this aligned range of the mapping to no other buffer, the mapping
        // lives as long as `self`, and any bytes are a valid `T`.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
