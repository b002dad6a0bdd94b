//! The panels of a vector-quantised matrix, such as GGUF's IQ1, IQ2 and IQ3 types, and their codebook.
//!
//! A codebook's items take few distinct values, so a whole vector fits in 32 bits, as 4-bit codes into a table.
//! Unpacking fetches one such word into each lane, ORs in the sign bits, and looks the codes up in the table. That
//! needs no transposition, and at most one load for a vector of eight weights.

use std::iter::zip;
use std::sync::Arc;

use bytemuck::must_cast as cast;
use ndarray::{ArrayView2, Axis};

use super::block::{CodeBlock, K_BLOCK, NR, PerOutput};
use super::codes::{Table, magnitude_bits, signed_bits, table_bytes};
use super::k_layout::KLayout;
use super::scale_storage::get_and_prefetch;
use super::unpacked::VectorCodes;
use crate::engine::Engine;
use crate::isa::{LANES, Simd, WordTable};
use crate::runtime::arena::Buffer;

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
        assert!(signs.is_none_or(|signs| signs.dim() == (indices.nrows(), num_words)), "each weight needs a sign");
        let largest_index = indices.fold(0, |largest, &index| index.max(largest));
        assert!(usize::from(largest_index) < codebook.num_entries, "an index is past the codebook");
        let first_inputs = first_input_of_each_word(k_layout);

        let blocks_per_panel = k_layout.num_blocks();
        let num_blocks = indices.nrows().div_ceil(NR) * blocks_per_panel;
        let indices_per_panel = blocks_per_panel * codebook.indices_per_block();
        let bits = codebook.high_bits();
        let mut low_bytes = Buffer::<LaneIndices<u8>>::zeroed(num_blocks * codebook.indices_per_block());
        let mut high_bits = Buffer::<LaneIndices<u8>>::zeroed(low_bytes.len() * bits / 8);
        let mut high_by_panel = high_bits.chunks_mut((indices_per_panel * bits / 8).max(1));
        let tasks = zip(indices.axis_chunks_iter(Axis(0), NR), low_bytes.chunks_mut(indices_per_panel))
            .map(|(rows, low)| (rows, low, high_by_panel.next().unwrap_or_default()));
        let vectors_per_word = CODES_PER_WORD / codebook.vector_size;
        let columns: Vec<_> = (first_inputs.iter().map(|input| input / codebook.vector_size))
            .flat_map(|column| column..column + vectors_per_word)
            .collect();
        engine.pool.for_each(tasks, |(rows, low, high)| {
            for (output, row) in rows.outer_iter().enumerate() {
                let (half, lane) = (output / LANES, output % LANES);
                for (vector, &column) in columns.iter().enumerate() {
                    let [low_byte, high_byte] = row[column].to_le_bytes();
                    let position = 2 * vector + half;
                    low[position][lane] = low_byte;
                    if bits > 0 {
                        high[position * bits / 8][lane] |= high_byte << (position * bits % 8);
                    }
                }
            }
        });
        let signs = signs.map(|signs| pack_signs(engine, signs, &first_inputs));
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

fn pack_signs(engine: &Engine, signs: ArrayView2<u8>, first_inputs: &[usize]) -> Buffer<PerOutput<u32>> {
    let sign_bits_of_byte: [u32; 256] = std::array::from_fn(|byte| {
        (0..CODES_PER_WORD).fold(0, |bits, item| bits | (byte as u32 >> item & 1) << (shift_of(item) + 3))
    });
    let blocks = first_inputs.as_chunks::<WORDS_PER_BLOCK>().0;
    let mut packed = Buffer::<PerOutput<u32>>::zeroed(signs.nrows().div_ceil(NR) * blocks.len());
    engine.pool.for_each(zip(signs.axis_chunks_iter(Axis(0), NR), packed.chunks_mut(blocks.len())), |(rows, panel)| {
        for (output, row) in rows.outer_iter().enumerate() {
            for (block, first_inputs) in zip(&mut *panel, blocks) {
                for (word, input) in first_inputs.iter().enumerate() {
                    block.as_flattened_mut()[output] |=
                        sign_bits_of_byte[usize::from(row[input / CODES_PER_WORD])] >> word;
                }
            }
        }
    });
    packed
}
