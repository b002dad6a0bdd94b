//! Bit packing of weight codes: how a block is stored in 2 to 8 bits for each code, and unpacked to bytes again.
//!
//! A block of b-bit codes takes 2b vectors, where its bytes would take 16. Each stored byte holds as many whole codes
//! as fit, so that one shift and one mask unpack them. If b does not divide 8, the block's last codes are split over
//! the spare high bits of those bytes.

use std::iter::zip;

use bytemuck::Zeroable;

use super::block::{CodeBlock, K_BLOCK};
use super::fp8::{E4M3, E5M2, Fp8Format};
use crate::isa::{BYTE_OFFSET, Quads, Simd};
use crate::runtime::stripes::StripedSlice;

/// The number format of a quantised matrix's codes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// A signed byte. A packed block takes only as many bits as its codes need.
    Integer,
    /// An unsigned integer below 32, whose group has a float offset.
    Unsigned,
    /// An index into this table, in the low four bits.
    Table(Table),
    E4M3,
    E5M2,
    /// FP4, in the low four bits.
    E2M1,
}

/// A block of b-bit codes is stored in b times this many vectors.
pub const VECTORS_PER_BIT: usize = K_BLOCK / 4 * 2 / 8;

/// The values of the 16 codes of four bits.
pub type Table = [i8; 16];

/// The E2M1 look-up table: 2 × value, which makes every entry an integer.
pub const E2M1_TABLE: Table = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// The bits of an entry of [`E2M1_TABLE`].
pub const E2M1_VALUE_BITS: usize = 5;
/// The most bits that a code of [`Encoding::Unsigned`] has.
pub const MAX_UNSIGNED_BITS: usize = 5;

/// The stored vectors of one or more bit-packed blocks.
pub type PackedCodes<'a> = StripedSlice<'a, Quads>;

/// Unrolls a loop that the compiler might leave rolled, so that each vector's shifts and offsets are constants.
macro_rules! unroll {
    (|$index:ident| in [$($value:literal)*] $body:block) => {
        $({ let $index: usize = $value; $body })*
    };
}
pub(super) use unroll;

/// Returns what is added to a value of `bits` bits to make the byte that [`Simd::dot_i8`] takes.
pub const fn byte_offset(bits: usize, is_signed: bool) -> u8 {
    match (is_signed, bits) {
        (false, _) => 0,
        (true, 8) => BYTE_OFFSET,
        (true, _) => 1 << (bits - 1),
    }
}

/// A reader that unpacks one block's codes to bytes, in registers. There is one for each way of storing a block.
pub trait CodeReader {
    /// The bytes that are read have this many bits. The fewer they are, the more products fit in a 16-bit sum.
    const BITS: usize;
    /// False for [`Encoding::Unsigned`].
    const IS_SIGNED: bool = true;
    /// Each byte that is read is its code's value plus this offset.
    const OFFSET: u8 = byte_offset(Self::BITS, Self::IS_SIGNED);

    /// Returns one of the block's 16 unpacked vectors.
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads;
}

/// The reader of a block that has been unpacked with this reader's offset.
pub struct UnpackedReader<'a, const BITS: usize, const IS_SIGNED: bool>(pub &'a CodeBlock);

impl<const BITS: usize, const IS_SIGNED: bool> CodeReader for UnpackedReader<'_, BITS, IS_SIGNED> {
    const BITS: usize = BITS;
    const IS_SIGNED: bool = IS_SIGNED;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, vector: usize) -> Quads {
        self.0.as_flattened()[vector]
    }
}

/// The reader of 8-bit codes.
pub struct ByteReader<'a>(pub PackedCodes<'a>);

impl CodeReader for ByteReader<'_> {
    const BITS: usize = 8;

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, vector: usize) -> Quads {
        *self.0.get(vector)
    }
}

/// The reader of 4-bit codes that index a table, whose entries have `BITS` bits.
pub struct TableReader<'a, const BITS: usize> {
    codes: PackedCodes<'a>,
    bytes: [u8; 16],
}

impl<'a, const BITS: usize> TableReader<'a, BITS> {
    /// Returns the constructor of readers with this table.
    #[inline(always)]
    pub fn with_table(table: &Table) -> impl Fn(PackedCodes<'a>) -> Self {
        let bytes = table_bytes(table, Self::OFFSET);
        #[inline(always)]
        move |codes| Self { codes, bytes }
    }
}

impl<const BITS: usize> CodeReader for TableReader<'_, BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads {
        simd.look_up(&SubByteReader::<4, false>(self.codes).read(simd, vector), &self.bytes)
    }
}

/// Returns each entry of `table` plus `offset`.
#[inline(always)]
pub fn table_bytes(table: &Table, offset: u8) -> [u8; 16] {
    let mut bytes = [offset; 16];
    zip(&mut bytes, table).for_each(|(byte, &value)| *byte = byte.wrapping_add_signed(value));
    bytes
}

/// The reader of integer codes of fewer than eight bits.
pub struct SubByteReader<'a, const BITS: usize, const IS_SIGNED: bool>(pub PackedCodes<'a>);

impl<const BITS: usize, const IS_SIGNED: bool> CodeReader for SubByteReader<'_, BITS, IS_SIGNED> {
    const BITS: usize = BITS;
    const IS_SIGNED: bool = IS_SIGNED;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads {
        let mut codes = [0; _];
        unroll!(|index| in [0 1 2] {
            // The first test is a constant, which spares the compiler the later fields of most widths.
            if (index == 0 || !8_usize.is_multiple_of(BITS))
                && let Some(CodeField { stored_vector, shift_in_byte, shift_in_code, mask }) = CodeField::locate(BITS, vector, index)
            {
                let stored = self.0.get(stored_vector);
                codes = simd.or_bit_field(&codes, stored, shift_in_byte as u32, mask, shift_in_code as u32);
            }
        });
        codes
    }
}

/// Evaluates `$body` for the [`CodeReader`] of an encoding and a bit width. `$new_reader` is bound to the reader's
/// constructor, and `$num_vectors` to the number of vectors that store a block, as a constant.
macro_rules! with_reader {
    ($encoding:expr, $bits:expr, |$new_reader:ident, $num_vectors:ident| $body:expr) => {{
        use $crate::gemm::codes::Encoding::*;
        use $crate::gemm::codes::{ByteReader, E2M1_TABLE, E2M1_VALUE_BITS, SubByteReader, TableReader, VECTORS_PER_BIT};
        with_reader!(($encoding, $bits), $new_reader, $num_vectors, $body;
            Integer, 8 => ByteReader,
            Integer, 6 => SubByteReader::<6, true>,
            Integer, 5 => SubByteReader::<5, true>,
            Integer, 4 => SubByteReader::<4, true>,
            Integer, 3 => SubByteReader::<3, true>,
            Integer, 2 => SubByteReader::<2, true>,
            Unsigned, 5 => SubByteReader::<5, false>,
            Unsigned, 4 => SubByteReader::<4, false>,
            Unsigned, 2 => SubByteReader::<2, false>,
            Table(table), 4 => TableReader::<8>::with_table(table),
            E2M1, 4 => TableReader::<E2M1_VALUE_BITS>::with_table(&E2M1_TABLE))
    }};
    ($key:expr, $new_reader:ident, $num_vectors:ident, $body:expr; $($encoding:pat, $bits:literal => $new:expr),*) => {
        match $key {
            $(($encoding, $bits) => {
                let ($new_reader, $num_vectors) = ($new, $bits * VECTORS_PER_BIT);
                $body
            })*
            _ => unreachable!("no reader has this encoding and bit width"),
        }
    };
}
pub(super) use with_reader;

impl Encoding {
    #[inline(always)]
    pub(super) fn fp8(self) -> Option<&'static Fp8Format> {
        match self {
            Self::E4M3 => Some(&E4M3),
            Self::E5M2 => Some(&E5M2),
            Self::Integer | Self::Unsigned | Self::Table(_) | Self::E2M1 => None,
        }
    }

    /// Returns the value of one integer step of the unpacked codes. FP8 has a step for each block instead.
    pub(super) fn step(self) -> f32 {
        if self == Self::E2M1 { 0.5 } else { 1.0 }
    }

    /// Returns the bit width that a block is stored in, given the OR of all its codes' [`magnitude_bits`].
    pub(super) fn bit_width(self, magnitudes: u8) -> usize {
        match (self, signed_bits(magnitudes)) {
            (Self::E2M1 | Self::Table(_), _) => 4,
            (Self::Integer, bits @ ..=6) => bits.max(2),
            // An unsigned code has no sign bit. No format has 3 bits with offsets, so that width has no reader.
            (Self::Unsigned, bits) => match bits - 1 {
                ..=2 => 2,
                3 | 4 => 4,
                _ => MAX_UNSIGNED_BITS,
            },
            _ => 8,
        }
    }

    /// Returns the bits of the values that codes of `bit_width` bits stand for.
    pub(super) fn value_bits(self, bit_width: usize) -> usize {
        match self {
            Self::E2M1 => E2M1_VALUE_BITS,
            Self::Table(_) => 8,
            _ => bit_width,
        }
    }

    /// Bit-packs `block` in `bits` bits for each code, and calls `store` with each vector and its index.
    #[inline(always)]
    pub(super) fn pack<S: Simd>(self, simd: S, block: &CodeBlock, bits: usize, store: impl FnMut(usize, Quads)) {
        let offset = if self == Self::Integer { byte_offset(bits, true) } else { 0 };
        match bits {
            2 => pack_block::<S, 2>(simd, block, offset, store),
            3 => pack_block::<S, 3>(simd, block, offset, store),
            4 => pack_block::<S, 4>(simd, block, offset, store),
            5 => pack_block::<S, 5>(simd, block, offset, store),
            6 => pack_block::<S, 6>(simd, block, offset, store),
            _ => pack_block::<S, 8>(simd, block, offset, store),
        }
    }
}

#[inline(always)]
fn pack_block<S: Simd, const BITS: usize>(simd: S, block: &CodeBlock, offset: u8, mut store: impl FnMut(usize, Quads)) {
    let mut packed = CodeBlock::zeroed();
    unroll!(|vector| in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        let codes = simd.add_to_bytes(&block.as_flattened()[vector], offset);
        unroll!(|index| in [0 1 2] {
            if let Some(CodeField { stored_vector, shift_in_byte, shift_in_code, mask }) = CodeField::locate(BITS, vector, index) {
                let stored = &mut packed.as_flattened_mut()[stored_vector];
                *stored = simd.or_bit_field(stored, &codes, shift_in_code as u32, mask, shift_in_byte as u32);
            }
        });
    });
    unroll!(|vector| in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        if vector < BITS * VECTORS_PER_BIT {
            store(vector, packed.as_flattened()[vector]);
        }
    });
}

/// Unpacks a whole block into `block`, where each byte is its code's value plus `offset`.
#[inline(always)]
pub fn unpack_block<S: Simd, R: CodeReader>(simd: S, reader: &R, offset: u8, block: &mut CodeBlock) {
    unroll!(|vector| in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        block.as_flattened_mut()[vector] = simd.add_to_bytes(&reader.read(simd, vector), offset.wrapping_sub(R::OFFSET));
    });
}

/// Returns the bits of a signed byte that are not copies of its sign.
#[inline(always)]
pub fn magnitude_bits(code: u8) -> u8 {
    code ^ (code as i8 >> 7) as u8
}

/// Returns the bits that signed bytes need, given the OR of their [`magnitude_bits`].
pub fn signed_bits(magnitudes: u8) -> usize {
    9 - magnitudes.leading_zeros() as usize
}

/// A bit field that stores the codes of one unpacked vector, or some bits of each of them.
///
/// A code is split into at most three. A 7-bit code would need seven, so it is stored in 8 bits.
struct CodeField {
    stored_vector: usize,
    /// The position of the field's lowest bit in a stored byte.
    shift_in_byte: usize,
    /// The position of that bit in the code.
    shift_in_code: usize,
    /// The field's bits, shifted down to bit zero.
    mask: u8,
}

impl CodeField {
    /// Returns field number `index` of unpacked vector `vector`, or `None` if the vector has fewer fields.
    #[inline(always)]
    fn locate(bits: usize, vector: usize, index: usize) -> Option<Self> {
        let codes_per_byte = 8 / bits;
        let spare_bits = 8 % bits;
        let num_whole_vectors = bits * VECTORS_PER_BIT * codes_per_byte;
        let Some(split_vector) = vector.checked_sub(num_whole_vectors) else {
            return (index == 0).then_some(Self {
                stored_vector: vector / codes_per_byte,
                shift_in_byte: vector % codes_per_byte * bits,
                shift_in_code: 0,
                mask: u8::MAX >> (8 - bits),
            });
        };
        // These bit positions count along the spare bits of all the stored vectors, end to end.
        let code = split_vector * bits..(split_vector + 1) * bits;
        let stored_vector = code.start / spare_bits + index;
        let start = code.start.max(stored_vector * spare_bits);
        let end = code.end.min((stored_vector + 1) * spare_bits);
        (start < end).then_some(Self {
            stored_vector,
            shift_in_byte: 8 - spare_bits + start % spare_bits,
            shift_in_code: start - code.start,
            mask: (1 << end.saturating_sub(start)) - 1,
        })
    }
}
