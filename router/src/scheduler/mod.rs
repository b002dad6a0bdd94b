//! The continuous-batching scheduler: it decides what each step computes, and owns every KV cache block.
//!
//! A sequence has known tokens and computed tokens, and each step spends a token budget on the difference. Decode,
//! chunked prefill, prefix hits and preemption by recompute all follow from that. There is no I/O, clock or lock here:
//! the engine calls `Scheduler::plan` to get a step, and `Scheduler::commit` with the shards' reply.
//!
//! Planning is spread over `budget`, `admission`, `preemption` and `drafts`. Block allocation, the prefix cache and
//! eviction are in `kv_cache`. `transfers` stores and loads blocks through a `connector`.
//! `docs/internals/scheduler.md` gives the rules and their reasons.

mod admission;
mod budget;
mod config;
mod connector;
mod drafts;
mod event;
mod group;
mod kv_cache;
mod preemption;
mod request;
mod running;
mod sequence;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

pub use self::config::Config;
pub use self::connector::{DiskConnector, KvConnector};
pub use self::event::{Event, Progress, StopReason};
use self::group::SequenceGroup;
use self::kv_cache::{BlockUsage, KvCacheManager};
pub use self::request::{Prompt, Request, SequenceId};
use self::running::RunningSequence;
use self::sequence::{GroupId, Sequence};
use crate::protocol::{Admission, Chunk, ChunkResult, StepReply, StepRequest};

/// A snapshot of the scheduler's state, for the metrics.
#[derive(Clone, Copy, Debug)]
pub struct SchedulerStats {
    pub num_waiting: usize,
    pub num_running: usize,
    /// The usage of the full-attention blocks.
    pub blocks: BlockUsage,
    /// The number of preemptions since the router started.
    pub num_preemptions: u64,
    /// The number of tokens by which loads have lengthened prefix hits since the router started.
    pub num_loaded_tokens: u64,
}

/// The error for a reply that breaks the shard protocol. It holds the reply's step id.
#[derive(Debug, thiserror::Error)]
#[error("the shard's reply to step {0} does not match what was asked")]
pub struct MismatchedReply(u64);

/// The scheduler. It is the one authority on sequences and blocks, and each step tells the shards what has changed.
pub struct Scheduler {
    config: Config,
    kv_cache: KvCacheManager,
    connector: Option<Box<dyn KvConnector>>,
    /// The unfinished requests, in order of arrival. Each group has its own waiting queue.
    groups: BTreeMap<GroupId, SequenceGroup>,
    /// The running sequences, in order of admission.
    running: Vec<RunningSequence>,
    /// The sequences that the next step tells the shards to drop.
    released: Vec<SequenceId>,
    /// The chunks of each uncommitted step, oldest step first.
    in_flight: VecDeque<Vec<Chunk>>,
    next_step_id: u64,
    next_sequence_id: SequenceId,
    num_preemptions: u64,
    num_loaded_tokens: u64,
    events: Vec<(SequenceId, Event)>,
}

impl Scheduler {
    /// A connector extends the prefix cache, so it is ignored if `config` turns that off.
    pub fn new(config: Config, connector: Option<Box<dyn KvConnector>>) -> Self {
        Self {
            config,
            kv_cache: KvCacheManager::new(&config),
            connector: connector.filter(|_| config.enable_prefix_caching),
            groups: BTreeMap::new(),
            running: Vec::new(),
            released: Vec::new(),
            in_flight: VecDeque::new(),
            next_step_id: 0,
            next_sequence_id: 0,
            num_preemptions: 0,
            num_loaded_tokens: 0,
            events: Vec::new(),
        }
    }

    /// Queues a request, and returns the ids of its sequences in the order of `Request::choices`.
    pub fn submit(&mut self, request: Request) -> Range<SequenceId> {
        let first_id = self.next_sequence_id;
        let group = SequenceGroup::new(first_id, request, &self.config);
        self.next_sequence_id += group.waiting.len() as u64;
        self.groups.insert(first_id, group);
        first_id..self.next_sequence_id
    }

    /// Removes a waiting or running sequence. A sequence that has already ended is ignored.
    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(index) = self.running_index(id) {
            self.remove_running(index);
        }
        // A group's id is that of its first sequence, so only the last group at or below `id` can have this one.
        let Some((&group_id, group)) = self.groups.range_mut(..=id).next_back() else { return };
        group.waiting.retain(|sequence| sequence.id != id);
        if group.is_finished() {
            if !self.config.enable_prefix_caching {
                // The prompts were cached only for this request's own choices.
                for hashes in group.prompt_hashes() {
                    self.kv_cache.uncache_hashes(hashes);
                }
            }
            self.groups.remove(&group_id);
        }
    }

    pub fn stats(&self) -> SchedulerStats {
        SchedulerStats {
            num_waiting: self.groups.values().map(|group| group.waiting.len()).sum(),
            num_running: self.running.len(),
            blocks: self.kv_cache.full.usage(),
            num_preemptions: self.num_preemptions,
            num_loaded_tokens: self.num_loaded_tokens,
        }
    }

    /// True if every sequence has ended, and the shards have answered the step that says so.
    pub fn is_idle(&self) -> bool {
        self.groups.is_empty() && self.released.is_empty() && self.in_flight.is_empty()
    }

    /// Takes the events since the last call, oldest first.
    pub fn drain_events(&mut self) -> impl Iterator<Item = (SequenceId, Event)> {
        self.events.drain(..)
    }

    /// Plans the next step. Returns `None` if there is nothing to send, or `max_steps_in_flight` are uncommitted.
    pub fn plan(&mut self) -> Option<StepRequest> {
        if self.in_flight.len() == self.config.max_steps_in_flight {
            return None;
        }
        let spare_budget = self.divide_budget();
        let (mut chunks, all_grants_fit) = self.plan_chunks();
        // A KV cache that is too full for the granted tokens has no room for draft tokens.
        let draft_budget = if all_grants_fit { spare_budget } else { 0 };
        self.plan_drafts(&mut chunks, draft_budget);

        let released = mem::take(&mut self.released);
        let admitted = self.new_admissions();
        let transfers = self.connector.as_mut().and_then(|connector| connector.take_transfers());
        if chunks.is_empty() && admitted.is_empty() && released.is_empty() && transfers.is_none() {
            return None;
        }
        let step_id = self.next_step_id;
        self.next_step_id += 1;
        self.in_flight.push_back(chunks.clone());
        Some(StepRequest { step_id, released, admitted, chunks, transfers })
    }

    /// Turns each sequence's granted tokens into a chunk, and allocates its blocks. Also returns whether all fit.
    fn plan_chunks(&mut self) -> (Vec<Chunk>, bool) {
        let mut grants: Vec<_> = self
            .running
            .iter()
            .filter(|running| running.num_granted_tokens > 0)
            .map(|running| (running.sequence.id, running.num_granted_tokens))
            .collect();
        // The shortest go first, so that a long prefill cannot take the block that a decode needs.
        grants.sort_by_key(|&(_, num_granted)| num_granted);

        let mut chunks = Vec::new();
        let mut all_grants_fit = true;
        for (id, num_granted) in grants {
            // An earlier chunk may have preempted this sequence.
            let Some(index) = self.running_index(id) else { continue };
            // Sliding-window blocks come back as steps are committed, so a shortage only shortens or delays a chunk.
            let num_tokens = match self.kv_cache.num_available_sliding_window_blocks() {
                Some(num_blocks) => num_granted.min(self.running[index].num_free_slots(num_blocks)),
                None => num_granted,
            };
            if num_tokens < num_granted {
                all_grants_fit = false;
            }
            if num_tokens == 0 {
                continue;
            }
            match self.preempt_until_fits(id, num_tokens, &mut chunks) {
                Some(index) => chunks.push(self.running[index].plan_chunk(num_tokens, &mut self.kv_cache)),
                None => all_grants_fit = false,
            }
        }
        (chunks, all_grants_fit)
    }

    /// The admission messages of the sequences that start in the step being planned.
    fn new_admissions(&self) -> Vec<Admission> {
        let mut admissions = Vec::new();
        for (index, running) in self.running.iter().enumerate() {
            if running.admission_step == self.next_step_id {
                let group_id = running.sequence.group_id;
                let older_sibling = self.running[..index].iter().find(|other| other.sequence.group_id == group_id);
                admissions.push(running.sequence.to_admission(older_sibling.map(|sibling| sibling.sequence.id)));
            }
        }
        admissions
    }

    /// Applies the shards' reply to the oldest step in flight.
    pub fn commit(&mut self, reply: StepReply) -> Result<(), MismatchedReply> {
        let step_id = self.next_step_id - self.in_flight.len() as u64;
        let chunks = self.in_flight.pop_front().ok_or(MismatchedReply(reply.step_id))?;
        let is_valid = reply.step_id == step_id
            && reply.results.len() == chunks.len()
            && chunks.iter().zip(&reply.results).all(|(chunk, result)| is_valid_result(chunk, result));
        if !is_valid {
            return Err(MismatchedReply(reply.step_id));
        }
        for (chunk, result) in chunks.iter().zip(reply.results) {
            // The result is dropped if the sequence has since ended or been preempted. A preempted sequence computes
            // the chunk again and samples the same token, because sampling is keyed by seed and position.
            if let Some(index) = self.running_index(chunk.sequence_id)
                && self.running[index].admission_step <= step_id
            {
                self.commit_chunk(index, chunk, result);
            }
        }
        Ok(())
    }

    fn commit_chunk(&mut self, index: usize, chunk: &Chunk, result: ChunkResult) {
        let running = &mut self.running[index];
        let num_filled_before = running.num_filled_blocks();
        let mut has_ended = false;
        // A failed chunk still yields the tokens that were sampled before the failure.
        if result.error.is_none() || !result.sampled.is_empty() {
            let progress = if result.mask_is_late {
                running.commit_chunk_with_late_mask(chunk, result.prompt, &mut self.kv_cache)
            } else {
                running.commit_chunk(chunk, result.prompt, result.sampled, &mut self.kv_cache)
            };
            let group = self.groups.get_mut(&running.sequence.group_id).expect("a running sequence has a group");
            group.on_progress(running, &progress);
            has_ended = progress.iter().any(|progress| progress.stop_reason.is_some());
            self.events.extend(progress.into_iter().map(|progress| (chunk.sequence_id, Event::Progress(progress))));
            self.store_filled_blocks(index, num_filled_before);
        }
        // A failure after the sequence's end is ignored: only a draft token would have reached that position.
        if !has_ended && let Some(message) = result.error {
            // The blocks that it only read leave the prefix cache too, since one of them may have caused the failure.
            let running = &self.running[index];
            self.kv_cache.uncache_table(&running.block_table, &running.sequence.block_hashes);
            self.discard_blocks(index);
            self.events.push((chunk.sequence_id, Event::Failed(message)));
            has_ended = true;
        }
        if has_ended {
            self.cancel(chunk.sequence_id);
        }
    }

    fn running_index(&self, id: SequenceId) -> Option<usize> {
        self.running.iter().position(|running| running.sequence.id == id)
    }

    /// Removes a running sequence and releases its blocks.
    ///
    /// A step in flight may still write to those blocks, which is safe. The shards run steps in order, so the next
    /// owner writes later, and no step writes to a block that is in the prefix cache.
    fn remove_running(&mut self, index: usize) -> Sequence {
        self.end_transfers(index);
        let mut running = self.running.remove(index);
        self.kv_cache.truncate(&mut running.block_table, 0);
        // The shards never hear of a sequence that is preempted in the step that admits it.
        if running.admission_step < self.next_step_id {
            self.released.push(running.sequence.id);
        }
        let group = self.groups.get_mut(&running.sequence.group_id).expect("a running sequence has a group");
        group.on_stopped(&running.sequence);
        running.sequence
    }
}

/// True if the protocol allows this result for this chunk.
fn is_valid_result(chunk: &Chunk, result: &ChunkResult) -> bool {
    if result.sequence_id != chunk.sequence_id {
        return false;
    }
    if result.mask_is_late {
        return chunk.sample && result.sampled.is_empty();
    }
    let min_sampled = if chunk.sample && result.error.is_none() { 1 } else { 0 };
    (min_sampled..=chunk.max_sampled_tokens()).contains(&result.sampled.len())
}
