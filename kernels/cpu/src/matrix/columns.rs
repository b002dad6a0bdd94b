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
    /// The source's scale groups that are in use.
    pub groups: Box<[usize]>,
    /// An index into `groups`.
    pub group_of_block: Box<[u32]>,
}

impl Columns {
    /// `group_of_input` names each input's scale group.
    pub fn new(group_of_input: &[u32]) -> Self {
        let group = |input: &u32| group_of_input[*input as usize];
        let natural = 0..group_of_input.len() as u32;
        let mut inputs: Vec<u32> = natural.clone().collect();
        inputs.sort_by_key(group);
        let (mut order, mut groups, mut group_of_block) = (Vec::new(), Vec::new(), Vec::new());
        for members in inputs.chunk_by(|a, b| group(a) == group(b)) {
            order.extend(members);
            order.resize(order.len().next_multiple_of(DEPTH), PADDING);
            group_of_block.resize(order.len() / DEPTH, groups.len() as u32);
            groups.push(group(&members[0]) as usize);
        }
        let in_place = order.iter().copied().take(inputs.len()).eq(natural);
        Self {
            inputs: inputs.len(),
            order: (!in_place).then(|| order.into()),
            groups: groups.into(),
            group_of_block: group_of_block.into(),
        }
    }

    pub fn blocks(&self) -> usize {
        self.group_of_block.len()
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
