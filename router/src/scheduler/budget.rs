//! The token budget: how a step's tokens are divided between decode and chunked prefill.

use std::collections::{BTreeMap, BTreeSet};

use super::Scheduler;
use super::sequence::GroupId;

impl Scheduler {
    /// Grants tokens to the running sequences, and admits waiting ones. Returns the budget that is left.
    ///
    /// Every decoding sequence gets its token. Half of the rest goes to prompts in order of arrival, so that each makes
    /// progress. The other half goes to the requests with the least left to prefill, so that a short prompt does not
    /// wait for a long one. Equal prompts are thus served one after another, and find each other's prefixes cached.
    pub(super) fn divide_budget(&mut self) -> usize {
        let mut budget = self.config.token_budget;
        for running in &mut self.running {
            running.num_granted_tokens = 0;
            if running.num_uncomputed_tokens() == 1 {
                running.grant_from(&mut budget);
            }
        }

        let mut shortest_first_budget = budget / 2;
        let mut oldest_first_budget = budget - shortest_first_budget;
        for group_id in self.prefills_oldest_first() {
            self.grant_prefill(group_id, &mut oldest_first_budget);
        }
        shortest_first_budget += oldest_first_budget;
        for group_id in self.prefills_shortest_first() {
            self.grant_prefill(group_id, &mut shortest_first_budget);
        }
        shortest_first_budget
    }

    /// The groups that have tokens to prefill beyond those granted, in order of arrival.
    fn prefills_oldest_first(&self) -> BTreeSet<GroupId> {
        let waiting = self.groups.iter().filter(|(_, group)| group.peek_next().is_some());
        let running = self.running.iter().filter(|running| running.num_ungranted_tokens() > 0);
        waiting.map(|(&id, _)| id).chain(running.map(|running| running.sequence.group_id)).collect()
    }

    /// The groups that have tokens to prefill beyond those granted, fewest tokens first. Prefix hits are estimated.
    fn prefills_shortest_first(&self) -> Vec<GroupId> {
        let mut backlog = BTreeMap::<GroupId, usize>::new();
        for (&id, group) in &self.groups {
            let Some(next) = group.peek_next() else { continue };
            let num_tokens: usize = group.waiting.iter().map(|sequence| sequence.tokens.len()).sum();
            let num_cached_blocks = self.estimate_hit_length(next.reusable_hashes());
            backlog.insert(id, num_tokens - num_cached_blocks * self.config.block_size);
        }
        for running in self.running.iter().filter(|running| running.num_ungranted_tokens() > 0) {
            *backlog.entry(running.sequence.group_id).or_default() += running.num_ungranted_tokens();
        }
        let mut backlog = Vec::from_iter(backlog);
        backlog.sort_by_key(|&(_, num_tokens)| num_tokens);
        backlog.into_iter().map(|(id, _)| id).collect()
    }

    /// Spends `budget` on a group's running sequences, and then on admitting its waiting ones.
    fn grant_prefill(&mut self, group_id: GroupId, budget: &mut usize) {
        for running in self.running.iter_mut().filter(|running| running.sequence.group_id == group_id) {
            running.grant_from(budget);
        }
        while *budget > 0
            && let Some(admitted) = self.try_admit(group_id)
        {
            admitted.grant_from(budget);
        }
    }
}
