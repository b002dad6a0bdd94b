//! A quantised strip times so few rows that memory is the limit, as in decoding. It is one loop,
//! which widens codes and scales in registers as it reads them, so that the reading never pauses.
//! A core reads ahead by only so many instructions, so each one in that loop costs speed.

use std::sync::atomic::{Ordering, compiler_fence};

use super::codes::{Packed, Reader, with_reader};
use super::int8::Int8Block;
use super::microkernel::add_block;
use super::{Across, QuantizedStrips, StripProduct, load_across, store_across};
use crate::isa::{Cache, Quads, Simd};
use crate::runtime::prefetch::Streaming;

/// With more, it pays to widen once for all of them.
pub const MOST_ROWS: usize = 4;

pub fn takes<S: Simd>(_: S, rows: usize) -> bool {
    rows <= S::TILE_ROWS.min(MOST_ROWS)
}

/// Keeps the compiler from reordering a block's loads. It would read every other line first, and the
/// CPU would not see a stream to prefetch.
struct InOrder<'a, R>(&'a R);

impl<R: Reader> Reader for InOrder<'_, R> {
    const OFFSET: u8 = R::OFFSET;

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, vector: usize) -> Quads {
        if vector.is_multiple_of(2) {
            compiler_fence(Ordering::SeqCst);
        }
        self.0.read(simd, vector)
    }
}

pub struct Stream<'a> {
    pub product: &'a StripProduct<'a>,
    pub strips: &'a QuantizedStrips,
    pub x: &'a [Int8Block],
    pub streaming: Streaming,
}

impl Stream<'_> {
    /// Adds the product to `sums`.
    pub fn run<S: Simd>(&self, simd: S, sums: &mut [Across<f32>]) {
        match self.product.matrix.columns.spans_per_block {
            1 => self.by_rows::<S, 1>(simd, sums),
            _ => self.by_rows::<S, 2>(simd, sums),
        }
    }

    fn by_rows<S: Simd, const SPANS: usize>(&self, simd: S, sums: &mut [Across<f32>]) {
        match sums.len() {
            1 => self.read::<S, SPANS, 1>(simd, sums),
            2 => self.read::<S, SPANS, 2>(simd, sums),
            3 if const { S::TILE_ROWS >= 3 } => self.read::<S, SPANS, 3>(simd, sums),
            4 if const { S::TILE_ROWS >= 4 } => self.read::<S, SPANS, 4>(simd, sums),
            _ => unreachable!("the rows fit in one tile"),
        }
    }

    fn read<S: Simd, const SPANS: usize, const ROWS: usize>(&self, simd: S, sums: &mut [Across<f32>]) {
        let Self { product: &StripProduct { matrix, strip, ref rows, .. }, strips, x, streaming } = *self;
        let blocks = matrix.columns.blocks();
        let x: [_; ROWS] = std::array::from_fn(|row| &x[(rows.start + row) * blocks..][..blocks]);
        // With one distance for both caches, the compiler would work out every address before choosing between them.
        let distances = [Cache::L1, Cache::L2].map(|into| if streaming.into == into { streaming.distance } else { 0 });
        simd.vectorize(
            #[inline(always)]
            || {
                let (x, scales) = (x.map(|row| &row[..blocks]), strips.scales.of_strip(&matrix.columns, strip));
                let [into_l1, into_l2] = distances;
                let (mut rest, mut first) = (strips.vectors(strip, 0), 0);
                let mut registers = [[simd.splat(0.0); 2]; ROWS];
                for row in 0..ROWS {
                    registers[row] = load_across(simd, &sums[row]);
                }
                for &(bits, count) in &strips.stretches {
                    assert!(first + count <= blocks);
                    with_reader!(strips.encoding, bits, |reader, vectors| {
                        for index in first..first + count {
                            let block = rest.take_first(vectors);
                            prefetch(simd, block, vectors, Cache::L1, into_l1);
                            prefetch(simd, block, vectors, Cache::L2, into_l2);
                            let reader = InOrder(&reader(block));
                            add_block::<_, _, SPANS, ROWS>(simd, &reader, &scales, x, index, &mut registers);
                        }
                    });
                    first += count;
                }
                for (sums, registers) in sums.iter_mut().zip(registers) {
                    *sums = store_across(simd, registers);
                }
            },
        )
    }
}

/// Runs on past a strip's end, into the strip that this thread most likely reads next.
#[inline(always)]
fn prefetch<S: Simd>(simd: S, block: Packed, vectors: usize, into: Cache, distance: usize) {
    if distance > 0 {
        for index in 0..vectors {
            simd.prefetch(block.address(index).wrapping_byte_add(distance).cast(), into);
        }
    }
}
