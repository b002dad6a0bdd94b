//! Random quantised matrices for the GEMM tests, and the weights that they stand for.

use std::sync::Arc;

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array2, ArrayView2};
use text_generation_kernels::{
    Codebook, Codes, Encoding, Engine, Factors, Gemm, PackedMatrix, QuantizedMatrix, ScaleGrid, UnpackedMatrix,
    VectorCodes,
};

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

/// Uneven values that reach both ends of a byte.
pub const WIDE_TABLE: [i8; 16] = [-128, -101, -77, -56, -38, -23, -11, -2, 3, 14, 29, 47, 69, 92, 110, 127];

/// Each encoding, with each of its bit widths.
pub const FORMATS: [(Encoding, u32); 16] = [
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
    (Encoding::Unsigned, MIXED_BITS),
    (Encoding::Unsigned, 2),
    (Encoding::Unsigned, 4),
    (Encoding::Unsigned, 5),
    (Encoding::Table(WIDE_TABLE), 4),
];

/// The number of groups that a case has room for.
const NUM_GROUPS: usize = 32;
/// The number of neighbouring groups that share a factor, where each output has its own factors.
const GROUPS_PER_FACTOR: u32 = 3;

/// Two levels of scales or of offsets.
pub struct Levels {
    pub values: Array2<f32>,
    /// One row for all the outputs, or one for each.
    factors: Array2<f32>,
    factor_of_input: Vec<u32>,
}

impl Levels {
    fn new(rng: &mut Rng, outputs: usize, groups: &[u32]) -> Self {
        // These round to each of the types that scales are stored in.
        let roundings = [
            |x| x,
            |x| bf16::from_f32(x).to_f32(),
            |x| f16::from_f32(x).to_f32(),
            |x: f32| x.abs().log2().floor().exp2(),
            |x: f32| decode_minifloat(x.to_bits() as u8 % 0x38, 4, 3),
            |x: f32| (x * 128.0).floor(),
            |x: f32| (x * 8.0).floor() * 0.25 + 0.125,
        ];
        let (factor_rows, groups_per_factor) = if rng.bool() { (1, 1) } else { (outputs, GROUPS_PER_FACTOR) };
        let [values, factors] = [outputs, factor_rows]
            .map(|rows| random(rng, (rows, NUM_GROUPS)).mapv(roundings[rng.usize(..roundings.len())]));
        Self { values, factors, factor_of_input: groups.iter().map(|group| group / groups_per_factor).collect() }
    }

    pub fn ones(outputs: usize, inputs: usize) -> Self {
        let values = Array2::ones((outputs, NUM_GROUPS));
        Self { values, factors: Array2::ones((1, 1)), factor_of_input: vec![0; inputs] }
    }

    fn view(&self) -> ScaleGrid<'_> {
        let factors = Factors { values: self.factors.view().into(), groups: &self.factor_of_input };
        ScaleGrid { values: self.values.view().into(), factors: Some(factors) }
    }

    fn at(&self, output: usize, input: usize, group: u32) -> f32 {
        let factor = self.factors[[output % self.factors.nrows(), self.factor_of_input[input] as usize]];
        self.values[[output, group as usize]] * factor
    }
}

/// The shape of a codebook, and the size of the values in its table.
#[derive(Clone, Copy, Debug)]
pub struct CodebookFormat {
    pub num_entries: usize,
    pub vector_size: usize,
    pub has_signs: bool,
    pub largest_value: i8,
}

/// The form in which a vector-quantised case is packed.
struct Vectors {
    codebook: Arc<Codebook>,
    indices: Array2<u16>,
    signs: Option<Array2<u8>>,
}

/// A quantised matrix that owns its arrays.
pub struct QuantizedCase {
    encoding: Encoding,
    pub codes: Array2<u8>,
    /// If there are vectors, they are packed, and `codes` has what they stand for.
    vectors: Option<Vectors>,
    pub groups: Vec<u32>,
    pub scales: Levels,
    pub zeros: Option<Array2<i8>>,
    offsets: Option<Levels>,
}

impl QuantizedCase {
    pub fn new(rng: &mut Rng, (encoding, bits): (Encoding, u32), outputs: usize, groups: Vec<u32>) -> Self {
        let mut code = |group: u32| match encoding {
            Encoding::E4M3 => rng.u8(..0x7f) | rng.u8(..2) << 7,
            Encoding::E5M2 => rng.u8(..0x7c) | rng.u8(..2) << 7,
            Encoding::E2M1 | Encoding::Table(_) => rng.u8(..16),
            Encoding::Integer => {
                let bits = if bits == MIXED_BITS { 2 + group % 7 } else { bits };
                (rng.i8(..) >> (8 - bits)) as u8
            }
            Encoding::Unsigned => rng.u8(..1 << if bits == MIXED_BITS { 1 + group % 5 } else { bits }),
        };
        let codes = Array2::from_shape_fn((outputs, groups.len()), |(_, k)| code(groups[k]));
        let zeros = Array2::from_shape_fn((outputs, NUM_GROUPS), |(_, group)| code(group as u32) as i8);
        Self {
            encoding,
            codes,
            vectors: None,
            scales: Levels::new(rng, outputs, &groups),
            zeros: (encoding == Encoding::Integer && rng.bool()).then_some(zeros),
            offsets: (encoding == Encoding::Unsigned).then(|| Levels::new(rng, outputs, &groups)),
            groups,
        }
    }

    pub fn with_codebook(rng: &mut Rng, format: CodebookFormat, outputs: usize, groups: Vec<u32>) -> Self {
        let CodebookFormat { num_entries, vector_size, has_signs, largest_value } = format;
        let mut table = [largest_value; 16];
        table[1..].fill_with(|| rng.i8(-largest_value..=largest_value));
        let inputs = groups.len();
        let num_codes = if has_signs { 8 } else { 16 };
        let entries = Array2::from_shape_simple_fn((num_entries, vector_size), || rng.u8(..num_codes));
        let indices = Array2::from_shape_simple_fn((outputs, inputs / vector_size), || rng.u16(..num_entries as u16));
        let signs = has_signs.then(|| Array2::from_shape_simple_fn((outputs, inputs / 8), || rng.u8(..)));
        let codes = Array2::from_shape_fn((outputs, inputs), |(n, k)| {
            let sign = signs.as_ref().map_or(0, |signs| signs[[n, k / 8]] >> (k % 8) & 1);
            entries[[indices[[n, k / vector_size]].into(), k % vector_size]] + 8 * sign
        });
        let vectors = Vectors { codebook: Arc::new(Codebook::new(entries.view(), table)), indices, signs };
        Self { codes, vectors: Some(vectors), ..Self::new(rng, (Encoding::Table(table), 4), outputs, groups) }
    }

    pub fn pack(&self, engine: &Engine) -> PackedMatrix {
        self.pack_as(engine, false)
    }

    pub fn pack_as(&self, engine: &Engine, is_embedding: bool) -> PackedMatrix {
        let codes = match &self.vectors {
            None => Codes::Scalar(self.encoding, self.codes.view().into()),
            Some(Vectors { codebook, indices, signs }) => Codes::Vector(VectorCodes {
                codebook: Arc::clone(codebook),
                indices: indices.view().into(),
                signs: signs.as_ref().map(|signs| signs.view().into()),
            }),
        };
        let weight = QuantizedMatrix {
            codes,
            groups: &self.groups,
            scales: self.scales.view(),
            zeros: self.zeros.as_ref().map(|zeros| zeros.view().into()),
            offsets: self.offsets.as_ref().map(Levels::view),
            is_embedding,
        };
        engine.pack(&UnpackedMatrix::Quantized(weight), None)
    }

    /// Returns an identity matrix with the same groups. A GEMM with it reads back the activations as they are quantised
    /// for this matrix.
    pub fn identity(&self) -> Self {
        let size = self.groups.len();
        Self {
            encoding: Encoding::Integer,
            codes: Array2::eye(size),
            vectors: None,
            groups: self.groups.clone(),
            scales: Levels::ones(size, size),
            zeros: None,
            offsets: None,
        }
    }

    /// Returns the value of a code, before its zero point and scale.
    pub fn value(&self, code: u8) -> f32 {
        match self.encoding {
            Encoding::E4M3 => decode_minifloat(code, 4, 3),
            Encoding::E5M2 => decode_minifloat(code, 5, 2),
            Encoding::E2M1 => decode_minifloat(code, 2, 1),
            Encoding::Integer | Encoding::Unsigned => f32::from(code as i8),
            Encoding::Table(table) => f32::from(table[usize::from(code)]),
        }
    }

    pub fn scale(&self, output: usize, input: usize) -> f32 {
        self.scales.at(output, input, self.groups[input])
    }

    /// Returns the offset of every weight.
    pub fn offsets(&self) -> Array2<f32> {
        let offset = |(n, k)| self.offsets.as_ref().map_or(0.0, |offsets| offsets.at(n, k, self.groups[k]));
        Array2::from_shape_fn(self.codes.dim(), offset)
    }

    pub fn weights(&self) -> Array2<f32> {
        let scaled = Array2::from_shape_fn(self.codes.dim(), |(n, k)| {
            let zero = self.zeros.as_ref().map_or(0.0, |zeros| zeros[[n, self.groups[k] as usize]].into());
            (self.value(self.codes[[n, k]]) - zero) * self.scale(n, k)
        });
        scaled + self.offsets()
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.encoding, Encoding::E4M3 | Encoding::E5M2)
    }
}
