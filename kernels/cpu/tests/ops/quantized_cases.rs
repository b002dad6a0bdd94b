//! Random quantised matrices for the GEMM tests, and the weights that they stand for.

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, ArrayView2};
use text_generation_kernels::{Encoding, Engine, Gemm, PackedMatrix, QuantizedMatrix, UnpackedMatrix};

use crate::random;

pub fn multiply(engine: &Engine, x: ArrayView2<f32>, matrix: &PackedMatrix) -> Array2<f32> {
    let mut out = Array2::from_elem((x.nrows(), matrix.num_outputs()), f32::NAN);
    engine.linear(vec![Gemm { x: x.view(), matrix, out: out.view_mut() }]);
    out
}

/// Decodes an FP8 or FP4 code by the definition of a float with these field widths.
pub fn decode_minifloat(code: u8, exponent_bits: u8, mantissa_bits: u8) -> f32 {
    let exponent = i32::from(code >> mantissa_bits) % (1 << exponent_bits);
    let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1_u8 << mantissa_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let implicit_one = if exponent > 0 { 1.0 } else { 0.0 };
    let magnitude = (fraction + implicit_one) * 2.0_f32.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
}

/// Stands for a bit width that differs from group to group, as in exl2.
const MIXED_BITS: u32 = 0;

/// Each encoding, with each of its bit widths.
pub const FORMATS: [(Encoding, u32); 11] = [
    (Encoding::E4M3, 8),
    (Encoding::E5M2, 8),
    (Encoding::E2M1, 4),
    (Encoding::Integer, MIXED_BITS),
    (Encoding::Integer, 2),
    (Encoding::Integer, 3),
    (Encoding::Integer, 4),
    (Encoding::Integer, 5),
    (Encoding::Integer, 6),
    (Encoding::Integer, 7),
    (Encoding::Integer, 8),
];

/// A quantised matrix that owns its arrays. It has room for 32 groups.
pub struct QuantizedCase {
    pub encoding: Encoding,
    pub codes: Array2<u8>,
    pub groups: Vec<u32>,
    pub scales: Array2<f32>,
    pub factors: Vec<f32>,
    pub zeros: Option<Array2<i8>>,
}

impl QuantizedCase {
    pub fn new(rng: &mut Rng, (encoding, bits): (Encoding, u32), outputs: usize, groups: Vec<u32>) -> Self {
        let mut code = |group: u32| match encoding {
            Encoding::E4M3 => rng.u8(..0x7f) | rng.u8(..2) << 7,
            Encoding::E5M2 => rng.u8(..0x7c) | rng.u8(..2) << 7,
            Encoding::E2M1 => rng.u8(..16),
            Encoding::Integer => {
                let bits = if bits == MIXED_BITS { 2 + group % 7 } else { bits };
                (rng.i8(..) >> (8 - bits)) as u8
            }
        };
        let codes = Array2::from_shape_fn((outputs, groups.len()), |(_, k)| code(groups[k]));
        let zeros = Array2::from_shape_fn((outputs, 32), |(_, group)| code(group as u32) as i8);
        // These round to each of the types that scales are stored in.
        let roundings = [
            |x| x,
            |x| bf16::from_f32(x).to_f32(),
            |x| f16::from_f32(x).to_f32(),
            |x: f32| x.abs().log2().floor().exp2(),
            |x: f32| decode_minifloat(x.to_bits() as u8 % 0x38, 4, 3),
        ];
        let round = roundings[rng.usize(..roundings.len())];
        Self {
            encoding,
            codes,
            groups,
            scales: random(rng, (outputs, 32)).mapv(round),
            factors: random(rng, 32).to_vec(),
            zeros: (encoding == Encoding::Integer && rng.bool()).then_some(zeros),
        }
    }

    pub fn pack(&self, engine: &Engine) -> PackedMatrix {
        self.pack_as(engine, false)
    }

    pub fn pack_as(&self, engine: &Engine, is_embedding: bool) -> PackedMatrix {
        let weight = QuantizedMatrix {
            encoding: self.encoding,
            codes: self.codes.view(),
            groups: &self.groups,
            scales: self.scales.view(),
            factors: Some(&self.factors),
            zeros: self.zeros.as_ref().map(|zeros| zeros.view()),
            is_embedding,
        };
        engine.pack(&UnpackedMatrix::Quantized(weight), None)
    }

    /// Returns an identity matrix with the same groups. A GEMM with it reads back the activations as they are quantised
    /// for this matrix.
    pub fn identity(&self) -> Self {
        Self {
            encoding: Encoding::Integer,
            codes: Array2::eye(self.groups.len()),
            groups: self.groups.clone(),
            scales: Array2::ones((self.groups.len(), 32)),
            factors: vec![1.0; 32],
            zeros: None,
        }
    }

    /// Returns the value of a code, before its zero point and scale.
    pub fn value(&self, code: u8) -> f32 {
        match self.encoding {
            Encoding::E4M3 => decode_minifloat(code, 4, 3),
            Encoding::E5M2 => decode_minifloat(code, 5, 2),
            Encoding::E2M1 => decode_minifloat(code, 2, 1),
            Encoding::Integer => f32::from(code as i8),
        }
    }

    pub fn scale(&self, output: usize, input: usize) -> f32 {
        let group = self.groups[input] as usize;
        self.scales[[output, group]] * self.factors[group]
    }

    pub fn weights(&self) -> Array2<f32> {
        Array2::from_shape_fn(self.codes.dim(), |(n, k)| {
            let zero = self.zeros.as_ref().map_or(0.0, |zeros| zeros[[n, self.groups[k] as usize]].into());
            (self.value(self.codes[[n, k]]) - zero) * self.scale(n, k)
        })
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.encoding, Encoding::E4M3 | Encoding::E5M2)
    }
}
