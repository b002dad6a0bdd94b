//! Where a matrix's inputs lie in its blocks.
//!
//! A block has one scale for each output, or two where groups are as small as half a block. Either
//! part is a span. A group that does not fill its spans, as when a shard is cut inside it, is padded.

use std::iter::zip;

use bytemuck::Pod;
use ndarray::ArrayView2;

use super::{DEPTH, WIDTH};
use crate::runtime::views::slice;

const PADDING: u32 = u32::MAX;

pub struct Columns {
    pub inputs: usize,
    /// The input in each slot. Absent when slot and input are the same, as they usually are.
    pub order: Option<Box<[u32]>>,
    /// The source's scale groups that are in use.
    pub groups: Box<[usize]>,
    pub spans_per_block: usize,
    /// An index into `groups`.
    pub group_of_span: Box<[u32]>,
}

impl Columns {
    /// `group_of_input` names each input's scale group.
    pub fn new(group_of_input: &[u32]) -> Self {
        let group = |input: &u32| group_of_input[*input as usize];
        let natural = 0..group_of_input.len() as u32;
        let mut inputs: Vec<u32> = natural.clone().collect();
        inputs.sort_by_key(group);
        let members: Vec<_> = inputs.chunk_by(|a, b| group(a) == group(b)).collect();
        let blocks =
            |span| members.iter().map(|group| group.len().next_multiple_of(span)).sum::<usize>().div_ceil(DEPTH);
        // Half spans cost time, so they must save more than a sixteenth.
        let span = if 16 * blocks(DEPTH / 2) < 15 * blocks(DEPTH) { DEPTH / 2 } else { DEPTH };

        let (mut order, mut group_of_span) = (Vec::new(), Vec::new());
        for (index, &group) in members.iter().enumerate() {
            order.extend(group);
            order.resize(order.len().next_multiple_of(if index + 1 < members.len() { span } else { DEPTH }), PADDING);
            group_of_span.resize(order.len() / span, index as u32);
        }
        let in_place = order.iter().copied().take(inputs.len()).eq(natural);
        Self {
            inputs: inputs.len(),
            order: (!in_place).then(|| order.into()),
            groups: members.iter().map(|members| group(&members[0]) as usize).collect(),
            spans_per_block: DEPTH / span,
            group_of_span: group_of_span.into(),
        }
    }

    #[inline(always)]
    pub fn blocks(&self) -> usize {
        self.order.as_ref().map_or(self.inputs.div_ceil(DEPTH), |order| order.len() / DEPTH)
    }

    pub fn bytes(&self) -> usize {
        self.order.as_deref().map_or(0, size_of_val) + size_of_val(&*self.groups) + size_of_val(&*self.group_of_span)
    }

    #[inline(always)]
    pub fn input_at(&self, slot: usize) -> Option<usize> {
        let input = self.order.as_ref().map_or(slot, |order| order[slot] as usize);
        (input < self.inputs).then_some(input)
    }

    /// A row of weights or activations in blocks. `buffer` is used unless it is that already.
    #[inline(always)]
    pub fn arrange<'a, T: Pod>(&self, row: &'a [T], buffer: &'a mut Vec<T>) -> &'a [[T; DEPTH]] {
        buffer.clear();
        match &self.order {
            None if row.len().is_multiple_of(DEPTH) => return row.as_chunks().0,
            None => buffer.extend_from_slice(row),
            Some(order) => {
                buffer.extend(order.iter().map(|&input| row.get(input as usize).map_or(T::zeroed(), |&x| x)))
            }
        }
        buffer.resize(self.blocks() * DEPTH, T::zeroed());
        buffer.as_chunks().0
    }

    /// [`Columns::arrange`] for all of a strip's rows.
    pub fn arrange_strip<'a, T: Pod>(
        &self,
        rows: &'a ArrayView2<T>,
        buffers: &'a mut [Vec<T>; WIDTH],
    ) -> Vec<&'a [[T; DEPTH]]> {
        zip(rows.outer_iter(), buffers).map(|(row, buffer)| self.arrange(slice(row), buffer)).collect()
    }
}
