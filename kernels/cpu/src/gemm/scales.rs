//! The scales, zero points and offsets of a quantised matrix, which the kernels widen to `f32` a few blocks at a time.

use std::iter::zip;
use std::ops::Range;

use bytemuck::must_cast as cast;

use super::block::{PerOutput, load_per_output, store_per_output};
use super::k_layout::KLayout;
use super::scale_packing::{by_panel_and_group, read_scales, store_scales};
use super::scale_storage::{StoredScales, get_and_prefetch, load_e8m0, load_i8, with_loader};
use super::unpacked::{Factors, QuantizedMatrix, ScaleGrid};
use crate::engine::Engine;
use crate::isa::Simd;
use crate::runtime::arena::Buffer;
use crate::runtime::scratch::Scratch;

/// Everything that turns a matrix's codes into weights, for each panel and each of [`KLayout::groups`].
pub struct Scales {
    scales: PackedGrid,
    zeros: Option<Buffer<PerOutput<i8>>>,
    offsets: Option<PackedGrid>,
    /// For each block of FP8 codes, the E8M0 factor that undoes its normalisation.
    pub fp8_exponents: Option<Buffer<PerOutput<u8>>>,
    /// False if any of the scales or the offsets that were given is infinite or NaN.
    pub are_finite: bool,
}

/// The scales of some sub-blocks as `f32`, widened once for all the rows of a product.
#[derive(Clone, Copy)]
pub struct WidenedScales<'a> {
    pub scales: &'a [PerOutput<f32>],
    pub zeros: Option<&'a [PerOutput<f32>]>,
    /// This is empty unless the codes are unsigned.
    pub offsets: &'a [PerOutput<f32>],
}

impl WidenedScales<'_> {
    /// Returns the scales of one of the blocks, and its zero points if its codes are signed, or else its offsets.
    #[inline(always)]
    pub fn of_block<const SUB_BLOCKS: usize>(&self, block: usize, is_signed: bool) -> Self {
        let sub_blocks = block * SUB_BLOCKS..(block + 1) * SUB_BLOCKS;
        let zeros = self.zeros.filter(|_| is_signed).map(|zeros| &zeros[sub_blocks.clone()]);
        let offsets = if is_signed { &[] } else { &self.offsets[sub_blocks.clone()] };
        Self { scales: &self.scales[sub_blocks], zeros, offsets }
    }
}

impl Scales {
    /// `step` is the value of one integer step of the unpacked codes.
    pub fn new(engine: &Engine, weight: &QuantizedMatrix, k_layout: &KLayout, step: f32) -> Self {
        let (num_outputs, _) = weight.dim();
        let dim = weight.scales.values.bits.dim();
        assert_eq!(dim.0, num_outputs, "each output needs its scales");
        assert!(weight.zeros.as_ref().is_none_or(|zeros| zeros.dim() == dim));
        assert!(weight.offsets.as_ref().is_none_or(|offsets| offsets.values.bits.dim() == dim));
        let pack_zeros = |zeros| {
            let items = by_panel_and_group(engine, zeros, &k_layout.groups);
            Buffer::collect(items.iter().map(|zeros| cast(zeros.map(|zero| zero as u8))))
        };
        let mut are_finite = true;
        let mut pack_grid = |grid, step| PackedGrid::new(engine, grid, k_layout, step, &mut are_finite);
        Self {
            scales: pack_grid(&weight.scales, step),
            zeros: weight.zeros.as_ref().map(pack_zeros),
            offsets: weight.offsets.as_ref().map(|offsets| pack_grid(offsets, 1.0)),
            fp8_exponents: None,
            are_finite,
        }
    }

    pub fn num_bytes(&self) -> usize {
        let zero_bytes = self.zeros.as_ref().map_or(0, Buffer::num_bytes);
        let offset_bytes = self.offsets.as_ref().map_or(0, PackedGrid::num_bytes);
        let exponent_bytes = self.fp8_exponents.as_ref().map_or(0, Buffer::num_bytes);
        self.scales.num_bytes() + zero_bytes + offset_bytes + exponent_bytes
    }

    /// Widens the scales of some of a panel's blocks into `scratch`.
    // This is not inlined, because it has a loop for every storage type, and several callers.
    #[inline(never)]
    pub fn widen<'a, S: Simd>(
        &self,
        simd: S,
        k_layout: &KLayout,
        panel: usize,
        blocks: Range<usize>,
        scratch: &'a mut Scratch,
    ) -> WidenedScales<'a> {
        simd.vectorize(
            #[inline(always)]
            move || {
                let per_block = k_layout.sub_blocks_per_block;
                let sub_blocks = blocks.start * per_block..blocks.end * per_block;
                // A matrix has zero points or offsets, but not both, so they share the second half of the memory.
                let (scales, shifts) =
                    scratch.slice::<PerOutput<f32>>(2 * sub_blocks.len()).split_at_mut(sub_blocks.len());
                let groups = &k_layout.group_of_sub_block[sub_blocks.clone()];
                let first_item = panel * k_layout.groups.len();

                for (grid, out) in [(Some(&self.scales), &mut *scales), (self.offsets.as_ref(), &mut *shifts)] {
                    if let Some(grid) = grid {
                        grid.widen(simd, panel, first_item, sub_blocks.start, groups, out);
                    }
                }
                if let Some(zeros) = &self.zeros {
                    for (&group, out) in zip(groups, &mut *shifts) {
                        let zeros = get_and_prefetch(simd, zeros, first_item + group as usize);
                        *out = store_per_output(simd, load_i8(simd, zeros));
                    }
                }
                if let Some(exponents) = &self.fp8_exponents {
                    let first_block = panel * k_layout.num_blocks() + blocks.start;
                    for (block, scales) in zip(first_block.., scales.chunks_mut(per_block)) {
                        let steps = load_e8m0(simd, get_and_prefetch(simd, exponents, block));
                        for scales in scales {
                            *scales = store_product(simd, load_per_output(simd, scales), steps);
                        }
                    }
                }
                let offsets = if self.offsets.is_some() { &*shifts } else { &[] };
                WidenedScales { scales, zeros: self.zeros.as_ref().and(Some(shifts)), offsets }
            },
        )
    }
}

/// A packed [`ScaleGrid`].
struct PackedGrid {
    values: StoredScales,
    factors: PackedFactors,
}

/// What multiplies the values of a [`PackedGrid`].
enum PackedFactors {
    /// A factor for each sub-block, which all outputs share.
    Shared(Box<[f32]>),
    /// A factor for each output and *super-block*, which is a run of sub-blocks.
    PerOutput {
        stored: StoredScales,
        /// The sub-block at which each super-block ends.
        super_block_ends: Box<[u32]>,
        /// A power of two that multiplies them all.
        common: f32,
    },
}

impl PackedGrid {
    /// It clears `are_finite` if a value or a factor is infinite or NaN.
    fn new(engine: &Engine, grid: &ScaleGrid, k_layout: &KLayout, step: f32, are_finite: &mut bool) -> Self {
        let mut read = |floats, groups: &[usize]| read_scales(engine, floats, groups, are_finite);
        let values = store_scales(engine, &read(&grid.values, &k_layout.groups));
        let common = step * values.factor();
        let Some(Factors { values: factors, groups }) = &grid.factors else {
            let factors = vec![common; k_layout.group_of_sub_block.len()];
            return Self { values, factors: PackedFactors::Shared(factors.into()) };
        };
        assert_eq!(groups.len(), k_layout.num_inputs, "each input needs a factor");
        let columns: Vec<_> = k_layout.an_input_of_each_sub_block().map(|input| groups[input] as usize).collect();
        let factors = if factors.bits.nrows() == 1 {
            PackedFactors::Shared(read(factors, &columns).iter().map(|outputs| outputs[0] * common).collect())
        } else {
            assert_eq!(factors.bits.nrows(), grid.values.bits.nrows(), "each output needs its factors");
            let super_blocks = columns.chunk_by(usize::eq);
            let first_columns = Vec::from_iter(super_blocks.clone().map(|columns| columns[0]));
            let stored = store_scales(engine, &read(factors, &first_columns));
            let ends = super_blocks.scan(0, |end, columns| {
                *end += columns.len() as u32;
                Some(*end)
            });
            PackedFactors::PerOutput { common: common * stored.factor(), stored, super_block_ends: ends.collect() }
        };
        Self { values, factors }
    }

    fn num_bytes(&self) -> usize {
        let factor_bytes = match &self.factors {
            PackedFactors::Shared(factors) => size_of_val(&**factors),
            PackedFactors::PerOutput { stored, super_block_ends, .. } => {
                stored.num_bytes() + size_of_val(&**super_block_ends)
            }
        };
        self.values.num_bytes() + factor_bytes
    }

    /// Writes value × factor to `out`, for the sub-blocks from `first_sub_block` on. Those are in `groups`, and the
    /// panel's group 0 is item `first_item` of the values.
    #[inline(always)]
    fn widen<S: Simd>(
        &self,
        simd: S,
        panel: usize,
        first_item: usize,
        first_sub_block: usize,
        groups: &[u32],
        out: &mut [PerOutput<f32>],
    ) {
        match &self.factors {
            PackedFactors::Shared(factors) => with_loader!(simd, &self.values, |load| {
                for ((&group, &factor), out) in zip(zip(groups, &factors[first_sub_block..]), out) {
                    *out = store_product(simd, load(first_item + group as usize), [simd.splat(factor); 2]);
                }
            }),
            PackedFactors::PerOutput { stored, super_block_ends, common } => {
                let mut super_block = super_block_ends.partition_point(|&end| end as usize <= first_sub_block);
                let mut start = 0;
                while start < out.len() {
                    let end = out.len().min(super_block_ends[super_block] as usize - first_sub_block);
                    let item = panel * super_block_ends.len() + super_block;
                    let [left, right] = with_loader!(simd, stored, |load| load(item));
                    let factors = [simd.mul(left, simd.splat(*common)), simd.mul(right, simd.splat(*common))];
                    with_loader!(simd, &self.values, |load| {
                        for (&group, out) in zip(&groups[start..end], &mut out[start..end]) {
                            *out = store_product(simd, load(first_item + group as usize), factors);
                        }
                    });
                    (super_block, start) = (super_block + 1, end);
                }
            }
        }
    }
}

#[inline(always)]
fn store_product<S: Simd>(simd: S, a: [S::Floats; 2], b: [S::Floats; 2]) -> PerOutput<f32> {
    store_per_output(simd, [simd.mul(a[0], b[0]), simd.mul(a[1], b[1])])
}
