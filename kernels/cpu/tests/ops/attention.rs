//! Tests of causal paged attention: MHA, GQA and absorbed MLA.

use half::{bf16, f16};
use ndarray::{Array1, Array3, Array4, ArrayView3, Axis, s};
use text_generation_kernels::{Chunk, Element, Engine, Precision};

use crate::{assert_close, engines, random, seeded};

const BLOCK_SIZE: usize = 16;
const SCALE: f32 = 0.7;

/// Computes causal attention for the last positions. `keys` and `values` are `[positions, num_kv_heads, head_dim]`.
fn naive(queries: ArrayView3<f32>, keys: ArrayView3<f32>, values: ArrayView3<f32>) -> Array3<f32> {
    let (num_tokens, num_heads, _) = queries.dim();
    let (num_positions, num_kv_heads, v_head_dim) = values.dim();
    let mut out = Array3::zeros((num_tokens, num_heads, v_head_dim));
    for (token, head) in (0..num_tokens).flat_map(|token| (0..num_heads).map(move |head| (token, head))) {
        let position = num_positions - num_tokens + token;
        let kv_head = head / (num_heads / num_kv_heads);
        let visible = s![..=position, kv_head, ..];
        let probs: Array1<f32> = (keys.slice(visible).dot(&queries.slice(s![token, head, ..])) * SCALE).exp();
        out.slice_mut(s![token, head, ..]).assign(&(probs.dot(&values.slice(visible)) / probs.sum()));
    }
    out
}

fn check<E: Element + Into<f32>>(num_heads: usize, num_kv_heads: usize, head_dim: usize, kv_lora_rank: Option<usize>) {
    check_with_precision::<E>(Precision::Exact, 1e-5, num_heads, num_kv_heads, head_dim, kv_lora_rank)
}

/// Compares the kernel with [`naive`]. With a `kv_lora_rank`, the values are that many first columns of the keys.
fn check_with_precision<E: Element + Into<f32>>(
    precision: Precision,
    tolerance: f32,
    num_heads: usize,
    num_kv_heads: usize,
    head_dim: usize,
    kv_lora_rank: Option<usize>,
) {
    // The cases are a first token, a context of several splits, two short chunks, and a chunk of several tasks.
    for (start, length) in [(0, 1), (530, 1), (31, 2), (5, 3), (20, 45)] {
        let mut rng = seeded((num_heads, num_kv_heads, head_dim, kv_lora_rank, start, length));
        let end = start + length;
        let mut block_table: Vec<_> = (0..40).collect();
        rng.shuffle(&mut block_table);
        let slot_mapping: Vec<_> = (0..end)
            .map(|position| (block_table[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE) as i64)
            .collect();
        let queries = random(&mut rng, (length, num_heads, head_dim));
        let [keys, values] =
            [(); 2].map(|()| random(&mut rng, (end, num_kv_heads, head_dim)).mapv(|x| E::round_from(x).into()));
        let expected =
            naive(queries.view(), keys.view(), kv_lora_rank.map_or(values.view(), |n| keys.slice(s![.., .., ..n])));

        let chunks = [Chunk { start, length, block_table }];
        for (isa, engine) in engines(precision) {
            let [keys, values] = [&keys, &values].map(|rows| {
                let mut cache = Array4::from_elem((40, num_kv_heads, BLOCK_SIZE, head_dim), E::round_from(f32::NAN));
                engine.write_cache(rows.view(), &slot_mapping, cache.view_mut());
                cache
            });
            let values = kv_lora_rank.map_or(values.view(), |n| keys.slice(s![.., .., .., ..n]));
            let mut out = Array3::from_elem(expected.dim(), f32::NAN);
            engine.attention(queries.view(), (keys.view(), values), &chunks, SCALE, None, out.view_mut());
            assert_close(out.view(), expected.view(), tolerance, &format!("{isa}: {length} after {start}"));
        }
    }
}

#[test]
fn multi_head_attention() {
    check::<f32>(2, 2, 20, None);
    check::<f32>(2, 2, 32, None);
}

#[test]
fn grouped_query_attention() {
    check::<bf16>(6, 2, 80, None);
    check::<f16>(7, 1, 112, None);
}

#[test]
fn absorbed_mla() {
    check::<f16>(16, 1, 40, Some(27));
    check::<bf16>(2, 1, 40, Some(27));
    check::<bf16>(2, 1, 48, Some(32));
}

#[test]
fn int16_mla_loses_less_than_the_kv_cache_does() {
    check_with_precision::<bf16>(Precision::Rounded, 1e-3, 16, 1, 96, Some(64));
    check_with_precision::<f16>(Precision::Rounded, 1e-3, 20, 1, 64, Some(27));
}

/// Runs absorbed MLA for one token with 16 heads, over `latents` of 64 numbers. Every value of the queries is `query`.
fn attend_over_latents(engine: &Engine, query: f32, latents: &Array4<f32>) -> Array3<f32> {
    let queries = Array3::from_elem((1, 16, 64), query);
    let mut out = Array3::zeros((1, 16, 64));
    let chunks = [Chunk { start: latents.len_of(Axis(2)) - 1, length: 1, block_table: vec![0] }];
    engine.attention(queries.view(), (latents.view(), latents.view()), &chunks, SCALE, None, out.view_mut());
    out
}

#[test]
fn int16_mla_neither_overflows_nor_hides_a_nan() {
    for (isa, engine) in engines(Precision::Rounded) {
        // The integer sums are largest when the vectors are all parallel, or all lie in one column.
        for columns in [64, 1] {
            for value in [0.0, 1e-3, -1e4] {
                let mut latents = Array4::zeros((1, 1, 40, 64));
                latents.slice_mut(s![.., .., .., ..columns]).fill(value);
                let out = attend_over_latents(&engine, value, &latents);
                assert_close(out.slice(s![0, 3, ..]), latents.slice(s![0, 0, 0, ..]), 1e-3, isa);
            }
        }
        let mut latents = Array4::ones((1, 1, 40, 64));
        assert!(attend_over_latents(&engine, f32::NAN, &latents).iter().all(|value| value.is_nan()), "{isa}");
        latents[[0, 0, 35, 7]] = f32::NAN;
        assert!(attend_over_latents(&engine, 1.0, &latents).iter().all(|value| value.is_nan()), "{isa}");
    }
}

#[test]
fn more_heads_than_a_task_takes() {
    check::<bf16>(130, 1, 8, Some(4));
}
