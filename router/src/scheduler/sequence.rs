//! One request's tokens, and how far the shards have got with them.

use super::blocks::{BlockId, BlockPool, PrefixHash};
use super::{End, MAX_OVERTAKES, Progress, Request, SequenceId};
use crate::protocol::{Admission, Chunk, Sampling, Token};

/// What outlives a preemption.
pub struct Sequence {
    pub id: SequenceId,
    /// How many more later arrivals may start before this one.
    pub patience: usize,
    pub has_started: bool,
    /// The prompt, then the tokens reported so far.
    tokens: Vec<u32>,
    prompt_length: usize,
    max_length: usize,
    stop_token_ids: Vec<u32>,
    sampling: Sampling,
    /// The prompt positions whose log-probabilities are wanted and not yet reported.
    unscored: std::ops::Range<usize>,
    block_size: usize,
    /// One for each full block of `tokens`.
    hashes: Vec<PrefixHash>,
}

impl Sequence {
    pub fn new(id: SequenceId, request: Request, block_size: usize) -> Self {
        let prompt_length = request.prompt.len();
        let mut sequence = Self {
            id,
            patience: MAX_OVERTAKES,
            has_started: false,
            tokens: request.prompt,
            prompt_length,
            max_length: prompt_length + request.max_new_tokens,
            stop_token_ids: request.stop_token_ids,
            sampling: request.sampling,
            unscored: 0..if request.score_prompt { prompt_length - 1 } else { 0 },
            block_size,
            hashes: Vec::new(),
        };
        sequence.hash_full_blocks();
        sequence
    }

    fn hash_full_blocks(&mut self) {
        for block in self.tokens.chunks_exact(self.block_size).skip(self.hashes.len()) {
            self.hashes.push(PrefixHash::new(self.hashes.last(), block));
        }
    }

    /// The blocks that the known tokens fill.
    pub fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size)
    }

    /// The blocks that may come from the prefix cache: those before any logits that are needed.
    pub fn reusable_prefix(&self) -> &[PrefixHash] {
        let first_needed = if self.unscored.is_empty() { self.tokens.len() - 1 } else { self.unscored.start };
        &self.hashes[..first_needed / self.block_size]
    }

    pub fn admission(&self) -> Admission {
        Admission {
            sequence_id: self.id,
            token_ids: self.tokens.clone(),
            prompt_length: self.prompt_length as u32,
            sampling: Some(self.sampling.clone()),
        }
    }

    /// Keeps those of a chunk's scores that were not reported before a preemption.
    fn take_new_scores(&mut self, start: usize, mut scores: Vec<Token>) -> Vec<Token> {
        let repeated = self.unscored.start.saturating_sub(start).min(scores.len());
        scores.drain(..repeated);
        self.unscored.start += scores.len();
        scores
    }
}

/// A sequence that the shards know, with its share of the cache.
pub struct Running {
    pub sequence: Sequence,
    /// Results of earlier steps belong to a run that was preempted.
    pub first_step: u64,
    pub blocks: Vec<BlockId>,
    /// How much of `blocks` the shards have been told of.
    blocks_sent: usize,
    /// Positions that are in the cache, or will be once the steps in flight have run.
    planned: usize,
    /// Tokens that the steps in flight will sample. The shards know them before we do.
    awaited: usize,
}

impl Running {
    pub fn new(sequence: Sequence, first_step: u64, cached: Vec<BlockId>) -> Self {
        let planned = cached.len() * sequence.block_size;
        Self { sequence, first_step, blocks: cached, blocks_sent: 0, planned, awaited: 0 }
    }

    fn known(&self) -> usize {
        self.sequence.tokens.len() + self.awaited
    }

    /// How many positions could be computed now.
    pub fn gap(&self) -> usize {
        // The last token of an answer is never fed back.
        let last_needed = self.sequence.prompt_length.max(self.sequence.max_length - 1);
        self.known().min(last_needed) - self.planned
    }

    /// How many more blocks it takes to compute `length` more positions.
    pub fn blocks_short(&self, length: usize) -> usize {
        (self.planned + length).div_ceil(self.sequence.block_size) - self.blocks.len()
    }

    /// Plans the next `length` positions. The pool must have the blocks for them.
    pub fn plan(&mut self, length: usize, pool: &mut BlockPool) -> Chunk {
        for _ in 0..self.blocks_short(length) {
            self.blocks.push(pool.allocate());
        }
        let (start, end) = (self.planned, self.planned + length);
        let unscored = &self.sequence.unscored;
        let chunk = Chunk {
            sequence_id: self.sequence.id,
            start: start as u32,
            length: length as u32,
            new_blocks: self.blocks[self.blocks_sent..].to_vec(),
            sample: end == self.known() && end < self.sequence.max_length,
            score_prompt: start.max(unscored.start) < end.min(unscored.end),
        };
        self.blocks_sent = self.blocks.len();
        self.planned = end;
        self.awaited += usize::from(chunk.sample);
        chunk
    }

    /// Takes in the results of a chunk, and offers the blocks that it filled to the prefix cache.
    pub fn commit(
        &mut self,
        chunk: &Chunk,
        scores: Vec<Token>,
        sampled: Option<Token>,
        pool: &mut BlockPool,
    ) -> Progress {
        let sequence = &mut self.sequence;
        let (start, end) = (chunk.start as usize, (chunk.start + chunk.length) as usize);
        for index in start / sequence.block_size..end / sequence.block_size {
            pool.publish(self.blocks[index], sequence.hashes[index]);
        }
        if let Some(token) = &sampled {
            self.awaited -= 1;
            sequence.tokens.push(token.id);
            sequence.hash_full_blocks();
        }
        let end = match &sampled {
            Some(token) if sequence.stop_token_ids.contains(&token.id) => Some(End::StopToken),
            Some(_) => (sequence.tokens.len() == sequence.max_length).then_some(End::Length),
            None => (end == sequence.max_length).then_some(End::Length),
        };
        Progress { scored: sequence.take_new_scores(start, scores), sampled, end }
    }
}
