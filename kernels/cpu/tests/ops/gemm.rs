use std::iter::repeat;

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, Axis, array, s};
use text_generation_kernels::{Encoding, Engine, Expert, Precision, Source};

use crate::matrices::{Case, KINDS, multiply, small_float};
use crate::rounding::Rounding;
use crate::{assert_close, engines, random, seeded};

/// Below, on and above the edges of the tiles and of a chunk.
const ROW_COUNTS: [usize; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 193];

#[test]
fn scales_that_fit_in_a_byte_take_one_and_stay_exact() {
    let e4m3: Vec<_> = (0..0x7f).map(|code| small_float(code, 4, 3)).collect();
    let e8m0: Vec<_> = (-124..=124).map(|exponent| 2_f32.powi(exponent)).collect();
    for (_, engine) in engines(Precision::Rounded) {
        let bytes = |values: &[f32]| {
            let mut case =
                Case::new(&mut seeded("scales"), (Encoding::E2M1, 4), 32, (0..1024).map(|k| k / 32).collect());
            case.scales.iter_mut().zip(values.iter().cycle()).for_each(|(scale, value)| *scale = *value);
            case.factors.fill(1.0);
            let (matrix, mut rows) = (case.pack(&engine), Array2::zeros(case.codes.dim()));
            engine.embed(&Vec::from_iter(0..32), &matrix, rows.view_mut());
            assert_eq!(rows, case.weights());
            matrix.bytes()
        };
        for fitting in [&e4m3, &e8m0] {
            for odd in [-1.0, 1.0625, 768.0, 3.0 / 1024.0] {
                assert_eq!(bytes(&[fitting, &[odd][..]].concat()) - bytes(fitting), 32 * 32, "{odd}");
            }
        }
    }
}

/// Whole blocks, a ragged end, a cut inside a group, one long group, half blocks, and groups out of order.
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
    // Few enough bits for every type to hold.
    let weights = random(&mut rng, (70, 45)).mapv(|value| (value * 64.0).round() / 64.0);
    let (as_bf16, as_f16) = (weights.mapv(bf16::from_f32), weights.mapv(f16::from_f32));
    let bias = random(&mut rng, 70);
    for (isa, engine) in engines(Precision::Rounded) {
        for source in [Source::F32(weights.view()), Source::Bf16(as_bf16.view()), Source::F16(as_f16.view())] {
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
    for (kind, groups) in KINDS.into_iter().flat_map(|kind| groupings().map(|groups| (kind, groups))) {
        let inputs = groups.len();
        let mut rng = seeded((kind, inputs));
        let case = Case::new(&mut rng, kind, 33, groups);
        let (weights, activations) = (case.weights(), ROW_COUNTS.map(|rows| random(&mut rng, (rows, inputs))));
        for precision in [Precision::Exact, Precision::Rounded] {
            // An embedding is multiplied as a tied head, and keeps its FP8 codes.
            for ((isa, engine), is_embedding) in
                [false, true].into_iter().flat_map(|is_embedding| engines(precision).zip(repeat(is_embedding)))
            {
                let label = format!("{isa} {precision:?} {kind:?}, {inputs} inputs, embedding: {is_embedding}");
                let matrix = case.pack_as(&engine, is_embedding);
                let is_exact = precision == Precision::Exact || (is_embedding && case.is_fp8());
                let rounding = (!is_exact).then(|| Rounding::new(isa, &engine, &case, &matrix, &label));
                for x in &activations {
                    let actual = multiply(&engine, x.view(), &matrix);
                    match &rounding {
                        Some(rounding) => rounding.assert_explains(x.view(), actual.view()),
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
}

/// Whole numbers that every instruction set rounds to themselves: each block has a lone 127, and no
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
    // Runs of one sign, of values that round up.
    let x = Array2::from_shape_fn((7, 64), |(row, k)| if k >> row & 1 == 0 { 1.0 } else { 1.0 - 0.3 * row as f32 });
    let extremes = [(KINDS[0], 0x7e), (KINDS[2], 7), (KINDS[8], 31), (KINDS[10], 127), (KINDS[10], 128)];
    for ((kind, code), sign) in extremes.into_iter().flat_map(|extreme| [(extreme, 1.0), (extreme, -1.0)]) {
        let mut case = Case { zeros: None, ..Case::new(&mut seeded((kind, code, sign)), kind, 32, vec![0; 64]) };
        case.codes.fill(code);
        for ((isa, engine), rows) in [1, 7].into_iter().flat_map(|rows| engines(Precision::Rounded).zip(repeat(rows))) {
            let x = &x.slice(s![..rows, ..]) * sign;
            let (matrix, label) = (case.pack(&engine), format!("{isa} {kind:?} {code}"));
            let actual = multiply(&engine, x.view(), &matrix);
            Rounding::new(isa, &engine, &case, &matrix, &label).assert_explains(x.view(), actual.view());
        }
    }
}

#[test]
fn every_instruction_set_multiplies_as_the_portable_one_does() {
    for kind in KINDS {
        let mut rng = seeded(kind);
        let case = Case::new(&mut rng, kind, 64, vec![0; 256]);
        let x = activations_that_round_exactly(&mut rng, (13, 256));
        let mut portable = None;
        for (isa, engine) in engines(Precision::Rounded) {
            let matrix = case.pack(&engine);
            let all = multiply(&engine, x.view(), &matrix);
            assert_close(all.view(), portable.get_or_insert(all.clone()).view(), 1e-6, isa);
            for row in 0..13 {
                engine.choose_streaming(row % Engine::STREAMINGS);
                assert_eq!(multiply(&engine, x.slice(s![row..=row, ..]), &matrix).row(0), all.row(row), "{isa}");
            }
        }
    }
}

#[test]
fn nan_stays_in_its_own_row() {
    let mut rng = seeded("nan");
    let case = Case::new(&mut rng, KINDS[0], 8, vec![0; 64]);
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
    let weights =
        [40, 33, 70].map(|width| [(width, 50), (width, 50), (50, width)].map(|shape| random(&mut rng, shape)));
    let x = random(&mut rng, (3, 50));
    let (ids, shares) = (array![[1], [0], [1]], array![[0.5], [2.0], [-1.0]]);
    let outputs = weights.each_ref().map(|[gate, up, down]| {
        (x.dot(&gate.t()).mapv(|gate| gate / (1.0 + (-gate).exp())) * x.dot(&up.t())).dot(&down.t())
    });
    let expected = Array2::from_shape_fn((3, 50), |(t, n)| {
        shares[[t, 0]] * outputs[ids[[t, 0]] as usize][[t, n]] + outputs[2][[t, n]]
    });
    for (isa, engine) in engines(Precision::Exact) {
        let packed =
            weights.each_ref().map(|three| three.each_ref().map(|one| engine.pack(&Source::F32(one.view()), None)));
        let expert =
            |id: usize| Expert { gate: &packed[id][0], up: &packed[id][1], down: &packed[id][2], limit: f32::INFINITY };
        let mut out = Array2::from_elem((3, 50), f32::NAN);
        engine.experts(x.view(), Some((ids.view(), shares.view())), expert, Some(expert(2)), out.view_mut());
        assert_close(out.view(), expected.view(), 1e-5, isa);
    }
}
