//! Who starts and who is preempted. Both are decided between requests, however many sequences each has.
//!
//! A request's *extra* sequences are those that run beside its first. They use only what no other request needs.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem;

use super::group::Group;
use super::running::Running;
use super::{Event, GroupId, Progress, Scheduler, SequenceId};
use crate::limits::MAX_CHOICES;

/// How many sequences of later requests may start before a request that is waiting for blocks.
pub const MAX_OVERTAKES: usize = 16;
/// Each admission carries a whole prompt, which the shards take in before the step, even if it is cached.
const MAX_EXTRA_ADMISSIONS: usize = 32;

impl Scheduler {
    /// Starts the request's next sequence, if it may.
    pub(super) fn admit(&mut self, id: GroupId) -> Option<&mut Running> {
        // Every waiting request comes here in every step, so only one that is about to start has its prefix looked up.
        let (group, pool) = (&self.groups[&id], &self.cache.lasting);
        let estimate =
            |group: &Group| self.displaced_by(group, pool.estimate_prefix(group.next()?.reusable_prefix(), 1));
        estimate(group)?;
        let must_go_first =
            |earlier: &Group| earlier.running == 0 && earlier.patience == 0 && estimate(earlier).is_none();
        if self.groups.range(..id).any(|(_, earlier)| must_go_first(earlier)) {
            return None;
        }
        let hit = self.cache.find_prefix(group.next()?.reusable_prefix());
        let displaced =
            self.displaced_by(group, hit.lasting.iter().filter(|&&block| pool.holders(block) > 0).count())?;
        for (_, earlier) in self.groups.range_mut(..id).filter(|(_, earlier)| earlier.running == 0) {
            earlier.patience = earlier.patience.saturating_sub(1);
        }
        displaced.into_iter().for_each(|sequence| self.preempt(sequence));

        let group = self.groups.get_mut(&id)?;
        let (mut sequence, scores) = group.take_next()?;
        // Looked up again, since with the scores that it has just copied it can reuse more of its prompt.
        let hit = self.cache.find_prefix(sequence.reusable_prefix());
        if !mem::replace(&mut sequence.has_started, true) {
            let cached_tokens = hit.lasting.len() * self.config.block_size;
            self.events.push((sequence.id, Event::Started { cached_tokens }));
        }
        self.events.extend(Progress::of_scores(scores).map(|progress| (sequence.id, Event::Progress(progress))));
        let running = Running::new(sequence, self.next_step, hit, &mut self.cache);
        group.started(&running);
        self.running.push(running);
        self.running.last_mut()
    }

    /// The sequences that must be preempted for the request's next one to start, or `None` if it cannot.
    ///
    /// They come from requests that would still run at least as many as this one, so they never displace it in turn.
    /// `shared` is how many of its blocks running sequences already hold.
    fn displaced_by(&self, group: &Group, shared: usize) -> Option<Vec<SequenceId>> {
        let sequence = group.next()?;
        let mut seats_short = (self.running.len() + 1).saturating_sub(self.most_running());
        if group.running > 0 {
            let admitted = self.running.iter().filter(|running| running.first_step == self.next_step).count();
            if admitted >= MAX_EXTRA_ADMISSIONS {
                return None;
            }
            let extras: usize = self.groups.values().map(|group| group.running.saturating_sub(1)).sum();
            seats_short = seats_short.max((extras + 1).saturating_sub(self.most_extras()));
        }
        let can_displace = self.groups.values().any(|other| other.running > group.running + 1);
        if seats_short > 0 && !can_displace {
            return None;
        }

        // Each running sequence keeps a block to spare: one admitted into less would soon be preempted.
        let reserved = |running: &Running| running.blocks_owed() + 1;
        let pool = &self.cache.lasting;
        let needed = sequence.blocks_needed() - shared + self.running.iter().map(reserved).sum::<usize>();
        let mut blocks_short = needed.saturating_sub(pool.available());

        let mut candidates = if can_displace { self.preemption_order() } else { Vec::new() }.into_iter();
        let mut displaced = Vec::new();
        while displaced.len() < seats_short || blocks_short > 0 {
            let (_, running) = candidates.next().filter(|&(elder_siblings, _)| elder_siblings > group.running)?;
            let own = running.table.lasting.iter().rev().take_while(|&&block| pool.holders(block) == 1).count();
            blocks_short = blocks_short.saturating_sub(own + reserved(running));
            displaced.push(running.sequence.id);
        }
        Some(displaced)
    }

    /// No more than the budget, so that every running answer gets a token in every step.
    fn most_running(&self) -> usize {
        self.config.max_running.min(self.cache.most_sequences()).min(self.config.step_budget)
    }

    /// Enough for one request's choices, and never so many that they take prefill's share of a step.
    fn most_extras(&self) -> usize {
        (self.config.step_budget / 8).max(MAX_CHOICES).min(self.config.step_budget / 2)
    }

    /// The running sequences, each with the number of its request's that started before it. Those with the most come
    /// first, and of equals the youngest. So the oldest of all comes last, and there is always progress.
    pub(super) fn preemption_order(&self) -> Vec<(usize, &Running)> {
        let mut counts = HashMap::<GroupId, usize>::new();
        let mut order = Vec::with_capacity(self.running.len());
        for running in &self.running {
            let count = counts.entry(running.sequence.group).or_default();
            order.push((*count, running));
            *count += 1;
        }
        order.reverse();
        order.sort_by_key(|&(elder_siblings, _)| Reverse(elder_siblings));
        order
    }

    pub(super) fn preempt(&mut self, id: SequenceId) {
        let sequence = self.retire(self.position(id).expect("only a running sequence is preempted"));
        let group = self.groups.get_mut(&sequence.group).expect("a running sequence has a group");
        group.waiting.push_front(sequence);
        if group.running == 0 {
            // Letting others past while the cache is this full would only preempt more.
            group.patience = 0;
        }
        self.preemptions += 1;
    }
}
