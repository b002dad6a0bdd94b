//! The choice of attention kernel for one split: `few_queries`, `mla` or `many_queries`.

use std::ops::Range;

use super::context::{Context, KvTile};
use super::queries::Queries;
use super::scratch::{AttentionScratch, SCRATCH};
use super::split_kv::PartialAttention;
use super::{few_queries, many_queries, mla};
use crate::element::Element;
use crate::engine::{Engine, Precision};
use crate::isa::{LANES, dispatch};

impl Engine {
    /// Computes the attention of `queries` over some `positions` of `context`, with the first kernel that applies.
    pub(super) fn attend_split<E: Element>(
        &self,
        queries: &Queries,
        context: &Context<E>,
        positions: Range<usize>,
    ) -> PartialAttention {
        SCRATCH.with_borrow_mut(|scratch| {
            if few_queries::supports(queries, context) {
                return dispatch!(self.isa, |simd| few_queries::attend(simd, queries, context, positions, scratch));
            }
            dispatch!(self.isa, |simd| {
                if self.precision == Precision::Rounded && mla::supports(simd, queries, context) {
                    return mla::attend(simd, queries, context, positions, scratch);
                }
                let AttentionScratch { keys, values, queries: query_scratch, accumulators } = scratch;
                let tile = KvTile::new(context, keys, values);
                match queries.num_rows() {
                    ..=LANES => {
                        many_queries::attend::<_, E, 1>(simd, queries, tile, positions, query_scratch, accumulators)
                    }
                    _ => many_queries::attend::<_, E, 2>(simd, queries, tile, positions, query_scratch, accumulators),
                }
            })
        })
    }
}
