//! Tests of the lightning indexer, sparse attention and the KV compressor.

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array1, Array2, Array3, Array4, ArrayView1, ArrayView2, Axis, concatenate, s};
use text_generation_kernels::{
    BlockTables, CompressorWeights, Element, Engine, Isa, PagedCache, PagedCacheView, Precision, RopeStyle, Rotation,
};

use crate::{assert_close, engines, random, seeded};

const BLOCK_SIZE: usize = 16;
/// Six tokens of one sequence: padding, the first token, some that end a compression group and one that does not, and
/// one whose context has several splits.
const SEQ_LENS: [i64; 6] = [0, 1, 4, 20, 47, 700];
const TABLE_STARTS: [i64; 6] = [1; 6];

/// Random rows, and a paged cache that has them in shuffled blocks, with NaN everywhere else.
struct TestCache<E> {
    values: Array2<f32>,
    cache: Array4<E>,
    block_ids: Vec<i64>,
    compress_ratio: usize,
}

impl<E: Element + Into<f32>> TestCache<E> {
    fn new(rng: &mut Rng, head_dim: usize, compress_ratio: usize) -> Self {
        let values = random(rng, (700 / compress_ratio, head_dim)).mapv(|x| E::round_from(x).into());
        let cache = Array4::from_elem((50, 1, BLOCK_SIZE.div_ceil(compress_ratio), head_dim), E::round_from(f32::NAN));
        let mut paged = Self { values, cache, block_ids: (0..50).collect(), compress_ratio };
        rng.shuffle(&mut paged.block_ids);
        for (index, row) in paged.values.outer_iter().enumerate() {
            let (block, offset) = paged.locate(index);
            paged.cache.slice_mut(s![block, 0, offset, ..]).assign(&row.mapv(E::round_from));
        }
        paged
    }

    fn locate(&self, index: usize) -> (usize, usize) {
        let position = (index + 1) * self.compress_ratio - 1;
        (self.block_ids[1 + position / BLOCK_SIZE] as usize, position % BLOCK_SIZE / self.compress_ratio)
    }

    /// Returns the cache as the tokens from `first_token` on see it.
    fn view(&self, first_token: usize) -> PagedCacheView<'_, E> {
        let block_tables = BlockTables {
            seq_lens: &SEQ_LENS[first_token..],
            table_starts: &TABLE_STARTS[first_token..],
            block_ids: &self.block_ids,
            block_size: BLOCK_SIZE,
        };
        PagedCache {
            cache: self.cache.view(),
            block_tables,
            compress_ratio: self.compress_ratio,
            window: None,
            topk_indices: None,
        }
    }

    fn visible_rows(&self, token: usize) -> ArrayView2<'_, f32> {
        self.values.slice(s![..SEQ_LENS[token] as usize / self.compress_ratio, ..])
    }
}

fn valid_indices(topk_indices: ArrayView1<i32>) -> Vec<usize> {
    topk_indices.iter().filter_map(|&index| index.try_into().ok()).collect()
}

#[test]
fn the_indexer_selects_the_top_k_rows() {
    for (num_heads, head_dim, compress_ratio) in [(64, 32, 1), (5, 20, 3)] {
        let mut rng = seeded((num_heads, head_dim, compress_ratio));
        let keys = TestCache::<bf16>::new(&mut rng, head_dim, compress_ratio);
        let (queries, weights) = (random(&mut rng, (6, num_heads, head_dim)), random(&mut rng, (6, num_heads)));
        let mut expected = Array2::from_elem((6, 10), -1);
        for (token, mut expected) in expected.outer_iter_mut().enumerate() {
            let products = keys.visible_rows(token).dot(&queries.index_axis(Axis(0), token).t());
            let scores = products.mapv(|x| x.max(0.0)).dot(&weights.row(token));
            let mut best: Vec<_> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
            best.truncate(10);
            best.sort();
            expected.iter_mut().zip(best).for_each(|(expected, index)| *expected = index as i32);
        }
        for (isa, engine) in engines(Precision::Exact) {
            let mut topk_indices = Array2::zeros((6, 10));
            engine.indexer_topk(queries.view(), weights.view(), keys.view(0), topk_indices.view_mut());
            assert_eq!(topk_indices, expected, "{isa}");
        }
    }
}

#[test]
fn attention_over_a_sliding_window_and_top_k_rows() {
    let mut rng = seeded("window and entries");
    let (window, entries) = (TestCache::<f16>::new(&mut rng, 40, 1), TestCache::<f16>::new(&mut rng, 40, 4));
    // Each token selects every other entry that it sees, up to nine of them.
    let topk_indices = Array2::from_shape_fn((6, 9), |(token, i)| {
        let num_visible = entries.visible_rows(token).nrows();
        if 2 * i < num_visible { 2 * i as i32 } else { -1 }
    });
    let sources = [
        PagedCache { window: Some(600), ..window.view(0) },
        PagedCache { topk_indices: Some(topk_indices.view()), ..entries.view(0) },
    ];
    for num_heads in [3, 40] {
        let mut rng = seeded(num_heads);
        let (queries, sinks) = (random(&mut rng, (6, num_heads, 40)), random(&mut rng, num_heads));
        let mut expected = Array3::zeros((6, num_heads, 27));
        for (token, mut expected) in expected.outer_iter_mut().enumerate() {
            let window_start = (SEQ_LENS[token] as usize).saturating_sub(600);
            let in_window = window.visible_rows(token).slice_move(s![window_start.., ..]);
            let selected = entries.values.select(Axis(0), &valid_indices(topk_indices.row(token)));
            let keys = concatenate![Axis(0), in_window, selected];
            let probs = (queries.index_axis(Axis(0), token).dot(&keys.t()) * 0.7).exp();
            let totals = probs.sum_axis(Axis(1)) + sinks.exp();
            expected.assign(&(probs.dot(&keys.slice(s![.., ..27])) / totals.insert_axis(Axis(1))));
        }
        for (isa, engine) in engines(Precision::Exact) {
            let mut out = Array3::from_elem(expected.dim(), f32::NAN);
            engine.sparse_attention(queries.view(), &sources, 0.7, sinks.as_slice(), out.view_mut());
            assert_close(out.view(), expected.view(), 1e-5, &format!("{isa}: {num_heads} heads"));
        }
    }
}

#[test]
fn neither_other_tokens_nor_threads_change_a_bit() {
    for num_heads in [24, 48] {
        let mut rng = seeded(num_heads);
        let keys = TestCache::<bf16>::new(&mut rng, 32, 1);
        let (queries, weights) = (random(&mut rng, (6, num_heads, 32)), random(&mut rng, (6, num_heads)));
        let last_token = |engine: Engine, first_token: usize| {
            let (queries, weights) = (queries.slice(s![first_token.., .., ..]), weights.slice(s![first_token.., ..]));
            let mut topk_indices = Array2::zeros((6 - first_token, 600));
            let mut out = Array3::zeros(queries.dim());
            engine.indexer_topk(queries, weights, keys.view(first_token), topk_indices.view_mut());
            let sources = [PagedCache { topk_indices: Some(topk_indices.view()), ..keys.view(first_token) }];
            engine.sparse_attention(queries, &sources, 0.7, None, out.view_mut());
            out.slice_move(s![-1, .., ..])
        };
        for (isa, precision) in
            Isa::available().unwrap().into_iter().flat_map(|isa| [(isa, Precision::Exact), (isa, Precision::Rounded)])
        {
            let (together, alone) = (Engine::new(isa, 1, precision), Engine::new(isa, 7, precision));
            assert_eq!(last_token(together, 0), last_token(alone, 5), "{isa:?}, {precision:?}: {num_heads} heads");
        }
    }
}

#[test]
fn the_compressor_pools_groups_into_entries() {
    for (compress_ratio, num_groups) in [(4, 2), (20, 1)] {
        let mut rng = seeded((compress_ratio, num_groups));
        let projections = TestCache::<bf16>::new(&mut rng, 2 * num_groups * 20, 1);
        let entries = TestCache::<f32>::new(&mut rng, 20, compress_ratio);
        let (bias, weight) = (random(&mut rng, (compress_ratio, num_groups * 20)), random(&mut rng, 20));
        // RoPE rotates the last two values by a quarter turn.
        let (cos, sin) = (Array2::zeros((6, 1)), Array2::ones((6, 1)));
        let mut expected = entries.cache.clone();
        for end in SEQ_LENS.map(|end| end as usize).into_iter().filter(|&end| end > 0 && end % compress_ratio == 0) {
            let (mut sum, mut total) = (Array1::<f32>::zeros(20), Array1::<f32>::zeros(20));
            for position in end.saturating_sub(num_groups * compress_ratio)..end {
                let (values, gates) = projections.values.row(position).split_at(Axis(0), num_groups * 20);
                let half = if position < end - compress_ratio { s![..20] } else { s![-20..] };
                let probs = (&gates + &bias.row(position % compress_ratio)).exp();
                sum += &(&probs * &values).slice(half);
                total += &probs.slice(half);
            }
            let mean = sum / total;
            let mut entry = &mean / (mean.dot(&mean) / 20.0 + 0.1).sqrt() * &weight;
            (entry[18], entry[19]) = (-entry[19], entry[18]);
            let (block, offset) = entries.locate(end / compress_ratio - 1);
            expected.slice_mut(s![block, 0, offset, ..]).assign(&entry);
        }
        let weights = CompressorWeights { bias: bias.view(), weight: weight.as_slice().unwrap(), eps: 0.1 };
        let rotation = Rotation { cos: cos.view(), sin: sin.view(), style: RopeStyle::Interleaved };
        for (isa, engine) in engines(Precision::Exact) {
            let mut cache = entries.cache.clone();
            let block_tables = entries.view(0).block_tables;
            let rows =
                PagedCache { cache: cache.view_mut(), block_tables, compress_ratio, window: None, topk_indices: None };
            engine.compress(projections.view(0), &weights, rotation, rows);
            let [actual, expected] = [&cache, &expected].map(|cache| cache.mapv(|x| if x.is_nan() { 1.0 } else { x }));
            assert_close(actual.view(), expected.view(), 1e-5, &format!("{isa}: compress ratio {compress_ratio}"));
        }
    }
}
