//! Writing to the paged cache, and reading it back a tile at a time.

use std::iter::zip;
use std::ops::Range;

use ndarray::{ArrayView3, ArrayView4, ArrayViewMut4, Axis};

use crate::element::widen;
use crate::isa::{Cache, LANES, Simd, dispatch};
use crate::runtime::prefetch::Lookahead;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::{slice, slice_mut};
use crate::{Element, Engine};

pub const TILE_KEYS: usize = 32;
pub const STEPS_PER_LOAD: usize = 8;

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

    #[inline(always)]
    fn rows(&self, cache: &ArrayView3<'a, E>, positions: &Range<usize>, mut rows: &mut [&'a [E]]) {
        let (block_size, mut position) = (cache.dim().1, positions.start);
        while position < positions.end {
            let offset = position % block_size;
            let page = cache.index_axis_move(Axis(0), self.blocks[position / block_size]);
            let count = (block_size - offset).min(positions.end - position);
            for (index, row) in zip(offset.., rows.split_off_mut(..count).expect("the positions fit in a tile")) {
                *row = slice(page.index_axis_move(Axis(0), index));
            }
            position += count;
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
            .map_or_else(Lookahead::default, |start| {
                Lookahead::new(Cache::L2, start.cast(), rows * width * size_of::<E>())
            })
    }
}

impl<'a, E: Element> Context<'a, E> {
    /// Of a key and of a value.
    pub fn widths(&self) -> [usize; 2] {
        match self {
            Self::Paged(paged) => [paged.keys.dim().2, paged.values.dim().2],
            Self::Listed { rows, value_width } => [rows[0].len(), *value_width],
        }
    }

    /// As in absorbed latent attention.
    pub fn values_are_in_keys(&self) -> bool {
        let Self::Paged(Paged { keys, values, .. }) = self else { return true };
        (values.as_ptr(), values.strides()) == (keys.as_ptr(), keys.strides()) && values.dim().2 <= keys.dim().2
    }

    /// The keys and the values of a tile, where they are cached. The first ones fill up a short tile.
    #[inline(always)]
    pub fn rows(&self, positions: &Range<usize>) -> [[&'a [E]; TILE_KEYS]; 2] {
        let [mut keys, mut values] = [[&[][..]; TILE_KEYS]; 2];
        match self {
            Self::Paged(paged) => {
                paged.rows(&paged.keys, positions, &mut keys);
                paged.rows(&paged.values, positions, &mut values);
            }
            Self::Listed { rows, value_width } => {
                for ((key, value), row) in zip(&mut keys, &mut values).zip(&rows[positions.clone()]) {
                    (*key, *value) = (row, &row[..*value_width]);
                }
            }
        }
        for index in positions.len()..TILE_KEYS {
            (keys[index], values[index]) = (keys[0], values[0]);
        }
        [keys, values]
    }

    /// The keys and the values of the tile at `position`, unless they are listed.
    #[inline(always)]
    pub fn upcoming(&self, position: usize) -> [Lookahead; 2] {
        let Self::Paged(paged) = self else { return Default::default() };
        let values = (!self.values_are_in_keys()).then(|| paged.tile_at(&paged.values, position));
        [paged.tile_at(&paged.keys, position), values.unwrap_or_default()]
    }

    /// Listed rows lie apart, so each is prefetched as the one at `position`, a tile before it, is read.
    #[inline(always)]
    pub fn prefetch_listed<S: Simd>(&self, simd: S, position: usize) {
        if let Self::Listed { rows, .. } = self
            && let Some(&next) = rows.get(position + TILE_KEYS)
        {
            Lookahead::new(Cache::L2, next.as_ptr().cast(), size_of_val(next)).advance(simd);
        }
    }
}

/// Up to [`TILE_KEYS`] keys and values as `f32`, each row padded with zeros to whole vectors.
/// Rows past the last one loaded hold leftovers, which must not reach a result.
pub struct KeyTile<'a, 'c, E> {
    pub context: &'a Context<'c, E>,
    keys: &'a mut [Vector],
    /// Empty when the values are in the keys.
    values: &'a mut [Vector],
}

impl<'a, 'c, E: Element> KeyTile<'a, 'c, E> {
    pub fn new(context: &'a Context<'c, E>, [keys, values]: [&'a mut Scratch; 2]) -> Self {
        let [key_vectors, value_vectors] = context.widths().map(|width| TILE_KEYS * width.div_ceil(LANES));
        let values = values.slice(if context.values_are_in_keys() { 0 } else { value_vectors });
        Self { context, keys: keys.slice(key_vectors), values }
    }

    /// Returns the keys and the values. It takes [`STEPS_PER_LOAD`] steps of each of `upcoming`.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        positions: &Range<usize>,
        upcoming: &mut [Lookahead; 2],
    ) -> (&[Vector], &[Vector]) {
        let [keys, values] = self.context.rows(positions);
        let (key_vectors, value_vectors) = (self.keys.len() / TILE_KEYS, self.values.len() / TILE_KEYS);
        for index in 0..positions.len() {
            self.context.prefetch_listed(simd, positions.start + index);
            if index % (TILE_KEYS / STEPS_PER_LOAD) == 0 {
                upcoming[0].advance(simd);
                upcoming[1].advance(simd);
            }
            widen(simd, keys[index], &mut self.keys[index * key_vectors..]);
            if value_vectors > 0 {
                widen(simd, values[index], &mut self.values[index * value_vectors..]);
            }
        }
        (self.keys, if self.values.is_empty() { self.keys } else { self.values })
    }
}
