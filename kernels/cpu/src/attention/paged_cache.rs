//! Caches as each token of a step sees them. `text_generation_kernels.paging` describes the fields.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayView4, Axis};

use crate::runtime::views::slice;

#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub ends: &'a [i64],
    pub firsts: &'a [i64],
    pub blocks: &'a [i64],
    pub block_size: usize,
}

/// `C` is a view of the cache.
#[derive(Clone, Copy)]
pub struct Rows<'a, C> {
    pub cache: C,
    pub places: Places<'a>,
    pub stride: usize,
    pub window: Option<usize>,
    pub chosen: Option<ArrayView2<'a, i32>>,
}

pub type RowsView<'a, E> = Rows<'a, ArrayView4<'a, E>>;

/// The numbers of the rows that a token sees.
pub enum Seen<'a> {
    Run(Range<usize>),
    Chosen(&'a [i32]),
}

impl Seen<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::Chosen(numbers) => numbers.len(),
        }
    }

    pub fn number(&self, index: usize) -> usize {
        match self {
            Self::Run(run) => run.start + index,
            Self::Chosen(numbers) => numbers[index] as usize,
        }
    }
}

impl<'a, E> RowsView<'a, E> {
    /// Checks all but the blocks' and the chosen rows' numbers, which are checked as they are used.
    pub(crate) fn check(&self, tokens: usize, width: usize) {
        let Places { ends, firsts, blocks, block_size } = self.places;
        assert!(block_size > 0 && self.stride > 0, "the block size and the stride must be positive");
        let shape = (self.cache.dim().0, 1, block_size.div_ceil(self.stride), width);
        assert_eq!(self.cache.dim(), shape, "the cache has the wrong shape");
        assert_eq!([ends.len(), firsts.len()], [tokens; 2], "each token needs a place");
        for (&end, &first) in ends.iter().zip(firsts) {
            let is_listed = || first as usize + (end as usize).div_ceil(block_size) <= blocks.len();
            assert!(end == 0 || end > 0 && first >= 0 && is_listed(), "a token's place is outside the list of blocks");
        }
        assert!(self.window != Some(0), "a window must not be empty");
        if let Some(chosen) = self.chosen {
            assert!(self.window.is_none(), "rows cannot have both a window and a choice");
            assert_eq!(chosen.nrows(), tokens, "each token needs its chosen rows");
        }
    }

    /// How many rows are complete at `token`.
    pub(crate) fn count(&self, token: usize) -> usize {
        self.places.ends[token] as usize / self.stride
    }

    pub(crate) fn seen(&self, token: usize) -> Seen<'a> {
        let count = self.count(token);
        let Some(chosen) = self.chosen else {
            return Seen::Run(count.saturating_sub(self.window.unwrap_or(count))..count);
        };
        let numbers = slice(chosen.index_axis_move(Axis(0), token));
        Seen::Chosen(&numbers[..numbers.iter().rposition(|&number| number >= 0).map_or(0, |last| last + 1)])
    }

    /// The block that holds a row of `token`'s sequence, and the row's offset in it.
    #[inline]
    pub(crate) fn locate(&self, token: usize, number: usize) -> (usize, usize) {
        let Places { firsts, blocks, block_size, .. } = self.places;
        assert!(number < self.count(token), "a token cannot see a row that was chosen for it");
        let position = (number + 1) * self.stride - 1;
        let block = blocks[firsts[token] as usize + position / block_size] as usize;
        assert!(block < self.cache.dim().0, "a block is outside the cache");
        (block, position % block_size / self.stride)
    }

    #[inline]
    pub(crate) fn row(&self, token: usize, number: usize) -> &'a [E] {
        let (block, offset) = self.locate(token, number);
        let page = self.cache.index_axis_move(Axis(0), block).index_axis_move(Axis(0), 0);
        slice(page.index_axis_move(Axis(0), offset))
    }
}
