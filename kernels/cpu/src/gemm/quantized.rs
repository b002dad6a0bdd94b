//! The panels of a quantised matrix, which are its codes and its scales, and their exact dequantisation.

use std::ops::Range;

use bytemuck::Zeroable;

use super::block::{CodeBlock, DenseBlock, K_BLOCK, NR, PerOutput};
use super::codebook::CodebookIndices;
use super::codes::{ByteReader, Encoding, unpack_block};
use super::fp8::Fp8Format;
use super::k_layout::KLayout;
use super::scalar_codes::ScalarCodes;
use super::scales::{Scales, WidenedScales};
use super::unpacked::{Codes, QuantizedMatrix};
use crate::engine::{Engine, Precision};
use crate::isa::{BYTE_OFFSET, LANES, Simd};
use crate::runtime::arena::Buffer;
use crate::runtime::prefetch::Prefetcher;
use crate::runtime::scratch::Scratch;
use crate::runtime::stripes::{Extent, STRIPES};

/// The packed codes and scales of a quantised matrix.
pub struct QuantizedPanels {
    pub codes: PanelCodes,
    pub scales: Scales,
    /// The bits of the widest value that a code stands for.
    pub value_bits: usize,
}

/// The packed form of [`Codes`].
pub enum PanelCodes {
    Scalar(ScalarCodes),
    Vector(CodebookIndices),
}

impl QuantizedPanels {
    pub fn pack(engine: &Engine, weight: &QuantizedMatrix, k_layout: &KLayout) -> Self {
        let encoding = if let Codes::Scalar(encoding, _) = weight.codes { Some(encoding) } else { None };
        assert!(weight.zeros.is_none() || encoding == Some(Encoding::Integer), "only integers have zero points");
        assert_eq!(weight.offsets.is_some(), encoding == Some(Encoding::Unsigned), "offsets go with unsigned codes");
        // The codes go first. They are read in order, which brings the scales that lie among them into the CPU's cache.
        let mut fp8_exponents = None;
        let (value_bits, codes) = match &weight.codes {
            &Codes::Scalar(encoding, ref codes) => {
                let num_blocks = codes.nrows().div_ceil(NR) * k_layout.num_blocks();
                fp8_exponents = encoding.fp8().map(|_| Buffer::uninitialized(num_blocks));
                let rounds_fp8 = engine.precision == Precision::Rounded && !weight.is_embedding;
                let codes =
                    ScalarCodes::pack(engine, encoding, codes, k_layout, fp8_exponents.as_deref_mut(), rounds_fp8);
                (codes.value_bits(), PanelCodes::Scalar(codes))
            }
            Codes::Vector(codes) => {
                (codes.codebook.value_bits(), PanelCodes::Vector(CodebookIndices::pack(engine, codes, k_layout)))
            }
        };
        let mut scales = Scales::new(engine, weight, k_layout, encoding.map_or(1.0, Encoding::step));
        scales.fp8_exponents = fp8_exponents;
        Self { codes, scales, value_bits }
    }

    pub fn num_bytes(&self) -> usize {
        let code_bytes = match &self.codes {
            PanelCodes::Scalar(codes) => codes.num_bytes(),
            PanelCodes::Vector(indices) => indices.num_bytes(),
        };
        code_bytes + self.scales.num_bytes()
    }

    /// Returns the codes and their format, if they are still FP8.
    #[inline(always)]
    pub fn fp8(&self) -> Option<(&ScalarCodes, &'static Fp8Format)> {
        match &self.codes {
            PanelCodes::Scalar(codes) => Some((codes, codes.encoding.fp8()?)),
            PanelCodes::Vector(_) => None,
        }
    }

    #[inline(always)]
    pub fn is_unsigned(&self) -> bool {
        matches!(&self.codes, PanelCodes::Scalar(ScalarCodes { encoding: Encoding::Unsigned, .. }))
    }

    /// Returns the addresses of some blocks' codes, for prefetching. A codebook's indices prefetch themselves.
    #[inline(always)]
    pub fn extent(&self, panel: usize, blocks: Range<usize>) -> Extent {
        match &self.codes {
            PanelCodes::Scalar(codes) => codes.extent(panel, blocks),
            PanelCodes::Vector(_) => Extent::EMPTY,
        }
    }

    /// Unpacks a panel's blocks to bytes, from `first_block` on, until `out` is full. Each byte is its code's value
    /// plus `offset`. The codes must not be FP8.
    #[inline(always)]
    pub fn unpack<S: Simd>(
        &self,
        simd: S,
        panel: usize,
        first_block: usize,
        offset: u8,
        out: &mut [CodeBlock],
        prefetcher: &mut Prefetcher<STRIPES>,
    ) {
        match &self.codes {
            PanelCodes::Scalar(codes) => codes.unpack(simd, panel, first_block, offset, out, prefetcher),
            PanelCodes::Vector(indices) => indices.unpack(simd, panel, first_block, offset, out),
        }
    }

    /// Returns one block in the form from which its weights can be read exactly.
    #[inline(always)]
    pub fn exact_block<S: Simd>(
        &self,
        simd: S,
        k_layout: &KLayout,
        panel: usize,
        block: usize,
        scratch: &mut Scratch,
    ) -> ExactBlock {
        let mut out = ExactBlock {
            codes: [CodeBlock::zeroed()],
            fp8: self.fp8().map(|(_, format)| format),
            sub_blocks_per_block: k_layout.sub_blocks_per_block,
            scales: Default::default(),
            zeros: Default::default(),
            offsets: Default::default(),
        };
        let WidenedScales { scales, zeros, offsets } =
            self.scales.widen(simd, k_layout, panel, block..block + 1, scratch);
        for (out, widened) in
            [(&mut out.scales, scales), (&mut out.zeros, zeros.unwrap_or(&[])), (&mut out.offsets, offsets)]
        {
            out[..widened.len()].copy_from_slice(widened);
        }
        match self.fp8() {
            Some((codes, _)) => {
                unpack_block(simd, &ByteReader(codes.codes_from(panel, block)), BYTE_OFFSET, &mut out.codes[0])
            }
            None => self.unpack(simd, panel, block, BYTE_OFFSET, &mut out.codes, &mut Prefetcher::default()),
        }
        out
    }
}

/// One block's unpacked codes, with the scales of each of its sub-blocks. What a matrix lacks is zero here.
pub struct ExactBlock {
    codes: [CodeBlock; 1],
    fp8: Option<&'static Fp8Format>,
    sub_blocks_per_block: usize,
    scales: [PerOutput<f32>; 2],
    zeros: [PerOutput<f32>; 2],
    offsets: [PerOutput<f32>; 2],
}

impl ExactBlock {
    /// Returns the weight of the block's input `k`, for the output in one `lane` of one `half` of the panel.
    #[inline(always)]
    pub fn weight(&self, k: usize, half: usize, lane: usize) -> f32 {
        // The quads are taken as words, so that one load and one shift extract every lane's code.
        let quad = u32::from_le_bytes(self.codes[0][k / 4][half].as_chunks().0[lane]);
        let code = (quad >> (8 * (k % 4))) as u8;
        let integer = f32::from(code.wrapping_sub(BYTE_OFFSET) as i8);
        let value = self.fp8.map_or(integer, |format| format.to_steps(code));
        let sub_block = k * self.sub_blocks_per_block / K_BLOCK;
        let scaled = (value - self.zeros[sub_block][half][lane]) * self.scales[sub_block][half][lane];
        scaled + self.offsets[sub_block][half][lane]
    }

    #[inline(always)]
    pub fn dequantize(&self, out: &mut DenseBlock<f32>) {
        for (k, weights) in out.as_flattened_mut().iter_mut().enumerate() {
            for (half, weights) in weights.iter_mut().enumerate() {
                let mut values = [0.0; LANES];
                for (lane, value) in values.iter_mut().enumerate() {
                    *value = self.weight(k, half, lane);
                }
                *weights = values;
            }
        }
    }
}
