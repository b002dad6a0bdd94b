//! [`Simd`] in plain Rust. It runs anywhere, and is the oracle for the other instruction sets.

use std::array;

use half::{bf16, f16};

use super::{BYTE_OFFSET, CacheLevel, LANES, Quads, Simd};

/// The instruction set that every CPU has. Its vectors are arrays.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    const MR: usize = 2;
    const HAS_GEMV: bool = false;

    type Floats = [f32; LANES];
    type Ints = [i32; LANES];

    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
        values.map(bf16::to_f32)
    }

    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        values.map(f16::to_f32)
    }

    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        values.map(f32::from)
    }

    fn load_exponents(self, fields: &[u8; LANES]) -> Self::Floats {
        fields.map(|field| f32::from_bits(u32::from(field) << 23))
    }

    fn to_array(self, a: Self::Floats) -> [f32; LANES] {
        a
    }

    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        array::from_fn(|i| a[i] * b[i])
    }

    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        array::from_fn(|i| a[i] * b[i] + c[i])
    }

    fn pairwise_add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        let pairs: [[f32; 2]; LANES] = bytemuck::must_cast([a, b]);
        pairs.map(|[even, odd]| even + odd)
    }

    fn sum(self, a: Self::Floats) -> f32 {
        a.iter().sum()
    }

    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    fn to_floats(self, a: Self::Ints) -> Self::Floats {
        a.map(|value| value as f32)
    }

    fn or_bit_field(self, a: &Quads, b: &Quads, right: u32, mask: u8, left: u32) -> Quads {
        array::from_fn(|i| a[i] | (b[i] >> right & mask) << left)
    }

    fn add_to_bytes(self, bytes: &Quads, value: u8) -> Quads {
        bytes.map(|byte| byte.wrapping_add(value))
    }

    fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads {
        indices.map(|index| table[usize::from(index & 15)])
    }

    fn dot_i8(self, sum: Self::Ints, codes: &Quads, x: [i8; 4]) -> Self::Ints {
        let value = |code: u8| if BYTE_OFFSET == 0 { i32::from(code as i8) } else { i32::from(code) };
        let product = |i: usize, k: usize| value(codes[4 * i + k]) * i32::from(x[k]);
        array::from_fn(|i| sum[i] + (0..4).map(|k| product(i, k)).sum::<i32>())
    }

    fn prefetch(self, _address: *const u8, _level: CacheLevel) {}
}
