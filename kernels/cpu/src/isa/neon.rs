//! [`Simd`] for AArch64 with NEON's dot product: Neoverse, Apple silicon and Cortex-A76 onwards.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::must_cast as cast;
use half::{bf16, f16};

use super::{CacheLevel, LANES, Quads, Simd, intrinsics};

/// Proof that the CPU has NEON's dot product. Only [`Neon::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "neon,dotprod")]
fn with_features<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The `vdotq_s32` intrinsic, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only the registers named, and its feature is enabled.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Evaluates `$body` for the four registers of a vector.
macro_rules! quarters {
    (|$quarter:ident| $body:expr) => {
        [
            {
                let $quarter = 0;
                $body
            },
            {
                let $quarter = 1;
                $body
            },
            {
                let $quarter = 2;
                $body
            },
            {
                let $quarter = 3;
                $body
            },
        ]
    };
}

impl Simd for Neon {
    const MR: usize = 2;

    type Floats = [float32x4_t; 4];
    type Ints = [int32x4_t; 4];

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` comes only from `detect`, which found these features.
        unsafe { with_features(body) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn to_array(self, a: Self::Floats) -> [f32; LANES] {
        cast(a)
    }

    intrinsics! {
        fn splat(self, value: f32) -> Self::Floats {
            [vdupq_n_f32(value); 4]
        }

        fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
            let values: [uint16x4_t; 4] = cast(*values);
            cast(quarters!(|q| vshll_n_u16::<16>(values[q])))
        }

        fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
            let values: [uint16x4_t; 4] = cast(*values);
            quarters!(|q| {
                let widened: float32x4_t;
                asm!(
                    "fcvtl {0:v}.4s, {1:v}.4h",
                    lateout(vreg) widened, in(vreg) values[q],
                    options(pure, nomem, nostack, preserves_flags),
                );
                widened
            })
        }

        fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
            let values: [int16x4_t; 4] = cast([vmovl_s8(vget_low_s8(cast(*values))), vmovl_high_s8(cast(*values))]);
            quarters!(|q| vcvtq_f32_s32(vmovl_s16(values[q])))
        }

        fn load_exponents(self, fields: &[u8; LANES]) -> Self::Floats {
            // An exponent field shifted left by seven is a `bf16`.
            let values: [uint16x4_t; 4] =
                cast([vshll_n_u8::<7>(vget_low_u8(cast(*fields))), vshll_high_n_u8::<7>(cast(*fields))]);
            cast(quarters!(|q| vshll_n_u16::<16>(values[q])))
        }

        fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
            quarters!(|q| vmulq_f32(a[q], b[q]))
        }

        fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
            quarters!(|q| vfmaq_f32(c[q], a[q], b[q]))
        }

        fn pairwise_add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
            [vpaddq_f32(a[0], a[1]), vpaddq_f32(a[2], a[3]), vpaddq_f32(b[0], b[1]), vpaddq_f32(b[2], b[3])]
        }

        fn sum(self, a: Self::Floats) -> f32 {
            vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[1]), vaddq_f32(a[2], a[3])))
        }

        fn splat_int(self, value: i32) -> Self::Ints {
            [vdupq_n_s32(value); 4]
        }

        fn to_floats(self, a: Self::Ints) -> Self::Floats {
            quarters!(|q| vcvtq_f32_s32(a[q]))
        }

        fn or_bit_field(self, a: &Quads, b: &Quads, right: u32, mask: u8, left: u32) -> Quads {
            let (a, b): ([uint8x16_t; 4], [uint8x16_t; 4]) = (cast(*a), cast(*b));
            let field = quarters!(|q| vandq_u8(vshlq_u8(b[q], vdupq_n_s8(-(right as i8))), vdupq_n_u8(mask)));
            cast(quarters!(|q| vorrq_u8(a[q], vshlq_u8(field[q], vdupq_n_s8(left as i8)))))
        }

        fn add_to_bytes(self, bytes: &Quads, value: u8) -> Quads {
            let bytes: [uint8x16_t; 4] = cast(*bytes);
            cast(quarters!(|q| vaddq_u8(bytes[q], vdupq_n_u8(value))))
        }

        fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads {
            let indices: [uint8x16_t; 4] = cast(*indices);
            cast(quarters!(|q| vqtbl1q_u8(cast(*table), indices[q])))
        }

        fn dot_i8(self, sum: Self::Ints, codes: &Quads, x: [i8; 4]) -> Self::Ints {
            let codes: [int8x16_t; 4] = cast(*codes);
            quarters!(|q| sdot(sum[q], codes[q], cast(vdupq_n_s32(cast(x)))))
        }

        fn prefetch(self, address: *const u8, level: CacheLevel) {
            match level {
                CacheLevel::L1 => asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)),
                CacheLevel::L2 => asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)),
                CacheLevel::NonTemporal => asm!("prfm pldl1strm, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)),
            }
        }
    }
}
