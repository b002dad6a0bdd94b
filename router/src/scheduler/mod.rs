//! Decides what each step computes, and owns every cache block.
//!
//! A sequence has tokens that are known and positions that are computed, and each step spends a
//! budget closing the gap. Chunked prefill, prefix hits and preemption all follow from that.
//! There is no I/O, clock or lock here. `docs/scheduler.md` gives the rules and their reasons.

mod blocks;
mod cache;
mod drafts;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;

use self::blocks::Usage;
use self::cache::{Cache, Hit};
use self::sequence::{Running, Sequence};
use crate::protocol::{Chunk, ChunkResult, Sampling, StepReply, StepRequest, Token};

/// How many later arrivals may start before a sequence that is waiting for blocks.
const MAX_OVERTAKES: usize = 16;

pub type SequenceId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub block_size: usize,
    pub num_blocks: usize,
    /// How many blocks back a position reads recent blocks, if there are any. There must be more of them than that.
    pub recent_reach: usize,
    pub num_recent_blocks: usize,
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

#[derive(Clone, Debug)]
pub struct Request {
    /// Not empty. With `max_new_tokens`, it must fit in the cache.
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub stop_token_ids: Vec<u32>,
    /// Report the log-probability of every prompt token but the first.
    pub score_prompt: bool,
    pub sampling: Sampling,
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
    /// Preempted sequences, then new ones in order of arrival.
    waiting: VecDeque<Sequence>,
    /// In order of admission. Only the last can be part-way through its prompt, since nothing is
    /// admitted while a gap is left open: so serving these in order serves decodes first.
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
            waiting: VecDeque::new(),
            running: Vec::new(),
            released: Vec::new(),
            in_flight: VecDeque::new(),
            next_step: 0,
            next_sequence: 0,
            preemptions: 0,
            events: Vec::new(),
        }
    }

    pub fn submit(&mut self, request: Request) -> SequenceId {
        let id = self.next_sequence;
        self.next_sequence += 1;
        self.waiting.push_back(Sequence::new(id, request, self.config.block_size));
        id
    }

    /// Forgets a sequence, wherever it is. One that has already ended is ignored.
    pub fn cancel(&mut self, id: SequenceId) {
        match self.position(id) {
            Some(index) => drop(self.retire(index)),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    pub fn load(&self) -> Load {
        let (waiting, running) = (self.waiting.len(), self.running.len());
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
        let mut step = StepRequest { step_id: self.next_step, ..Default::default() };
        let mut budget = self.config.step_budget;
        let mut index = 0;
        while budget > 0 && (index < self.running.len() || self.admit(&mut step)) {
            let wanted = self.running[index].gap().min(budget);
            if wanted > 0 {
                // Recent blocks come back as steps are committed, so a lack of them shortens or delays a chunk.
                let room = self.cache.recent_room().map_or(wanted, |blocks| self.running[index].room(blocks));
                let length = wanted.min(room);
                if length == 0 || !self.make_room(index, length) {
                    // With no room for what is needed, there is none for drafts.
                    budget = 0;
                    break;
                }
                step.chunks.push(self.running[index].plan(length, &mut self.cache));
                budget = if length < wanted { 0 } else { budget - length };
            }
            index += 1;
        }
        drafts::allow(self.config.max_drafts, budget, &mut step.chunks, &mut self.running, &mut self.cache);
        step.released = mem::take(&mut self.released);
        if step.chunks.is_empty() && step.admitted.is_empty() && step.released.is_empty() {
            return None;
        }
        self.next_step += 1;
        self.in_flight.push_back(step.chunks.clone());
        Some(step)
    }

    /// Preempts from the youngest until `running[index]` can grow. False if it had to go itself,
    /// or must wait to see which blocks the drafts in flight give back.
    fn make_room(&mut self, index: usize, length: usize) -> bool {
        while let Some(running) = self.running.get(index) {
            if running.blocks_short(length) <= self.cache.lasting.available() {
                return true;
            }
            if self.in_flight.iter().flatten().any(|chunk| chunk.max_drafts > 0) {
                return false;
            }
            let mut preempted = self.retire(self.running.len() - 1);
            // Letting others past while the cache is this full would only preempt more.
            preempted.patience = 0;
            self.waiting.push_front(preempted);
            self.preemptions += 1;
        }
        false
    }

    /// Moves the first waiting sequence that fits, and may go next, to the end of `running`.
    fn admit(&mut self, step: &mut StepRequest) -> bool {
        if self.running.len() >= self.config.max_running.min(self.cache.most_sequences()) {
            return false;
        }
        // Whoever passes anyone passes the head too, so nobody has less patience than the head.
        let candidates = self.waiting.front().map_or(0, |head| 1 + head.patience);
        let fitting = self
            .waiting
            .iter()
            .enumerate()
            .take(candidates)
            .find_map(|(place, sequence)| self.cached_prefix_if_fits(sequence).map(|cached| (place, cached)));
        let Some((place, cached)) = fitting else {
            return false;
        };
        for overtaken in self.waiting.range_mut(..place) {
            overtaken.patience -= 1;
        }
        let mut sequence = self.waiting.remove(place).expect("it was just found");
        if !mem::replace(&mut sequence.has_started, true) {
            let cached_tokens = cached.lasting.len() * self.config.block_size;
            self.events.push((sequence.id, Event::Started { cached_tokens }));
        }
        step.admitted.push(sequence.admission());
        self.running.push(Running::new(sequence, step.step_id, cached, &mut self.cache));
        true
    }

    /// A sequence fits if all its known tokens do, with a block to spare for each running
    /// sequence: one admitted into less would soon be preempted.
    fn cached_prefix_if_fits(&self, sequence: &Sequence) -> Option<Hit> {
        let cached = self.cache.find_prefix(sequence.reusable_prefix());
        let shared = cached.lasting.iter().filter(|&&block| self.cache.lasting.is_held(block)).count();
        let needed = sequence.blocks_needed() - shared + self.running.len();
        (needed <= self.cache.lasting.available()).then_some(cached)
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
            let progress = running.commit(chunk, result.prompt, result.sampled, &mut self.cache);
            events.extend(progress.into_iter().map(Event::Progress));
        }
        // A failure after the answer's end is at a position that only a draft would have reached.
        if let Some(message) = result.error.filter(|_| !events.iter().any(Event::is_last)) {
            running.fail(&mut self.cache);
            events.push(Event::Failed(message));
        }
        if events.iter().any(Event::is_last) {
            self.retire(index);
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
        self.released.push(running.sequence.id);
        running.sequence
    }
}

fn answers(results: &[ChunkResult], chunks: &[Chunk]) -> bool {
    results.len() == chunks.len()
        && results.iter().zip(chunks).all(|(result, chunk)| {
            let least = usize::from(chunk.sample && result.error.is_none());
            result.sequence_id == chunk.sequence_id && (least..=chunk.most_sampled()).contains(&result.sampled.len())
        })
}
