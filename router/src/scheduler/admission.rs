//! Admission: when a waiting sequence may start to run. It is fair between requests, however many sequences each has.
//!
//! A request's *extra* sequences are those that run beside its first. They use only what no other request needs.

use super::Scheduler;
use super::event::{Event, Progress};
use super::group::SequenceGroup;
use super::request::SequenceId;
use super::running::RunningSequence;
use super::sequence::GroupId;
use crate::limits::MAX_CHOICES;

/// A step admits no extra sequence once it has this many admissions. Each admission carries a whole prompt, cached or
/// not, which the shards must read before the step can run.
const MAX_EXTRA_ADMISSIONS: usize = 32;

impl Scheduler {
    /// Admits a group's next waiting sequence if it fits, or if preempting extra sequences of larger groups makes room.
    pub(super) fn try_admit(&mut self, group_id: GroupId) -> Option<&mut RunningSequence> {
        // Every waiting group comes here in every step, so a cheap estimate goes before the exact prefix look-up.
        let group = &self.groups[&group_id];
        if !self.is_likely_to_fit(group) || self.is_blocked_by_earlier_group(group_id) {
            return None;
        }
        let hit = self.kv_cache.find_prefix(group.peek_next()?.reusable_hashes());
        let num_shared_blocks = hit.full.iter().filter(|&&block| self.kv_cache.full.ref_count(block) > 0).count();
        let victims = self.victims_to_admit(group, num_shared_blocks)?;
        if self.should_wait_to_load(group) {
            return None;
        }

        for (_, earlier) in self.groups.range_mut(..group_id) {
            if earlier.num_running == 0 {
                earlier.overtakes_left = earlier.overtakes_left.saturating_sub(1);
            }
        }
        for victim in victims {
            self.preempt(victim);
        }
        self.start_next_sequence(group_id)
    }

    fn is_likely_to_fit(&self, group: &SequenceGroup) -> bool {
        let Some(sequence) = group.peek_next() else { return false };
        let num_shared_blocks = self.kv_cache.full.estimate_prefix_length(sequence.reusable_hashes(), 1);
        self.victims_to_admit(group, num_shared_blocks).is_some()
    }

    /// True if an earlier group still does not fit and may not be overtaken again. This keeps it from starving.
    fn is_blocked_by_earlier_group(&self, group_id: GroupId) -> bool {
        self.groups.range(..group_id).any(|(_, earlier)| {
            earlier.num_running == 0 && earlier.overtakes_left == 0 && !self.is_likely_to_fit(earlier)
        })
    }

    /// Moves a group's next sequence from waiting to running, with the blocks of its prefix hit or of its load.
    fn start_next_sequence(&mut self, group_id: GroupId) -> Option<&mut RunningSequence> {
        let (sequence, copied_logprobs) = self.groups.get_mut(&group_id)?.pop_next()?;
        let (id, index) = (sequence.id, self.running.len());
        self.running.push(RunningSequence::new(sequence, self.next_step_id));
        // Copied log-probabilities must follow `Started`, which a load would put off.
        let is_loading = copied_logprobs.is_empty() && self.start_load(index);
        if !is_loading {
            self.take_prefix_hit(index);
        }
        if let Some(progress) = Progress::from_prompt_logprobs(copied_logprobs) {
            self.events.push((id, Event::Progress(progress)));
        }
        self.groups.get_mut(&group_id)?.on_admitted(&self.running[index]);
        self.running.last_mut()
    }

    /// Starts a running sequence from the longest prefix that is cached now.
    pub(super) fn take_prefix_hit(&mut self, index: usize) {
        // The prefix is looked up again, because copied log-probabilities or a load make more of it reusable.
        let hashes = self.running[index].sequence.reusable_hashes();
        let mut hit = self.kv_cache.find_prefix(hashes);
        hit.num_matched = hit.num_matched.max(self.find_external(hashes).num_matched);
        let running = &mut self.running[index];
        if !running.sequence.has_started {
            running.sequence.has_started = true;
            let cached_tokens = hit.full.len() * self.config.block_size;
            self.events.push((running.sequence.id, Event::Started { cached_tokens }));
        }
        running.start_from(hit, &mut self.kv_cache);
        self.store_prefix_hit(index);
    }

    /// The sequences to preempt so that a group's next one fits, often none. Returns `None` if it cannot fit.
    ///
    /// Victims come only from groups that would still run at least as many sequences as this one, so they never preempt
    /// it in turn. `num_shared_blocks` counts the blocks of its prefix hit that running sequences already hold.
    fn victims_to_admit(&self, group: &SequenceGroup, num_shared_blocks: usize) -> Option<Vec<SequenceId>> {
        let sequence = group.peek_next()?;
        let mut min_victims = (self.running.len() + 1).saturating_sub(self.max_running());
        let is_extra = group.num_running > 0;
        if is_extra {
            let admitted = self.running.iter().filter(|running| running.admission_step == self.next_step_id);
            if admitted.count() >= MAX_EXTRA_ADMISSIONS {
                return None;
            }
            let num_extras: usize = self.groups.values().map(|group| group.num_running.saturating_sub(1)).sum();
            min_victims = min_victims.max((num_extras + 1).saturating_sub(self.max_extra_sequences()));
        }
        let can_preempt = self.groups.values().any(|other| other.num_running > group.num_running + 1);
        if min_victims > 0 && !can_preempt {
            return None;
        }

        let pool = &self.kv_cache.full;
        let num_reserved: usize = self.running.iter().map(num_reserved_blocks).sum();
        let num_needed = sequence.num_blocks() - num_shared_blocks + num_reserved;
        let mut num_missing_blocks = num_needed.saturating_sub(pool.num_available());

        let candidates = if can_preempt { self.preemption_order() } else { Vec::new() };
        let mut candidates = candidates.into_iter();
        let mut victims = Vec::new();
        while victims.len() < min_victims || num_missing_blocks > 0 {
            let victim = candidates.next().filter(|next| next.num_older_siblings > group.num_running)?.running;
            // Preempting it frees the blocks that it shares with nobody, which are at the end of its table.
            let blocks = victim.block_table.full_blocks();
            let num_freed = blocks.iter().rev().take_while(|&&block| pool.ref_count(block) == 1).count();
            num_missing_blocks = num_missing_blocks.saturating_sub(num_freed + num_reserved_blocks(victim));
            victims.push(victim.sequence.id);
        }
        Some(victims)
    }

    /// The limit on running sequences. It is within the token budget, so that each can decode a token in every step.
    fn max_running(&self) -> usize {
        self.config.max_running.min(self.kv_cache.max_sequences()).min(self.config.token_budget)
    }

    /// The limit on the extra sequences of all requests together.
    ///
    /// It allows for all the choices of one request, unless that would leave prefill less than half of the budget.
    fn max_extra_sequences(&self) -> usize {
        let budget = self.config.token_budget;
        (budget / 8).max(MAX_CHOICES).min(budget / 2)
    }
}

/// The blocks that admission leaves for a running sequence: those that its tokens still need, and one to grow into.
///
/// A sequence that was admitted without this margin would soon be preempted.
fn num_reserved_blocks(running: &RunningSequence) -> usize {
    running.num_unallocated_blocks() + 1
}
