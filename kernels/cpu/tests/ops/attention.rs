use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array1, Array3, Array4, ArrayView3, s};
use text_generation_kernels::{Element, Precision, Span};

use crate::{assert_close, engines, random};

const BLOCK_SIZE: usize = 16;
const SCALE: f32 = 0.7;

/// `keys` and `values` are `[positions, key heads, width]`, and the queries are the last positions.
fn naive(queries: ArrayView3<f32>, keys: ArrayView3<f32>, values: ArrayView3<f32>) -> Array3<f32> {
    let (tokens, heads, _) = queries.dim();
    let mut out = Array3::zeros((tokens, heads, values.dim().2));
    for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head))) {
        let visible = s![..=keys.dim().0 - tokens + token, head / (heads / keys.dim().1), ..];
        let weights: Array1<f32> = (keys.slice(visible).dot(&queries.slice(s![token, head, ..])) * SCALE).exp();
        out.slice_mut(s![token, head, ..]).assign(&(weights.dot(&values.slice(visible)) / weights.sum()));
    }
    out
}

fn check<E: Element + Into<f32>>(heads: usize, key_heads: usize, width: usize, latent: Option<usize>) {
    let mut rng = Rng::with_seed(heads as u64);
    // A first token, a context in several pieces, a short chunk, and a chunk of several tasks.
    for (start, length) in [(0, 1), (530, 1), (31, 2), (5, 3), (20, 45)] {
        let end = start + length;
        let mut blocks: Vec<_> = (0..40).collect();
        rng.shuffle(&mut blocks);
        let slots: Vec<_> =
            (0..end).map(|at| (blocks[at / BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE) as i64).collect();
        let queries = random(&mut rng, (length, heads, width));
        let [keys, values] = [(); 2].map(|()| random(&mut rng, (end, key_heads, width)).mapv(|x| E::narrow(x).into()));
        let expected =
            naive(queries.view(), keys.view(), latent.map_or(values.view(), |n| keys.slice(s![.., .., ..n])));

        let spans = [Span { start, length, blocks }];
        for (isa, engine) in engines(Precision::Exact) {
            let [keys, values] = [&keys, &values].map(|rows| {
                let mut cache = Array4::from_elem((40, key_heads, BLOCK_SIZE, width), E::narrow(f32::NAN));
                engine.write_cache(rows.view(), &slots, cache.view_mut());
                cache
            });
            let values = latent.map_or(values.view(), |n| keys.slice(s![.., .., .., ..n]));
            let mut out = Array3::from_elem(expected.dim(), f32::NAN);
            engine.attention(queries.view(), (keys.view(), values), &spans, SCALE, None, out.view_mut());
            assert_close(out.view(), expected.view(), 1e-5, &format!("{isa}: {length} after {start}"));
        }
    }
}

#[test]
fn one_query_head_for_each_key_head() {
    check::<f32>(2, 2, 20, None);
}

#[test]
fn grouped_queries() {
    check::<bf16>(6, 2, 80, None);
}

#[test]
fn values_inside_the_keys() {
    check::<f16>(16, 1, 40, Some(27));
    check::<bf16>(2, 1, 40, Some(27));
}

#[test]
fn more_heads_than_a_task_takes() {
    check::<bf16>(130, 1, 8, Some(4));
}
