//! The codes of a quantised matrix: how a block is squeezed into few bits, and widened back to bytes.
//!
//! A block of b-bit codes takes 2b vectors. The bits are split into planes of four, two and one, so
//! that no code straddles a byte and any width unpacks with shifts and masks alone.

use std::iter::zip;

use bytemuck::must_cast as cast;

use super::{CodeBlock, DEPTH};
use crate::fp8::{E4M3, E5M2, Fp8};
use crate::isa::{LANES, Quads, Simd};

/// What a code of a quantised matrix means, before its scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// A signed byte. A block takes only as many bits as its codes need.
    Integer,
    E4M3,
    E5M2,
    /// FP4, in the low four bits.
    E2M1,
}

/// Vectors in a block, for each bit of its codes.
pub const VECTORS_PER_BIT: usize = DEPTH / 4 * 2 / 8;

/// The FP4 values, in halves.
const FP4_HALVES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Codes that cost so little to widen that a tile with few rows does it in registers, as it reads them.
pub trait Reader: Copy {
    const BITS: usize;
    /// The signed bytes are this many times the codes. It is a power of two, so it rounds nothing.
    const GAIN: f32 = 1.0;
    /// With more rows, it pays to widen once for all of them.
    const MOST_ROWS: usize = 4;

    /// One of a packed block's vectors, as signed bytes.
    fn read<S: Simd>(&self, simd: S, packed: &[Quads], vector: usize) -> Quads;
}

#[derive(Clone, Copy)]
pub struct Bytes;

impl Reader for Bytes {
    const BITS: usize = 8;
    const MOST_ROWS: usize = usize::MAX;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, packed: &[Quads], vector: usize) -> Quads {
        packed[vector]
    }
}

/// Holds its own copy of the magnitudes, which the compiler knows that no store can change.
#[derive(Clone, Copy)]
pub struct Fp8Codes(pub [u8; 128]);

impl Reader for Fp8Codes {
    const BITS: usize = 8;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, packed: &[Quads], vector: usize) -> Quads {
        simd.fp8_to_int8(&packed[vector], &self.0)
    }
}

#[derive(Clone, Copy)]
pub struct Fp4Codes;

impl Reader for Fp4Codes {
    const BITS: usize = 4;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, packed: &[Quads], vector: usize) -> Quads {
        simd.look_up(&unpack::<4>(packed, vector), &cast(FP4_HALVES))
    }
}

/// Integers of four bits, moved to the top of their bytes, where they need no sign extension.
#[derive(Clone, Copy)]
pub struct Nibbles;

impl Reader for Nibbles {
    const BITS: usize = 4;
    const GAIN: f32 = 16.0;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, packed: &[Quads], vector: usize) -> Quads {
        let mut words: [u32; LANES] = cast(packed[vector / 2]);
        for word in &mut words {
            *word = *word << (4 - vector % 2 * 4) & 0xf0f0_f0f0 ^ 0x8080_8080;
        }
        cast(words)
    }
}

/// A loop over a block's vectors, written out so that each one's shifts and places are constants.
macro_rules! each_vector {
    (|$vector:ident| $body:expr) => {
        each_vector!($vector, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($vector:ident, $body:expr, $($index:literal)*) => {
        { $({ let $vector = $index; $body; })* }
    };
}

impl Encoding {
    #[inline(always)]
    pub(super) fn fp8(self) -> Option<&'static Fp8> {
        match self {
            Self::E4M3 => Some(&E4M3),
            Self::E5M2 => Some(&E5M2),
            Self::Integer | Self::E2M1 => None,
        }
    }

    /// What one is worth in the result of [`Encoding::to_int8`]. FP8 has that for each block instead.
    pub(super) fn step(self) -> f32 {
        if self == Self::E2M1 { 0.5 } else { 1.0 }
    }

    /// The bits that a block takes, given all its codes' [`magnitude_bits`] or-ed together.
    pub(super) fn width(self, magnitudes: u8) -> usize {
        match (self, 9 - magnitudes.leading_zeros() as usize) {
            (Self::E2M1, _) => 4,
            (Self::Integer, bits @ ..=6) => bits.max(2),
            _ => 8,
        }
    }

    /// Squeezes `block` into `packed`, which is zeroed and whose length gives the width.
    #[inline(always)]
    pub(super) fn pack(self, block: &CodeBlock, packed: &mut [Quads]) {
        let bits = packed.len() / VECTORS_PER_BIT;
        if bits == 8 {
            return packed.copy_from_slice(block.as_flattened());
        }
        let offset = if self == Self::Integer { 1 << (bits - 1) } else { 0 };
        for (vector, codes) in block.as_flattened().iter().enumerate() {
            for width in PLANES {
                if let Some(plane) = Plane::of(bits, width, vector) {
                    for (byte, code) in zip(&mut packed[plane.vector], codes) {
                        *byte |= (code.wrapping_add(offset) >> plane.in_code & plane.mask) << plane.in_byte;
                    }
                }
            }
        }
    }

    /// A packed block as signed bytes. This is exact, but for FP8.
    #[inline(always)]
    pub(super) fn to_int8<S: Simd>(self, simd: S, packed: &[Quads], block: &mut CodeBlock) {
        let block = block.as_flattened_mut();
        if let Some(format) = self.fp8() {
            let (reader, packed) = (Fp8Codes(format.magnitudes), &packed[..8 * VECTORS_PER_BIT]);
            each_vector!(|vector| block[vector] = reader.read(simd, packed, vector));
            return;
        }
        match (self, packed.len() / VECTORS_PER_BIT) {
            (Self::E2M1, _) => each_vector!(|vector| block[vector] = Fp4Codes.read(simd, packed, vector)),
            (_, 2) => unpack_signed::<2>(packed, block),
            (_, 3) => unpack_signed::<3>(packed, block),
            (_, 4) => unpack_signed::<4>(packed, block),
            (_, 5) => unpack_signed::<5>(packed, block),
            (_, 6) => unpack_signed::<6>(packed, block),
            _ => block.copy_from_slice(packed),
        }
    }
}

/// The bits of a signed byte that are not copies of its sign.
#[inline(always)]
pub fn magnitude_bits(code: u8) -> u8 {
    code ^ (code as i8 >> 7) as u8
}

const PLANES: [usize; 3] = [4, 2, 1];

/// Where some bits of the codes in one of a block's vectors are kept.
struct Plane {
    vector: usize,
    in_byte: usize,
    in_code: usize,
    mask: u8,
}

impl Plane {
    #[inline(always)]
    fn of(bits: usize, width: usize, vector: usize) -> Option<Self> {
        let (in_code, per_byte) = (bits & !(2 * width - 1), 8 / width);
        let plane = Self {
            vector: in_code * VECTORS_PER_BIT + vector / per_byte,
            in_byte: vector % per_byte * width,
            in_code,
            mask: (1 << width) - 1,
        };
        if bits & width == 0 { None } else { Some(plane) }
    }
}

#[inline(always)]
fn unpack<const BITS: usize>(packed: &[Quads], vector: usize) -> Quads {
    // Four bytes at a time, since x86 cannot shift single ones.
    let (packed, mut codes) = (&packed[..BITS * VECTORS_PER_BIT], [0_u32; LANES]);
    for width in PLANES {
        if let Some(plane) = Plane::of(BITS, width, vector) {
            let words: [u32; LANES] = cast(packed[plane.vector]);
            for (codes, word) in zip(&mut codes, words) {
                *codes |= (word >> plane.in_byte & u32::from_ne_bytes([plane.mask; 4])) << plane.in_code;
            }
        }
    }
    cast(codes)
}

#[inline(always)]
fn unpack_signed<const BITS: usize>(packed: &[Quads], block: &mut [Quads]) {
    each_vector!(|vector| {
        for (code, unsigned) in zip(&mut block[vector], unpack::<BITS>(packed, vector)) {
            *code = unsigned.wrapping_sub(1 << (BITS - 1));
        }
    });
}
