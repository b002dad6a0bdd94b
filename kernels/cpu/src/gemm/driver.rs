//! The GEMM driver: the loops around the micro-kernel, on one thread.
//!
//! ```text
//! for each panel product                        NR outputs × up to MC rows
//!     for each KC_BLOCKS blocks of the panel    unpacked or dequantised once, into the L1 cache
//!         for each MR rows                      one call of the micro-kernel
//! ```
//!
//! An int8 product with only a few rows goes to the GEMV kernel instead, unless its weights come from a codebook.
//! Looking those up takes longer than reading them, so they gain nothing from a loop that keeps memory busy.

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use super::activations::PackedActivations::{Float, Int8};
use super::block::{DenseBlock, NR, PerOutput, load_per_output, store_per_output};
use super::codes::{MAX_UNSIGNED_BITS, byte_offset};
use super::gemv::{self, Gemv};
use super::int8::Int8Block;
use super::matrix::Panels;
use super::microkernel::{DenseKernel, Int8Kernel, MicroKernel};
use super::panel_product::PanelProduct;
use super::quantized::{PanelCodes, QuantizedPanels};
use crate::engine::Engine;
use crate::isa::{Simd, dispatch};
use crate::runtime::prefetch::{PrefetchStrategy, Prefetcher};
use crate::runtime::scratch::Scratch;
use crate::runtime::stripes::{Extent, STRIPES};

/// The number of a panel's blocks that are unpacked at once. They stay in the L1 cache while all the rows use them.
const KC_BLOCKS: usize = 16;

/// A thread gets about this many tasks, so that a thread that the OS interrupts holds up little work.
const TASKS_PER_THREAD: usize = 8;
/// A large matrix gets more tasks than that, because the other threads are idle while the last one finishes.
const MAX_PANELS_PER_TASK: usize = 16;

/// Scratch memory for [`KC_BLOCKS`] unpacked blocks.
#[derive(Default)]
struct UnpackScratch {
    weights: Scratch,
    scales: Scratch,
}

thread_local! {
    static SUMS: RefCell<Scratch> = RefCell::default();
    static UNPACKED: RefCell<UnpackScratch> = RefCell::default();
}

impl Engine {
    /// Returns how many panels to put in one task, when the threads have `num_panels` to share.
    pub(crate) fn panels_per_task(&self, num_panels: usize) -> usize {
        num_panels.div_ceil(self.pool.num_threads() * TASKS_PER_THREAD).clamp(1, MAX_PANELS_PER_TASK)
    }

    /// Computes each product on this thread, and passes its tag and its rows of sums to `epilogue`.
    pub(crate) fn multiply_panels<'a, T>(
        &self,
        products: impl Iterator<Item = (PanelProduct<'a>, T)>,
        mut epilogue: impl FnMut(T, &[[f32; NR]]),
    ) {
        SUMS.with_borrow_mut(|scratch| {
            let mut products = products.peekable();
            while let Some((product, tag)) = products.next() {
                let next_panel = products.peek().map(|(next, _)| next.extent(0..0));
                let sums = scratch.slice(product.rows.len());
                self.multiply_panel(&product, next_panel, sums);
                epilogue(tag, bytemuck::must_cast_slice(sums));
            }
        })
    }

    /// Computes one product, with its bias, into `sums`. `next_panel` is the start of the next weights to be read.
    fn multiply_panel(&self, product: &PanelProduct, next_panel: Option<Extent>, sums: &mut [PerOutput<f32>]) {
        let strategy = if sums.len() <= gemv::MAX_ROWS { self.prefetch_strategy() } else { PrefetchStrategy::EAGER };
        UNPACKED.with_borrow_mut(|scratch| {
            dispatch!(self.isa, |simd| multiply_blocks(simd, product, strategy, next_panel, sums, scratch))
        })
    }
}

/// Sets `sums` to the bias plus the product of all of a panel's blocks.
#[inline(always)]
fn multiply_blocks<S: Simd>(
    simd: S,
    product: &PanelProduct,
    strategy: PrefetchStrategy,
    next_panel: Option<Extent>,
    sums: &mut [PerOutput<f32>],
    scratch: &mut UnpackScratch,
) {
    // The kernels load whole vectors, and would stall on sums that were just stored in narrower pieces.
    let bias = product.matrix.bias.get(product.panel).map_or([simd.splat(0.0); 2], |bias| load_per_output(simd, bias));
    for sums in &mut *sums {
        *sums = store_per_output(simd, bias);
    }
    if const { S::HAS_GEMV }
        && let Panels::Quantized(QuantizedPanels { codes: PanelCodes::Scalar(codes), scales, .. }) =
            &product.matrix.panels
        && let Int8(x) = product.activations
        && gemv::supports(simd, sums.len())
    {
        return Gemv { product, codes, scales, x, strategy }.run(simd, sums, &mut scratch.scales);
    }
    let num_blocks = product.matrix.k_layout.num_blocks();
    let end = product.extent(num_blocks..num_blocks);
    let plan = PrefetchPlan { strategy, panel_end: end.start, next_panel: next_panel.unwrap_or(end) };
    for first in (0..num_blocks).step_by(KC_BLOCKS) {
        let blocks = first..num_blocks.min(first + KC_BLOCKS);
        let prefetcher = plan.ahead_of(product.extent(blocks.clone()));
        MacroKernel { simd, product, blocks, prefetcher, sums }.run(scratch);
    }
}

/// The plan for prefetching weights while a panel is read. Past the panel's end it continues into the next panel.
#[derive(Clone, Copy)]
struct PrefetchPlan {
    strategy: PrefetchStrategy,
    panel_end: *const u8,
    next_panel: Extent,
}

impl PrefetchPlan {
    /// Returns a prefetcher for as many bytes as `current` has, at the strategy's distance ahead of it.
    #[inline(always)]
    fn ahead_of(self, current: Extent) -> Prefetcher<STRIPES> {
        let PrefetchStrategy { level, distance } = self.strategy;
        if distance == 0 {
            return Prefetcher::default();
        }
        let start = current.start.wrapping_add(distance);
        let (start, stride) = match start.addr().checked_sub(self.panel_end.addr()) {
            Some(overshoot) => (self.next_panel.start.wrapping_add(overshoot), self.next_panel.stride),
            None => (start, current.stride),
        };
        Prefetcher::striped(level, Extent { start, stride, ..current })
    }
}

/// The macro-kernel: it adds to `sums` the product of all the rows with up to [`KC_BLOCKS`] blocks of a panel.
struct MacroKernel<'a, S> {
    simd: S,
    product: &'a PanelProduct<'a>,
    blocks: Range<usize>,
    prefetcher: Prefetcher<STRIPES>,
    sums: &'a mut [PerOutput<f32>],
}

impl<S: Simd> MacroKernel<'_, S> {
    /// Puts the blocks in the form that a micro-kernel reads, and runs it over the rows.
    #[inline(always)]
    fn run(self, scratch: &mut UnpackScratch) {
        let &PanelProduct { matrix, panel, activations, .. } = self.product;
        let (simd, k_layout) = (self.simd, &matrix.k_layout);
        let blocks = self.blocks.clone();
        let first_part = matrix.first_part(panel, blocks.start);
        match (&matrix.panels, activations) {
            (Panels::F32(parts), Float(x)) => self.run_rows(&DenseKernel::from_striped(parts, first_part), x),
            (Panels::Bf16(parts), Float(x)) => self.run_rows(&DenseKernel::from_striped(parts, first_part), x),
            (Panels::F16(parts), Float(x)) => self.run_rows(&DenseKernel::from_striped(parts, first_part), x),
            (Panels::Quantized(panels), Float(x)) => {
                let weights = scratch.weights.slice::<DenseBlock<f32>>(blocks.len());
                for (block, weights) in zip(blocks, &mut *weights) {
                    panels.exact_block(simd, k_layout, panel, block, &mut scratch.scales).dequantize(weights);
                }
                self.run_rows(&DenseKernel::from_blocks(weights), x)
            }
            // Only 16-bit sums gain from knowing that the values are narrow.
            (Panels::Quantized(panels), Int8(x)) => match panels.value_bits {
                _ if panels.is_unsigned() => self.run_int8::<MAX_UNSIGNED_BITS, false>(panels, x, scratch),
                ..=5 if const { S::SUMS_IN_16_BITS } => self.run_int8::<5, true>(panels, x, scratch),
                6 if const { S::SUMS_IN_16_BITS } => self.run_int8::<6, true>(panels, x, scratch),
                7 if const { S::SUMS_IN_16_BITS } => self.run_int8::<7, true>(panels, x, scratch),
                _ => self.run_int8::<8, true>(panels, x, scratch),
            },
            _ => panic!("the input was prepared for another matrix"),
        }
    }

    /// Unpacks the blocks to bytes, for values of up to `BITS` bits, and runs the int8 micro-kernel over the rows.
    #[inline(always)]
    fn run_int8<const BITS: usize, const IS_SIGNED: bool>(
        mut self,
        panels: &QuantizedPanels,
        x: &[Int8Block],
        scratch: &mut UnpackScratch,
    ) {
        let &PanelProduct { matrix, panel, .. } = self.product;
        let (simd, blocks) = (self.simd, self.blocks.clone());
        let scales = panels.scales.widen(simd, &matrix.k_layout, panel, blocks.clone(), &mut scratch.scales);
        // Unpacking advances the prefetcher as often as one more tile would.
        self.prefetcher.spread_over((self.sums.len().div_ceil(S::MR) + 1) * blocks.len());
        let codes = scratch.weights.slice(blocks.len());
        panels.unpack(simd, panel, blocks.start, byte_offset(BITS, IS_SIGNED), codes, &mut self.prefetcher);
        match matrix.k_layout.sub_blocks_per_block {
            1 => self.run_rows(&Int8Kernel::<BITS, IS_SIGNED, 1> { codes, scales }, x),
            _ => self.run_rows(&Int8Kernel::<BITS, IS_SIGNED, 2> { codes, scales }, x),
        }
    }

    /// Runs `kernel` on each tile of MR rows. The last tile may be shorter.
    // This is not inlined, because the compiler would take minutes over one function with every kernel in it.
    #[inline(never)]
    fn run_rows<K: MicroKernel>(mut self, kernel: &K, x: &[K::ActivationBlock]) {
        self.prefetcher.spread_over(self.sums.len().div_ceil(S::MR) * self.blocks.len());
        self.simd.vectorize(
            #[inline(always)]
            move || {
                for first_row in (0..self.sums.len()).step_by(S::MR) {
                    match (self.sums.len() - first_row).min(S::MR) {
                        1 => self.run_tile::<K, 1>(kernel, x, first_row),
                        2 => self.run_tile::<K, 2>(kernel, x, first_row),
                        3 if const { S::MR >= 3 } => self.run_tile::<K, 3>(kernel, x, first_row),
                        4 if const { S::MR >= 4 } => self.run_tile::<K, 4>(kernel, x, first_row),
                        5 if const { S::MR >= 5 } => self.run_tile::<K, 5>(kernel, x, first_row),
                        6 if const { S::MR >= 6 } => self.run_tile::<K, 6>(kernel, x, first_row),
                        _ => unreachable!("no instruction set has a taller tile"),
                    }
                }
            },
        )
    }

    /// Loads one tile of sums into registers, runs `kernel` on it, and stores it again.
    #[inline(always)]
    fn run_tile<K: MicroKernel, const ROWS: usize>(&mut self, kernel: &K, x: &[K::ActivationBlock], first_row: usize) {
        let simd = self.simd;
        let blocks_per_row = self.product.matrix.k_layout.num_blocks();
        let mut rows = [x; ROWS];
        let mut tile = [[simd.splat(0.0); 2]; ROWS];
        let sums = &mut self.sums[first_row..first_row + ROWS];
        for row in 0..ROWS {
            let start = (self.product.rows.start + first_row + row) * blocks_per_row + self.blocks.start;
            rows[row] = &x[start..][..self.blocks.len()];
            tile[row] = load_per_output(simd, &sums[row]);
        }
        kernel.accumulate(simd, rows, &mut tile, &mut self.prefetcher);
        for (sums, registers) in zip(sums, tile) {
            *sums = store_per_output(simd, registers);
        }
    }
}
