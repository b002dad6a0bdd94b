//! The layout of a packed matrix's K axis: which input lies at each index k, and which scale applies to it.
//!
//! Inputs are sorted by quantisation group, which undoes a permutation such as GPTQ's act-order. A *sub-block* is the
//! part of a block that shares one scale for each output: the whole block, or half of it if groups are that small. A
//! group that does not fill its sub-blocks, as when a shard is cut inside it, is padded.

use bytemuck::Pod;

use super::block::K_BLOCK;

/// The entry of a permutation for an index that holds no input.
const PADDING: u32 = u32::MAX;

/// The order and the quantisation groups of a packed matrix's inputs.
pub struct KLayout {
    pub num_inputs: usize,
    /// The input at each index k. `None` stands for the identity, which is the usual case.
    pub permutation: Option<Box<[u32]>>,
    /// The unpacked matrix's groups that have at least one input, in order.
    pub groups: Box<[usize]>,
    /// One or two.
    pub sub_blocks_per_block: usize,
    /// For each sub-block, an index into `groups`.
    pub group_of_sub_block: Box<[u32]>,
}

impl KLayout {
    pub fn new(group_of_input: &[u32]) -> Self {
        let num_inputs = group_of_input.len();
        let group_of = |input: &u32| group_of_input[*input as usize];
        let mut sorted_inputs: Vec<u32> = (0..num_inputs as u32).collect();
        sorted_inputs.sort_by_key(group_of);
        let inputs_by_group: Vec<_> = sorted_inputs.chunk_by(|a, b| group_of(a) == group_of(b)).collect();

        let num_blocks_with = |sub_block_size| {
            let padded_sizes = inputs_by_group.iter().map(|inputs| inputs.len().next_multiple_of(sub_block_size));
            padded_sizes.sum::<usize>().div_ceil(K_BLOCK)
        };
        // Two scales in a block cost time, so they must save more than a sixteenth of the blocks.
        let halves_pay = 16 * num_blocks_with(K_BLOCK / 2) < 15 * num_blocks_with(K_BLOCK);
        let sub_block_size = if halves_pay { K_BLOCK / 2 } else { K_BLOCK };

        let mut permutation = Vec::new();
        let mut group_of_sub_block = Vec::new();
        for (index, &inputs) in inputs_by_group.iter().enumerate() {
            let is_last = index + 1 == inputs_by_group.len();
            let alignment = if is_last { K_BLOCK } else { sub_block_size };
            permutation.extend(inputs);
            permutation.resize(permutation.len().next_multiple_of(alignment), PADDING);
            group_of_sub_block.resize(permutation.len() / sub_block_size, index as u32);
        }
        let is_identity = permutation.iter().copied().take(num_inputs).eq(0..num_inputs as u32);
        Self {
            num_inputs,
            permutation: (!is_identity).then(|| permutation.into()),
            groups: inputs_by_group.iter().map(|inputs| group_of(&inputs[0]) as usize).collect(),
            sub_blocks_per_block: K_BLOCK / sub_block_size,
            group_of_sub_block: group_of_sub_block.into(),
        }
    }

    /// Returns the number of blocks in a panel.
    #[inline(always)]
    pub fn num_blocks(&self) -> usize {
        self.permutation.as_ref().map_or(self.num_inputs.div_ceil(K_BLOCK), |permutation| permutation.len() / K_BLOCK)
    }

    pub fn num_bytes(&self) -> usize {
        let permutation_bytes = self.permutation.as_deref().map_or(0, size_of_val);
        permutation_bytes + size_of_val(&*self.groups) + size_of_val(&*self.group_of_sub_block)
    }

    /// Returns the input at index `k`, or `None` for padding.
    #[inline(always)]
    pub fn input_at(&self, k: usize) -> Option<usize> {
        let input = self.permutation.as_ref().map_or(k, |permutation| permutation[k] as usize);
        (input < self.num_inputs).then_some(input)
    }

    /// Returns the input at each index k.
    pub fn inputs(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.num_blocks() * K_BLOCK).map(|k| self.input_at(k))
    }

    /// Returns, for each sub-block, an input that is in its quantisation group.
    pub fn an_input_of_each_sub_block(&self) -> impl Iterator<Item = usize> {
        let starts = (0..self.num_blocks() * K_BLOCK).step_by(K_BLOCK / self.sub_blocks_per_block);
        // A sub-block that is only padding belongs to the group before it.
        starts.scan(0, |input, k| {
            *input = self.input_at(k).unwrap_or(*input);
            Some(*input)
        })
    }

    /// Permutes and pads a row of activations into blocks. The result is in `buffer`, unless the row
    /// already has this layout.
    #[inline(always)]
    pub fn arrange<'a, T: Pod>(&self, row: &'a [T], buffer: &'a mut Vec<T>) -> &'a [[T; K_BLOCK]] {
        buffer.clear();
        match &self.permutation {
            None if row.len().is_multiple_of(K_BLOCK) => return row.as_chunks().0,
            None => buffer.extend_from_slice(row),
            Some(permutation) => {
                buffer.extend(permutation.iter().map(|&input| row.get(input as usize).map_or(T::zeroed(), |&x| x)))
            }
        }
        buffer.resize(self.num_blocks() * K_BLOCK, T::zeroed());
        buffer.as_chunks().0
    }
}
