//! Attention over a paged cache: causal here, and over some of its rows in `sparse`.
//!
//! Query heads that share a key head are processed together, so that each cached row is read once
//! for all of them. Keys are taken a tile at a time with a running softmax.

pub mod compressor;
mod few_queries;
mod indexer;
mod kv_cache;
mod many_queries;
mod mla;
pub mod paged_cache;
mod sparse;
mod split_kv;

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use ndarray::{Array2, ArrayView3, ArrayView4, ArrayViewMut3, Axis, s};

use self::kv_cache::{Context, KeyTile, Paged};
use crate::attention::split_kv::{Job, cut};
use crate::isa::{LANES, dispatch};
use crate::math::exp;
use crate::runtime::scratch::Scratch;
use crate::runtime::views::{slice, slice_mut};
use crate::{Element, Engine, Precision};

/// The most query rows, tokens times heads, in a task.
const TASK_ROWS: usize = 8 * LANES;
/// A lone token's context is cut into pieces of this many keys, so that threads can share it.
const PIECE_KEYS: usize = 512;

/// Consecutive tokens of one sequence. The spans of a step lie end to end in its rows.
pub struct Span {
    /// The position of the first token.
    pub start: usize,
    pub length: usize,
    /// Position p is cached in block `blocks[p / block size]`.
    pub blocks: Vec<usize>,
}

/// Queries that share a key head: `[tokens, heads, width]`, from `position` on.
struct Queries<'a> {
    values: ArrayView3<'a, f32>,
    position: usize,
    scale: f32,
    /// How many positions a query sees, its own included.
    window: usize,
}

impl Queries<'_> {
    fn rows(&self) -> usize {
        self.values.dim().0 * self.values.dim().1
    }

    /// A row's values, and the positions that it may see.
    #[inline(always)]
    fn row(&self, row: usize) -> (&[f32], Range<usize>) {
        let (token, head) = (row / self.values.dim().1, row % self.values.dim().1);
        let end = self.position + token + 1;
        (
            slice(self.values.index_axis(Axis(0), token).index_axis_move(Axis(0), head)),
            end.saturating_sub(self.window)..end,
        )
    }
}

/// Attention over some of the keys, for each query row.
struct Partial {
    /// The largest score.
    largest: Vec<f32>,
    /// The sum of exp(score - largest).
    total: Vec<f32>,
    /// The values, summed with those same weights.
    weighted: Array2<f32>,
}

thread_local!(static SCRATCH: RefCell<[Scratch; 4]> = RefCell::default());

impl Engine {
    /// `queries` and `out` are `[tokens, heads, width]`. `keys` and `values` are
    /// `[blocks, key heads, block size, width]`, and `values` may be the first columns of `keys`.
    /// With a `window`, a query sees only that many positions, its own included.
    /// Only positions up to each span's last are read, so the rest of a block may hold anything.
    pub fn attention<E: Element>(
        &self,
        queries: ArrayView3<f32>,
        (keys, values): (ArrayView4<E>, ArrayView4<E>),
        spans: &[Span],
        scale: f32,
        window: Option<usize>,
        mut out: ArrayViewMut3<f32>,
    ) {
        let (tokens, heads, width) = queries.dim();
        let (blocks, key_heads, block_size, value_width) = values.dim();
        assert_eq!((keys.dim(), out.dim()), ((blocks, key_heads, block_size, width), (tokens, heads, value_width)));
        assert_eq!(spans.iter().map(|span| span.length).sum::<usize>(), tokens, "the spans must cover the queries");
        assert!(heads.is_multiple_of(key_heads), "key heads must have equal shares of the query heads");
        let group = heads / key_heads;
        let (task_tokens, task_heads) = ((TASK_ROWS / group).max(1), group.min(TASK_ROWS));

        let (mut jobs, mut first_row) = (Vec::new(), 0);
        for span in spans {
            let (span_out, rest) = out.split_at(Axis(0), span.length);
            for (key_head, out) in span_out.into_axis_chunks_iter_mut(Axis(1), group).enumerate() {
                for (i, out) in out.into_axis_chunks_iter_mut(Axis(1), task_heads).enumerate() {
                    // The last tokens see the most keys, so they go first.
                    for (j, out) in out.into_axis_chunks_iter_mut(Axis(0), task_tokens).enumerate().rev() {
                        let (row, head) = (first_row + j * task_tokens, key_head * group + i * task_heads);
                        let own = queries.slice(s![row..row + out.dim().0, head..head + out.dim().1, ..]);
                        let position = span.start + j * task_tokens;
                        let queries = Queries { values: own, position, scale, window: window.unwrap_or(usize::MAX) };
                        let positions = queries.row(0).1.start..position + out.dim().0;
                        let size = if span.length == 1 { PIECE_KEYS } else { positions.end };
                        let context = Context::Paged(Paged::new(keys, values, key_head, &span.blocks));
                        jobs.push(Job { input: (queries, context), pieces: cut(positions, size).collect(), out });
                    }
                }
            }
            (out, first_row) = (rest, first_row + span.length);
        }

        self.run_pieces(
            jobs,
            |(queries, context), piece| self.attend(queries, context, piece),
            |_, out, partials| self.merge(&partials, None, out),
        );
    }

    fn attend<E: Element>(&self, queries: &Queries, context: &Context<E>, positions: Range<usize>) -> Partial {
        SCRATCH.with_borrow_mut(|[keys, values, first, second]| {
            if few_queries::suits(queries, context) {
                return dispatch!(self.isa, |simd| few_queries::attend(
                    simd,
                    queries,
                    context,
                    positions,
                    [first, second]
                ));
            }
            dispatch!(self.isa, |simd| {
                if self.precision == Precision::Rounded && mla::suits(simd, queries, context) {
                    return mla::attend(simd, queries, context, positions, [keys, values, first, second]);
                }
                let tile = KeyTile::new(context, [keys, values]);
                match queries.rows() {
                    ..=LANES => many_queries::attend::<_, E, 1>(simd, queries, tile, positions, [first, second]),
                    _ => many_queries::attend::<_, E, 2>(simd, queries, tile, positions, [first, second]),
                }
            })
        })
    }

    /// Writes the result of all of a context's pieces, and of a sink for each row.
    fn merge(&self, pieces: &[Partial], sinks: Option<&[f32]>, out: &mut ArrayViewMut3<f32>) {
        dispatch!(self.isa, |_| {
            for (row, out) in out.rows_mut().into_iter().enumerate() {
                let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[row]);
                let largest = pieces.iter().fold(sink, |largest, piece| largest.max(piece.largest[row]));
                let share = |piece: &Partial| exp(piece.largest[row] - largest);
                let total = pieces.iter().fold(exp(sink - largest), |sum, piece| sum + piece.total[row] * share(piece));
                let out = slice_mut(out);
                out.fill(0.0);
                for piece in pieces {
                    let weight = share(piece) / total;
                    for (out, value) in zip(&mut *out, slice(piece.weighted.row(row))) {
                        *out += weight * value;
                    }
                }
            }
        })
    }
}

/// The part of a tile at `positions` that is among `visible`, as indices into the tile.
#[inline(always)]
fn visible_part(positions: &Range<usize>, visible: Range<usize>) -> Range<usize> {
    let index = |position: usize| position.clamp(positions.start, positions.end) - positions.start;
    index(visible.start)..index(visible.end)
}
