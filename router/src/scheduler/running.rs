//! A running sequence: its block table, and how many of its tokens are planned and computed.

use std::mem;

use super::event::{Progress, StopReason};
use super::kv_cache::{BlockTable, KvCacheManager, PrefixHit, TableEntry};
use super::sequence::Sequence;
use crate::protocol::{Chunk, Token};

/// A sequence that is admitted and holds KV cache blocks.
///
/// Planning runs ahead of the shards' replies, so `num_computed_tokens <= num_planned_tokens <= num_known_tokens()`.
/// The last two count every draft token in flight as accepted, until its step is committed.
pub struct RunningSequence {
    pub sequence: Sequence,
    /// The id of the step that admitted it. Results of earlier steps date from before a preemption.
    pub admission_step: u64,
    /// Its share of the token budget in the step that is being planned.
    pub num_granted_tokens: usize,
    /// The table has just enough blocks for `num_planned_tokens`, except during a load.
    pub block_table: BlockTable,
    /// The entries of `block_table` that the KV connector is filling. Nothing is computed until it has finished.
    pub loading: Vec<TableEntry>,
    /// The length of its prefix hit. During a load, it is that of the hit that needs no load.
    pub num_hit_blocks: usize,
    /// The number of leading entries of `block_table` that the shards have been sent.
    num_sent_blocks: usize,
    /// The number of blocks after those that the shards still list, although they have gone back to the pool.
    num_dropped_blocks: usize,
    /// The tokens that are in the KV cache, according to the replies so far.
    num_computed_tokens: usize,
    /// The tokens that will be in the KV cache once the steps in flight have run.
    num_planned_tokens: usize,
    /// The tokens that the steps in flight will sample. The shards know their ids before the router does.
    num_output_placeholders: usize,
}

impl RunningSequence {
    /// Makes a sequence with no blocks, which `start_from` then gives it.
    pub fn new(sequence: Sequence, admission_step: u64) -> Self {
        Self {
            sequence,
            admission_step,
            num_granted_tokens: 0,
            block_table: BlockTable::default(),
            loading: Vec::new(),
            num_hit_blocks: 0,
            num_sent_blocks: 0,
            num_dropped_blocks: 0,
            num_computed_tokens: 0,
            num_planned_tokens: 0,
            num_output_placeholders: 0,
        }
    }

    /// Takes the blocks of a prefix hit, whose tokens then count as computed. The block table must be empty.
    pub fn start_from(&mut self, hit: PrefixHit, kv_cache: &mut KvCacheManager) {
        self.num_hit_blocks = hit.full.len();
        self.num_computed_tokens = self.num_hit_blocks * self.sequence.block_size;
        self.num_planned_tokens = self.num_computed_tokens;
        self.block_table = kv_cache.new_block_table(hit, self.sequence.num_shareable_prompt_blocks());
    }

    pub fn is_loading(&self) -> bool {
        !self.loading.is_empty()
    }

    /// The number of leading blocks whose every position is computed.
    pub fn num_filled_blocks(&self) -> usize {
        self.num_computed_tokens / self.sequence.block_size
    }

    /// The tokens that the shards will have once the steps in flight have run.
    fn num_known_tokens(&self) -> usize {
        self.sequence.tokens.len() + self.num_output_placeholders
    }

    /// The known tokens that no step has been planned to compute: one in decode, and more in prefill.
    ///
    /// There are none during a load, since it is not yet known where the computation will start.
    pub fn num_uncomputed_tokens(&self) -> usize {
        if self.is_loading() {
            return 0;
        }
        self.num_known_tokens().min(self.sequence.max_computed_tokens()) - self.num_planned_tokens
    }

    /// The uncomputed tokens that have no share of this step's budget yet.
    pub fn num_ungranted_tokens(&self) -> usize {
        self.num_uncomputed_tokens() - self.num_granted_tokens
    }

    /// Takes as many more tokens from `budget` as the sequence can use.
    pub fn grant_from(&mut self, budget: &mut usize) {
        let num_tokens = self.num_ungranted_tokens().min(*budget);
        self.num_granted_tokens += num_tokens;
        *budget -= num_tokens;
    }

    /// The blocks that it has yet to allocate for the tokens that it has so far.
    pub fn num_unallocated_blocks(&self) -> usize {
        self.sequence.num_blocks().saturating_sub(self.block_table.len())
    }

    /// True while it has yet to compute blocks or prompt log-probabilities that the prompt's other choices can reuse.
    pub fn has_shared_work(&self) -> bool {
        let num_shareable_tokens = self.sequence.num_shareable_prompt_blocks() * self.sequence.block_size;
        self.num_computed_tokens < num_shareable_tokens || !self.sequence.pending_logprobs.is_empty()
    }

    /// The number of tokens that can be planned if the table gains up to `num_new_blocks`.
    pub fn num_free_slots(&self, num_new_blocks: usize) -> usize {
        (self.block_table.len() + num_new_blocks) * self.sequence.block_size - self.num_planned_tokens
    }

    /// The number of blocks that the table must gain for `num_tokens` more tokens.
    pub fn num_new_blocks(&self, num_tokens: usize) -> usize {
        (self.num_planned_tokens + num_tokens).div_ceil(self.sequence.block_size) - self.block_table.len()
    }

    /// Plans a chunk of the next `num_tokens` tokens. The KV cache must have the blocks for them.
    pub fn plan_chunk(&mut self, num_tokens: usize, kv_cache: &mut KvCacheManager) -> Chunk {
        let start = self.num_planned_tokens;
        let end = start + num_tokens;
        let pending_logprobs = &self.sequence.pending_logprobs;
        let overlaps_pending_logprobs = start.max(pending_logprobs.start) < end.min(pending_logprobs.end);
        let mut chunk = Chunk {
            sequence_id: self.sequence.id,
            start: start as u32,
            length: num_tokens as u32,
            sample: end == self.num_known_tokens() && end < self.sequence.max_length,
            score_prompt: overlaps_pending_logprobs,
            dropped_blocks: mem::take(&mut self.num_dropped_blocks) as u32,
            ..Default::default()
        };
        self.allocate_slots(&mut chunk, num_tokens, kv_cache);
        if chunk.sample {
            self.num_output_placeholders += 1;
        }
        chunk
    }

    /// The number of draft tokens that can follow the chunk just planned, if the table gains up to `num_new_blocks`.
    pub fn max_drafts(&self, num_new_blocks: usize) -> usize {
        // One token is left over, so that the next step can be planned before this one is answered.
        let num_remaining_tokens = (self.sequence.max_computed_tokens() - 1).saturating_sub(self.num_planned_tokens);
        self.num_free_slots(num_new_blocks).min(num_remaining_tokens)
    }

    /// Adds slots for `num_drafts` draft tokens to the chunk just planned.
    pub fn plan_drafts(&mut self, chunk: &mut Chunk, num_drafts: usize, kv_cache: &mut KvCacheManager) {
        self.allocate_slots(chunk, num_drafts, kv_cache);
        chunk.max_drafts = num_drafts as u32;
        self.num_output_placeholders += num_drafts;
    }

    /// Allocates blocks for `num_tokens` more tokens, and lists in `chunk` all blocks that the shards were not sent.
    fn allocate_slots(&mut self, chunk: &mut Chunk, num_tokens: usize, kv_cache: &mut KvCacheManager) {
        for _ in 0..self.num_new_blocks(num_tokens) {
            kv_cache.append_block(&mut self.block_table);
        }
        self.num_planned_tokens += num_tokens;
        let table = &self.block_table;
        chunk.new_blocks.extend(&table.full_blocks()[self.num_sent_blocks..]);
        chunk.new_sliding_window_blocks.extend(table.sliding_window_blocks().iter().skip(self.num_sent_blocks));
        self.num_sent_blocks = table.len();
    }

    /// Takes back the last `num_tokens` planned tokens, and releases the blocks that only they needed.
    fn roll_back(&mut self, num_tokens: usize, kv_cache: &mut KvCacheManager) {
        self.num_planned_tokens -= num_tokens;
        let num_kept_blocks = self.num_planned_tokens.div_ceil(self.sequence.block_size);
        kv_cache.truncate(&mut self.block_table, num_kept_blocks);
        self.num_dropped_blocks += self.num_sent_blocks - num_kept_blocks;
        self.num_sent_blocks = num_kept_blocks;
    }

    /// Applies a chunk's results. Tokens that were sampled after a stop token are dropped.
    pub fn commit_chunk(
        &mut self,
        chunk: &Chunk,
        prompt_logprobs: Vec<Token>,
        sampled: Vec<Token>,
        kv_cache: &mut KvCacheManager,
    ) -> Vec<Progress> {
        let mut prompt_logprobs = self.sequence.take_new_logprobs(self.num_computed_tokens, prompt_logprobs);
        self.advance_to(self.num_computed_tokens + chunk.length as usize, kv_cache);
        if sampled.is_empty() {
            // A request for no new tokens ends with its prefill.
            let stop_reason = (self.num_computed_tokens == self.sequence.max_length).then_some(StopReason::Length);
            return vec![Progress { prompt_logprobs, sampled: None, was_drafted: false, stop_reason }];
        }
        let num_accepted_drafts = sampled.len() - 1;
        self.num_output_placeholders -= chunk.max_sampled_tokens();
        self.roll_back(chunk.max_drafts as usize - num_accepted_drafts, kv_cache);

        let mut progress = Vec::new();
        for (index, token) in sampled.into_iter().enumerate() {
            // This token was sampled from the logits of the one before it, so all earlier tokens are computed.
            self.advance_to(self.sequence.tokens.len(), kv_cache);
            let stop_reason = self.sequence.append_token(token.id);
            progress.push(Progress {
                prompt_logprobs: mem::take(&mut prompt_logprobs),
                sampled: Some(token),
                was_drafted: index < num_accepted_drafts,
                stop_reason,
            });
            if stop_reason.is_some() {
                break;
            }
        }
        progress
    }

    /// Applies a chunk that sampled nothing because its grammar mask was late. Its last token is planned again.
    pub fn commit_chunk_with_late_mask(
        &mut self,
        chunk: &Chunk,
        prompt_logprobs: Vec<Token>,
        kv_cache: &mut KvCacheManager,
    ) -> Vec<Progress> {
        let prompt_logprobs = self.sequence.take_new_logprobs(self.num_computed_tokens, prompt_logprobs);
        self.advance_to(self.num_computed_tokens + chunk.length as usize - 1, kv_cache);
        self.num_output_placeholders -= chunk.max_sampled_tokens();
        self.roll_back(1 + chunk.max_drafts as usize, kv_cache);
        Vec::from_iter(Progress::from_prompt_logprobs(prompt_logprobs))
    }

    /// Raises `num_computed_tokens`, and completes the blocks that this fills.
    fn advance_to(&mut self, num_computed_tokens: usize, kv_cache: &mut KvCacheManager) {
        let block_size = self.sequence.block_size;
        for index in self.num_computed_tokens / block_size..num_computed_tokens / block_size {
            let hash = self.sequence.block_hashes.get(index).copied();
            kv_cache.complete_block(&mut self.block_table, index, hash);
        }
        self.num_computed_tokens = num_computed_tokens;
    }
}
