//! Tests of the SIMD kernels against naive loops, on every instruction set that the CPU has.
//!
//! They need no Python, so they can run under emulation. `kernels/tests` compares every op with the reference back end.

mod attention;
mod gemm;
mod hyper_connections;
mod int8_error;
mod quantized_cases;
mod sparse;

use std::fmt::Debug;

use fastrand::Rng;
use ndarray::{Array, ArrayView, Dimension, ShapeBuilder};
use text_generation_kernels::{Engine, Isa, Precision};

/// Returns an engine for each instruction set, with that set's name.
fn engines(precision: Precision) -> impl Iterator<Item = (&'static str, Engine)> {
    Isa::available().unwrap().into_iter().map(move |isa| (isa.name(), Engine::new(isa, 2, precision)))
}

/// Returns a random generator for one case, so that its numbers depend neither on the other cases nor on the CPU.
/// Each value of `BENTHIC_TEST_SEED` gives all cases other numbers.
fn seeded(case: impl Debug) -> Rng {
    let name = format!("{}{case:?}", std::env::var("BENTHIC_TEST_SEED").unwrap_or_default());
    Rng::with_seed(name.bytes().fold(0, |seed, byte| Rng::with_seed(seed ^ u64::from(byte)).u64(..)))
}

fn random<D: Dimension>(rng: &mut Rng, shape: impl ShapeBuilder<Dim = D>) -> Array<f32, D> {
    Array::from_shape_simple_fn(shape, || rng.f32() * 2.0 - 1.0)
}

/// Asserts that no value is further off than `tolerance` × the largest expected magnitude.
#[track_caller]
fn assert_close<D: Dimension>(actual: ArrayView<f32, D>, expected: ArrayView<f32, D>, tolerance: f32, case: &str) {
    assert_eq!(actual.shape(), expected.shape(), "{case}");
    let max_magnitude = expected.fold(0.0_f32, |max_magnitude, value| max_magnitude.max(value.abs()));
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= tolerance * max_magnitude, "{case}: {actual} is not {expected}");
    }
}
