//! Preemption by recompute: a running sequence gives up its blocks and returns to its group's waiting queue.
//!
//! It keeps its tokens. When it is readmitted, it recomputes those that are no longer in the prefix cache.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Scheduler;
use super::request::SequenceId;
use super::running::RunningSequence;
use super::sequence::GroupId;
use crate::protocol::Chunk;

/// A running sequence, as a candidate for preemption.
pub(super) struct Candidate<'a> {
    pub running: &'a RunningSequence,
    /// The number of its group's running sequences that were admitted before it.
    pub num_older_siblings: usize,
}

impl Scheduler {
    /// Preempts until sequence `id` can allocate `num_tokens` more tokens, and returns its index in `running`.
    ///
    /// Returns `None` if that sequence was itself preempted, or must wait for the blocks that rejected drafts may give
    /// back. The chunks of preempted sequences are removed from `chunks`.
    pub(super) fn preempt_until_fits(
        &mut self,
        id: SequenceId,
        num_tokens: usize,
        chunks: &mut Vec<Chunk>,
    ) -> Option<usize> {
        loop {
            let index = self.running_index(id)?;
            if self.running[index].num_new_blocks(num_tokens) <= self.kv_cache.full.num_available() {
                return Some(index);
            }
            let has_drafts_in_flight = self.in_flight.iter().flatten().any(|chunk| chunk.max_drafts > 0);
            if has_drafts_in_flight {
                return None;
            }
            let victim = self.preemption_order().first()?.running.sequence.id;
            self.preempt(victim);
            chunks.retain(|chunk| chunk.sequence_id != victim);
        }
    }

    /// The running sequences in the order in which they are preempted: most older siblings first, then youngest first.
    ///
    /// So the largest group shrinks first. The oldest sequence of all comes last, which guarantees progress.
    pub(super) fn preemption_order(&self) -> Vec<Candidate<'_>> {
        let mut group_sizes = HashMap::<GroupId, usize>::new();
        let mut candidates = Vec::with_capacity(self.running.len());
        for running in &self.running {
            let group_size = group_sizes.entry(running.sequence.group_id).or_default();
            candidates.push(Candidate { running, num_older_siblings: *group_size });
            *group_size += 1;
        }
        // The sort is stable, so reversing first puts the youngest first among equals.
        candidates.reverse();
        candidates.sort_by_key(|candidate| Reverse(candidate.num_older_siblings));
        candidates
    }

    pub(super) fn preempt(&mut self, id: SequenceId) {
        let index = self.running_index(id).expect("only a running sequence is preempted");
        let sequence = self.remove_running(index);
        let group = self.groups.get_mut(&sequence.group_id).expect("a running sequence has a group");
        group.waiting.push_front(sequence);
        if group.num_running == 0 {
            // Letting later requests overtake it while the KV cache is this full would only cause more preemptions.
            group.overtakes_left = 0;
        }
        self.num_preemptions += 1;
    }
}
