//! Tells shards that are busy from those that are frozen, cut off or stuck in a step.
//!
//! It counts ticks and reads no clock, so a pause of the whole machine is not held against them.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::health::ShardState;

pub const TICK: Duration = Duration::from_secs(1);
const QUIET_TICKS: u32 = 5;
const LOST_TICKS: u32 = 15;

pub struct Watchdog {
    /// For each rank, the ticks since anything came from it.
    silences: Vec<u32>,
    unanswered_steps: usize,
    /// How long the oldest of those has been the oldest.
    step_ticks: u32,
    step_timeout: u32,
}

impl Watchdog {
    pub fn new(ranks: usize, step_timeout: u32) -> Self {
        Self { silences: vec![0; ranks], unanswered_steps: 0, step_ticks: 0, step_timeout }
    }

    pub fn heard_from(&mut self, rank: usize) {
        self.silences[rank] = 0;
    }

    pub fn step_sent(&mut self) {
        self.unanswered_steps += 1;
    }

    pub fn step_answered(&mut self) {
        self.unanswered_steps = self.unanswered_steps.saturating_sub(1);
        self.step_ticks = 0;
    }

    /// An error means that the shards are given up.
    pub fn tick(&mut self) -> Result<ShardState> {
        self.silences.iter_mut().for_each(|silence| *silence += 1);
        self.step_ticks += u32::from(self.unanswered_steps > 0);
        // First, since it names the rank: the others are only waiting for that one.
        if let Some(rank) = self.silences.iter().position(|&silence| silence > LOST_TICKS) {
            bail!("shard {rank} has not answered for {LOST_TICKS} s: it is frozen, or cannot be reached");
        }
        let seconds = self.step_timeout;
        ensure!(
            self.step_ticks <= seconds,
            "a step has not ended in {seconds} s. If the shards are only slow, raise --step-timeout or lower \
             --max-batch-prefill-tokens"
        );
        let is_quiet = self.silences.iter().any(|&silence| silence > QUIET_TICKS);
        Ok(if is_quiet { ShardState::Quiet } else { ShardState::Answering })
    }

    /// The ranks that have just been silent for a whole tick. While tokens flow, there are none.
    pub fn ranks_to_ask(&self) -> impl Iterator<Item = usize> {
        (0..self.silences.len()).filter(|&rank| self.silences[rank] == 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ticks while the `awake` ranks answer what they are asked. Returns the states until the error, if any.
    fn run(watchdog: &mut Watchdog, ticks: u32, awake: &[usize]) -> (Vec<ShardState>, Option<String>) {
        let mut states = Vec::new();
        for _ in 0..ticks {
            match watchdog.tick() {
                Ok(state) => states.push(state),
                Err(error) => return (states, Some(error.to_string())),
            }
            let asked: Vec<_> = watchdog.ranks_to_ask().filter(|rank| awake.contains(rank)).collect();
            asked.into_iter().for_each(|rank| watchdog.heard_from(rank));
        }
        (states, None)
    }

    #[test]
    fn idle_shards_that_answer_stay_healthy() {
        assert_eq!(run(&mut Watchdog::new(2, 3), 100, &[0, 1]), (vec![ShardState::Answering; 100], None));
    }

    #[test]
    fn a_frozen_rank_is_quiet_and_then_given_up_by_name() {
        let (states, error) = run(&mut Watchdog::new(3, 600), 100, &[0, 2]);
        assert_eq!(states, [[ShardState::Answering; 5].as_slice(), &[ShardState::Quiet; 10]].concat());
        assert!(error.unwrap().starts_with("shard 1 has not answered for 15 s"));
    }

    #[test]
    fn a_rank_that_wakes_in_time_is_forgiven() {
        let mut watchdog = Watchdog::new(1, 600);
        run(&mut watchdog, 15, &[]);
        watchdog.heard_from(0);
        assert_eq!(run(&mut watchdog, 30, &[0]), (vec![ShardState::Answering; 30], None));
    }

    #[test]
    fn each_step_in_flight_has_the_whole_timeout() {
        let mut watchdog = Watchdog::new(1, 40);
        watchdog.step_sent();
        watchdog.step_sent();
        assert_eq!(run(&mut watchdog, 40, &[0]).1, None);
        watchdog.step_answered();
        let (states, error) = run(&mut watchdog, 100, &[0]);
        assert_eq!(states.len(), 40);
        assert!(error.unwrap().starts_with("a step has not ended in 40 s"));
    }
}
