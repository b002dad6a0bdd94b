//! How far the shards have got with a sequence.

use std::mem;

use super::kv_cache::manager::{Cache, Hit, Table};
use super::sequence::Sequence;
use super::{End, Progress};
use crate::protocol::{Chunk, Token};

/// A sequence that the shards know, with its share of the cache.
///
/// `planned` and `awaited` count every draft in flight as accepted, until its step is committed.
pub struct Running {
    pub sequence: Sequence,
    /// Results of earlier steps belong to a run that was preempted.
    pub first_step: u64,
    /// Its share of the budget of the step that is being planned.
    pub granted: usize,
    /// Just enough for `planned`.
    pub table: Table,
    /// How much of `table` the shards have been told of.
    blocks_sent: usize,
    /// How many more the shards' table has, which have since gone back to the pool.
    blocks_dropped: usize,
    /// Positions that are in the cache, by the replies so far.
    computed: usize,
    /// Positions that are in the cache, or will be once the steps in flight have run.
    planned: usize,
    /// Tokens that the steps in flight will sample. The shards know them before we do.
    awaited: usize,
}

impl Running {
    pub fn new(sequence: Sequence, first_step: u64, hit: Hit, cache: &mut Cache) -> Self {
        let computed = hit.lasting.len() * sequence.block_size;
        let table = cache.open(hit, sequence.shareable_prompt_blocks());
        Self {
            sequence,
            first_step,
            granted: 0,
            table,
            blocks_sent: 0,
            blocks_dropped: 0,
            computed,
            planned: computed,
            awaited: 0,
        }
    }

    fn known(&self) -> usize {
        self.sequence.tokens.len() + self.awaited
    }

    /// How many positions could be computed now.
    pub fn gap(&self) -> usize {
        self.known().min(self.sequence.last_needed()) - self.planned
    }

    /// Grants it as much more of its gap as `budget` has left.
    pub fn grant_from(&mut self, budget: &mut usize) {
        let more = (self.gap() - self.granted).min(*budget);
        self.granted += more;
        *budget -= more;
    }

    /// The blocks that its known tokens have yet to take.
    pub fn blocks_owed(&self) -> usize {
        self.sequence.blocks_needed().saturating_sub(self.table.lasting.len())
    }

    /// Whether it has yet to compute blocks or scores that the prompt's other choices can use.
    pub fn has_shared_work(&self) -> bool {
        let sequence = &self.sequence;
        self.computed < sequence.shareable_prompt_blocks() * sequence.block_size || !sequence.unscored.is_empty()
    }

    /// How many more positions fit, given `spare_blocks` more.
    pub fn room(&self, spare_blocks: usize) -> usize {
        (self.table.lasting.len() + spare_blocks) * self.sequence.block_size - self.planned
    }

    /// How many more blocks it takes to compute `length` more positions.
    pub fn blocks_short(&self, length: usize) -> usize {
        (self.planned + length).div_ceil(self.sequence.block_size) - self.table.lasting.len()
    }

    /// Plans the next `length` positions. The cache must have the blocks for them.
    pub fn plan(&mut self, length: usize, cache: &mut Cache) -> Chunk {
        let (start, end) = (self.planned, self.planned + length);
        let unscored = &self.sequence.unscored;
        let mut chunk = Chunk {
            sequence_id: self.sequence.id,
            start: start as u32,
            length: length as u32,
            sample: end == self.known() && end < self.sequence.max_length,
            score_prompt: start.max(unscored.start) < end.min(unscored.end),
            dropped_blocks: mem::take(&mut self.blocks_dropped) as u32,
            ..Default::default()
        };
        self.grow(&mut chunk, length, cache);
        self.awaited += usize::from(chunk.sample);
        chunk
    }

    /// How many drafts could follow the chunk just planned, given up to `spare_blocks` more.
    pub fn room_for_drafts(&self, spare_blocks: usize) -> usize {
        // One position is left, so that the next step can be planned before this one is answered.
        self.room(spare_blocks).min((self.sequence.last_needed() - 1).saturating_sub(self.planned))
    }

    /// Adds room for `count` drafts to the chunk just planned.
    pub fn plan_drafts(&mut self, chunk: &mut Chunk, count: usize, cache: &mut Cache) {
        self.grow(chunk, count, cache);
        chunk.max_drafts = count as u32;
        self.awaited += count;
    }

    /// Takes blocks for `length` more positions, and lists in `chunk` those that the shards have yet to hear of.
    fn grow(&mut self, chunk: &mut Chunk, length: usize, cache: &mut Cache) {
        for _ in 0..self.blocks_short(length) {
            cache.grow(&mut self.table);
        }
        self.planned += length;
        let sent = mem::replace(&mut self.blocks_sent, self.table.lasting.len());
        chunk.new_blocks.extend(&self.table.lasting[sent..]);
        chunk.new_sliding_window_blocks.extend(self.table.recent.iter().skip(sent));
    }

    /// Gives back `length` positions that were planned, and hold no token of the answer.
    fn shrink(&mut self, length: usize, cache: &mut Cache) {
        self.planned -= length;
        let kept = self.planned.div_ceil(self.sequence.block_size);
        cache.truncate(&mut self.table, kept);
        self.blocks_dropped += mem::replace(&mut self.blocks_sent, kept) - kept;
    }

    /// Takes in the results of a chunk, as far as the end of the answer.
    pub fn commit(
        &mut self,
        chunk: &Chunk,
        scores: Vec<Token>,
        sampled: Vec<Token>,
        cache: &mut Cache,
    ) -> Vec<Progress> {
        let mut scored = self.sequence.take_new_scores(self.computed, scores);
        self.advance(self.computed + chunk.length as usize, cache);
        let Some(accepted) = sampled.len().checked_sub(1) else {
            let end = (self.computed == self.sequence.max_length).then_some(End::Length);
            return vec![Progress { scored, sampled: None, was_drafted: false, end }];
        };
        self.awaited -= chunk.most_sampled();
        self.shrink(chunk.max_drafts as usize - accepted, cache);

        let mut progress = Vec::new();
        for (index, token) in sampled.into_iter().enumerate() {
            // This token came from the row of the one before it, which is therefore in the cache.
            self.advance(self.sequence.tokens.len(), cache);
            let (end, was_drafted) = (self.sequence.push(token.id), index < accepted);
            progress.push(Progress { scored: mem::take(&mut scored), sampled: Some(token), was_drafted, end });
            if end.is_some() {
                break;
            }
        }
        progress
    }

    /// Takes in a chunk that sampled nothing, because its grammar's mask was late. Its last position is planned again.
    pub fn commit_late(&mut self, chunk: &Chunk, scores: Vec<Token>, cache: &mut Cache) -> Vec<Progress> {
        let scored = self.sequence.take_new_scores(self.computed, scores);
        self.advance(self.computed + chunk.length as usize - 1, cache);
        self.awaited -= chunk.most_sampled();
        self.shrink(chunk.most_sampled(), cache);
        Vec::from_iter(Progress::of_scores(scored))
    }

    /// Blocks that it only read go too: one of them may be why it failed.
    pub fn fail(&self, cache: &mut Cache) {
        cache.unpublish(&self.table, &self.sequence.hashes);
    }

    /// Moves `computed` on, and offers the blocks that this fills to the prefix cache.
    fn advance(&mut self, computed: usize, cache: &mut Cache) {
        let size = self.sequence.block_size;
        for index in self.computed / size..computed / size {
            cache.complete(&mut self.table, index, self.sequence.hashes.get(index).copied());
        }
        self.computed = computed;
    }
}
