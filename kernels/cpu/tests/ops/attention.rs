use half::{bf16, f16};
use ndarray::{Array1, Array3, Array4, ArrayView3, s};
use text_generation_kernels::{Element, Engine, Precision, Span};

use crate::{assert_close, engines, random, seeded};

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
    check_in::<E>(Precision::Exact, 1e-5, heads, key_heads, width, latent)
}

fn check_in<E: Element + Into<f32>>(
    precision: Precision,
    tolerance: f32,
    heads: usize,
    key_heads: usize,
    width: usize,
    latent: Option<usize>,
) {
    // A first token, a context in several pieces, a short chunk, and a chunk of several tasks.
    for (start, length) in [(0, 1), (530, 1), (31, 2), (5, 3), (20, 45)] {
        let mut rng = seeded((heads, key_heads, width, latent, start, length));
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
        for (isa, engine) in engines(precision) {
            let [keys, values] = [&keys, &values].map(|rows| {
                let mut cache = Array4::from_elem((40, key_heads, BLOCK_SIZE, width), E::narrow(f32::NAN));
                engine.write_cache(rows.view(), &slots, cache.view_mut());
                cache
            });
            let values = latent.map_or(values.view(), |n| keys.slice(s![.., .., .., ..n]));
            let mut out = Array3::from_elem(expected.dim(), f32::NAN);
            engine.attention(queries.view(), (keys.view(), values), &spans, SCALE, None, out.view_mut());
            assert_close(out.view(), expected.view(), tolerance, &format!("{isa}: {length} after {start}"));
        }
    }
}

#[test]
fn one_query_head_for_each_key_head() {
    check::<f32>(2, 2, 20, None);
    check::<f32>(2, 2, 32, None);
}

#[test]
fn grouped_queries() {
    check::<bf16>(6, 2, 80, None);
    check::<f16>(7, 1, 112, None);
}

#[test]
fn values_inside_the_keys() {
    check::<f16>(16, 1, 40, Some(27));
    check::<bf16>(2, 1, 40, Some(27));
    check::<bf16>(2, 1, 48, Some(32));
}

#[test]
fn latents_in_integers_lose_less_than_the_cache_does() {
    check_in::<bf16>(Precision::Rounded, 1e-3, 16, 1, 96, Some(64));
    check_in::<f16>(Precision::Rounded, 1e-3, 20, 1, 64, Some(27));
}

/// One token's 16 heads, all with the query `query`, over `latents` of 64 numbers.
fn over_latents(engine: &Engine, query: f32, latents: &Array4<f32>) -> Array3<f32> {
    let (queries, mut out) = (Array3::from_elem((1, 16, 64), query), Array3::zeros((1, 16, 64)));
    let spans = [Span { start: latents.dim().2 - 1, length: 1, blocks: vec![0] }];
    engine.attention(queries.view(), (latents.view(), latents.view()), &spans, SCALE, None, out.view_mut());
    out
}

#[test]
fn latents_in_integers_neither_overflow_nor_hide_a_nan() {
    for (isa, engine) in engines(Precision::Rounded) {
        // The sums are largest where all of them are parallel, or all in one column.
        for columns in [64, 1] {
            for value in [0.0, 1e-3, -1e4] {
                let mut latents = Array4::zeros((1, 1, 40, 64));
                latents.slice_mut(s![.., .., .., ..columns]).fill(value);
                let out = over_latents(&engine, value, &latents);
                assert_close(out.slice(s![0, 3, ..]), latents.slice(s![0, 0, 0, ..]), 1e-3, isa);
            }
        }
        let mut latents = Array4::ones((1, 1, 40, 64));
        assert!(over_latents(&engine, f32::NAN, &latents).iter().all(|value| value.is_nan()), "{isa}");
        latents[[0, 0, 35, 7]] = f32::NAN;
        assert!(over_latents(&engine, 1.0, &latents).iter().all(|value| value.is_nan()), "{isa}");
    }
}

#[test]
fn more_heads_than_a_task_takes() {
    check::<bf16>(130, 1, 8, Some(4));
}
