//! The error bound of a GEMM with `Precision::Rounded`, which rounds activations and FP8 weights to int8.
//!
//! No fraction of the largest output bounds the error, since the outputs can cancel while the errors add up. So each
//! rounded factor is read back and held to half a step, and their product is held to float32's own rounding.

use ndarray::{Array2, ArrayView2, Axis, Zip};
use text_generation_kernels::{Encoding, Engine, PackedMatrix, Precision};

use crate::quantized_cases::{QuantizedCase, multiply};
use crate::{engines, random, seeded};

const K_BLOCK: usize = 32;
/// The relative error of one float32 operation.
const UNIT_ROUNDOFF: f32 = f32::EPSILON / 2.0;
/// At most this many operations find and apply the scales of one product.
const SCALING_OPS: f32 = 8.0;

/// Returns the furthest that rounding may move an activation, where `values` include all of its block.
fn half_step(isa: &str, values: &[f32]) -> f32 {
    let largest = values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    // AVX2 adds products in pairs, in 16 bits, so the code 127 may have to stand for the sum of two values.
    let range = if isa == "avx2" { 2.0 * largest } else { largest };
    range / 127.0 / 2.0 + SCALING_OPS * UNIT_ROUNDOFF * largest
}

/// A checker of one packed matrix's products.
pub struct Int8ErrorBound<'a> {
    isa: &'a str,
    engine: &'a Engine,
    identity: PackedMatrix,
    /// The weights as the kernel multiplies by them, `[inputs, outputs]`.
    weights: Array2<f64>,
    /// The size of each weight's terms. It exceeds the weight's own where an offset cancels a scaled code.
    magnitudes: Array2<f64>,
    /// How many partial sums an output adds up in float32.
    num_partial_sums: usize,
    label: &'a str,
}

impl<'a> Int8ErrorBound<'a> {
    /// Checks the weights of `matrix`, which is `case` as `engine` packed it.
    pub fn new(isa: &'a str, engine: &'a Engine, case: &QuantizedCase, matrix: &PackedMatrix, label: &'a str) -> Self {
        // A lone 1 gets the largest code, so these activations are exact.
        let rounded = multiply(engine, Array2::eye(matrix.num_inputs()).view(), matrix);
        let largest = case.codes.fold_axis(Axis(1), 0.0_f32, |largest, &code| largest.max(case.value(code).abs()));
        let offsets = case.offsets().reversed_axes();
        let magnitudes = (&rounded - &offsets).abs() + offsets.abs();
        for ((output, input), weight) in case.weights().indexed_iter() {
            // A block's largest FP8 code becomes at least 64 steps. Other codes fit in int8 as they are.
            let half_step = if case.is_fp8() { largest[output] / 64.0 / 2.0 * case.scale(output, input) } else { 0.0 };
            let actual = rounded[[input, output]];
            let bound = half_step.abs() + SCALING_OPS * UNIT_ROUNDOFF * weight.abs().max(magnitudes[[input, output]]);
            assert!((actual - weight).abs() <= bound, "{label}: the weight {weight} became {actual}");
        }
        // There is at most one partial sum for each half block, and one more for each group that is padded.
        let groups = case.groups.iter().max().map_or(0, |&last| last as usize + 1);
        let num_partial_sums = matrix.num_inputs().div_ceil(K_BLOCK / 2) + groups;
        Self {
            isa,
            engine,
            identity: case.identity().pack(engine),
            weights: rounded.mapv(f64::from),
            magnitudes: magnitudes.mapv(f64::from),
            num_partial_sums,
            label,
        }
    }

    /// Asserts that `actual` is the product of `x` and the matrix, but for the rounding.
    pub fn assert_within_bound(&self, x: ArrayView2<f32>, actual: ArrayView2<f32>) {
        let (label, rows) = (self.label, x.nrows());
        let rounded = multiply(self.engine, x.view(), &self.identity);
        Zip::from(x.rows()).and(rounded.rows()).for_each(|x, rounded| {
            let bound = half_step(self.isa, &x.to_vec());
            for (x, rounded) in x.iter().zip(rounded) {
                assert!((rounded - x).abs() <= bound, "{label}, {rows} rows: the activation {x} became {rounded}");
            }
        });

        let rounded = rounded.mapv(f64::from);
        let (expected, magnitudes) = (rounded.dot(&self.weights), rounded.abs().dot(&self.magnitudes));
        // Scales are applied in the product, and again where each of its factors was read back.
        let relative_bound = f64::from((self.num_partial_sums as f32 + 3.0 * SCALING_OPS) * UNIT_ROUNDOFF);
        Zip::from(actual).and(&expected).and(&magnitudes).for_each(|&actual, expected, magnitude| {
            let error = (f64::from(actual) - expected).abs();
            assert!(error <= relative_bound * magnitude, "{label}, {rows} rows: {actual} is not {expected}");
        });
    }
}

#[test]
fn an_activation_is_rounded_by_the_size_of_its_own_block() {
    let mut rng = seeded("blocks");
    let identity = QuantizedCase::new(&mut rng, (Encoding::Integer, 8), 1, vec![0; 4 * K_BLOCK]).identity();
    let sizes = Array2::from_shape_fn((9, 4 * K_BLOCK), |(row, k)| 100_f32.powi((row + k / K_BLOCK) as i32 % 4 - 2));
    let x = random(&mut rng, sizes.dim()) * sizes;
    for (isa, engine) in engines(Precision::Rounded) {
        let rounded = multiply(&engine, x.view(), &identity.pack(&engine));
        let [blocks, rounded] = [&x, &rounded].map(|all| all.as_slice().unwrap().chunks(K_BLOCK));
        for (block, rounded) in blocks.zip(rounded) {
            for (x, rounded) in block.iter().zip(rounded) {
                assert!((rounded - x).abs() <= half_step(isa, block), "{isa}: {x} became {rounded}");
            }
        }
    }
}
