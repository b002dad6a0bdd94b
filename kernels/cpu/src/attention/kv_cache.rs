//! Writing to the paged KV cache.

use std::iter::zip;

use ndarray::{ArrayView3, ArrayViewMut4, Axis};

use crate::element::Element;
use crate::engine::Engine;
use crate::isa::dispatch;
use crate::runtime::views::{slice, slice_mut};

impl Engine {
    /// Stores `x`, `[tokens, heads, head_dim]`, in `cache`, `[blocks, heads, block_size, head_dim]`.
    ///
    /// Token t goes to `slot_mapping[t]`, which is its block × `block_size` + its offset in the block.
    pub fn write_cache<E: Element>(&self, x: ArrayView3<f32>, slot_mapping: &[i64], mut cache: ArrayViewMut4<E>) {
        let (_, num_heads, block_size, head_dim) = cache.dim();
        assert_eq!(x.dim(), (slot_mapping.len(), num_heads, head_dim));
        dispatch!(self.isa, |_| {
            for (x, &slot) in zip(x.outer_iter(), slot_mapping) {
                let block = cache.index_axis_mut(Axis(0), slot as usize / block_size);
                let mut heads = block.index_axis_move(Axis(1), slot as usize % block_size);
                for (from, to) in zip(x.rows(), heads.rows_mut()) {
                    for (&from, to) in zip(slice(from), slice_mut(to)) {
                        *to = E::round_from(from);
                    }
                }
            }
        })
    }
}
