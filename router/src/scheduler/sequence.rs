//! A sequence: one choice of one prompt, with the tokens that it has so far.

use std::ops::Range;
use std::sync::Arc;

use super::config::Config;
use super::event::StopReason;
use super::kv_cache::BlockHash;
use super::request::{Request, SequenceId};
use crate::protocol::{Admission, SamplingParams, Token};

/// The id of a request's sequence group, which is the id of its first sequence.
pub type GroupId = SequenceId;

/// The state of a sequence that survives preemption. `RunningSequence` adds its blocks and its progress.
#[derive(Clone)]
pub struct Sequence {
    pub id: SequenceId,
    pub group_id: GroupId,
    /// The index of its prompt in `Request::prompts`.
    pub prompt_index: usize,
    /// True from its first admission on.
    pub has_started: bool,
    /// The prompt, then the output tokens that are committed. A prompt's choices share the list until they sample.
    pub tokens: Arc<Vec<u32>>,
    pub prompt_length: usize,
    /// `prompt_length + max_new_tokens`.
    pub max_length: usize,
    /// The prompt positions whose logits are still needed for prompt log-probabilities.
    pub pending_logprobs: Range<usize>,
    pub block_size: usize,
    /// The hash of each filled block of `tokens`, up to `max_cached_blocks`.
    pub block_hashes: Arc<Vec<BlockHash>>,
    root_hash: BlockHash,
    /// The number of leading blocks that may enter the prefix cache.
    max_cached_blocks: usize,
    request: Arc<Request>,
    seed: u64,
}

impl Sequence {
    /// Makes the first choice of a prompt. `fork` makes the others.
    pub fn new(
        id: SequenceId,
        group_id: GroupId,
        request: &Arc<Request>,
        prompt_index: usize,
        config: &Config,
    ) -> Self {
        let prompt = &request.prompts[prompt_index];
        let prompt_length = prompt.tokens.len();
        let (root_hash, max_cached_blocks) = if config.enable_prefix_caching {
            (BlockHash::root(&request.cache_salt), usize::MAX)
        } else {
            // The choices of a prompt still share its blocks, under a root that no other request has.
            let num_shared_blocks = if prompt.seeds.len() == 1 { 0 } else { prompt_length / config.block_size };
            (BlockHash::root(&id.to_le_bytes()), num_shared_blocks)
        };
        let num_prompt_logprobs = if request.score_prompt { prompt_length - 1 } else { 0 };
        let mut sequence = Self {
            id,
            group_id,
            prompt_index,
            has_started: false,
            tokens: prompt.tokens.clone().into(),
            prompt_length,
            max_length: prompt_length + prompt.max_new_tokens,
            pending_logprobs: 0..num_prompt_logprobs,
            block_size: config.block_size,
            block_hashes: Arc::default(),
            root_hash,
            max_cached_blocks,
            request: request.clone(),
            seed: prompt.seeds[0],
        };
        sequence.hash_filled_blocks();
        sequence
    }

    /// Makes another choice of the same prompt.
    pub fn fork(&self, id: SequenceId, seed: u64) -> Self {
        Self { id, seed, ..self.clone() }
    }

    fn hash_filled_blocks(&mut self) {
        let cacheable_blocks = self.tokens.chunks_exact(self.block_size).take(self.max_cached_blocks);
        for block in cacheable_blocks.skip(self.block_hashes.len()) {
            let parent = self.block_hashes.last().copied().unwrap_or(self.root_hash);
            Arc::make_mut(&mut self.block_hashes).push(parent.child(block));
        }
    }

    /// Appends a sampled token, and returns the reason to stop after it, if any.
    pub fn append_token(&mut self, token: u32) -> Option<StopReason> {
        Arc::make_mut(&mut self.tokens).push(token);
        self.hash_filled_blocks();
        if self.request.stop_token_ids.contains(&token) {
            return Some(StopReason::StopToken);
        }
        (self.tokens.len() == self.max_length).then_some(StopReason::Length)
    }

    /// The maximum number of tokens that are ever computed. The last output token is never fed back to the model.
    pub fn max_computed_tokens(&self) -> usize {
        self.prompt_length.max(self.max_length - 1)
    }

    /// The number of blocks that its tokens so far take.
    pub fn num_blocks(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size)
    }

    /// The number of blocks that another sequence with this prompt can share.
    ///
    /// That sequence needs the logits of the prompt's last token, so it computes the block of that token itself.
    pub fn num_shareable_prompt_blocks(&self) -> usize {
        (self.prompt_length - 1) / self.block_size
    }

    /// The hashes of the blocks that may come from the prefix cache: those before any position whose logits are needed.
    pub fn reusable_hashes(&self) -> &[BlockHash] {
        let first_needed_position =
            if self.pending_logprobs.is_empty() { self.tokens.len() - 1 } else { self.pending_logprobs.start };
        let num_blocks = self.block_hashes.len().min(first_needed_position / self.block_size);
        &self.block_hashes[..num_blocks]
    }

    /// Makes the message that introduces the sequence to the shards.
    ///
    /// `sibling` is a sequence of the same request that the shards already have. The grammar is then not sent again.
    pub fn to_admission(&self, sibling: Option<SequenceId>) -> Admission {
        let (grammar, grammar_of) = match (&self.request.grammar, sibling) {
            (Some(grammar), None) => (grammar.clone(), None),
            (Some(_), Some(sibling)) => (String::new(), Some(sibling)),
            (None, _) => (String::new(), None),
        };
        Admission {
            sequence_id: self.id,
            token_ids: self.tokens.to_vec(),
            prompt_length: self.prompt_length as u32,
            sampling: Some(SamplingParams { seed: self.seed, grammar, ..self.request.sampling.clone() }),
            grammar_of,
        }
    }

    /// Returns those of a chunk's prompt log-probabilities that are new, and marks them as reported.
    ///
    /// A chunk that is recomputed after a preemption may repeat some.
    pub fn take_new_logprobs(&mut self, chunk_start: usize, mut logprobs: Vec<Token>) -> Vec<Token> {
        let num_repeated = self.pending_logprobs.start.saturating_sub(chunk_start).min(logprobs.len());
        logprobs.drain(..num_repeated);
        self.pending_logprobs.start += logprobs.len();
        logprobs
    }
}
