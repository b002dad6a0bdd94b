//! One request's sequences, which the scheduler treats as one caller.
//!
//! A prompt is computed once for all its choices. The first to start leads, and the others wait until they can take
//! its blocks from the prefix cache and copy its scores. If the leader stops, the next choice takes over.

use std::collections::VecDeque;
use std::sync::Arc;

use super::admission::MAX_OVERTAKES;
use super::kv_cache::block_pool::PrefixHash;
use super::running::Running;
use super::sequence::Sequence;
use super::{Config, GroupId, Progress, Request, SequenceId};
use crate::protocol::Token;

pub struct Group {
    /// Preempted sequences, then new ones in order.
    pub waiting: VecDeque<Sequence>,
    pub running: usize,
    /// How many more sequences of later requests may start while none of this one's can.
    pub patience: usize,
    prompts: Vec<SharedPrompt>,
}

struct SharedPrompt {
    has_several_choices: bool,
    leader: Option<SequenceId>,
    /// All that its leaders have reported.
    scores: Vec<Token>,
    hashes: Arc<Vec<PrefixHash>>,
}

impl Group {
    /// Its sequences are numbered from `id`, in the order of `Request::choices`.
    pub fn new(id: GroupId, request: Request, config: &Config) -> Self {
        let (request, mut waiting, mut prompts) = (Arc::new(request), VecDeque::new(), Vec::new());
        for (index, prompt) in request.prompts.iter().enumerate() {
            let first = Sequence::new(id + waiting.len() as u64, id, &request, index, config);
            waiting.extend(prompt.seeds.iter().zip(first.id..).map(|(&seed, id)| first.sibling(id, seed)));
            let has_several_choices = prompt.seeds.len() > 1;
            prompts.push(SharedPrompt { has_several_choices, leader: None, scores: Vec::new(), hashes: first.hashes });
        }
        Self { waiting, running: 0, patience: MAX_OVERTAKES, prompts }
    }

    pub fn has_ended(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    /// The hashes of its prompts' blocks.
    pub fn prompt_hashes(&self) -> impl Iterator<Item = &[PrefixHash]> {
        self.prompts.iter().map(|prompt| prompt.hashes.as_slice())
    }

    /// The sequence that is to start next, unless all are waiting for a leader.
    pub fn next(&self) -> Option<&Sequence> {
        self.waiting.iter().find(|sequence| self.prompts[sequence.prompt].leader.is_none())
    }

    /// Removes `next`. Returns it with the scores that it lacked and another choice has computed.
    pub fn take_next(&mut self) -> Option<(Sequence, Vec<Token>)> {
        let id = self.next()?.id;
        let mut sequence = self.waiting.remove(self.waiting.iter().position(|sequence| sequence.id == id)?)?;
        let scores = self.prompts[sequence.prompt].scores.get(sequence.unscored.start..).unwrap_or_default();
        sequence.unscored.start += scores.len();
        Some((sequence, scores.to_vec()))
    }

    pub fn started(&mut self, running: &Running) {
        self.running += 1;
        self.patience = MAX_OVERTAKES;
        let prompt = &mut self.prompts[running.sequence.prompt];
        prompt.leader = (prompt.has_several_choices && running.has_shared_work()).then_some(running.sequence.id);
    }

    pub fn progressed(&mut self, running: &Running, progress: &[Progress]) {
        let prompt = &mut self.prompts[running.sequence.prompt];
        if prompt.leader == Some(running.sequence.id) {
            prompt.scores.extend(progress.iter().flat_map(|progress| progress.scored.iter().cloned()));
            prompt.leader.take_if(|_| !running.has_shared_work());
        }
    }

    pub fn stopped(&mut self, sequence: &Sequence) {
        self.running -= 1;
        self.prompts[sequence.prompt].leader.take_if(|leader| *leader == sequence.id);
    }
}
