//! The panels of a vector-quantised matrix, such as GGUF's IQ1, IQ2 and IQ3 types, and their codebook.
//!
//! A codebook's items take few distinct values, so a whole vector fits in 32 bits, as 4-bit codes into a table.
//! Unpacking fetches one such word into each lane, ORs in the sign bits, and looks the codes up in the table. That
//! needs no transposition, and at most one load for a vector of eight weights.

use std::iter::zip;
use std::sync::Arc;

use bytemuck::must_cast as cast;
use ndarray::ArrayView2;

use super::bit_field::PackedValues;
use super::block::{CodeBlock, K_BLOCK, NR, PerOutput};
use super::codes::{Table, magnitude_bits, signed_bits, table_bytes};
use super::k_layout::KLayout;
use super::scale_storage::get_and_prefetch;
use super::unpacked::VectorCodes;
use crate::engine::Engine;
use crate::isa::{LANES, Simd, WordTable, dispatch};
use crate::runtime::arena::Buffer;
use crate::runtime::scratch::with_packing_scratch;

/// The weights whose codes fill a word. Their signs fill a byte.
const CODES_PER_WORD: usize = 8;
const WORDS_PER_BLOCK: usize = K_BLOCK / CODES_PER_WORD;
/// The most entries in a codebook.
const MAX_ENTRIES: usize = 1 << 12;
/// The most [`LaneIndices`] in a block, which vectors of four weights need.
const MAX_INDICES_PER_BLOCK: usize = K_BLOCK / 4 * 2;
const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
/// The top bit of each code in a word, which selects the negative half of the table.
const SIGN_BITS: u32 = 0x8888_8888;

/// One index, or some bits of one, for each output in half of a panel.
type LaneIndices<I> = [I; LANES];

/// A word for each entry of a codebook. There is room for every `u16`, so that a look-up needs no bounds check.
type Words = [u32; 1 << u16::BITS];

/// The vectors that the weights of some matrices are made of.
pub struct Codebook {
    /// The word of each vector. Item i is in the low nibble of byte i, and item 4 + i in its high nibble.
    words: Box<Words>,
    /// The words that an index of one byte reaches.
    first_words: WordTable,
    num_entries: usize,
    vector_size: usize,
    table: Table,
}

impl Codebook {
    /// `codes` is `[entries, vector size]`, and holds the index of each item in `table`.
    pub fn new(codes: ArrayView2<u8>, table: Table) -> Self {
        let (num_entries, vector_size) = codes.dim();
        assert!((1..=MAX_ENTRIES).contains(&num_entries), "a codebook has 1 to {MAX_ENTRIES} entries");
        assert!(vector_size == 4 || vector_size == 8, "a codebook's vectors have 4 or 8 items");
        assert!(codes.iter().all(|&code| usize::from(code) < table.len()), "a code is past the table");
        let mut words: Box<Words> = bytemuck::zeroed_box();
        for (word, vector) in zip(&mut *words, codes.outer_iter()) {
            *word = vector.indexed_iter().fold(0, |word, (item, &code)| word | u32::from(code) << shift_of(item));
        }
        let first_words = WordTable::new(std::array::from_fn(|index| words[index]));
        Self { words, first_words, num_entries, vector_size, table }
    }

    pub fn vector_size(&self) -> usize {
        self.vector_size
    }

    /// Returns the bits of the widest value in the table.
    pub(super) fn value_bits(&self) -> usize {
        signed_bits(self.table.iter().fold(0, |all, &value| all | magnitude_bits(value as u8)))
    }

    /// Returns the number of [`LaneIndices`] in a block.
    #[inline(always)]
    fn indices_per_block(&self) -> usize {
        K_BLOCK / self.vector_size * 2
    }

    /// Returns the bits that are stored for an index beside its low byte. They divide a byte evenly.
    #[inline(always)]
    fn high_bits(&self) -> usize {
        match self.num_entries {
            ..=256 => 0,
            257..=512 => 1,
            513..=1024 => 2,
            _ => 4,
        }
    }
}

/// Returns the position in a word of the code of one of its eight weights.
const fn shift_of(item: usize) -> usize {
    item % 4 * 8 + item / 4 * 4
}

/// The packed indices and signs of a matrix. Each buffer has an equal part for each block of each panel.
///
/// Within a block, [`LaneIndices`] number `2 × v + half` is for the vector v of one half of the panel.
pub struct CodebookIndices {
    codebook: Arc<Codebook>,
    blocks_per_panel: usize,
    low_bytes: Buffer<LaneIndices<u8>>,
    /// The high bits of the same indices, which fill each byte from its low end.
    high_bits: Buffer<LaneIndices<u8>>,
    /// The 32 signs of each output. Shifting them left by w moves those of the block's word w to [`SIGN_BITS`].
    signs: Option<Buffer<PerOutput<u32>>>,
}

impl CodebookIndices {
    pub fn pack(engine: &Engine, codes: &VectorCodes, k_layout: &KLayout) -> Self {
        let VectorCodes { codebook, indices, signs } = codes;
        let num_words = k_layout.num_inputs / CODES_PER_WORD;
        let dim = (indices.nrows(), num_words);
        assert!(signs.as_ref().is_none_or(|signs| signs.dim() == dim), "each weight needs a sign");
        let first_inputs = first_input_of_each_word(k_layout);
        let vectors_per_word = CODES_PER_WORD / codebook.vector_size;
        let first_columns = first_inputs.iter().map(|input| input / codebook.vector_size);
        let reader = indices.value_reader(first_columns.flat_map(|first| first..first + vectors_per_word).map(Some));

        let blocks_per_panel = k_layout.num_blocks();
        let indices_per_panel = blocks_per_panel * codebook.indices_per_block();
        let bits = codebook.high_bits();
        let mut low_bytes = Buffer::<LaneIndices<u8>>::uninitialized(indices.nrows().div_ceil(NR) * indices_per_panel);
        let mut high_bits = Buffer::<LaneIndices<u8>>::uninitialized(low_bytes.len() * bits / 8);
        let mut high_by_panel = high_bits.chunks_mut((indices_per_panel * bits / 8).max(1));
        let tasks = low_bytes.chunks_mut(indices_per_panel).map(|low| (low, high_by_panel.next().unwrap_or_default()));
        engine.pool.for_each(tasks.enumerate(), |(panel, (low, high))| {
            high.fill([0; LANES]);
            with_packing_scratch(|scratch| {
                dispatch!(engine.isa, |simd| {
                    let panel = reader.load(simd, panel, scratch);
                    let mut largest = [0; LANES];
                    for (vector, low) in low.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                        let halves: PerOutput<u32> = cast(panel.values(simd, vector));
                        for (half, indices) in halves.iter().enumerate() {
                            zip(&mut largest, indices).for_each(|(largest, &index)| *largest = index.max(*largest));
                            zip(&mut low[half], indices).for_each(|(byte, &index)| *byte = index as u8);
                            let bit = (2 * vector + half) * bits;
                            if let Some(high) = high.get_mut(bit / 8) {
                                zip(high, indices).for_each(|(byte, &index)| *byte |= (index >> 8 << (bit % 8)) as u8);
                            }
                        }
                    }
                    let num_entries = codebook.num_entries as u32;
                    assert!(largest.iter().all(|&index| index < num_entries), "an index is past the codebook");
                })
            })
        });
        let signs = signs.as_ref().map(|signs| pack_signs(engine, signs, &first_inputs));
        Self { codebook: Arc::clone(codebook), blocks_per_panel, low_bytes, high_bits, signs }
    }

    pub fn num_bytes(&self) -> usize {
        self.low_bytes.num_bytes() + self.high_bits.num_bytes() + self.signs.as_ref().map_or(0, Buffer::num_bytes)
    }

    /// Unpacks a panel's blocks to bytes, from `first_block` on, until `out` is full. Each byte is a weight's value in
    /// the table plus `offset`.
    #[inline(never)]
    pub fn unpack<S: Simd>(&self, simd: S, panel: usize, first_block: usize, offset: u8, out: &mut [CodeBlock]) {
        let first_block = panel * self.blocks_per_panel + first_block;
        match self.codebook.vector_size {
            8 => self.unpack_blocks::<S, { MAX_INDICES_PER_BLOCK / 2 }>(simd, first_block, offset, out),
            _ => self.unpack_blocks::<S, MAX_INDICES_PER_BLOCK>(simd, first_block, offset, out),
        }
    }

    /// `N` is the number of [`LaneIndices`] in a block.
    #[inline(always)]
    fn unpack_blocks<S: Simd, const N: usize>(&self, simd: S, first_block: usize, offset: u8, out: &mut [CodeBlock]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let codebook = &*self.codebook;
                let table = table_bytes(&codebook.table, offset);
                let low_bytes = self.low_bytes.as_chunks::<N>().0;
                for (block, out) in zip(first_block.., out) {
                    let low_bytes = get_and_prefetch(simd, low_bytes, block);
                    let signs = match &self.signs {
                        Some(signs) => get_and_prefetch(simd, signs, block),
                        None => &[[0; LANES]; 2],
                    };
                    if codebook.high_bits() == 0 {
                        expand_block::<S, N>(simd, signs, &table, out, {
                            #[inline(always)]
                            |four| simd.look_up_words(&low_bytes.as_chunks().0[four], &codebook.first_words)
                        });
                        continue;
                    }
                    let indices = self.with_high_bits(simd, low_bytes, block);
                    expand_block::<S, N>(simd, signs, &table, out, {
                        #[inline(always)]
                        |four| gather(&codebook.words, &indices.as_chunks().0[four])
                    });
                }
            },
        )
    }

    /// Returns the whole indices of a block, which is counted from the matrix's start.
    #[inline(always)]
    fn with_high_bits<S: Simd, const N: usize>(
        &self,
        simd: S,
        low_bytes: &[LaneIndices<u8>; N],
        block: usize,
    ) -> [LaneIndices<u16>; N] {
        let bits = self.codebook.high_bits();
        let mut indices = [[0; LANES]; N];
        for (position, (indices, low_bytes)) in zip(&mut indices, low_bytes).enumerate() {
            let bit = (block * N + position) * bits;
            let high_bytes = get_and_prefetch(simd, &self.high_bits, bit / 8);
            for lane in 0..LANES {
                let high = u16::from(high_bytes[lane]) >> (bit % 8) & ((1 << bits) - 1);
                indices[lane] = u16::from(low_bytes[lane]) | high << 8;
            }
        }
        indices
    }
}

#[inline(always)]
fn gather(words: &Words, indices: &[LaneIndices<u16>; 4]) -> [[u32; LANES]; 4] {
    let mut gathered = [[0; LANES]; 4];
    for vector in 0..4 {
        for lane in 0..LANES {
            gathered[vector][lane] = words[usize::from(indices[vector][lane])];
        }
    }
    gathered
}

/// Turns one block's indices and signs into entries of `table`. The block has `N` [`LaneIndices`], and `look_up(i)`
/// returns the codebook's words for the i-th four of them.
#[inline(always)]
fn expand_block<S: Simd, const N: usize>(
    simd: S,
    signs: &PerOutput<u32>,
    table: &[u8; 16],
    out: &mut CodeBlock,
    look_up: impl Fn(usize) -> [[u32; LANES]; 4],
) {
    let vectors_per_word = N / 2 / WORDS_PER_BLOCK;
    let words_per_four = 2 / vectors_per_word;
    for four in 0..N / 4 {
        let vectors = look_up(four);
        for index in 0..words_per_four {
            let word = four * words_per_four + index;
            for half in 0..2 {
                let [mut low, mut high] = [[0; LANES]; 2];
                for lane in 0..LANES {
                    let second_vector = if vectors_per_word == 2 { vectors[2 + half][lane] << 4 } else { 0 };
                    let codes = vectors[2 * index + half][lane] | second_vector;
                    let signed = codes | signs[half][lane] << word & SIGN_BITS;
                    low[lane] = signed & LOW_NIBBLES;
                    high[lane] = signed >> 4 & LOW_NIBBLES;
                }
                out[2 * word][half] = simd.look_up(&cast(low), table);
                out[2 * word + 1][half] = simd.look_up(&cast(high), table);
            }
        }
    }
}

/// Returns the input that each word of a packed row starts with. Padding repeats the first input's word, since it is
/// multiplied by zeros.
fn first_input_of_each_word(k_layout: &KLayout) -> Vec<usize> {
    let first_input = |k: usize| {
        let first = k_layout.input_at(k);
        let is_whole = (1..CODES_PER_WORD).all(|item| k_layout.input_at(k + item) == first.map(|first| first + item));
        assert!(is_whole && first.is_none_or(|first| first % CODES_PER_WORD == 0), "a group divides a vector");
        first.unwrap_or(0)
    };
    (0..k_layout.num_blocks() * K_BLOCK).step_by(CODES_PER_WORD).map(first_input).collect()
}

fn pack_signs(engine: &Engine, signs: &PackedValues, first_inputs: &[usize]) -> Buffer<PerOutput<u32>> {
    let reader = signs.value_reader(first_inputs.iter().map(|input| Some(input / CODES_PER_WORD)));
    let blocks_per_panel = first_inputs.len() / WORDS_PER_BLOCK;
    let mut packed = Buffer::<PerOutput<u32>>::uninitialized(signs.nrows().div_ceil(NR) * blocks_per_panel);
    engine.pool.for_each(packed.chunks_mut(blocks_per_panel).enumerate(), |(panel, blocks)| {
        with_packing_scratch(|scratch| {
            dispatch!(engine.isa, |simd| {
                let panel = reader.load(simd, panel, scratch);
                for (block, out) in blocks.iter_mut().enumerate() {
                    let mut all = [0; NR];
                    for word in 0..WORDS_PER_BLOCK {
                        let bytes = panel.values(simd, block * WORDS_PER_BLOCK + word);
                        zip(&mut all, bytes).for_each(|(all, byte)| *all |= sign_bits(byte) >> word);
                    }
                    *out = cast(all);
                }
            })
        })
    });
    packed
}

/// Moves each bit of a byte of signs to its weight's place among [`SIGN_BITS`].
#[inline(always)]
fn sign_bits(byte: u32) -> u32 {
    // The product has bit i of the nibble at bit 8i, among others.
    let spread = |nibble: u32| (nibble * 0x0020_4081) & 0x0101_0101;
    spread(byte & 15) << 3 | spread(byte >> 4 & 15) << 7
}
