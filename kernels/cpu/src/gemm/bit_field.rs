//! Values as a checkpoint stores them: bit fields in blocks that repeat along a row. `text_generation_kernels.bit_fields`
//! is the same in torch.
//!
//! Packing reads a panel's stored rows as 32-bit words, transposed so that each output is in a lane. Any field of all
//! the outputs is then a few vector rotations and masks away, whatever the format. So one routine serves them all.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use ndarray::ArrayView2;

use super::block::{NR, PerOutput};
use crate::isa::{CacheLevel, LANES, Simd};
use crate::runtime::scratch::Scratch;
use crate::runtime::views::slice;

const WORD_BITS: usize = u32::BITS as usize;

/// The place of some values in a block, and how their bits become numbers.
pub struct BitField {
    block_bits: usize,
    bits: usize,
    /// The runs of stored bits that make up each of a block's values.
    runs: Vec<Vec<BitRun>>,
    /// It is subtracted from each value, which may wrap around.
    bias: u32,
    /// If there is a table, each value is replaced by its entry. A short table is repeated, as look-ups need.
    table: Option<Box<[u32]>>,
}

/// Consecutive stored bits that are consecutive bits of a value.
#[derive(Clone, Copy)]
struct BitRun {
    position: usize,
    len: usize,
    /// The place of the run's lowest bit in the value.
    shift: usize,
}

impl BitField {
    /// `positions[i][b]` is the place in a block of bit b of value i. Bytes and their bits count from the lowest.
    pub fn new(block_bits: usize, positions: &[Vec<usize>], bias: u32, table: Option<&[u32]>) -> Self {
        let bits = positions.first().expect("a block has a value").len();
        assert!((1..=WORD_BITS).contains(&bits), "a value has 1 to {WORD_BITS} bits");
        assert!(positions.iter().all(|value| value.len() == bits), "all values have the same width");
        assert!(positions.iter().flatten().all(|&position| position < block_bits), "a bit lies outside its block");
        let table = table.map(|table| {
            assert!(bits <= 8 && table.len() == 1 << bits && bias == 0, "a table has an entry for each unbiased value");
            table.iter().copied().cycle().take(table.len().max(2 * LANES)).collect()
        });
        let runs_of = |value: &Vec<usize>| {
            let runs = value.chunk_by(|low, high| low + 1 == *high).scan(0, |shift, run| {
                *shift += run.len();
                Some(BitRun { position: run[0], len: run.len(), shift: *shift - run.len() })
            });
            runs.collect()
        };
        Self { block_bits, bits, runs: positions.iter().map(runs_of).collect(), bias, table }
    }

    /// Returns the field of an ordinary array, whose elements have `bits` bits.
    pub fn plain(bits: usize) -> Self {
        Self::new(bits, &[(0..bits).collect()], 0, None)
    }
}

/// The stored bits of a matrix's rows.
#[derive(Clone)]
pub enum StoredRows<'a> {
    /// The bytes of each row.
    Bytes(Vec<&'a [u8]>),
    /// The first word of every row, then the second, and so on, as GPTQ stores them.
    WordColumns(Vec<&'a [u32]>),
}

impl<'a> StoredRows<'a> {
    pub fn of<T: Pod>(rows: ArrayView2<'a, T>) -> Self {
        Self::Bytes(rows.into_outer_iter().map(|row| cast_slice(slice(row))).collect())
    }

    /// Returns the number of rows, and the bits in each.
    fn dim(&self) -> (usize, usize) {
        fn common_len<T>(slices: &[&[T]]) -> usize {
            let len = slices.first().map_or(0, |first| first.len());
            assert!(slices.iter().all(|slice| slice.len() == len), "the rows differ in length");
            len
        }
        match self {
            Self::Bytes(rows) => (rows.len(), 8 * common_len(rows)),
            Self::WordColumns(columns) => (common_len(columns), WORD_BITS * columns.len()),
        }
    }

    /// Copies the words at `indices` of each of a panel's rows to `out`. The last panel repeats the last row.
    #[inline(always)]
    fn transpose<S: Simd>(&self, simd: S, panel: usize, indices: &[u32], out: &mut [PerOutput<u32>]) {
        match self {
            Self::Bytes(rows) => {
                for half in 0..2 {
                    let first = panel * NR + half * LANES;
                    let rows = std::array::from_fn(|lane| rows[(first + lane).min(rows.len() - 1)]);
                    transpose_half(simd, &rows, indices, half, out);
                }
            }
            Self::WordColumns(columns) => {
                for (&index, out) in zip(indices, out) {
                    let (words, out) = (&columns[index as usize][panel * NR..], out.as_flattened_mut());
                    match words.first_chunk::<NR>() {
                        Some(words) => out.copy_from_slice(words),
                        None => (0..NR).for_each(|output| out[output] = words[output.min(words.len() - 1)]),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn transpose_half<S: Simd>(simd: S, rows: &[&[u8]; LANES], indices: &[u32], half: usize, out: &mut [PerOutput<u32>]) {
    let num_whole_words = rows[0].len() / 4;
    // Bytes that the disk has just written are in no cache. Rows usually lie at equal distances, so this is the way to
    // the same place in the next half of a panel.
    let to_next_half = rows[1].as_ptr().addr().wrapping_sub(rows[0].as_ptr().addr()).wrapping_mul(LANES);
    for (indices, out) in zip(indices.chunks(LANES), out.chunks_mut(LANES)) {
        let first = indices[0] as usize;
        let is_square = indices.last() == Some(&((first + LANES - 1) as u32)) && indices.len() == LANES;
        if is_square && first + LANES <= num_whole_words {
            let mut square = [[0; LANES]; LANES];
            for (words, row) in zip(&mut square, rows) {
                let bytes = &row[4 * first..][..4 * LANES];
                simd.prefetch(bytes.as_ptr().wrapping_add(to_next_half), CacheLevel::L2);
                *words = bytemuck::pod_read_unaligned(bytes);
            }
            zip(out, simd.transpose(square)).for_each(|(out, words)| out[half] = words);
            continue;
        }
        for (lane, row) in rows.iter().enumerate() {
            let (words, rest) = row.as_chunks::<4>();
            for (&index, out) in zip(indices, &mut *out) {
                out[half][lane] = match words.get(index as usize) {
                    Some(&word) => u32::from_le_bytes(word),
                    None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)),
                };
            }
        }
    }
}

/// A matrix of values that are still packed as they were stored.
#[derive(Clone)]
pub struct PackedValues<'a> {
    field: Arc<BitField>,
    rows: StoredRows<'a>,
    num_rows: usize,
    /// The matrix's columns, among all the values in a stored row.
    columns: Range<usize>,
}

impl<'a, T: Pod> From<ArrayView2<'a, T>> for PackedValues<'a> {
    fn from(values: ArrayView2<'a, T>) -> Self {
        Self::new(Arc::new(BitField::plain(8 * size_of::<T>())), StoredRows::of(values), 0..values.ncols())
    }
}

impl<'a> PackedValues<'a> {
    pub fn new(field: Arc<BitField>, rows: StoredRows<'a>, columns: Range<usize>) -> Self {
        let (num_rows, row_bits) = rows.dim();
        assert!(num_rows > 0 && !columns.is_empty(), "the matrix is empty");
        let values = Self { field, rows, num_rows, columns };
        // Only the last block may be cut short.
        let last_block = values.ncols().saturating_sub(values.field.runs.len())..values.ncols();
        let end = last_block.flat_map(|column| values.runs(column)).map(|run| run.position + run.len).max();
        assert!(end <= Some(row_bits), "the rows are too short for their values");
        values
    }

    pub fn nrows(&self) -> usize {
        self.num_rows
    }

    pub fn ncols(&self) -> usize {
        self.columns.len()
    }

    pub fn dim(&self) -> (usize, usize) {
        (self.nrows(), self.ncols())
    }

    /// Returns the number of stored bits in a value.
    pub(super) fn bits(&self) -> usize {
        self.field.bits
    }

    /// Returns the runs of a column's value, with their positions counted from the start of the row.
    fn runs(&self, column: usize) -> impl Iterator<Item = BitRun> {
        assert!(column < self.ncols(), "a column is past the matrix");
        let BitField { runs, block_bits, .. } = &*self.field;
        let index = self.columns.start + column;
        let block_start = index / runs.len() * block_bits;
        runs[index % runs.len()].iter().map(move |&run| BitRun { position: block_start + run.position, ..run })
    }

    /// Returns a reader whose word i has the value in the i-th of `columns`. `None` stands for padding.
    pub(super) fn value_reader(&self, columns: impl IntoIterator<Item = Option<usize>>) -> PanelReader<'_> {
        PanelReader::new(self, columns.into_iter().map(|column| [column]))
    }

    /// Returns a reader whose word i has the values in the i-th four of `columns`, one in each byte.
    pub(super) fn quad_reader(&self, columns: impl IntoIterator<Item = [Option<usize>; 4]>) -> PanelReader<'_> {
        assert!(self.field.bits <= 8 && self.field.table.is_none(), "a code fits a byte, and has no table");
        PanelReader::new(self, columns)
    }
}

/// Some bits of a stored word, rotated to their place in a word that is being read.
#[derive(Clone, Copy)]
struct Term {
    /// An index into [`PanelReader::stored_words`].
    source: u32,
    rotation: u32,
    mask: u32,
}

/// A plan for reading some columns of [`PackedValues`], which is made once and applied to each panel.
pub struct PanelReader<'a> {
    values: &'a PackedValues<'a>,
    /// The words of a stored row that are needed, in order.
    stored_words: Vec<u32>,
    /// Word i is the OR of `terms[term_bounds[i]..term_bounds[i + 1]]`.
    terms: Vec<Term>,
    term_bounds: Vec<u32>,
}

impl<'a> PanelReader<'a> {
    fn new<const N: usize>(values: &'a PackedValues, words: impl IntoIterator<Item = [Option<usize>; N]>) -> Self {
        let mut terms = Vec::<Term>::new();
        let mut term_bounds = vec![0];
        for columns in words {
            let first_term = terms.len();
            for (slot, column) in columns.into_iter().enumerate() {
                for mut run in column.into_iter().flat_map(|column| values.runs(column)) {
                    // A run that crosses into the next stored word takes a term from each.
                    while run.len > 0 {
                        let (source, from) = ((run.position / WORD_BITS) as u32, run.position % WORD_BITS);
                        let (len, to) = (run.len.min(WORD_BITS - from), slot * WORD_BITS / N + run.shift);
                        let rotation = (to.wrapping_sub(from) % WORD_BITS) as u32;
                        let mask = u32::MAX >> (WORD_BITS - len) << to;
                        let is_same = |term: &&mut Term| (term.source, term.rotation) == (source, rotation);
                        match terms[first_term..].iter_mut().find(is_same) {
                            Some(term) => term.mask |= mask,
                            None => terms.push(Term { source, rotation, mask }),
                        }
                        run = BitRun { position: run.position + len, len: run.len - len, shift: run.shift + len };
                    }
                }
            }
            term_bounds.push(terms.len() as u32);
        }

        let num_stored_words = terms.iter().map(|term| term.source as usize + 1).max().unwrap_or(0);
        let mut index_of_word = vec![None; num_stored_words];
        terms.iter().for_each(|term| index_of_word[term.source as usize] = Some(0));
        let mut stored_words = Vec::new();
        for (word, index) in index_of_word.iter_mut().enumerate().filter(|(_, index)| index.is_some()) {
            *index = Some(stored_words.len() as u32);
            stored_words.push(word as u32);
        }
        terms.iter_mut().for_each(|term| term.source = index_of_word[term.source as usize].expect("it was marked"));
        Self { values, stored_words, terms, term_bounds }
    }

    /// Loads the stored words of one panel into `scratch`.
    #[inline(always)]
    pub fn load<'s, S: Simd>(&'s self, simd: S, panel: usize, scratch: &'s mut Scratch) -> LoadedPanel<'s> {
        let stored = scratch.slice(self.stored_words.len());
        self.values.rows.transpose(simd, panel, &self.stored_words, stored);
        LoadedPanel { reader: self, stored }
    }
}

/// One panel's stored words, from which its values are read.
pub struct LoadedPanel<'a> {
    reader: &'a PanelReader<'a>,
    stored: &'a [PerOutput<u32>],
}

impl LoadedPanel<'_> {
    /// Returns word `index` of a [`PackedValues::value_reader`], for each output.
    #[inline(always)]
    pub fn values<S: Simd>(&self, simd: S, index: usize) -> [u32; NR] {
        let BitField { bias, table, .. } = &*self.reader.values.field;
        let [mut left, mut right] = self.word(simd, index);
        match table {
            Some(table) => (left, right) = (simd.look_up_lanes(left, table), simd.look_up_lanes(right, table)),
            None => left.iter_mut().chain(&mut right).for_each(|value| *value = value.wrapping_sub(*bias)),
        }
        bytemuck::must_cast([left, right])
    }

    /// Returns word `index` of a [`PackedValues::quad_reader`], for each output.
    #[inline(always)]
    pub fn quads<S: Simd>(&self, simd: S, index: usize) -> [[u8; 4 * LANES]; 2] {
        let minus_bias = (self.reader.values.field.bias as u8).wrapping_neg();
        let [left, right] = self.word(simd, index);
        [
            simd.add_to_bytes(bytemuck::must_cast_ref(&left), minus_bias),
            simd.add_to_bytes(bytemuck::must_cast_ref(&right), minus_bias),
        ]
    }

    #[inline(always)]
    fn word<S: Simd>(&self, simd: S, index: usize) -> PerOutput<u32> {
        let PanelReader { terms, term_bounds, .. } = self.reader;
        let (mut left, mut right) = (simd.splat_int(0), simd.splat_int(0));
        for &Term { source, rotation, mask } in &terms[term_bounds[index] as usize..term_bounds[index + 1] as usize] {
            let stored = &self.stored[source as usize];
            left = simd.or_rotated(left, &stored[0], rotation, mask);
            right = simd.or_rotated(right, &stored[1], rotation, mask);
        }
        [bytemuck::cast(left), bytemuck::cast(right)]
    }
}
