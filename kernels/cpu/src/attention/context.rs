//! The context of an attention task: its cached keys and values, which the kernels read a tile at a time.

use std::iter::zip;
use std::ops::Range;

use ndarray::{ArrayView3, ArrayView4, Axis};

use crate::element::{Element, widen};
use crate::isa::{CacheLevel, LANES, Simd};
use crate::runtime::prefetch::Prefetcher;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::slice;

/// The keys in a tile.
pub const TILE_KEYS: usize = 32;
/// How many times [`KvTile::load`] advances the prefetchers, for a full tile.
pub const PREFETCHES_PER_LOAD: usize = 8;

/// One vector of floats in memory.
pub type Vector = [f32; LANES];

/// The cached rows of a tile's keys, or those of its values.
pub type TileRows<'a, E> = [&'a [E]; TILE_KEYS];

/// The keys and values that some queries attend over, indexed by position.
pub enum Context<'a, E> {
    Paged(PagedContext<'a, E>),
    /// Rows that were gathered for sparse attention, of which there is at least one. A position is an index into
    /// `rows`. Each row is a key, and its first `v_head_dim` columns are the value.
    Gathered {
        rows: &'a [&'a [E]],
        v_head_dim: usize,
    },
}

/// One sequence's part of the paged KV cache, for one KV head.
pub struct PagedContext<'a, E> {
    /// The shape is `[blocks, block_size, head_dim]`.
    keys: ArrayView3<'a, E>,
    values: ArrayView3<'a, E>,
    block_table: &'a [usize],
}

/// The prefetchers for the next tile's keys and values.
#[derive(Default)]
pub struct TilePrefetchers {
    pub keys: Prefetcher,
    pub values: Prefetcher,
}

impl TilePrefetchers {
    #[inline(always)]
    pub fn spread_over(&mut self, num_advances: usize) {
        self.keys.spread_over(num_advances);
        self.values.spread_over(num_advances);
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        self.keys.advance(simd);
        self.values.advance(simd);
    }
}

impl<'a, E: Element> PagedContext<'a, E> {
    pub fn new(keys: ArrayView4<'a, E>, values: ArrayView4<'a, E>, kv_head: usize, block_table: &'a [usize]) -> Self {
        Self {
            keys: keys.index_axis_move(Axis(1), kv_head),
            values: values.index_axis_move(Axis(1), kv_head),
            block_table,
        }
    }

    /// Fills `rows` with the rows of `cache` at `positions`.
    #[inline(always)]
    fn look_up_rows(&self, cache: &ArrayView3<'a, E>, positions: &Range<usize>, mut rows: &mut [&'a [E]]) {
        let (_, block_size, _) = cache.dim();
        let mut position = positions.start;
        while position < positions.end {
            let offset = position % block_size;
            let block = cache.index_axis_move(Axis(0), self.block_table[position / block_size]);
            let num_rows = (block_size - offset).min(positions.end - position);
            for (index, row) in zip(offset.., rows.split_off_mut(..num_rows).expect("the positions fit in a tile")) {
                *row = slice(block.index_axis_move(Axis(0), index));
            }
            position += num_rows;
        }
    }

    /// Returns a prefetcher for the tile of `cache` that starts at `position`, as far as its rows are contiguous.
    #[inline(always)]
    fn prefetcher(&self, cache: &ArrayView3<E>, position: usize) -> Prefetcher {
        let (_, block_size, row_len) = cache.dim();
        let offset = position % block_size;
        let is_contiguous = cache.strides()[1] == row_len as isize;
        let num_rows = if is_contiguous { TILE_KEYS.min(block_size - offset) } else { 1 };
        self.block_table
            .get(position / block_size)
            .and_then(|&block| cache.get_ptr((block, offset, 0)))
            .map_or_else(Prefetcher::default, |start| {
                Prefetcher::new(CacheLevel::L2, start.cast(), num_rows * row_len * size_of::<E>())
            })
    }
}

impl<'a, E: Element> Context<'a, E> {
    /// Returns the size of a key.
    pub fn head_dim(&self) -> usize {
        match self {
            Self::Paged(paged) => paged.keys.len_of(Axis(2)),
            Self::Gathered { rows, .. } => rows[0].len(),
        }
    }

    /// Returns the size of a value.
    pub fn v_head_dim(&self) -> usize {
        match self {
            Self::Paged(paged) => paged.values.len_of(Axis(2)),
            Self::Gathered { v_head_dim, .. } => *v_head_dim,
        }
    }

    /// Returns true if each value is the first columns of its key, as in absorbed MLA.
    pub fn values_are_in_keys(&self) -> bool {
        let Self::Paged(PagedContext { keys, values, .. }) = self else { return true };
        values.as_ptr() == keys.as_ptr() && values.strides() == keys.strides() && self.v_head_dim() <= self.head_dim()
    }

    /// Returns the keys and the values of a tile, in place. A short tile is padded by repeating its first row.
    #[inline(always)]
    pub fn tile_rows(&self, positions: &Range<usize>) -> [TileRows<'a, E>; 2] {
        let [mut keys, mut values] = [[&[][..]; TILE_KEYS]; 2];
        match self {
            Self::Paged(paged) => {
                paged.look_up_rows(&paged.keys, positions, &mut keys);
                paged.look_up_rows(&paged.values, positions, &mut values);
            }
            Self::Gathered { rows, v_head_dim } => {
                for ((key, value), row) in zip(&mut keys, &mut values).zip(&rows[positions.clone()]) {
                    *key = row;
                    *value = &row[..*v_head_dim];
                }
            }
        }
        for index in positions.len()..TILE_KEYS {
            keys[index] = keys[0];
            values[index] = values[0];
        }
        [keys, values]
    }

    /// Returns prefetchers for the tile that starts at `position`. For gathered rows they fetch nothing.
    #[inline(always)]
    pub fn prefetchers(&self, position: usize) -> TilePrefetchers {
        let Self::Paged(paged) = self else { return TilePrefetchers::default() };
        let values = (!self.values_are_in_keys()).then(|| paged.prefetcher(&paged.values, position));
        TilePrefetchers { keys: paged.prefetcher(&paged.keys, position), values: values.unwrap_or_default() }
    }

    /// Prefetches the gathered row that is one tile after `position`. Such rows are scattered, and fetched one by one.
    #[inline(always)]
    pub fn prefetch_gathered<S: Simd>(&self, simd: S, position: usize) {
        if let Self::Gathered { rows, .. } = self
            && let Some(&next) = rows.get(position + TILE_KEYS)
        {
            Prefetcher::new(CacheLevel::L2, next.as_ptr().cast(), size_of_val(next)).advance(simd);
        }
    }
}

/// A buffer for one tile of keys and values as `f32`, with each row padded with zeros to whole vectors.
///
/// The rows past the last one loaded hold stale data, which must not reach a result.
pub struct KvTile<'a, 'c, E> {
    pub context: &'a Context<'c, E>,
    keys: &'a mut [Vector],
    /// This is empty when the values are in the keys.
    values: &'a mut [Vector],
}

impl<'a, 'c, E: Element> KvTile<'a, 'c, E> {
    pub fn new(context: &'a Context<'c, E>, key_scratch: &'a mut Scratch, value_scratch: &'a mut Scratch) -> Self {
        let key_vectors = context.head_dim().div_ceil(LANES);
        let value_vectors = if context.values_are_in_keys() { 0 } else { context.v_head_dim().div_ceil(LANES) };
        let keys = key_scratch.slice(TILE_KEYS * key_vectors);
        let values = value_scratch.slice(TILE_KEYS * value_vectors);
        Self { context, keys, values }
    }

    /// Widens the rows at `positions` into the buffer, and returns the keys and the values.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        positions: &Range<usize>,
        next_tile: &mut TilePrefetchers,
    ) -> (&[Vector], &[Vector]) {
        let [keys, values] = self.context.tile_rows(positions);
        let key_vectors = self.keys.len() / TILE_KEYS;
        let value_vectors = self.values.len() / TILE_KEYS;
        for index in 0..positions.len() {
            self.context.prefetch_gathered(simd, positions.start + index);
            if index % (TILE_KEYS / PREFETCHES_PER_LOAD) == 0 {
                next_tile.advance(simd);
            }
            widen(simd, keys[index], &mut self.keys[index * key_vectors..]);
            if value_vectors > 0 {
                widen(simd, values[index], &mut self.values[index * value_vectors..]);
            }
        }
        (self.keys, if self.values.is_empty() { self.keys } else { self.values })
    }
}
