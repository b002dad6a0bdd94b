//! Decides what each step computes, and owns every cache block.
//!
//! A sequence has tokens that are known and positions that are computed, and each step spends a
//! budget closing the gap. Chunked prefill, prefix hits and preemption all follow from that.
//! There is no I/O, clock or lock here. `docs/scheduler.md` gives the rules and their reasons.

mod admission;
mod budget;
mod drafts;
mod group;
mod kv_cache;
mod request;
mod running;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

use self::group::Group;
use self::kv_cache::block_pool::Usage;
use self::kv_cache::manager::Cache;
pub use self::request::{Prompt, Request};
use self::running::Running;
use self::sequence::Sequence;
use crate::protocol::{Admission, Chunk, ChunkResult, StepReply, StepRequest, Token};

pub type SequenceId = u64;
/// The id of a request's first sequence.
type GroupId = SequenceId;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub block_size: usize,
    pub num_blocks: usize,
    /// How many blocks back a position reads recent blocks, if there are any. There must be more of them than that.
    pub window_blocks: usize,
    pub num_sliding_window_blocks: usize,
    /// The most positions that one step computes.
    pub step_budget: usize,
    /// How many steps may be planned and not yet committed.
    pub steps_in_flight: usize,
    /// The most drafts that a sequence may verify in one step.
    pub max_drafts: usize,
    /// The most sequences that run at once.
    pub max_running: usize,
    pub caches_prefixes: bool,
}

#[derive(Debug)]
pub enum Event {
    /// Left the queue. Not repeated after a preemption.
    Started {
        cached_tokens: usize,
    },
    Progress(Progress),
    Failed(String),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Progress(Progress { end: Some(_), .. }))
    }
}

/// What one chunk produced, which may be nothing. Each accepted draft adds another of these.
#[derive(Debug)]
pub struct Progress {
    /// The next prompt tokens, if they are being scored.
    pub scored: Vec<Token>,
    pub sampled: Option<Token>,
    /// The token had been drafted, which saved a step.
    pub was_drafted: bool,
    pub end: Option<End>,
}

impl Progress {
    fn of_scores(scored: Vec<Token>) -> Option<Self> {
        (!scored.is_empty()).then_some(Self { scored, sampled: None, was_drafted: false, end: None })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Length,
    StopToken,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub blocks: Usage,
    /// Since the start.
    pub preemptions: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("the shard's reply to step {0} does not match what was asked")]
pub struct MismatchedReply(u64);

pub struct Scheduler {
    config: Config,
    cache: Cache,
    /// The requests, in order of arrival.
    groups: BTreeMap<GroupId, Group>,
    /// In order of admission.
    running: Vec<Running>,
    /// Sequences that the shards have yet to be told to forget.
    released: Vec<SequenceId>,
    /// The chunks of each uncommitted step, oldest first.
    in_flight: VecDeque<Vec<Chunk>>,
    next_step: u64,
    next_sequence: SequenceId,
    preemptions: u64,
    events: Vec<(SequenceId, Event)>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            cache: Cache::new(&config),
            groups: BTreeMap::new(),
            running: Vec::new(),
            released: Vec::new(),
            in_flight: VecDeque::new(),
            next_step: 0,
            next_sequence: 0,
            preemptions: 0,
            events: Vec::new(),
        }
    }

    /// Returns the ids of the request's sequences, in the order of `Request::choices`.
    pub fn submit(&mut self, request: Request) -> Range<SequenceId> {
        let first = self.next_sequence;
        let group = Group::new(first, request, &self.config);
        self.next_sequence += group.waiting.len() as u64;
        self.groups.insert(first, group);
        first..self.next_sequence
    }

    /// Forgets a sequence, wherever it is. One that has already ended is ignored.
    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(index) = self.position(id) {
            self.retire(index);
        }
        let Some((&first, group)) = self.groups.range_mut(..=id).next_back() else { return };
        group.waiting.retain(|sequence| sequence.id != id);
        if group.has_ended() {
            if !self.config.caches_prefixes {
                group.prompt_hashes().for_each(|hashes| self.cache.forget(hashes));
            }
            self.groups.remove(&first);
        }
    }

    pub fn load(&self) -> Load {
        let (waiting, running) = (self.groups.values().map(|group| group.waiting.len()).sum(), self.running.len());
        Load { waiting, running, blocks: self.cache.lasting.usage(), preemptions: self.preemptions }
    }

    /// What has happened to sequences since the last call.
    pub fn drain_events(&mut self) -> impl Iterator<Item = (SequenceId, Event)> {
        self.events.drain(..)
    }

    /// The next step, unless there is nothing to say or enough steps are in flight.
    pub fn plan(&mut self) -> Option<StepRequest> {
        if self.in_flight.len() == self.config.steps_in_flight {
            return None;
        }
        let spare = self.divide_budget();
        let (mut chunks, had_room) = self.plan_chunks();
        // With no room for what is needed, there is none for drafts.
        let spare = if had_room { spare } else { 0 };
        drafts::allow(self.config.max_drafts, spare, &mut chunks, &mut self.running, &mut self.cache);
        let (released, admitted) = (mem::take(&mut self.released), self.admissions());
        if chunks.is_empty() && admitted.is_empty() && released.is_empty() {
            return None;
        }
        self.in_flight.push_back(chunks.clone());
        self.next_step += 1;
        Some(StepRequest { step_id: self.next_step - 1, released, admitted, chunks })
    }

    /// Takes the blocks for what has been granted. Also says whether there were enough.
    fn plan_chunks(&mut self) -> (Vec<Chunk>, bool) {
        let granted = self.running.iter().filter(|running| running.granted > 0);
        let mut grants: Vec<_> = granted.map(|running| (running.sequence.id, running.granted)).collect();
        // The shortest first, so that a long prompt cannot take the block that an answer needs.
        grants.sort_by_key(|&(_, granted)| granted);
        let (mut chunks, mut had_room) = (Vec::new(), true);
        for (id, granted) in grants {
            let Some(index) = self.position(id) else { continue };
            // Recent blocks come back as steps are committed, so a lack of them shortens or delays a chunk.
            let length =
                self.cache.recent_room().map_or(granted, |blocks| self.running[index].room(blocks).min(granted));
            had_room &= length == granted;
            match (length > 0).then(|| self.make_room(id, length, &mut chunks)).flatten() {
                Some(index) => chunks.push(self.running[index].plan(length, &mut self.cache)),
                None => had_room = false,
            }
        }
        (chunks, had_room)
    }

    /// Preempts until a sequence can grow by `length`, and returns its index. `None` if it had to go itself, or must
    /// wait to see which blocks the drafts in flight give back.
    fn make_room(&mut self, id: SequenceId, length: usize, chunks: &mut Vec<Chunk>) -> Option<usize> {
        loop {
            let index = self.position(id)?;
            if self.running[index].blocks_short(length) <= self.cache.lasting.available() {
                return Some(index);
            }
            if self.in_flight.iter().flatten().any(|chunk| chunk.max_drafts > 0) {
                return None;
            }
            let preempted = self.preemption_order().first()?.1.sequence.id;
            self.preempt(preempted);
            chunks.retain(|chunk| chunk.sequence_id != preempted);
        }
    }

    /// Of the sequences that start in the step being planned.
    fn admissions(&self) -> Vec<Admission> {
        let admission = |(index, Running { sequence, .. }): (usize, &Running)| {
            let sibling = self.running[..index].iter().find(|other| other.sequence.group == sequence.group);
            sequence.admission(sibling.map(|sibling| sibling.sequence.id))
        };
        let admitted = self.running.iter().enumerate().filter(|(_, running)| running.first_step == self.next_step);
        admitted.map(admission).collect()
    }

    /// Takes in the reply to the oldest step in flight.
    pub fn commit(&mut self, reply: StepReply) -> Result<(), MismatchedReply> {
        let oldest = self.next_step - self.in_flight.len() as u64;
        let chunks = self
            .in_flight
            .pop_front()
            .filter(|chunks| reply.step_id == oldest && answers(&reply.results, chunks))
            .ok_or(MismatchedReply(reply.step_id))?;
        for (chunk, result) in chunks.iter().zip(reply.results) {
            // The sequence may have ended or been preempted since. If preempted, it computes the
            // chunk again and gets the same token, as a draw depends only on seed and position.
            let index = self.position(chunk.sequence_id);
            if let Some(index) = index.filter(|&index| self.running[index].first_step <= oldest) {
                self.commit_chunk(index, chunk, result);
            }
        }
        Ok(())
    }

    fn commit_chunk(&mut self, index: usize, chunk: &Chunk, result: ChunkResult) {
        let running = &mut self.running[index];
        let mut events = Vec::new();
        if result.error.is_none() || !result.sampled.is_empty() {
            let progress = if result.mask_is_late {
                running.commit_late(chunk, result.prompt, &mut self.cache)
            } else {
                running.commit(chunk, result.prompt, result.sampled, &mut self.cache)
            };
            let group = self.groups.get_mut(&running.sequence.group).expect("a running sequence has a group");
            group.progressed(running, &progress);
            events.extend(progress.into_iter().map(Event::Progress));
        }
        // A failure after the answer's end is at a position that only a draft would have reached.
        if let Some(message) = result.error.filter(|_| !events.iter().any(Event::is_last)) {
            running.fail(&mut self.cache);
            events.push(Event::Failed(message));
        }
        if events.iter().any(Event::is_last) {
            self.cancel(chunk.sequence_id);
        }
        self.events.extend(events.into_iter().map(|event| (chunk.sequence_id, event)));
    }

    fn position(&self, id: SequenceId) -> Option<usize> {
        self.running.iter().position(|running| running.sequence.id == id)
    }

    /// Frees a running sequence's blocks. A step in flight may still write to them, which is safe:
    /// shards run steps in order, so the next owner writes later, and never to a published block.
    fn retire(&mut self, index: usize) -> Sequence {
        let mut running = self.running.remove(index);
        self.cache.truncate(&mut running.table, 0);
        // The shards never hear of one that is preempted in the step that admits it.
        if running.first_step < self.next_step {
            self.released.push(running.sequence.id);
        }
        self.groups
            .get_mut(&running.sequence.group)
            .expect("a running sequence has a group")
            .stopped(&running.sequence);
        running.sequence
    }
}

fn answers(results: &[ChunkResult], chunks: &[Chunk]) -> bool {
    results.len() == chunks.len()
        && results.iter().zip(chunks).all(|(result, chunk)| {
            let least = usize::from(chunk.sample && result.error.is_none() && !result.mask_is_late);
            let most = if result.mask_is_late { 0 } else { chunk.most_sampled() };
            let is_possible = chunk.sample || !result.mask_is_late;
            result.sequence_id == chunk.sequence_id && is_possible && (least..=most).contains(&result.sampled.len())
        })
}
