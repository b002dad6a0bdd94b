//! A sequence group: all the sequences of one request. Fairness is measured between groups.
//!
//! A prompt is prefilled once for all its choices. The first choice to start is the *leader*. The others wait until
//! they can take its blocks from the prefix cache and copy its prompt log-probabilities. If the leader stops early, the
//! next choice takes over.

use std::collections::VecDeque;
use std::sync::Arc;

use super::config::Config;
use super::event::Progress;
use super::kv_cache::BlockHash;
use super::request::{Request, SequenceId};
use super::running::RunningSequence;
use super::sequence::{GroupId, Sequence};
use crate::protocol::Token;

/// The number of sequences of later requests that may start ahead of a request that is waiting for blocks.
pub const MAX_OVERTAKES: usize = 16;

/// The sequence group of one request. It owns the waiting sequences, and counts the running ones.
pub struct SequenceGroup {
    /// The waiting queue: preempted sequences first, then new ones in order.
    pub waiting: VecDeque<Sequence>,
    pub num_running: usize,
    /// The number of sequences of later requests that may still start while this group has none running.
    pub overtakes_left: usize,
    prompts: Vec<SharedPrompt>,
}

/// The state that the choices of one prompt share.
struct SharedPrompt {
    has_several_choices: bool,
    /// The choice that is prefilling the prompt for the others.
    leader: Option<SequenceId>,
    /// The prompt log-probabilities that leaders have reported so far.
    logprobs: Vec<Token>,
    block_hashes: Arc<Vec<BlockHash>>,
}

impl SequenceGroup {
    /// Makes a waiting sequence for each of `Request::choices`, numbered in order from `id`.
    pub fn new(id: GroupId, request: Request, config: &Config) -> Self {
        let request = Arc::new(request);
        let mut waiting = VecDeque::new();
        let mut prompts = Vec::new();
        for (prompt_index, prompt) in request.prompts.iter().enumerate() {
            let first_id = id + waiting.len() as u64;
            let first_choice = Sequence::new(first_id, id, &request, prompt_index, config);
            for (sequence_id, &seed) in (first_id..).zip(&prompt.seeds) {
                waiting.push_back(first_choice.fork(sequence_id, seed));
            }
            prompts.push(SharedPrompt {
                has_several_choices: prompt.seeds.len() > 1,
                leader: None,
                logprobs: Vec::new(),
                block_hashes: first_choice.block_hashes,
            });
        }
        Self { waiting, num_running: 0, overtakes_left: MAX_OVERTAKES, prompts }
    }

    pub fn is_finished(&self) -> bool {
        self.num_running == 0 && self.waiting.is_empty()
    }

    /// The block hashes of each prompt.
    pub fn prompt_hashes(&self) -> impl Iterator<Item = &[BlockHash]> {
        self.prompts.iter().map(|prompt| prompt.block_hashes.as_slice())
    }

    /// The sequence to admit next: the first in the queue that is not waiting for a leader.
    pub fn peek_next(&self) -> Option<&Sequence> {
        self.next_index().map(|index| &self.waiting[index])
    }

    /// Removes the sequence to admit next, and returns it with the prompt log-probabilities copied from leaders.
    pub fn pop_next(&mut self) -> Option<(Sequence, Vec<Token>)> {
        let mut sequence = self.waiting.remove(self.next_index()?)?;
        let prompt = &self.prompts[sequence.prompt_index];
        let copied_logprobs = prompt.logprobs.get(sequence.pending_logprobs.start..).unwrap_or_default();
        sequence.pending_logprobs.start += copied_logprobs.len();
        Some((sequence, copied_logprobs.to_vec()))
    }

    fn next_index(&self) -> Option<usize> {
        self.waiting.iter().position(|sequence| self.prompts[sequence.prompt_index].leader.is_none())
    }

    /// Counts a sequence as running. It becomes the leader if other choices can reuse its work.
    pub fn on_admitted(&mut self, running: &RunningSequence) {
        self.num_running += 1;
        self.overtakes_left = MAX_OVERTAKES;
        let prompt = &mut self.prompts[running.sequence.prompt_index];
        if prompt.has_several_choices && running.has_shared_work() {
            prompt.leader = Some(running.sequence.id);
        }
    }

    /// Keeps a leader's prompt log-probabilities, and lets the other choices start once its shared work is done.
    pub fn on_progress(&mut self, running: &RunningSequence, progress: &[Progress]) {
        let prompt = &mut self.prompts[running.sequence.prompt_index];
        if prompt.leader != Some(running.sequence.id) {
            return;
        }
        for progress in progress {
            prompt.logprobs.extend_from_slice(&progress.prompt_logprobs);
        }
        if !running.has_shared_work() {
            prompt.leader = None;
        }
    }

    /// Records that a running sequence has ended or been preempted.
    pub fn on_stopped(&mut self, sequence: &Sequence) {
        self.num_running -= 1;
        let prompt = &mut self.prompts[sequence.prompt_index];
        if prompt.leader == Some(sequence.id) {
            prompt.leader = None;
        }
    }
}
