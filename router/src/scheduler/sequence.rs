//! One choice's tokens: all that outlives a preemption.

use std::ops::Range;
use std::sync::Arc;

use super::kv_cache::block_pool::PrefixHash;
use super::{Config, End, GroupId, Request, SequenceId};
use crate::protocol::{Admission, SamplingParams, Token};

#[derive(Clone)]
pub struct Sequence {
    pub id: SequenceId,
    pub group: GroupId,
    /// Its index among the request's prompts.
    pub prompt: usize,
    pub has_started: bool,
    /// The prompt, then the tokens reported so far. A prompt's choices share them until they sample.
    pub tokens: Arc<Vec<u32>>,
    pub prompt_length: usize,
    pub max_length: usize,
    /// The prompt positions whose log-probabilities are wanted and not yet reported.
    pub unscored: Range<usize>,
    pub block_size: usize,
    /// One for each full block of `tokens` that may be listed in the prefix cache.
    pub hashes: Arc<Vec<PrefixHash>>,
    root: PrefixHash,
    cacheable_blocks: usize,
    request: Arc<Request>,
    seed: u64,
}

impl Sequence {
    /// A prompt's first choice.
    pub fn new(id: SequenceId, group: GroupId, request: &Arc<Request>, prompt: usize, config: &Config) -> Self {
        let given = &request.prompts[prompt];
        let prompt_length = given.tokens.len();
        // With prefix caching off, choices still share their prompt's blocks, under a root that no other request has.
        let (root, cacheable_blocks) = match (config.caches_prefixes, given.seeds.len()) {
            (true, _) => (PrefixHash::root(&request.cache_salt), usize::MAX),
            (false, 1) => (PrefixHash::root(&id.to_le_bytes()), 0),
            (false, _) => (PrefixHash::root(&id.to_le_bytes()), prompt_length / config.block_size),
        };
        let mut sequence = Self {
            id,
            group,
            prompt,
            has_started: false,
            tokens: given.tokens.clone().into(),
            prompt_length,
            max_length: prompt_length + given.max_new_tokens,
            unscored: 0..if request.score_prompt { prompt_length - 1 } else { 0 },
            block_size: config.block_size,
            hashes: Arc::default(),
            root,
            cacheable_blocks,
            request: request.clone(),
            seed: given.seeds[0],
        };
        sequence.hash_full_blocks();
        sequence
    }

    /// Another choice for the same prompt.
    pub fn sibling(&self, id: SequenceId, seed: u64) -> Self {
        Self { id, seed, ..self.clone() }
    }

    fn hash_full_blocks(&mut self) {
        for block in self.tokens.chunks_exact(self.block_size).take(self.cacheable_blocks).skip(self.hashes.len()) {
            let parent = self.hashes.last().copied().unwrap_or(self.root);
            Arc::make_mut(&mut self.hashes).push(parent.followed_by(block));
        }
    }

    /// Adds a sampled token, and says whether it ends the answer.
    pub fn push(&mut self, token: u32) -> Option<End> {
        Arc::make_mut(&mut self.tokens).push(token);
        self.hash_full_blocks();
        if self.request.stop_token_ids.contains(&token) {
            return Some(End::StopToken);
        }
        (self.tokens.len() == self.max_length).then_some(End::Length)
    }

    /// The most positions that are ever computed. The last token of an answer is never fed back.
    pub fn last_needed(&self) -> usize {
        self.prompt_length.max(self.max_length - 1)
    }

    /// The blocks that the known tokens fill.
    pub fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size)
    }

    /// The blocks that another sequence with this prompt can share. It needs the logits of the last token.
    pub fn shareable_prompt_blocks(&self) -> usize {
        (self.prompt_length - 1) / self.block_size
    }

    /// The blocks that may come from the prefix cache: those before any logits that are needed.
    pub fn reusable_prefix(&self) -> &[PrefixHash] {
        let first_needed = if self.unscored.is_empty() { self.tokens.len() - 1 } else { self.unscored.start };
        &self.hashes[..self.hashes.len().min(first_needed / self.block_size)]
    }

    /// `sibling` is another of the request's sequences that the shards know.
    pub fn admission(&self, sibling: Option<SequenceId>) -> Admission {
        let Request { sampling, grammar, .. } = &*self.request;
        let grammar_of = sibling.filter(|_| grammar.is_some());
        let grammar = grammar.as_deref().filter(|_| grammar_of.is_none()).unwrap_or_default().into();
        Admission {
            sequence_id: self.id,
            token_ids: self.tokens.to_vec(),
            prompt_length: self.prompt_length as u32,
            sampling: Some(SamplingParams { seed: self.seed, grammar, ..sampling.clone() }),
            grammar_of,
        }
    }

    /// Keeps those of a chunk's scores that have not been reported yet.
    pub fn take_new_scores(&mut self, start: usize, mut scores: Vec<Token>) -> Vec<Token> {
        let repeated = self.unscored.start.saturating_sub(start).min(scores.len());
        scores.drain(..repeated);
        self.unscored.start += scores.len();
        scores
    }
}
