//! Writing to the paged cache, and reading it back a tile at a time.

use std::iter::zip;
use std::ops::Range;

use ndarray::{ArrayView3, ArrayView4, ArrayViewMut4, Axis};

use crate::element::widen;
use crate::isa::{LANES, Simd, dispatch};
use crate::lookahead::Lookahead;
use crate::scratch::Scratch;
use crate::views::{slice, slice_mut};
use crate::{Element, Engine};

pub const TILE_KEYS: usize = 32;
pub const KEYS_PER_PREFETCH: usize = 4;
/// The steps that a [`Lookahead`] takes in one pass over a tile.
pub const STEPS_PER_PASS: usize = TILE_KEYS / KEYS_PER_PREFETCH;

pub type Vector = [f32; LANES];

impl Engine {
    /// Stores token t of `x`, `[tokens, heads, width]`, at `slots[t]` = block × block size + offset
    /// of `cache`, `[blocks, heads, block size, width]`.
    pub fn write_cache<E: Element>(&self, x: ArrayView3<f32>, slots: &[i64], mut cache: ArrayViewMut4<E>) {
        let (_, heads, block_size, width) = cache.dim();
        assert_eq!(x.dim(), (slots.len(), heads, width));
        dispatch!(self.isa, |_| {
            for (x, &slot) in zip(x.outer_iter(), slots) {
                let block = cache.index_axis_mut(Axis(0), slot as usize / block_size);
                let mut heads = block.index_axis_move(Axis(1), slot as usize % block_size);
                for (from, to) in zip(x.rows(), heads.rows_mut()) {
                    for (&from, to) in zip(slice(from), slice_mut(to)) {
                        *to = E::narrow(from);
                    }
                }
            }
        })
    }
}

/// Where some queries' keys and values are.
pub enum Context<'a, E> {
    Paged(Paged<'a, E>),
    /// A position is an index into `rows`, of which there is at least one. A value is its key's start.
    Listed {
        rows: &'a [&'a [E]],
        value_width: usize,
    },
}

/// What one sequence has cached for one key head.
pub struct Paged<'a, E> {
    keys: ArrayView3<'a, E>,
    values: ArrayView3<'a, E>,
    blocks: &'a [usize],
}

impl<'a, E: Element> Paged<'a, E> {
    pub fn new(keys: ArrayView4<'a, E>, values: ArrayView4<'a, E>, head: usize, blocks: &'a [usize]) -> Self {
        Self { keys: keys.index_axis_move(Axis(1), head), values: values.index_axis_move(Axis(1), head), blocks }
    }

    /// As in absorbed latent attention.
    fn values_are_in_keys(&self) -> bool {
        (self.values.as_ptr(), self.values.strides()) == (self.keys.as_ptr(), self.keys.strides())
            && self.values.dim().2 <= self.keys.dim().2
    }

    /// Widens the rows of `cache` at `positions` into `tile`.
    #[inline(always)]
    fn read<S: Simd>(
        &self,
        simd: S,
        cache: &ArrayView3<E>,
        positions: &Range<usize>,
        tile: &mut [Vector],
        lookahead: &mut Lookahead,
    ) {
        let (_, block_size, width) = cache.dim();
        let (vectors, mut position) = (width.div_ceil(LANES), positions.start);
        while position < positions.end {
            let (index, offset) = (position / block_size, position % block_size);
            let rows = (block_size - offset).min(positions.end - position);
            let page = cache.index_axis(Axis(0), self.blocks[index]);
            let first = (position - positions.start) * vectors;
            let tile = tile[first..first + rows * vectors].chunks_exact_mut(vectors);
            for (index, (row, to)) in zip(page.outer_iter().skip(offset), tile).enumerate() {
                if index % KEYS_PER_PREFETCH == 0 {
                    lookahead.advance(simd);
                }
                widen(simd, slice(row), to);
            }
            position += rows;
        }
    }

    /// The rows of `cache` for a tile at `position`, as far as they lie together.
    #[inline(always)]
    fn tile_at(&self, cache: &ArrayView3<E>, position: usize) -> Lookahead {
        let (_, block_size, width) = cache.dim();
        let offset = position % block_size;
        let rows = if cache.strides()[1] == width as isize { TILE_KEYS.min(block_size - offset) } else { 1 };
        self.blocks
            .get(position / block_size)
            .and_then(|&block| cache.get_ptr((block, offset, 0)))
            .map_or_else(Lookahead::default, |start| Lookahead::new(start.cast(), rows * width * size_of::<E>()))
    }
}

/// Up to [`TILE_KEYS`] keys and values as `f32`, each row padded with zeros to whole vectors.
/// Rows past the last one loaded hold leftovers, which must not reach a result.
pub struct KeyTile<'a, 'c, E> {
    context: &'a Context<'c, E>,
    key_width: usize,
    value_width: usize,
    keys: &'a mut [Vector],
    /// Empty when the values are in the keys.
    values: &'a mut [Vector],
}

impl<'a, 'c, E: Element> KeyTile<'a, 'c, E> {
    pub fn new(context: &'a Context<'c, E>, [keys, values]: [&'a mut Scratch; 2]) -> Self {
        let (key_width, value_width, values_are_in_keys) = match context {
            Context::Paged(paged) => (paged.keys.dim().2, paged.values.dim().2, paged.values_are_in_keys()),
            Context::Listed { rows, value_width } => (rows[0].len(), *value_width, true),
        };
        let vectors = |width: usize| TILE_KEYS * width.div_ceil(LANES);
        let values = values.slice(if values_are_in_keys { 0 } else { vectors(value_width) });
        Self { context, key_width, value_width, keys: keys.slice(vectors(key_width)), values }
    }

    pub fn key_width(&self) -> usize {
        self.key_width
    }

    pub fn value_width(&self) -> usize {
        self.value_width
    }

    /// The keys and the values of the tile at `position`. Listed rows lie apart, so `load` fetches those.
    #[inline(always)]
    pub fn upcoming(&self, position: usize) -> [Lookahead; 2] {
        let Context::Paged(paged) = self.context else { return Default::default() };
        let values = if self.values.is_empty() { Lookahead::default() } else { paged.tile_at(&paged.values, position) };
        [paged.tile_at(&paged.keys, position), values]
    }

    /// Returns the keys and the values. It is one pass for each of `upcoming`.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        positions: &Range<usize>,
        upcoming: &mut [Lookahead; 2],
    ) -> (&[Vector], &[Vector]) {
        match self.context {
            Context::Paged(paged) => {
                paged.read(simd, &paged.keys, positions, self.keys, &mut upcoming[0]);
                if !self.values.is_empty() {
                    paged.read(simd, &paged.values, positions, self.values, &mut upcoming[1]);
                }
            }
            Context::Listed { rows, .. } => {
                for (position, to) in zip(positions.clone(), self.keys.chunks_exact_mut(self.key_width.div_ceil(LANES)))
                {
                    if let Some(&next) = rows.get(position + TILE_KEYS) {
                        Lookahead::new(next.as_ptr().cast(), size_of_val(next)).advance(simd);
                    }
                    widen(simd, rows[position], to);
                }
            }
        }
        (self.keys, if self.values.is_empty() { self.keys } else { self.values })
    }
}
