//! Instruction sets. Kernels are written once over [`Simd`], and compiled for each of them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::Pod;
use half::{bf16, f16};

/// Values in a vector. Where registers are narrower, a vector is several of them.
pub const LANES: usize = 16;

pub const CACHE_LINE: usize = 64;

/// Where a prefetch puts its line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cache {
    L1,
    L2,
}

/// Four 8-bit codes for each lane, lane by lane.
pub type Quads = [u8; 4 * LANES];

/// What is added to a signed 8-bit code to store it. x86 multiplies unsigned bytes by signed ones.
pub const BYTE_OFFSET: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// Two 16-bit integers.
pub type Pair = i32;

/// A value of an implementing type proves that the CPU has the instructions, so the methods are
/// safe. They are fast only when inlined into [`Simd::vectorize`].
pub trait Simd: Copy + Send + Sync {
    /// How many rows of two vectors a kernel can accumulate in registers.
    const TILE_ROWS: usize;
    /// Whether [`Simd::dot`] starts its sums in 16 bits.
    const SUMS_IN_16_BITS: bool = false;
    /// Whether [`Simd::dot_pairs`] takes no longer than one [`Simd::mul_add`].
    const HAS_FAST_PAIRS: bool = false;

    type Floats: Copy;
    type Ints: Pod;

    /// Compiles `body` for this instruction set. Mark the closure `#[inline(always)]`.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// The floats that have these exponent fields, and no other bit set.
    fn load_exponents(self, fields: &[u8; LANES]) -> Self::Floats;
    fn to_array(self, a: Self::Floats) -> [f32; LANES];
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// a × b + c.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The sums of neighbouring lanes: `a`'s eight, then `b`'s.
    fn add_pairs(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// `indices` must be below 16.
    fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads;
    /// Adds to each lane the dot product of its eight codes with `x`. They are unsigned if there is a
    /// [`BYTE_OFFSET`]. With [`Simd::SUMS_IN_16_BITS`], neither half of a quad of `x` may sum to more than ±128.
    /// `are_narrow` says that the codes are below 128, which leaves room to add more in 16 bits.
    fn dot(self, sum: Self::Ints, codes: &[Quads; 2], x: [[i8; 4]; 2], are_narrow: bool) -> Self::Ints;
    /// Adds to each lane the dot product of its pair with `x`. The sum must not overflow.
    #[inline(always)]
    fn dot_pairs(self, sum: Self::Ints, pairs: &[Pair; LANES], x: Pair) -> Self::Ints {
        let mut sums: [i32; LANES] = bytemuck::cast(sum);
        for (sum, pair) in sums.iter_mut().zip(pairs) {
            *sum += (pair >> 16) * (x >> 16) + i32::from(*pair as i16) * i32::from(x as i16);
        }
        bytemuck::cast(sums)
    }

    /// Hints that the cache line at `address` will be read soon. Any address is harmless.
    fn prefetch(self, address: *const u8, into: Cache);
}

const CAP_VARIABLE: &str = "BENTHIC_MAX_ISA";
/// The sets of every architecture, in order of vector width, so that one cap suits a mixed fleet.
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
    /// Those that the CPU has and `BENTHIC_MAX_ISA` allows, slowest first. The portable one is always there.
    pub fn available() -> Result<Vec<Self>, String> {
        Self::up_to(&std::env::var_os(CAP_VARIABLE).unwrap_or_default().to_string_lossy())
    }

    /// An empty `cap` allows them all.
    fn up_to(cap: &str) -> Result<Vec<Self>, String> {
        let allowed = match NAMES.iter().position(|&name| name == cap) {
            Some(last) => &NAMES[..=last],
            None if cap.is_empty() => &NAMES,
            None => return Err(format!("{CAP_VARIABLE} must be one of {}, not {cap:?}", NAMES.join(", "))),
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
            $crate::Isa::Portable(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512(simd) => dispatch!(@run simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon(simd) => dispatch!(@run simd, $simd, $body),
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
