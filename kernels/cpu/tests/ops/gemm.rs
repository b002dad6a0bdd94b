//! Tests of GEMM and GEMV for every weight format, and of the fused MoE that is built on them.

use std::iter::repeat;

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, Axis, array, s};
use text_generation_kernels::{Encoding, Engine, Expert, Precision, TopK, UnpackedMatrix};

use crate::int8_error::Int8ErrorBound;
use crate::quantized_cases::{CodebookFormat, FORMATS, Levels, QuantizedCase, WIDE_TABLE, decode_minifloat, multiply};
use crate::{assert_close, engines, random, seeded};

/// Row counts below, at and above MR, and one above MC.
const ROW_COUNTS: [usize; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 193];

#[test]
fn scales_take_the_fewest_bits_that_keep_them_exact() {
    // With a period of 16, all the outputs would have the same scales, and would share them.
    let evenly_spaced: Vec<_> = (0..17_u8).map(|n| f32::from(n % 16 * 2 + 1) / 8.0).collect();
    let integers: Vec<_> = (-128..=127_i8).map(f32::from).collect();
    let e4m3: Vec<_> = (0..0x7f).map(|code| decode_minifloat(code, 4, 3)).collect();
    let e8m0: Vec<_> = (-124..=124).map(|exponent| 2_f32.powi(exponent)).collect();
    for (_, engine) in engines(Precision::Rounded) {
        let packed_bytes = |values: &[f32]| {
            let mut case =
                QuantizedCase::new(&mut seeded("scales"), (Encoding::E2M1, 4), 32, (0..1024).map(|k| k / 32).collect());
            case.scales = Levels::ones(32, 1024);
            case.scales.values.iter_mut().zip(values.iter().cycle()).for_each(|(scale, value)| *scale = *value);
            let matrix = case.pack(&engine);
            let mut rows = Array2::zeros(case.codes.dim());
            engine.embed(&Vec::from_iter(0..32), &matrix, rows.view_mut());
            assert_eq!(rows, case.weights());
            matrix.num_bytes()
        };
        assert_eq!(packed_bytes(&integers), packed_bytes(&e8m0));
        assert_eq!(packed_bytes(&integers) - packed_bytes(&evenly_spaced), 32 * 32 / 2);
        for fitting in [&e4m3, &e8m0] {
            for misfit in [-1.0, 1.0625, 768.0, 3.0 / 1024.0] {
                assert_eq!(
                    packed_bytes(&[fitting, &[misfit][..]].concat()) - packed_bytes(fitting),
                    32 * 32,
                    "{misfit}"
                );
            }
        }
    }
}

/// Returns layouts of quantisation groups: whole blocks, a ragged end, a shard cut inside a group, one long group,
/// groups of half a block, and act-order.
fn groupings() -> [Vec<u32>; 6] {
    [
        (0..256).map(|k| k / 128).collect(),
        (0..141).map(|k| k / 128).collect(),
        (80..200).map(|k| k / 128).collect(),
        vec![0; 300],
        (0..304).map(|k| k / 16).collect(),
        (0..100).map(|k| k * 5 % 7).collect(),
    ]
}

#[test]
fn dense_products_match_in_every_type() {
    let mut rng = seeded("dense");
    // The weights have so few bits that every type holds them exactly.
    let weights = random(&mut rng, (70, 45)).mapv(|value| (value * 64.0).round() / 64.0);
    let (as_bf16, as_f16) = (weights.mapv(bf16::from_f32), weights.mapv(f16::from_f32));
    let bias = random(&mut rng, 70);
    for (isa, engine) in engines(Precision::Rounded) {
        for source in [
            UnpackedMatrix::F32(weights.view()),
            UnpackedMatrix::Bf16(as_bf16.view()),
            UnpackedMatrix::F16(as_f16.view()),
        ] {
            let matrix = engine.pack(&source, bias.as_slice());
            for rows in ROW_COUNTS {
                let x = random(&mut seeded(rows), (rows, 45));
                let expected = x.dot(&weights.t()) + &bias;
                assert_close(multiply(&engine, x.view(), &matrix).view(), expected.view(), 1e-6, isa);
            }
        }
    }
}

#[test]
fn quantized_products_match_their_dequantized_weights() {
    for (format, groups) in FORMATS.into_iter().flat_map(|format| groupings().map(|groups| (format, groups))) {
        let mut rng = seeded((format, groups.len()));
        let case = QuantizedCase::new(&mut rng, format, 33, groups);
        assert_products_match(&mut rng, &case, &format!("{format:?}"));
    }
}

#[test]
fn products_with_a_codebook_match_their_dequantized_weights() {
    // These have each width of index, and values of each width that has a micro-kernel.
    let formats =
        [(256, 8, true, 43), (300, 4, true, 15), (1024, 8, true, 31), (2048, 8, false, 9), (16, 4, false, 127)];
    for (num_entries, vector_size, has_signs, largest_value) in formats {
        let format = CodebookFormat { num_entries, vector_size, has_signs, largest_value };
        // The groups are whole blocks, half blocks, and those of a shard that is cut inside them.
        for (inputs, group_size) in [(0..544, 32), (0..80, 16), (24..104, 32)] {
            let mut rng = seeded((format, &inputs));
            let case = QuantizedCase::with_codebook(&mut rng, format, 33, inputs.map(|k| k / group_size).collect());
            assert_products_match(&mut rng, &case, &format!("{format:?}"));
        }
    }
}

/// Checks the products of `case` at each precision and on each instruction set, and its rows as an embedding.
fn assert_products_match(rng: &mut Rng, case: &QuantizedCase, format: &str) {
    let weights = case.weights();
    let inputs = weights.ncols();
    let activations = ROW_COUNTS.map(|rows| random(rng, (rows, inputs)));
    for precision in [Precision::Exact, Precision::Rounded] {
        // An embedding is multiplied as a tied head, and keeps its FP8 codes.
        for ((isa, engine), is_embedding) in
            [false, true].into_iter().flat_map(|is_embedding| engines(precision).zip(repeat(is_embedding)))
        {
            let label = format!("{isa} {precision:?} {format}, {inputs} inputs, embedding: {is_embedding}");
            let matrix = case.pack_as(&engine, is_embedding);
            let is_exact = precision == Precision::Exact || (is_embedding && case.is_fp8());
            let error_bound = (!is_exact).then(|| Int8ErrorBound::new(isa, &engine, case, &matrix, &label));
            for x in &activations {
                let actual = multiply(&engine, x.view(), &matrix);
                match &error_bound {
                    Some(error_bound) => error_bound.assert_within_bound(x.view(), actual.view()),
                    None => assert_close(actual.view(), x.dot(&weights.t()).view(), 2e-6, &label),
                }
            }
            if is_embedding {
                let mut rows = Array2::zeros((2, inputs));
                engine.embed(&[32, 5], &matrix, rows.view_mut());
                assert_eq!(rows, weights.select(Axis(0), &[32, 5]), "{label}");
            }
        }
    }
}

/// Returns whole numbers that every instruction set rounds to themselves: each block has a lone 127, and no
/// two of the others add up to more.
fn activations_that_round_exactly(rng: &mut Rng, shape: (usize, usize)) -> Array2<f32> {
    Array2::from_shape_fn(shape, |(_, k)| match k % 32 {
        0 => 127.0,
        1 => 0.0,
        _ => f32::from(rng.i8(-63..=63)),
    })
}

#[test]
fn the_largest_codes_overflow_no_sum() {
    // The activations have long runs of one sign, and values that round up.
    let x = Array2::from_shape_fn((7, 64), |(row, k)| if k >> row & 1 == 0 { 1.0 } else { 1.0 - 0.3 * row as f32 });
    let extremes = [
        ((Encoding::E4M3, 8), 0x7e),
        ((Encoding::E2M1, 4), 7),
        ((Encoding::Integer, 5), 15),
        ((Encoding::Integer, 6), 31),
        ((Encoding::Integer, 7), 63),
        ((Encoding::Integer, 8), 127),
        ((Encoding::Integer, 8), 128),
        ((Encoding::Unsigned, 5), 31),
        ((Encoding::Table(WIDE_TABLE), 4), 15),
    ];
    for ((format, code), sign) in extremes.into_iter().flat_map(|extreme| [(extreme, 1.0), (extreme, -1.0)]) {
        let mut case = QuantizedCase::new(&mut seeded((format, code, sign)), format, 32, vec![0; 64]);
        case.zeros = None;
        case.codes.fill(code);
        for ((isa, engine), rows) in [1, 7].into_iter().flat_map(|rows| engines(Precision::Rounded).zip(repeat(rows))) {
            let x = &x.slice(s![..rows, ..]) * sign;
            let matrix = case.pack(&engine);
            let label = format!("{isa} {format:?} {code}");
            let actual = multiply(&engine, x.view(), &matrix);
            Int8ErrorBound::new(isa, &engine, &case, &matrix, &label).assert_within_bound(x.view(), actual.view());
        }
    }
}

#[test]
fn every_instruction_set_multiplies_as_the_portable_one_does() {
    for format in FORMATS {
        let mut rng = seeded(format);
        let case = QuantizedCase::new(&mut rng, format, 64, vec![0; 256]);
        let x = activations_that_round_exactly(&mut rng, (13, 256));
        let mut portable = None;
        for (isa, engine) in engines(Precision::Rounded) {
            let matrix = case.pack(&engine);
            let all = multiply(&engine, x.view(), &matrix);
            assert_close(all.view(), portable.get_or_insert(all.clone()).view(), 1e-6, isa);
            for row in 0..13 {
                engine.set_prefetch_strategy(row % Engine::NUM_PREFETCH_STRATEGIES);
                assert_eq!(multiply(&engine, x.slice(s![row..=row, ..]), &matrix).row(0), all.row(row), "{isa}");
            }
        }
    }
}

#[test]
fn nan_stays_in_its_own_row() {
    let mut rng = seeded("nan");
    let case = QuantizedCase::new(&mut rng, (Encoding::E4M3, 8), 8, vec![0; 64]);
    let mut x = random(&mut rng, (3, 64));
    x[[1, 40]] = f32::NAN;
    x.row_mut(2).fill(0.0);
    for (isa, engine) in engines(Precision::Rounded) {
        let out = multiply(&engine, x.view(), &case.pack(&engine));
        assert!(out.row(0).iter().all(|value| value.is_finite()), "{isa}");
        assert!(out.row(1).iter().all(|value| value.is_nan()), "{isa}");
        assert!(out.row(2).iter().all(|&value| value == 0.0), "{isa}");
    }
}

#[test]
fn experts_are_weighted_and_summed() {
    let mut rng = seeded("experts");
    let weights = [40, 33, 70].map(|intermediate_size| {
        [(intermediate_size, 50), (intermediate_size, 50), (50, intermediate_size)].map(|shape| random(&mut rng, shape))
    });
    let x = random(&mut rng, (3, 50));
    let ids = array![[1], [0], [1]];
    let routing_weights = array![[0.5], [2.0], [-1.0]];
    let outputs = weights.each_ref().map(|[gate, up, down]| {
        (x.dot(&gate.t()).mapv(|gate| gate / (1.0 + (-gate).exp())) * x.dot(&up.t())).dot(&down.t())
    });
    let expected = Array2::from_shape_fn((3, 50), |(t, n)| {
        routing_weights[[t, 0]] * outputs[ids[[t, 0]] as usize][[t, n]] + outputs[2][[t, n]]
    });
    for (isa, engine) in engines(Precision::Exact) {
        let packed = weights.each_ref().map(|projections| {
            projections.each_ref().map(|weight| engine.pack(&UnpackedMatrix::F32(weight.view()), None))
        });
        let expert = |id: usize| Expert {
            gate: &packed[id][0],
            up: &packed[id][1],
            down: &packed[id][2],
            swiglu_limit: f32::INFINITY,
        };
        let mut out = Array2::from_elem((3, 50), f32::NAN);
        engine.experts(
            x.view(),
            Some(TopK { ids: ids.view(), weights: routing_weights.view() }),
            expert,
            Some(expert(2)),
            out.view_mut(),
        );
        assert_close(out.view(), expected.view(), 1e-5, isa);
    }
}
