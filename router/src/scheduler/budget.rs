//! Divides a step's budget among requests.

use std::collections::BTreeMap;

use super::{GroupId, Scheduler};

impl Scheduler {
    /// Sets what each running sequence is granted, and admits waiting ones. Returns the budget that is left.
    ///
    /// Every decoding sequence gets its token. Half of the rest goes to prompts in order of arrival, so that each
    /// makes progress. The other half goes to the requests with the least left to prefill, so that a short prompt does
    /// not wait for a long one. Equal prompts are thus served one after another, and find each other's prefixes cached.
    pub(super) fn divide_budget(&mut self) -> usize {
        let mut budget = self.config.step_budget;
        for running in &mut self.running {
            running.granted = 0;
            if running.gap() == 1 {
                running.grant_from(&mut budget);
            }
        }
        let mut for_shortest = budget / 2;
        let mut for_oldest = budget - for_shortest;
        for group in self.backlog().into_keys() {
            self.grant_prefill(group, &mut for_oldest);
        }
        for_shortest += for_oldest;
        let mut backlog = Vec::from_iter(self.backlog());
        backlog.sort_by_key(|&(_, tokens)| tokens);
        for (group, _) in backlog {
            self.grant_prefill(group, &mut for_shortest);
        }
        for_shortest
    }

    /// For each request that has any, about how many tokens are left to prefill beyond those granted.
    fn backlog(&self) -> BTreeMap<GroupId, usize> {
        let mut backlog = BTreeMap::new();
        for (&id, group) in &self.groups {
            if let Some(next) = group.next() {
                let cached = self.cache.lasting.estimate_prefix(next.reusable_prefix(), 0) * self.config.block_size;
                backlog.insert(id, group.waiting.iter().map(|sequence| sequence.tokens.len()).sum::<usize>() - cached);
            }
        }
        for running in self.running.iter().filter(|running| running.gap() > running.granted) {
            *backlog.entry(running.sequence.group).or_default() += running.gap() - running.granted;
        }
        backlog
    }

    fn grant_prefill(&mut self, group: GroupId, budget: &mut usize) {
        for running in self.running.iter_mut().filter(|running| running.sequence.group == group) {
            running.grant_from(budget);
        }
        while *budget > 0
            && let Some(admitted) = self.admit(group)
        {
            admitted.grant_from(budget);
        }
    }
}
