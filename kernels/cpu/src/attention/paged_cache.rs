//! A paged cache as each token of a step sees it, for the sparse ops. It mirrors `text_generation_kernels.paging`.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayView4, Axis};

use crate::runtime::views::slice;

/// The block table of each token's sequence, with all the tables end to end.
#[derive(Clone, Copy)]
pub struct BlockTables<'a> {
    /// Token t sees the first `seq_lens[t]` positions of its sequence, ending with its own. Padding sees none.
    pub seq_lens: &'a [i64],
    /// Token t's sequence has position p in block `block_ids[table_starts[t] + p / block_size]`.
    pub table_starts: &'a [i64],
    pub block_ids: &'a [i64],
    pub block_size: usize,
}

/// A paged cache with one row for every `compress_ratio` positions, and the rule for which rows each token sees.
///
/// Row r belongs to position (r + 1) × `compress_ratio` - 1, and is stored in that position's block.
#[derive(Clone, Copy)]
pub struct PagedCache<'a, C> {
    /// A view of shape `[blocks, 1, ⌈block_size / compress_ratio⌉, head_dim]`.
    pub cache: C,
    pub block_tables: BlockTables<'a>,
    pub compress_ratio: usize,
    /// With a sliding window, a token sees only this many of its last rows.
    pub window: Option<usize>,
    /// With the indexer's result, `[tokens, top_k]` padded with -1, a token sees only those rows.
    pub topk_indices: Option<ArrayView2<'a, i32>>,
}

/// A read-only [`PagedCache`].
pub type PagedCacheView<'a, E> = PagedCache<'a, ArrayView4<'a, E>>;

/// The indices of the rows that one token sees.
pub enum VisibleRows<'a> {
    Range(Range<usize>),
    TopK(&'a [i32]),
}

impl VisibleRows<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::TopK(rows) => rows.len(),
        }
    }

    /// Returns the index in its sequence of the `n`th visible row.
    pub fn nth(&self, n: usize) -> usize {
        match self {
            Self::Range(rows) => rows.start + n,
            Self::TopK(rows) => rows[n] as usize,
        }
    }
}

impl<'a, E> PagedCacheView<'a, E> {
    /// Checks the shapes and the block tables' bounds. Block ids and top-k indices are checked as they are used.
    pub(super) fn check(&self, num_tokens: usize, head_dim: usize) {
        let BlockTables { seq_lens, table_starts, block_ids, block_size } = self.block_tables;
        assert!(block_size > 0 && self.compress_ratio > 0, "the block size and the compress ratio must be positive");
        let shape = (self.num_blocks(), 1, block_size.div_ceil(self.compress_ratio), head_dim);
        assert_eq!(self.cache.dim(), shape, "the cache has the wrong shape");
        assert_eq!([seq_lens.len(), table_starts.len()], [num_tokens; 2], "each token needs a block table");
        for (&seq_len, &start) in seq_lens.iter().zip(table_starts) {
            let table_fits = || start as usize + (seq_len as usize).div_ceil(block_size) <= block_ids.len();
            let is_valid = seq_len == 0 || (seq_len > 0 && start >= 0 && table_fits());
            assert!(is_valid, "a token's block table is outside the list of blocks");
        }
        assert!(self.window != Some(0), "a window must not be empty");
        if let Some(topk_indices) = self.topk_indices {
            assert!(self.window.is_none(), "rows cannot have both a window and top-k indices");
            assert_eq!(topk_indices.nrows(), num_tokens, "each token needs its top-k indices");
        }
    }

    #[inline]
    fn num_blocks(&self) -> usize {
        self.cache.len_of(Axis(0))
    }

    /// Returns how many rows of its sequence are complete at `token`.
    pub(super) fn num_rows(&self, token: usize) -> usize {
        self.block_tables.seq_lens[token] as usize / self.compress_ratio
    }

    pub(super) fn visible_rows(&self, token: usize) -> VisibleRows<'a> {
        let num_rows = self.num_rows(token);
        let Some(topk_indices) = self.topk_indices else {
            let window = self.window.unwrap_or(num_rows);
            return VisibleRows::Range(num_rows.saturating_sub(window)..num_rows);
        };
        let indices = slice(topk_indices.index_axis_move(Axis(0), token));
        let unpadded_len = indices.iter().rposition(|&index| index >= 0).map_or(0, |last| last + 1);
        VisibleRows::TopK(&indices[..unpadded_len])
    }

    /// Returns the block that holds row `index` of `token`'s sequence, and the row's offset in that block.
    #[inline]
    pub(super) fn locate(&self, token: usize, index: usize) -> (usize, usize) {
        let BlockTables { table_starts, block_ids, block_size, .. } = self.block_tables;
        assert!(index < self.num_rows(token), "a token cannot see a row that was chosen for it");
        let position = (index + 1) * self.compress_ratio - 1;
        let block = block_ids[table_starts[token] as usize + position / block_size] as usize;
        assert!(block < self.num_blocks(), "a block is outside the cache");
        (block, position % block_size / self.compress_ratio)
    }

    /// Returns row `index` of `token`'s sequence.
    #[inline]
    pub(super) fn row(&self, token: usize, index: usize) -> &'a [E] {
        let (block, offset) = self.locate(token, index);
        let rows = self.cache.index_axis_move(Axis(0), block).index_axis_move(Axis(0), 0);
        slice(rows.index_axis_move(Axis(0), offset))
    }
}
