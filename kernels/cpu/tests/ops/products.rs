use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, ArrayView2, Axis, array, s};
use text_generation_kernels::{Encoding, Engine, Expert, Matrix, Precision, Product, Quantized, Source};

use crate::{assert_close, engines, random};

/// Below, on and above the edges of the tiles, of converting FP8 once for all rows, and of a chunk.
const ROW_COUNTS: [usize; 11] = [0, 1, 2, 3, 4, 5, 6, 7, 12, 13, 193];

fn multiply(engine: &Engine, x: ArrayView2<f32>, matrix: &Matrix) -> Array2<f32> {
    let mut out = Array2::from_elem((x.nrows(), matrix.outputs()), f32::NAN);
    engine.linear(vec![Product { x: x.view(), matrix, out: out.view_mut() }]);
    out
}

/// E4M3 from its definition.
fn fp8(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2.0_f32.powi(exponent - 7) };
    if code < 0x80 { magnitude } else { -magnitude }
}

struct Case {
    encoding: Encoding,
    codes: Array2<u8>,
    scales: Array2<f32>,
    groups: Vec<u32>,
}

impl Case {
    fn new(rng: &mut Rng, encoding: Encoding, outputs: usize, groups: Vec<u32>) -> Self {
        let finite = |code: &u8| encoding == Encoding::Int8 || code & 0x7f != 0x7f;
        let codes = std::iter::repeat_with(|| rng.u8(..)).filter(finite).take(outputs * groups.len()).collect();
        let codes = Array2::from_shape_vec((outputs, groups.len()), codes).unwrap();
        Self { encoding, codes, scales: random(rng, (outputs, 8)) / 1000.0, groups }
    }

    fn pack(&self, engine: &Engine) -> Matrix {
        let Self { encoding, codes, scales, groups } = self;
        let weight = Quantized { encoding: *encoding, codes: codes.view(), scales: scales.view(), groups };
        engine.pack(&Source::Quantized(weight), None)
    }

    fn weights(&self) -> Array2<f32> {
        Array2::from_shape_fn(self.codes.dim(), |(n, k)| {
            let code = self.codes[[n, k]];
            let value = if self.encoding == Encoding::Fp8 { fp8(code) } else { f32::from(code as i8) };
            value * self.scales[[n, self.groups[k] as usize]]
        })
    }
}

/// Whole blocks, a ragged end, a cut inside a group, one long group, and groups out of order.
fn groupings() -> [Vec<u32>; 5] {
    [
        (0..256).map(|k| k / 128).collect(),
        (0..141).map(|k| k / 128).collect(),
        (80..200).map(|k| k / 128).collect(),
        vec![0; 300],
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
            for (encoding, groups) in
                [Encoding::Fp8, Encoding::Int8].into_iter().flat_map(|e| groupings().map(|g| (e, g)))
            {
                let case = Case::new(&mut rng, encoding, 33, groups);
                let (matrix, weights) = (case.pack(&engine), case.weights());
                for rows in ROW_COUNTS {
                    let x = random(&mut rng, (rows, weights.ncols()));
                    let label = format!("{isa} {precision:?} {encoding:?} {rows} × {}", weights.ncols());
                    assert_close(
                        multiply(&engine, x.view(), &matrix).view(),
                        x.dot(&weights.t()).view(),
                        tolerance,
                        &label,
                    );
                }
                let mut rows = Array2::zeros((2, weights.ncols()));
                engine.embed(&[32, 5], &matrix, rows.view_mut());
                assert_eq!(rows, weights.select(Axis(0), &[32, 5]));
            }
        }
    }
}

#[test]
fn every_instruction_set_rounds_as_the_portable_one_does() {
    let mut rng = Rng::with_seed(3);
    for encoding in [Encoding::Fp8, Encoding::Int8] {
        let case = Case::new(&mut rng, encoding, 64, vec![0; 256]);
        // The largest codes on both sides are where a 16-bit sum of products would saturate.
        let x = random(&mut rng, (13, 256)).mapv(|value| if value.abs() > 0.3 { value.signum() } else { value });
        let mut portable = None;
        for (isa, engine) in engines(Precision::Rounded) {
            let matrix = case.pack(&engine);
            let all = multiply(&engine, x.view(), &matrix);
            assert_close(all.view(), portable.get_or_insert(all.clone()).view(), 1e-6, isa);
            for row in 0..13 {
                assert_eq!(multiply(&engine, x.slice(s![row..=row, ..]), &matrix).row(0), all.row(row), "{isa}");
            }
        }
    }
}

#[test]
fn nan_stays_in_its_own_row() {
    let mut rng = Rng::with_seed(4);
    let case = Case::new(&mut rng, Encoding::Fp8, 8, vec![0; 64]);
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
        let expert = |id: usize| Expert { gate: &packed[id][0], up: &packed[id][1], down: &packed[id][2] };
        let mut out = Array2::from_elem((3, 50), f32::NAN);
        engine.experts(x.view(), Some((ids.view(), shares.view())), expert, Some(expert(2)), out.view_mut());
        assert_close(out.view(), expected.view(), 1e-5, isa);
    }
}
