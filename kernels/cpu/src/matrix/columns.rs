//! Where a matrix's inputs lie in its blocks.
//!
//! A block has one scale for each output. Scale groups that do not end on blocks, as when a shard
//! is cut inside one, are each padded until they do.

use super::DEPTH;

const PADDING: u32 = u32::MAX;

pub struct Columns {
    pub inputs: usize,
    /// The input in each slot. Absent when slot and input are the same, as they usually are.
    pub order: Option<Box<[u32]>>,
    pub run_of_block: Box<[u32]>,
    /// Consecutive blocks that share their scales.
    pub runs: Box<[Run]>,
}

pub struct Run {
    /// The source's scale group.
    pub group: usize,
    pub blocks: usize,
}

impl Columns {
    /// `groups` has the scale group of each input. A run holds at most `longest_run` of them.
    pub fn new(groups: &[u32], longest_run: usize) -> Self {
        let mut inputs: Vec<u32> = (0..groups.len() as u32).collect();
        inputs.sort_by_key(|&input| groups[input as usize]);
        let (mut order, mut run_of_block, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        let same_group = |&a: &u32, &b: &u32| groups[a as usize] == groups[b as usize];
        for run in inputs.chunk_by(same_group).flat_map(|group| group.chunks(longest_run)) {
            order.extend(run);
            order.resize(order.len().next_multiple_of(DEPTH), PADDING);
            run_of_block.resize(order.len() / DEPTH, runs.len() as u32);
            runs.push(Run { group: groups[run[0] as usize] as usize, blocks: run.len().div_ceil(DEPTH) });
        }
        let in_place = order.iter().copied().take(groups.len()).eq(0..groups.len() as u32);
        Self {
            inputs: groups.len(),
            order: (!in_place).then(|| order.into()),
            run_of_block: run_of_block.into(),
            runs: runs.into(),
        }
    }

    pub fn blocks(&self) -> usize {
        self.run_of_block.len()
    }

    #[inline(always)]
    pub fn input_at(&self, slot: usize) -> Option<usize> {
        let input = self.order.as_ref().map_or(slot, |order| order[slot] as usize);
        (input < self.inputs).then_some(input)
    }

    /// Block `block` of a row of weights or activations.
    #[inline(always)]
    pub fn gather<T: bytemuck::Pod>(&self, row: &[T], block: usize) -> [T; DEPTH] {
        if let (None, Some(whole)) = (&self.order, row.as_chunks().0.get(block)) {
            return *whole;
        }
        std::array::from_fn(|i| self.input_at(block * DEPTH + i).map_or(T::zeroed(), |input| row[input]))
    }
}
