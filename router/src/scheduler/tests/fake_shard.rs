//! A fake shard for the scheduler's tests. It also asserts the rules of the shard protocol.
//!
//! Its model is a hash of the KV cache entries that it reads through the block table, so any wrong, stale or
//! overwritten entry changes the output.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::zip;
use std::ops::Range;

use crate::protocol::{Admission, Chunk, ChunkResult, KeyedBlock, StepReply, StepRequest, Token};
use crate::scheduler::{Config, Prompt, Request, SequenceId};

/// The vocabulary is so small that prompts often share a prefix, and outputs often meet a stop token.
pub const VOCAB_SIZE: u32 = 3;
/// A sequence with this seed fails when it first samples, and from then on writes garbage to the KV cache.
pub const FAILING_SEED: u64 = 13;
/// A sequence with this seed proposes as many draft tokens as it may, and all are rejected.
pub const WRONG_DRAFTS_SEED: u64 = 12;
/// A sequence with this seed proposes as many draft tokens as it may, and all are accepted.
pub const RIGHT_DRAFTS_SEED: u64 = 11;
/// A sequence with this seed has grammar masks that are often late.
pub const LATE_MASK_SEED: u64 = 10;

/// The stand-in for one position's keys and values.
pub type KvEntry = u64;

pub const GARBAGE: KvEntry = 0;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Like real keys and values, a position's entry depends on its token and on all entries before it.
fn kv_entry(context: &[KvEntry], token: u32) -> KvEntry {
    hash((context, token))
}

/// The token `id` with its log-probability after `context`.
fn score(context: &[KvEntry], id: u32) -> Token {
    Token { id, logprob: -((hash((context, id)) % 100_000) as f32), top: Vec::new() }
}

fn sample(context: &[KvEntry], seed: u64) -> Token {
    let id = hash((context, seed)) % u64::from(VOCAB_SIZE);
    score(context, id as u32)
}

/// Proposes up to `max_drafts` draft tokens, of which one may be wrong.
fn propose_drafts(context: &[KvEntry], max_drafts: u32, seed: u64) -> Vec<u32> {
    let (num_drafts, wrong_index) = match seed {
        RIGHT_DRAFTS_SEED => (max_drafts, None),
        WRONG_DRAFTS_SEED => (max_drafts, Some(0)),
        _ => (hash(context) as u32 % (max_drafts + 1), Some(hash((context, max_drafts)) as u32 % (max_drafts + 1))),
    };
    let mut context = context.to_vec();
    let mut drafts = Vec::new();
    for index in 0..num_drafts {
        let mut token = sample(&context, seed).id;
        if Some(index) == wrong_index {
            token = (token + 1) % VOCAB_SIZE;
        }
        context.push(kv_entry(&context, token));
        drafts.push(token);
    }
    drafts
}

/// The oracle: a sequence's prompt log-probabilities and output, computed with no scheduler and no blocks.
pub fn generate_alone(request: &Request, prompt: &Prompt, seed: u64) -> (Vec<Token>, Vec<Token>) {
    let mut context = Vec::new();
    let mut prompt_logprobs = Vec::new();
    for &token in &prompt.tokens {
        if request.score_prompt && !context.is_empty() {
            prompt_logprobs.push(score(&context, token));
        }
        context.push(kv_entry(&context, token));
    }
    let is_stop = |token: &Token| request.stop_token_ids.contains(&token.id);
    let mut output = Vec::new();
    while output.len() < prompt.max_new_tokens && !output.last().is_some_and(is_stop) {
        let token = sample(&context, seed);
        context.push(kv_entry(&context, token.id));
        output.push(token);
    }
    (prompt_logprobs, output)
}

/// The shard's copy of a sequence.
struct Sequence {
    tokens: Vec<u32>,
    prompt_length: usize,
    seed: u64,
    /// The slot mapping: for each position, its index in `FakeCache::full`.
    slots: Vec<usize>,
    /// The slot mapping into `FakeCache::sliding_window`. It is empty if the model has no sliding window.
    sliding_window_slots: Vec<usize>,
    /// The end of its last chunk, accepted draft tokens included, or `None` before its first.
    num_computed_tokens: Option<usize>,
    has_failed: bool,
}

impl Sequence {
    /// A chunk's real start. The scheduler's is too late if draft tokens in flight were rejected.
    fn chunk_start(&self, chunk: &Chunk) -> usize {
        (chunk.start as usize).min(self.tokens.len() - 1)
    }
}

/// The KV cache's memory, by slot.
pub struct FakeCache {
    pub block_size: usize,
    full: Vec<KvEntry>,
    /// The map has only the slots that were ever written, which shows how much memory a real shard would touch.
    pub sliding_window: HashMap<usize, KvEntry>,
}

impl FakeCache {
    fn slots(&self, block_id: u32) -> Range<usize> {
        block_id as usize * self.block_size..(block_id as usize + 1) * self.block_size
    }

    pub fn read(&self, block: &KeyedBlock) -> Vec<KvEntry> {
        let entry = |slot| if block.is_sliding_window { self.sliding_window[&slot] } else { self.full[slot] };
        self.slots(block.block_id).map(entry).collect()
    }

    pub fn write(&mut self, block: &KeyedBlock, entries: &[KvEntry]) {
        let slots = self.slots(block.block_id);
        if block.is_sliding_window {
            self.sliding_window.extend(zip(slots, entries.iter().copied()));
        } else {
            self.full[slots].copy_from_slice(entries);
        }
    }
}

/// A shard that runs each step at once, and counts its work for the tests to check.
pub struct FakeShard {
    config: Config,
    pub cache: FakeCache,
    sequences: HashMap<SequenceId, Sequence>,
    pub num_steps: usize,
    pub num_admissions: usize,
    pub num_grammars: usize,
    pub num_computed_tokens: usize,
}

impl FakeShard {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            cache: FakeCache {
                block_size: config.block_size,
                full: vec![GARBAGE; config.num_blocks * config.block_size],
                sliding_window: HashMap::new(),
            },
            sequences: HashMap::new(),
            num_steps: 0,
            num_admissions: 0,
            num_grammars: 0,
            num_computed_tokens: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn step(&mut self, step: StepRequest) -> StepReply {
        for id in &step.released {
            self.sequences.remove(id).expect("it was admitted");
        }
        for admission in step.admitted {
            self.admit(admission);
        }
        let num_tokens: usize = step.chunks.iter().map(|chunk| (chunk.length + chunk.max_drafts) as usize).sum();
        assert!(num_tokens <= self.config.token_budget);
        self.num_computed_tokens += num_tokens;
        if num_tokens > 0 {
            self.num_steps += 1;
        }

        for chunk in &step.chunks {
            self.update_slot_mappings(chunk);
        }
        for chunk in &step.chunks {
            self.assert_sole_writer(chunk);
        }
        let results = step.chunks.iter().map(|chunk| self.run_chunk(chunk)).collect();
        StepReply { step_id: step.step_id, results, ..Default::default() }
    }

    fn admit(&mut self, admission: Admission) {
        assert!(admission.grammar_of.is_none_or(|sibling| self.sequences.contains_key(&sibling)));
        let sampling = admission.sampling.unwrap();
        self.num_admissions += 1;
        if !sampling.grammar.is_empty() {
            self.num_grammars += 1;
        }
        let sequence = Sequence {
            tokens: admission.token_ids,
            prompt_length: admission.prompt_length as usize,
            seed: sampling.seed,
            slots: Vec::new(),
            sliding_window_slots: Vec::new(),
            num_computed_tokens: None,
            has_failed: false,
        };
        let id = admission.sequence_id;
        assert!(self.sequences.insert(id, sequence).is_none(), "{id} was admitted twice");
    }

    fn update_slot_mappings(&mut self, chunk: &Chunk) {
        let block_size = self.config.block_size;
        let slots_of = |&block_id: &u32| self.cache.slots(block_id);
        let Sequence { slots, sliding_window_slots, .. } = self.sequences.get_mut(&chunk.sequence_id).unwrap();
        let num_kept = slots.len() - chunk.dropped_blocks as usize * block_size;
        slots.truncate(num_kept);
        slots.extend(chunk.new_blocks.iter().flat_map(slots_of));
        sliding_window_slots.truncate(num_kept);
        sliding_window_slots.extend(chunk.new_sliding_window_blocks.iter().flat_map(slots_of));
        assert_eq!(sliding_window_slots.len(), if self.config.window_blocks > 0 { slots.len() } else { 0 });
    }

    fn assert_sole_writer(&self, chunk: &Chunk) {
        let sequence = &self.sequences[&chunk.sequence_id];
        let start = sequence.chunk_start(chunk);
        let written = &sequence.slots[start..start + (chunk.length + chunk.max_drafts) as usize];
        for (id, other) in self.sequences.iter().filter(|(id, _)| **id != chunk.sequence_id) {
            // Past its computed tokens, a block table may still list blocks that it will be told to drop.
            let num_used = other.num_computed_tokens.unwrap_or(0).next_multiple_of(self.config.block_size);
            let is_shared = written.iter().any(|slot| other.slots[..num_used].contains(slot));
            assert!(!is_shared, "{} writes to a block of {id}", chunk.sequence_id);
        }
    }

    fn run_chunk(&mut self, chunk: &Chunk) -> ChunkResult {
        let Config { block_size, window_blocks, .. } = self.config;
        let sequence = self.sequences.get_mut(&chunk.sequence_id).unwrap();
        let start = sequence.chunk_start(chunk);
        let end = start + chunk.length as usize;
        let expected_start = sequence.num_computed_tokens.unwrap_or(start);
        assert!(sequence.has_failed || (start == expected_start && start < end), "chunks must follow each other");
        let planned_end = (chunk.start + chunk.length + chunk.max_drafts) as usize;
        assert!(sequence.slots.len() - planned_end < block_size, "blocks must be allocated on demand");
        sequence.num_computed_tokens = Some(end);

        let mut result = ChunkResult { sequence_id: chunk.sequence_id, ..Default::default() };
        if chunk.sample && sequence.seed == FAILING_SEED {
            sequence.has_failed = true;
        }
        if sequence.has_failed {
            for &slot in &sequence.slots[start..end] {
                self.cache.full[slot] = GARBAGE;
            }
            for &slot in sequence.sliding_window_slots.iter().take(end).skip(start) {
                self.cache.sliding_window.insert(slot, GARBAGE);
            }
            result.error = Some("the logits are not finite".into());
            return result;
        }

        let mut context: Vec<_> = sequence.slots[..start].iter().map(|&slot| self.cache.full[slot]).collect();
        let window_start = (start / block_size).saturating_sub(window_blocks) * block_size;
        for (slot, entry) in zip(&sequence.sliding_window_slots, &context).skip(window_start) {
            assert_eq!(self.cache.sliding_window[slot], *entry, "a block inside the sliding window was lost");
        }
        for position in start..end {
            context.push(kv_entry(&context, sequence.tokens[position]));
            self.cache.full[sequence.slots[position]] = context[position];
            if chunk.score_prompt && position + 1 < sequence.prompt_length {
                result.prompt.push(score(&context, sequence.tokens[position + 1]));
            }
        }

        if chunk.sample && sequence.seed == LATE_MASK_SEED && !hash(self.num_steps).is_multiple_of(3) {
            result.mask_is_late = true;
            sequence.num_computed_tokens = Some(end - 1);
        } else if chunk.sample {
            assert_eq!(end, sequence.tokens.len(), "only a sequence's last position is sampled");
            let drafts = propose_drafts(&context, chunk.max_drafts, sequence.seed);
            // Every draft token is written to the KV cache, right or wrong.
            for (&token, &slot) in zip(&drafts, &sequence.slots[end..]) {
                self.cache.full[slot] = kv_entry(&context, token);
                context.push(self.cache.full[slot]);
            }
            for index in 0..=drafts.len() {
                let token = sample(&context[..end + index], sequence.seed);
                let is_draft_accepted = drafts.get(index) == Some(&token.id);
                sequence.tokens.push(token.id);
                result.sampled.push(token);
                if !is_draft_accepted {
                    break;
                }
            }
            sequence.num_computed_tokens = Some(sequence.tokens.len() - 1);
        }
        for (&slot, entry) in zip(&sequence.sliding_window_slots, context).skip(start) {
            self.cache.sliding_window.insert(slot, entry);
        }
        result
    }
}
