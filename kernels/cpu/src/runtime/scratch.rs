//! Working memory that is kept from one op to the next, and that no vector straddles a line of.

use bytemuck::{Pod, Zeroable};

use crate::isa::CACHE_LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; CACHE_LINE]);

#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// Holds whatever its last user left there.
    pub fn slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() * CACHE_LINE < bytes {
            self.0.resize(bytes.div_ceil(CACHE_LINE), Line::zeroed());
        }
        bytemuck::cast_slice_mut(&mut bytemuck::must_cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }
}
