//! Instruction sets (ISAs). Kernels are written once over [`Simd`], and compiled for each of them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::Pod;
use half::{bf16, f16};

/// The number of 32-bit values in a vector. Where registers are narrower, a vector takes several of them.
pub const LANES: usize = 16;

/// The bytes in a cache line.
pub const CACHE_LINE: usize = 64;

/// The level of the CPU's cache that a prefetch loads into.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheLevel {
    L1,
    L2,
    /// The L1 cache, for data that is read once and should not push other data out of the larger caches.
    NonTemporal,
}

/// A vector of 8-bit codes, with four consecutive codes (a quad) in each lane.
pub type Quads = [u8; 4 * LANES];

/// The offset that is added to a signed 8-bit weight code to store it, because x86 multiplies unsigned by signed bytes.
pub const BYTE_OFFSET: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// A table of 32-bit words that a byte indexes.
pub struct WordTable {
    words: [u32; 256],
    /// Plane p has byte p of each word.
    #[cfg(target_arch = "x86_64")]
    planes: [[u8; 256]; 4],
}

impl WordTable {
    pub fn new(words: [u32; 256]) -> Self {
        Self {
            words,
            #[cfg(target_arch = "x86_64")]
            planes: std::array::from_fn(|plane| words.map(|word| word.to_le_bytes()[plane])),
        }
    }
}

/// Two 16-bit integers in one lane.
pub type I16Pair = i32;

/// The SIMD operations that the kernels are written in, on vectors of [`LANES`] values.
///
/// A value of an implementing type proves that the CPU has the instructions, so the methods are safe. They are fast
/// only when inlined into [`Simd::vectorize`], which is why the kernels' helpers are `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync {
    /// The height of the GEMM micro-kernel's tile: how many rows of two vectors fit in the accumulator registers.
    const MR: usize;
    /// True if a product with few rows can outrun memory, so that the GEMV kernel is worth compiling.
    const HAS_GEMV: bool = true;
    /// True if [`Simd::dot_i8`] adds its products in 16 bits, where they may overflow.
    const SUMS_IN_16_BITS: bool = false;
    /// True if [`Simd::dot_i16`] takes no longer than one [`Simd::mul_add`].
    const HAS_FAST_I16_DOT: bool = false;

    /// A vector of `f32` in registers.
    type Floats: Copy;
    /// A vector of `i32` in registers.
    type Ints: Pod;

    /// Runs `body`, compiled for this instruction set. Mark the closure `#[inline(always)]`.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// Loads E8M0 values: each float has the given exponent field, and no other bit set.
    fn load_exponents(self, fields: &[u8; LANES]) -> Self::Floats;
    fn to_array(self, a: Self::Floats) -> [f32; LANES];
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Returns a × b + c.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Adds neighbouring lanes. The result has the eight sums of `a`, then the eight of `b`.
    fn pairwise_add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Returns the horizontal sum of the lanes.
    fn sum(self, a: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// Returns `a | (b >> right & mask) << left` for each byte. The shifts must keep the mask's bits within a byte.
    fn or_bit_field(self, a: &Quads, b: &Quads, right: u32, mask: u8, left: u32) -> Quads;
    /// Returns `a | words.rotate_left(rotation) & mask` for each lane.
    #[inline(always)]
    fn or_rotated(self, a: Self::Ints, words: &[u32; LANES], rotation: u32, mask: u32) -> Self::Ints {
        let mut lanes: [u32; LANES] = bytemuck::cast(a);
        for (lane, word) in lanes.iter_mut().zip(words) {
            *lane |= word.rotate_left(rotation) & mask;
        }
        bytemuck::cast(lanes)
    }
    /// Swaps the rows and the columns of a square of words.
    #[inline(always)]
    fn transpose(self, rows: [[u32; LANES]; LANES]) -> [[u32; LANES]; LANES] {
        let mut columns = [[0; LANES]; LANES];
        for (lane, row) in rows.iter().enumerate() {
            for (column, &word) in columns.iter_mut().zip(row) {
                column[lane] = word;
            }
        }
        columns
    }
    /// Adds `value` to each byte, and wraps around.
    fn add_to_bytes(self, bytes: &Quads, value: u8) -> Quads;
    /// Replaces each byte of `indices`, which must be below 16, with that entry of `table`.
    fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads;
    /// Replaces each of `indices` with that word of `table`.
    #[inline(always)]
    fn look_up_words(self, indices: &[[u8; LANES]; 4], table: &WordTable) -> [[u32; LANES]; 4] {
        let mut words = [[0; LANES]; 4];
        for vector in 0..4 {
            for lane in 0..LANES {
                words[vector][lane] = table.words[usize::from(indices[vector][lane])];
            }
        }
        words
    }
    /// Replaces each of `indices` with that entry of `table`. Its length is a power of two, and at least 32.
    #[inline(always)]
    fn look_up_lanes(self, indices: [u32; LANES], table: &[u32]) -> [u32; LANES] {
        let mut entries = [0; LANES];
        for (entry, index) in entries.iter_mut().zip(indices) {
            *entry = table[index as usize & (table.len() - 1)];
        }
        entries
    }
    /// Adds to each lane of `sum` the dot product of that lane's four codes with `x`.
    ///
    /// The codes are unsigned if [`BYTE_OFFSET`] is not zero. With [`Simd::SUMS_IN_16_BITS`], each lane of `sum` is two
    /// 16-bit partial sums, one for each half of the quad, and the caller must keep them from overflowing.
    fn dot_i8(self, sum: Self::Ints, codes: &Quads, x: [i8; 4]) -> Self::Ints;
    /// Adds to each lane of `sum` both of that lane's 16-bit `partial_sums`.
    #[inline(always)]
    fn add_partial_sums(self, sum: Self::Ints, partial_sums: Self::Ints) -> Self::Ints {
        self.dot_i16(sum, &bytemuck::cast(partial_sums), 0x0001_0001)
    }
    /// Adds to each lane of `sum` the dot product of that lane's pair with `x`. The sum must not overflow.
    #[inline(always)]
    fn dot_i16(self, sum: Self::Ints, pairs: &[I16Pair; LANES], x: I16Pair) -> Self::Ints {
        let mut sums: [i32; LANES] = bytemuck::cast(sum);
        for (sum, pair) in sums.iter_mut().zip(pairs) {
            *sum += (pair >> 16) * (x >> 16) + i32::from(*pair as i16) * i32::from(x as i16);
        }
        bytemuck::cast(sums)
    }

    /// Hints that the cache line at `address` will be read soon. Any address is harmless.
    fn prefetch(self, address: *const u8, level: CacheLevel);
}

const MAX_ISA_VARIABLE: &str = "BENTHIC_MAX_ISA";
/// The instruction sets of every architecture, in order of vector width, so that one cap suits a mixed fleet.
const NAMES: [&str; 4] = ["portable", "neon", "avx2", "avx512"];

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// Returns the instruction sets that the CPU has and `BENTHIC_MAX_ISA` allows, slowest first. The portable one is
    /// always among them.
    pub fn available() -> Result<Vec<Self>, String> {
        Self::up_to(&std::env::var_os(MAX_ISA_VARIABLE).unwrap_or_default().to_string_lossy())
    }

    /// Returns the CPU's instruction sets that are no wider than `cap`. An empty `cap` allows them all.
    fn up_to(cap: &str) -> Result<Vec<Self>, String> {
        let allowed = match NAMES.iter().position(|&name| name == cap) {
            Some(last) => &NAMES[..=last],
            None if cap.is_empty() => &NAMES,
            None => return Err(format!("{MAX_ISA_VARIABLE} must be one of {}, not {cap:?}", NAMES.join(", "))),
        };
        let detected = [
            Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
        ];
        Ok(detected.into_iter().flatten().filter(|isa| allowed.contains(&isa.name())).collect())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}

/// Evaluates `$body` compiled for `$isa`, with `$simd` bound to its [`Simd`] value.
macro_rules! dispatch {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            $crate::isa::Isa::Portable(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx2(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Isa::Avx512(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Isa::Neon(simd) => dispatch!(@run simd, $simd, $body),
        }
    };
    (@run $value:ident, $simd:pat_param, $body:expr) => {
        $crate::isa::Simd::vectorize($value, #[inline(always)] || {
            let $simd = $value;
            $body
        })
    };
}
pub(crate) use dispatch;

/// Aligns the caller's stack frame to a cache line. The compiler would not do that for spilled registers alone, and a
/// spill that straddles two pages slows a micro-kernel by half, in those processes whose stack happens to lie so.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack_frame() {
    std::hint::black_box(&mut std::mem::MaybeUninit::<std::arch::x86_64::__m512>::uninit());
}

/// Defines [`Simd`] methods whose bodies call intrinsics that touch no memory. They are sound for
/// one reason, which is given here once.
macro_rules! intrinsics {
    ($(fn $name:ident(self $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: `self` comes only from `detect`, which found these instructions.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

#[cfg(test)]
mod tests {
    use super::*;

    fn names(cap: &str) -> Vec<&'static str> {
        Isa::up_to(cap).unwrap().into_iter().map(Isa::name).collect()
    }

    #[test]
    fn a_cap_leaves_out_the_wider_sets_and_adds_none() {
        let without = |wider: &[&str]| Vec::from_iter(names("").into_iter().filter(|name| !wider.contains(name)));
        assert_eq!(names("avx512"), without(&[]));
        assert_eq!(names("avx2"), without(&["avx512"]));
        assert_eq!(names("neon"), without(&["avx512", "avx2"]));
        assert_eq!(names("portable"), ["portable"]);
    }

    #[test]
    fn an_unknown_cap_is_an_error_that_lists_the_choices() {
        let expected = r#"BENTHIC_MAX_ISA must be one of portable, neon, avx2, avx512, not "sse2""#;
        assert_eq!(Isa::up_to("sse2").unwrap_err(), expected);
    }
}
