//! The queries of one attention task, and the causal mask over them.

use std::ops::Range;

use ndarray::{ArrayView3, Axis};

use crate::isa::LANES;
use crate::runtime::views::slice;

/// The most query rows in one task.
pub const MAX_TASK_ROWS: usize = 8 * LANES;

/// The queries of consecutive tokens that share a KV head. A *query row* is one head of one token.
pub struct Queries<'a> {
    /// The shape is `[tokens, heads, head_dim]`.
    pub data: ArrayView3<'a, f32>,
    /// The position of the first token.
    pub position: usize,
    /// The softmax scale.
    pub scale: f32,
    /// The sliding window: how many positions a query sees, its own included.
    pub window: usize,
}

impl Queries<'_> {
    #[inline(always)]
    pub fn num_tokens(&self) -> usize {
        self.data.len_of(Axis(0))
    }

    #[inline(always)]
    fn num_heads(&self) -> usize {
        self.data.len_of(Axis(1))
    }

    #[inline(always)]
    pub fn num_rows(&self) -> usize {
        self.num_tokens() * self.num_heads()
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        let (token, head) = (row / self.num_heads(), row % self.num_heads());
        slice(self.data.index_axis(Axis(0), token).index_axis_move(Axis(0), head))
    }

    /// Returns the positions that a query row may see.
    #[inline(always)]
    pub fn visible(&self, row: usize) -> Range<usize> {
        let end = self.position + row / self.num_heads() + 1;
        end.saturating_sub(self.window)..end
    }
}

/// Returns the positions of `tile` that are `visible`, as indices into the tile.
#[inline(always)]
pub fn visible_in_tile(tile: &Range<usize>, visible: Range<usize>) -> Range<usize> {
    let index = |position: usize| position.clamp(tile.start, tile.end) - tile.start;
    index(visible.start)..index(visible.end)
}
