//! [`Simd`] for x86-64 with AVX-512, VNNI and VBMI: Ice Lake, Zen 4 and later.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;
use half::{bf16, f16};

use super::{CacheLevel, I16Pair, LANES, Quads, Simd, WordTable, align_stack_frame, intrinsics};

/// Proof that the CPU has AVX-512 with VNNI and VBMI. Only [`Avx512::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512vbmi");
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")]
fn with_features<R>(body: impl FnOnce() -> R) -> R {
    align_stack_frame();
    body()
}

impl Simd for Avx512 {
    const MR: usize = 6;
    const HAS_FAST_I16_DOT: bool = true;

    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` comes only from `detect`, which found these features.
        unsafe { with_features(body) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn to_array(self, a: __m512) -> [f32; LANES] {
        cast(a)
    }

    intrinsics! {
        fn splat(self, value: f32) -> __m512 {
            _mm512_set1_ps(value)
        }

        fn load_bf16(self, values: &[bf16; LANES]) -> __m512 {
            cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values))))
        }

        fn load_f16(self, values: &[f16; LANES]) -> __m512 {
            _mm512_cvtph_ps(cast(*values))
        }

        fn load_i8(self, values: &[i8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values)))
        }

        fn load_exponents(self, fields: &[u8; LANES]) -> __m512 {
            cast(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(cast(*fields))))
        }

        fn mul(self, a: __m512, b: __m512) -> __m512 {
            _mm512_mul_ps(a, b)
        }

        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn pairwise_add(self, a: __m512, b: __m512) -> __m512 {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b))
        }

        fn sum(self, a: __m512) -> f32 {
            _mm512_reduce_add_ps(a)
        }

        fn splat_int(self, value: i32) -> __m512i {
            _mm512_set1_epi32(value)
        }

        fn to_floats(self, a: __m512i) -> __m512 {
            _mm512_cvtepi32_ps(a)
        }

        fn or_bit_field(self, a: &Quads, b: &Quads, right: u32, mask: u8, left: u32) -> Quads {
            // x86 cannot shift single bytes, but the mask removes what comes from their neighbours.
            let shifted = _mm512_srlv_epi32(cast(*b), _mm512_set1_epi32(right as i32));
            let field = _mm512_and_si512(shifted, _mm512_set1_epi8(mask as i8));
            cast(_mm512_or_si512(cast(*a), _mm512_sllv_epi32(field, _mm512_set1_epi32(left as i32))))
        }

        fn or_rotated(self, a: Self::Ints, words: &[u32; LANES], rotation: u32, mask: u32) -> Self::Ints {
            let rotated = _mm512_rolv_epi32(cast(*words), _mm512_set1_epi32(rotation as i32));
            _mm512_or_si512(a, _mm512_and_si512(rotated, _mm512_set1_epi32(mask as i32)))
        }

        fn transpose(self, rows: [[u32; LANES]; LANES]) -> [[u32; LANES]; LANES] {
            // Interleaving row i with row i + 8 rotates the eight bits of a word's index by one, so four times swap
            // its row and its column.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows: [__m512i; LANES] = cast(rows);
            for _ in 0..4 {
                let before = rows;
                for row in 0..8 {
                    rows[2 * row] = _mm512_permutex2var_epi32(before[row], low, before[row + 8]);
                    rows[2 * row + 1] = _mm512_permutex2var_epi32(before[row], high, before[row + 8]);
                }
            }
            cast(rows)
        }

        fn look_up_lanes(self, indices: [u32; LANES], table: &[u32]) -> [u32; LANES] {
            let indices: __m512i = cast(indices);
            let mut entries = _mm512_setzero_si512();
            for (part, table) in table.as_chunks::<{ 2 * LANES }>().0.iter().enumerate() {
                let [low, high]: [__m512i; 2] = cast(*table);
                let has_reached = _mm512_cmpge_epu32_mask(indices, _mm512_set1_epi32((part * 2 * LANES) as i32));
                entries = _mm512_mask_mov_epi32(entries, has_reached, _mm512_permutex2var_epi32(low, indices, high));
            }
            cast(entries)
        }

        fn add_to_bytes(self, bytes: &Quads, value: u8) -> Quads {
            cast(_mm512_add_epi8(cast(*bytes), _mm512_set1_epi8(value as i8)))
        }

        fn look_up(self, indices: &Quads, table: &[u8; 16]) -> Quads {
            cast(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), cast(*indices)))
        }

        fn look_up_words(self, indices: &[[u8; LANES]; 4], table: &WordTable) -> [[u32; LANES]; 4] {
            // Byte permutes are several times as fast as gathers. Their results are interleaved within each 128 bits,
            // which transposes the groups of four indices, so those are transposed first.
            let transposed = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let indices = _mm512_permutexvar_epi32(transposed, cast(*indices));
            let is_upper = _mm512_movepi8_mask(indices);
            let mut bytes = [_mm512_setzero_si512(); 4];
            for (bytes, plane) in bytes.iter_mut().zip(&table.planes) {
                let [a, b, c, d]: [__m512i; 4] = cast(*plane);
                let (lower, upper) = (_mm512_permutex2var_epi8(a, indices, b), _mm512_permutex2var_epi8(c, indices, d));
                *bytes = _mm512_mask_blend_epi8(is_upper, lower, upper);
            }
            let low = [_mm512_unpacklo_epi8(bytes[0], bytes[1]), _mm512_unpackhi_epi8(bytes[0], bytes[1])];
            let high = [_mm512_unpacklo_epi8(bytes[2], bytes[3]), _mm512_unpackhi_epi8(bytes[2], bytes[3])];
            cast([
                _mm512_unpacklo_epi16(low[0], high[0]),
                _mm512_unpackhi_epi16(low[0], high[0]),
                _mm512_unpacklo_epi16(low[1], high[1]),
                _mm512_unpackhi_epi16(low[1], high[1]),
            ])
        }

        fn dot_i8(self, sum: __m512i, codes: &Quads, x: [i8; 4]) -> __m512i {
            _mm512_dpbusd_epi32(sum, cast(*codes), _mm512_set1_epi32(cast(x)))
        }

        fn dot_i16(self, sum: __m512i, pairs: &[I16Pair; LANES], x: I16Pair) -> __m512i {
            // This is the saturating form, because the compiler splits the plain one into two instructions.
            _mm512_dpwssds_epi32(sum, cast(*pairs), _mm512_set1_epi32(x))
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
