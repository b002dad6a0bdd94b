//! A shard whose model is a hash of what it reads through the block table, so that any wrong,
//! stale or overwritten cache entry changes the answer. It also checks the protocol's rules.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::zip;

use crate::protocol::{Admission, Chunk, ChunkResult, StepReply, StepRequest, Token};
use crate::scheduler::{Config, Prompt, Request};

/// So few that prompts often share a prefix, and answers often meet a stop token.
pub const VOCABULARY: u32 = 3;
/// A sequence with this seed fails when it first samples, and from then on writes rubbish.
pub const FAULTY_SEED: u64 = 13;
/// A sequence with this seed drafts nothing but mistakes.
pub const UNLUCKY_SEED: u64 = 12;
/// A sequence with this seed drafts all that it may, with no mistake.
pub const LUCKY_SEED: u64 = 11;
/// A sequence with this seed has a grammar whose masks are often late.
pub const SLOW_SEED: u64 = 10;
const SPOILED: u64 = 0;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Like a key or a value, a position's entry depends on its token and on all entries before it.
fn entry(before: &[u64], token: u32) -> u64 {
    hash((before, token))
}

fn predict(entries: &[u64], id: Option<u32>, seed: u64) -> Token {
    let id = id.unwrap_or((hash((entries, seed)) % u64::from(VOCABULARY)) as u32);
    Token { id, logprob: -((hash((entries, id)) % 100_000) as f32), top: Vec::new() }
}

/// Guesses at the next tokens: some of the `most` that are allowed, and some of them wrong.
fn draft(entries: &[u64], most: u32, seed: u64) -> Vec<u32> {
    let (count, mistake) = match seed {
        LUCKY_SEED => (most, most),
        UNLUCKY_SEED => (most, 0),
        _ => (hash(entries) as u32 % (most + 1), hash((entries, most)) as u32 % (most + 1)),
    };
    let mut entries = entries.to_vec();
    let guess = |index| {
        let token = (predict(&entries, None, seed).id + u32::from(index == mistake)) % VOCABULARY;
        entries.push(entry(&entries, token));
        token
    };
    (0..count).map(guess).collect()
}

/// The prompt's scores and the answer, worked out with no scheduler and no blocks.
pub fn solo(request: &Request, prompt: &Prompt, seed: u64) -> (Vec<Token>, Vec<Token>) {
    let (mut entries, mut scores, mut answer) = (Vec::new(), Vec::new(), Vec::<Token>::new());
    for &token in &prompt.tokens {
        if request.score_prompt && !entries.is_empty() {
            scores.push(predict(&entries, Some(token), 0));
        }
        entries.push(entry(&entries, token));
    }
    let stops = |token: &Token| request.stop_token_ids.contains(&token.id);
    while answer.len() < prompt.max_new_tokens && !answer.last().is_some_and(stops) {
        let token = predict(&entries, None, seed);
        entries.push(entry(&entries, token.id));
        answer.push(token);
    }
    (scores, answer)
}

struct Sequence {
    admission: Admission,
    /// Where each position's entry is in the cache.
    slots: Vec<usize>,
    /// Where its copy is among the recent blocks, if there are any.
    recent_slots: Vec<usize>,
    /// Where its last chunk ended, with its accepted drafts.
    computed: Option<usize>,
    failed: bool,
}

impl Sequence {
    fn start_of(&self, chunk: &Chunk) -> usize {
        (chunk.start as usize).min(self.admission.token_ids.len() - 1)
    }
}

pub struct Shard {
    config: Config,
    cache: Vec<u64>,
    /// Only the slots that were ever written.
    pub recent: HashMap<usize, u64>,
    sequences: HashMap<u64, Sequence>,
    pub steps: usize,
    pub admissions: usize,
    pub grammars_sent: usize,
    pub positions_computed: usize,
}

impl Shard {
    pub fn new(config: Config) -> Self {
        let cache = vec![SPOILED; config.num_blocks * config.block_size];
        let (recent, sequences) = Default::default();
        Self { config, cache, recent, sequences, steps: 0, admissions: 0, grammars_sent: 0, positions_computed: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn step(&mut self, step: StepRequest) -> StepReply {
        for id in &step.released {
            self.sequences.remove(id).expect("it was admitted");
        }
        for admission in step.admitted {
            self.admissions += 1;
            let id = admission.sequence_id;
            assert!(admission.grammar_of.is_none_or(|sibling| self.sequences.contains_key(&sibling)));
            self.grammars_sent += usize::from(!admission.sampling.as_ref().unwrap().grammar.is_empty());
            let sequence =
                Sequence { admission, slots: Vec::new(), recent_slots: Vec::new(), computed: None, failed: false };
            assert!(self.sequences.insert(id, sequence).is_none(), "{id} was admitted twice");
        }
        let positions: usize = step.chunks.iter().map(|chunk| (chunk.length + chunk.max_drafts) as usize).sum();
        assert!(positions <= self.config.step_budget);
        self.positions_computed += positions;
        self.steps += usize::from(positions > 0);

        for chunk in &step.chunks {
            let size = self.config.block_size;
            let Sequence { slots, recent_slots, .. } = self.sequences.get_mut(&chunk.sequence_id).unwrap();
            let kept = slots.len() - chunk.dropped_blocks as usize * size;
            for (table, blocks) in
                [(&mut *slots, &chunk.new_blocks), (&mut *recent_slots, &chunk.new_sliding_window_blocks)]
            {
                table.truncate(kept);
                table.extend(blocks.iter().flat_map(|&block| (block as usize * size..).take(size)));
            }
            assert_eq!(recent_slots.len(), if self.config.window_blocks > 0 { slots.len() } else { 0 });
        }
        step.chunks.iter().for_each(|chunk| self.assert_sole_writer(chunk));
        let results = step.chunks.iter().map(|chunk| self.run(chunk)).collect();
        StepReply { step_id: step.step_id, results, ..Default::default() }
    }

    fn assert_sole_writer(&self, chunk: &Chunk) {
        let sequence = &self.sequences[&chunk.sequence_id];
        let written = &sequence.slots[sequence.start_of(chunk)..][..(chunk.length + chunk.max_drafts) as usize];
        for (id, other) in self.sequences.iter().filter(|(id, _)| **id != chunk.sequence_id) {
            // Past its tokens, a table may still list blocks that it will be told to drop.
            let used = other.computed.unwrap_or(0).next_multiple_of(self.config.block_size);
            let shared = written.iter().any(|slot| other.slots[..used].contains(slot));
            assert!(!shared, "{} writes to a block of {id}", chunk.sequence_id);
        }
    }

    fn run(&mut self, chunk: &Chunk) -> ChunkResult {
        let sequence = self.sequences.get_mut(&chunk.sequence_id).unwrap();
        let start = sequence.start_of(chunk);
        let end = start + chunk.length as usize;
        let expected = sequence.computed.replace(end).unwrap_or(start);
        assert!(sequence.failed || (start == expected && start < end), "chunks must follow each other");
        let furthest = (chunk.start + chunk.length + chunk.max_drafts) as usize;
        assert!(sequence.slots.len() - furthest < self.config.block_size, "blocks come on demand");

        let mut result = ChunkResult { sequence_id: chunk.sequence_id, ..Default::default() };
        let seed = sequence.admission.sampling.as_ref().unwrap().seed;
        sequence.failed |= chunk.sample && seed == FAULTY_SEED;
        if sequence.failed {
            sequence.slots[start..end].iter().for_each(|&slot| self.cache[slot] = SPOILED);
            self.recent.extend(sequence.recent_slots.iter().take(end).skip(start).map(|&slot| (slot, SPOILED)));
            result.error = Some("the logits are not finite".into());
            return result;
        }

        let tokens = &mut sequence.admission.token_ids;
        let mut entries: Vec<_> = sequence.slots[..start].iter().map(|&slot| self.cache[slot]).collect();
        let (size, reach) = (self.config.block_size, self.config.window_blocks);
        for (slot, entry) in zip(&sequence.recent_slots, &entries).skip((start / size).saturating_sub(reach) * size) {
            assert_eq!(self.recent[slot], *entry, "a recent block within reach was lost");
        }
        for position in start..end {
            entries.push(entry(&entries, tokens[position]));
            self.cache[sequence.slots[position]] = entries[position];
            if chunk.score_prompt && position + 1 < sequence.admission.prompt_length as usize {
                result.prompt.push(predict(&entries, Some(tokens[position + 1]), 0));
            }
        }
        if chunk.sample && seed == SLOW_SEED && !hash(self.steps).is_multiple_of(3) {
            result.mask_is_late = true;
            sequence.computed = Some(end - 1);
        } else if chunk.sample {
            assert_eq!(end, tokens.len(), "only a sequence's last position is sampled");
            let drafts = draft(&entries, chunk.max_drafts, seed);
            // Every draft is written to the cache, right or wrong.
            for (&token, &slot) in drafts.iter().zip(&sequence.slots[end..]) {
                self.cache[slot] = entry(&entries, token);
                entries.push(self.cache[slot]);
            }
            for position in end..=end + drafts.len() {
                let token = predict(&entries[..position], None, seed);
                tokens.push(token.id);
                result.sampled.push(token);
                if drafts.get(position - end) != tokens.last() {
                    break;
                }
            }
            sequence.computed = Some(tokens.len() - 1);
        }
        self.recent.extend(zip(sequence.recent_slots.iter().copied(), entries).skip(start));
        result
    }
}
