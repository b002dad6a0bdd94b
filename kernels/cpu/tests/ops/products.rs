use std::iter::repeat;

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, ArrayView2, Axis, array, s};
use text_generation_kernels::{Encoding, Engine, Expert, Matrix, Precision, Product, Quantized, Source};

use crate::{assert_close, engines, random};

/// Below, on and above the edges of the tiles and of a chunk.
const ROW_COUNTS: [usize; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 193];

fn multiply(engine: &Engine, x: ArrayView2<f32>, matrix: &Matrix) -> Array2<f32> {
    let mut out = Array2::from_elem((x.nrows(), matrix.outputs()), f32::NAN);
    engine.linear(vec![Product { x: x.view(), matrix, out: out.view_mut() }]);
    out
}

/// A small float from its definition, given the bits of its exponent and mantissa.
fn small_float(code: u8, exponent_bits: u8, mantissa_bits: u8) -> f32 {
    let exponent = i32::from(code >> mantissa_bits) % (1 << exponent_bits);
    let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1_u8 << mantissa_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = (fraction + f32::from(exponent > 0)) * 2.0_f32.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
}

/// Each encoding, with its bits. Zero bits stands for integers whose width differs between groups.
const KINDS: [(Encoding, u32); 11] = [
    (Encoding::E4M3, 8),
    (Encoding::E5M2, 8),
    (Encoding::E2M1, 4),
    (Encoding::Integer, 0),
    (Encoding::Integer, 2),
    (Encoding::Integer, 3),
    (Encoding::Integer, 4),
    (Encoding::Integer, 5),
    (Encoding::Integer, 6),
    (Encoding::Integer, 7),
    (Encoding::Integer, 8),
];

struct Case {
    encoding: Encoding,
    codes: Array2<u8>,
    groups: Vec<u32>,
    scales: Array2<f32>,
    factors: Vec<f32>,
    zeros: Option<Array2<i8>>,
}

impl Case {
    fn new(rng: &mut Rng, (encoding, bits): (Encoding, u32), outputs: usize, groups: Vec<u32>) -> Self {
        let mut code = |group: u32| match encoding {
            Encoding::E4M3 => rng.u8(..0x7f) | rng.u8(..2) << 7,
            Encoding::E5M2 => rng.u8(..0x7c) | rng.u8(..2) << 7,
            Encoding::E2M1 => rng.u8(..16),
            Encoding::Integer => (rng.i8(..) >> (8 - if bits == 0 { 2 + group % 7 } else { bits })) as u8,
        };
        let codes = Array2::from_shape_fn((outputs, groups.len()), |(_, k)| code(groups[k]));
        let zeros = Array2::from_shape_fn((outputs, 32), |(_, group)| code(group as u32) as i8);
        // Each of the types that scales are kept in.
        let round = [
            |x| x,
            |x| bf16::from_f32(x).to_f32(),
            |x| f16::from_f32(x).to_f32(),
            |x: f32| x.abs().log2().floor().exp2(),
            |x: f32| small_float(x.to_bits() as u8 % 0x38, 4, 3),
        ][rng.usize(..5)];
        Self {
            encoding,
            codes,
            groups,
            scales: random(rng, (outputs, 32)).mapv(round),
            factors: random(rng, 32).to_vec(),
            zeros: (encoding == Encoding::Integer && rng.bool()).then_some(zeros),
        }
    }

    fn pack(&self, engine: &Engine) -> Matrix {
        self.pack_as(engine, false)
    }

    fn pack_as(&self, engine: &Engine, is_embedding: bool) -> Matrix {
        let weight = Quantized {
            encoding: self.encoding,
            codes: self.codes.view(),
            groups: &self.groups,
            scales: self.scales.view(),
            factors: Some(&self.factors),
            zeros: self.zeros.as_ref().map(|zeros| zeros.view()),
            is_embedding,
        };
        engine.pack(&Source::Quantized(weight), None)
    }

    fn weights(&self) -> Array2<f32> {
        Array2::from_shape_fn(self.codes.dim(), |(n, k)| {
            let (code, group) = (self.codes[[n, k]], self.groups[k] as usize);
            let value = match self.encoding {
                Encoding::E4M3 => small_float(code, 4, 3),
                Encoding::E5M2 => small_float(code, 5, 2),
                Encoding::E2M1 => small_float(code, 2, 1),
                Encoding::Integer => f32::from(code as i8),
            };
            let zero = self.zeros.as_ref().map_or(0.0, |zeros| zeros[[n, group]].into());
            (value - zero) * (self.scales[[n, group]] * self.factors[group])
        })
    }
}

#[test]
fn scales_that_fit_in_a_byte_take_one_and_stay_exact() {
    let e4m3: Vec<_> = (0..0x7f).map(|code| small_float(code, 4, 3)).collect();
    let e8m0: Vec<_> = (-124..=124).map(|exponent| 2_f32.powi(exponent)).collect();
    for (_, engine) in engines(Precision::Rounded) {
        let bytes = |values: &[f32]| {
            let mut case =
                Case::new(&mut Rng::with_seed(0), (Encoding::E2M1, 4), 32, (0..1024).map(|k| k / 32).collect());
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
    let mut rng = Rng::with_seed(1);
    // Few enough bits for every type to hold.
    let weights = random(&mut rng, (70, 45)).mapv(|value| (value * 64.0).round() / 64.0);
    let (as_bf16, as_f16) = (weights.mapv(bf16::from_f32), weights.mapv(f16::from_f32));
    let bias = random(&mut rng, 70);
    for (isa, engine) in engines(Precision::Rounded) {
        for source in [Source::F32(weights.view()), Source::Bf16(as_bf16.view()), Source::F16(as_f16.view())] {
            let matrix = engine.pack(&source, bias.as_slice());
            for rows in ROW_COUNTS {
                let x = random(&mut rng, (rows, 45));
                let expected = x.dot(&weights.t()) + &bias;
                assert_close(multiply(&engine, x.view(), &matrix).view(), expected.view(), 1e-6, isa);
            }
        }
    }
}

#[test]
fn quantized_products_match_their_dequantized_weights() {
    let mut rng = Rng::with_seed(2);
    for (precision, tolerance) in [(Precision::Exact, 2e-6), (Precision::Rounded, 0.03)] {
        for (isa, engine) in engines(precision) {
            for (kind, groups) in KINDS.into_iter().flat_map(|kind| groupings().map(|groups| (kind, groups))) {
                let case = Case::new(&mut rng, kind, 33, groups);
                let (matrix, weights) = (case.pack(&engine), case.weights());
                for rows in ROW_COUNTS {
                    let x = random(&mut rng, (rows, weights.ncols()));
                    let label = format!("{isa} {precision:?} {kind:?} {rows} × {}", weights.ncols());
                    assert_close(
                        multiply(&engine, x.view(), &matrix).view(),
                        x.dot(&weights.t()).view(),
                        tolerance,
                        &label,
                    );
                }
                let (embedding, mut rows) = (case.pack_as(&engine, true), Array2::zeros((2, weights.ncols())));
                engine.embed(&[32, 5], &embedding, rows.view_mut());
                assert_eq!(rows, weights.select(Axis(0), &[32, 5]));
                // As a tied head.
                let x = random(&mut rng, (2, weights.ncols()));
                assert_close(
                    multiply(&engine, x.view(), &embedding).view(),
                    x.dot(&weights.t()).view(),
                    tolerance,
                    isa,
                );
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
    let mut rng = Rng::with_seed(6);
    // Runs of one sign, of values that round up.
    let x = Array2::from_shape_fn((7, 64), |(row, k)| if k >> row & 1 == 0 { 1.0 } else { 1.0 - 0.3 * row as f32 });
    let extremes = [(KINDS[0], 0x7e), (KINDS[2], 7), (KINDS[8], 31), (KINDS[10], 127), (KINDS[10], 128)];
    for ((kind, code), sign) in extremes.into_iter().flat_map(|extreme| [(extreme, 1.0), (extreme, -1.0)]) {
        let mut case = Case { zeros: None, ..Case::new(&mut rng, kind, 32, vec![0; 64]) };
        case.codes.fill(code);
        for ((isa, engine), rows) in [1, 7].into_iter().flat_map(|rows| engines(Precision::Rounded).zip(repeat(rows))) {
            let x = &x.slice(s![..rows, ..]) * sign;
            let actual = multiply(&engine, x.view(), &case.pack(&engine));
            assert_close(actual.view(), x.dot(&case.weights().t()).view(), 0.03, &format!("{isa} {kind:?} {code}"));
        }
    }
}

#[test]
fn every_instruction_set_multiplies_as_the_portable_one_does() {
    let mut rng = Rng::with_seed(3);
    for kind in KINDS {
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
    let mut rng = Rng::with_seed(4);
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
    let mut rng = Rng::with_seed(5);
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
