//! Scratch memory, which a thread keeps from one op to the next.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable};

use crate::isa::CACHE_LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; CACHE_LINE]);

/// A reusable buffer that grows on demand. It is aligned so that no vector straddles two cache lines.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// Returns `len` items, which hold whatever the last user left there.
    #[inline(always)]
    pub fn slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() * CACHE_LINE < bytes {
            self.0.resize(bytes.div_ceil(CACHE_LINE), Line::zeroed());
        }
        bytemuck::cast_slice_mut(&mut bytemuck::must_cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }
}

/// Calls `pack` with this thread's scratch memory for packing weights.
pub fn with_packing_scratch<R>(pack: impl FnOnce(&mut Scratch) -> R) -> R {
    thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
    SCRATCH.with_borrow_mut(pack)
}
