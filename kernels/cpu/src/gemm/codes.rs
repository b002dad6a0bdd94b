//! The codes of a quantised matrix: how a block is squeezed into few bits, and widened back to bytes.
//!
//! A block of b-bit codes takes 2b vectors. Each byte holds as many whole codes as fit, which
//! takes one shift and one mask to undo. The block's last codes are cut into the bits that are left over.

use std::iter::zip;

use bytemuck::must_cast as cast;

use super::{CodeBlock, DEPTH};
use crate::gemm::fp8::{E4M3, E5M2, Fp8};
use crate::isa::{BYTE_OFFSET, LANES, Quads, Simd};
use crate::runtime::stripes::Items;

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

/// The FP4 values, in halves, raised by the largest.
const FP4_HALVES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Vectors as they lie in memory, from a block's first on.
pub type Packed<'a> = Items<'a, Quads>;

/// A loop that the compiler might not unroll, in which each vector's shifts and places must be constants.
macro_rules! written_out {
    (|$index:ident| in [$($value:literal)*] $body:block) => {
        $({ let $index: usize = $value; $body })*
    };
}
pub(super) use written_out;

/// Widens one way of packing a block, in registers.
pub trait Reader {
    /// The bytes are the codes plus this. Unless it is [`BYTE_OFFSET`], they lie from 0 to 127.
    const OFFSET: u8;

    /// One of a block's vectors, a byte for each code.
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads;
}

impl Reader for CodeBlock {
    const OFFSET: u8 = BYTE_OFFSET;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, vector: usize) -> Quads {
        self.as_flattened()[vector]
    }
}

pub struct Bytes<'a>(pub Packed<'a>);

impl Reader for Bytes<'_> {
    const OFFSET: u8 = BYTE_OFFSET;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, vector: usize) -> Quads {
        *self.0.get(vector)
    }
}

pub struct Fp4Codes<'a>(pub Packed<'a>);

impl Reader for Fp4Codes<'_> {
    const OFFSET: u8 = FP4_HALVES[0];

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads {
        simd.look_up(&Narrow::<4>(self.0).read(simd, vector), &FP4_HALVES)
    }
}

/// Integers of fewer than eight bits.
pub struct Narrow<'a, const BITS: usize>(pub Packed<'a>);

impl<const BITS: usize> Reader for Narrow<'_, BITS> {
    const OFFSET: u8 = 1 << (BITS - 1);

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, vector: usize) -> Quads {
        // Four bytes at a time, since x86 cannot shift single ones.
        let mut codes = [0_u32; LANES];
        for index in 0..MOST_PIECES {
            if let Some(piece) = Piece::of(BITS, vector, index) {
                let words: [u32; LANES] = cast(*self.0.get(piece.vector));
                for (codes, word) in zip(&mut codes, words) {
                    *codes |= (word >> piece.in_byte & u32::from_ne_bytes([piece.mask; 4])) << piece.in_code;
                }
            }
        }
        cast(codes)
    }
}

/// Evaluates `$body` with `$reader` bound to what makes a [`Reader`] of a [`Packed`] block, and `$vectors` to such a
/// block's length as a constant.
macro_rules! with_reader {
    ($encoding:expr, $bits:expr, |$reader:ident, $vectors:ident| $body:expr) => {{
        use $crate::gemm::codes::{Bytes, Encoding::*, Fp4Codes, Narrow, VECTORS_PER_BIT};
        with_reader!(($encoding, $bits), $reader, $vectors, $body;
            Integer, 8 => Bytes, Integer, 6 => Narrow::<6>, Integer, 5 => Narrow::<5>, Integer, 4 => Narrow::<4>,
            Integer, 3 => Narrow::<3>, Integer, 2 => Narrow::<2>, E2M1, 4 => Fp4Codes)
    }};
    ($packing:expr, $reader:ident, $vectors:ident, $body:expr; $($kind:pat, $bits:literal => $new:expr),*) => {
        match $packing {
            $(($kind, $bits) => { let ($reader, $vectors) = ($new, $bits * VECTORS_PER_BIT); $body })*
            _ => unreachable!("no block of integers is packed so"),
        }
    };
}
pub(super) use with_reader;

impl Encoding {
    #[inline(always)]
    pub(super) fn fp8(self) -> Option<&'static Fp8> {
        match self {
            Self::E4M3 => Some(&E4M3),
            Self::E5M2 => Some(&E5M2),
            Self::Integer | Self::E2M1 => None,
        }
    }

    /// What one is worth in the result of [`to_int8`]. FP8 has that for each block instead.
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
            let offset = if self == Self::Integer { BYTE_OFFSET } else { 0 };
            let codes = block.as_flattened().as_flattened();
            return zip(packed.as_flattened_mut(), codes).for_each(|(byte, code)| *byte = code.wrapping_add(offset));
        }
        let offset = if self == Self::Integer { 1 << (bits - 1) } else { 0 };
        for (vector, codes) in block.as_flattened().iter().enumerate() {
            for index in 0..MOST_PIECES {
                if let Some(piece) = Piece::of(bits, vector, index) {
                    for (byte, code) in zip(&mut packed[piece.vector], codes) {
                        *byte |= (code.wrapping_add(offset) >> piece.in_code & piece.mask) << piece.in_byte;
                    }
                }
            }
        }
    }
}

/// A packed block as bytes that are raised by [`BYTE_OFFSET`].
#[inline(always)]
pub fn to_int8<S: Simd, R: Reader>(simd: S, reader: &R, block: &mut CodeBlock) {
    written_out!(|vector| in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        for (code, raised) in zip(&mut block.as_flattened_mut()[vector], reader.read(simd, vector)) {
            *code = raised.wrapping_add(BYTE_OFFSET.wrapping_sub(R::OFFSET));
        }
    });
}

/// The bits of a signed byte that are not copies of its sign.
#[inline(always)]
pub fn magnitude_bits(code: u8) -> u8 {
    code ^ (code as i8 >> 7) as u8
}

/// A code of seven bits would take seven.
const MOST_PIECES: usize = 3;

/// Where some bits of the codes in one of a block's vectors are kept.
struct Piece {
    vector: usize,
    in_byte: usize,
    in_code: usize,
    mask: u8,
}

impl Piece {
    #[inline(always)]
    fn of(bits: usize, vector: usize, index: usize) -> Option<Self> {
        let (per_byte, spare) = (8 / bits, 8 % bits);
        let Some(cut) = vector.checked_sub(bits * VECTORS_PER_BIT * per_byte) else {
            let (in_byte, mask) = (vector % per_byte * bits, (1 << bits) - 1);
            return (index == 0).then_some(Self { vector: vector / per_byte, in_byte, in_code: 0, mask });
        };
        // Counted along the spare bits of the stored vectors, end to end.
        let code = cut * bits..(cut + 1) * bits;
        let home = code.start / spare + index;
        let (start, end) = (code.start.max(home * spare), code.end.min((home + 1) * spare));
        let mask = (1 << end.saturating_sub(start)) - 1;
        let (in_byte, in_code) = (8 - spare + start % spare, start - code.start);
        (start < end).then_some(Self { vector: home, in_byte, in_code, mask })
    }
}
