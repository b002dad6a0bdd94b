//! [`Simd`] for x86-64 with AVX2, FMA and F16C: Haswell, Zen and later.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::must_cast as cast;
use half::{bf16, f16};

use super::{CacheLevel, I16Pair, LANES, Quads, Simd, align_stack_frame, intrinsics};

/// Proof that the CPU has AVX2, FMA and F16C. Only [`Avx2::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_features<R>(body: impl FnOnce() -> R) -> R {
    align_stack_frame();
    body()
}

/// Returns `sum` unchanged, but keeps the compiler from reordering the additions around it. The compiler would finish
/// one row of a tile before it began the next, and spill the codes that they share.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Evaluates `$body` for both registers of a vector.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

impl Simd for Avx2 {
    const MR: usize = 2;
    const SUMS_IN_16_BITS: bool = true;
    const HAS_FAST_I16_DOT: bool = true;

    type Floats = [__m256; 2];
    type Ints = [__m256i; 2];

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
            [_mm256_set1_ps(value); 2]
        }

        fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
            let values: [__m128i; 2] = cast(*values);
            cast(halves!(|h| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values[h]))))
        }

        fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
            let values: [__m128i; 2] = cast(*values);
            halves!(|h| _mm256_cvtph_ps(values[h]))
        }

        fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
            let values: [i64; 2] = cast(*values);
            halves!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(values[h]))))
        }

        fn load_exponents(self, fields: &[u8; LANES]) -> Self::Floats {
            let fields: [i64; 2] = cast(*fields);
            cast(halves!(|h| _mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(fields[h])))))
        }

        fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
            halves!(|h| _mm256_mul_ps(a[h], b[h]))
        }

        fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
            halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]))
        }

        fn pairwise_add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
            // `vhaddps` works within 128-bit halves, which leaves the middle quarters swapped.
            halves!(|h| cast(_mm256_permute4x64_pd::<0b11_01_10_00>(cast(_mm256_hadd_ps([a, b][h][0], [a, b][h][1])))))
        }

        fn sum(self, a: Self::Floats) -> f32 {
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn splat_int(self, value: i32) -> Self::Ints {
            [_mm256_set1_epi32(value); 2]
        }

        fn to_floats(self, a: Self::Ints) -> Self::Floats {
            halves!(|h| _mm256_cvtepi32_ps(a[h]))
        }

        fn or_bit_field(self, a: &Quads, b: &Quads, right: u32, mask: u8, left: u32) -> Quads {
            // x86 cannot shift single bytes, but the mask removes what comes from their neighbours.
            let (a, b): ([__m256i; 2], [__m256i; 2]) = (cast(*a), cast(*b));
            let (right, mask, left) =
                (_mm256_set1_epi32(right as i32), _mm256_set1_epi8(mask as i8), _mm256_set1_epi32(left as i32));
            let field = halves!(|h| _mm256_and_si256(_mm256_srlv_epi32(b[h], right), mask));
            cast(halves!(|h| _mm256_or_si256(a[h], _mm256_sllv_epi32(field[h], left))))
        }

        fn or_rotated(self, a: Self::Ints, words: &[u32; LANES], rotation: u32, mask: u32) -> Self::Ints {
            let words: [__m256i; 2] = cast(*words);
            let (left, right) = (_mm256_set1_epi32(rotation as i32), _mm256_set1_epi32(32 - rotation as i32));
            let rotated = halves!(|h| _mm256_or_si256(_mm256_sllv_epi32(words[h], left), _mm256_srlv_epi32(words[h], right)));
            halves!(|h| _mm256_or_si256(a[h], _mm256_and_si256(rotated[h], _mm256_set1_epi32(mask as i32))))
        }

        fn transpose(self, rows: [[u32; LANES]; LANES]) -> [[u32; LANES]; LANES] {
            // Rows i and i + 4 share a register, so that a 4 × 4 transposition in each of its halves gives eight lanes.
            let rows: [[__m128i; 4]; LANES] = cast(rows);
            let mut columns = [[_mm256_setzero_si256(); 2]; LANES];
            for (half, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
                for (quarter, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let mut pairs = [_mm256_setzero_si256(); 4];
                    for (row, pair) in pairs.iter_mut().enumerate() {
                        *pair = _mm256_set_m128i(rows[row + 4][quarter], rows[row][quarter]);
                    }
                    let [a, b, c, d] = pairs;
                    let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                    columns[0][half] = _mm256_unpacklo_epi64(ab_low, cd_low);
                    columns[1][half] = _mm256_unpackhi_epi64(ab_low, cd_low);
                    columns[2][half] = _mm256_unpacklo_epi64(ab_high, cd_high);
                    columns[3][half] = _mm256_unpackhi_epi64(ab_high, cd_high);
                }
            }
            cast(columns)
        }

        fn add_to_bytes(self, bytes: &Quads, value: u8) -> Quads {
            let bytes: [__m256i; 2] = cast(*bytes);
            cast(halves!(|h| _mm256_add_epi8(bytes[h], _mm256_set1_epi8(value as i8))))
        }

        fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads {
            let indices: [__m256i; 2] = cast(*indices);
            cast(halves!(|h| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), indices[h])))
        }

        fn dot_i8(self, sum: Self::Ints, codes: &Quads, x: [i8; 4]) -> Self::Ints {
            let codes: [__m256i; 2] = cast(*codes);
            halves!(|h| in_order(_mm256_add_epi16(sum[h], _mm256_maddubs_epi16(codes[h], _mm256_set1_epi32(cast(x))))))
        }

        fn add_partial_sums(self, sum: Self::Ints, partial_sums: Self::Ints) -> Self::Ints {
            halves!(|h| in_order(_mm256_add_epi32(sum[h], _mm256_madd_epi16(partial_sums[h], _mm256_set1_epi16(1)))))
        }

        fn dot_i16(self, sum: Self::Ints, pairs: &[I16Pair; LANES], x: I16Pair) -> Self::Ints {
            let pairs: [__m256i; 2] = cast(*pairs);
            halves!(|h| _mm256_add_epi32(sum[h], _mm256_madd_epi16(pairs[h], _mm256_set1_epi32(x))))
        }

        fn prefetch(self, address: *const u8, level: CacheLevel) {
            match level {
                CacheLevel::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                CacheLevel::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
                CacheLevel::NonTemporal => _mm_prefetch::<_MM_HINT_NTA>(address.cast()),
            }
        }
    }
}
