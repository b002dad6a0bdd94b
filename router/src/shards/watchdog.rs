//! The watchdog: it tells shards that are busy from those that are frozen, unreachable or stuck in a step.
//!
//! It counts ticks and reads no clock, so a pause of the whole machine is not held against the shards.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::health::ShardState;

/// The period of `Watchdog::tick`. It is one second, so that a count of ticks is also a count of seconds.
pub const TICK: Duration = Duration::from_secs(1);
/// A rank is pinged after this many silent ticks, so that at least one whole second has passed.
const PING_TICKS: u32 = 2;
/// The server is not ready while a rank has been silent for longer than this.
const UNRESPONSIVE_TICKS: u32 = 5;
/// The server stops when a rank has been silent for longer than this.
const LOST_TICKS: u32 = 15;

/// The timeouts on each rank's silence and on each step.
pub struct Watchdog {
    /// For each rank, the ticks since its last message.
    silent_ticks: Vec<u32>,
    num_steps_in_flight: usize,
    /// The ticks since the shards could start on the oldest step in flight.
    step_ticks: u32,
    step_timeout_secs: u32,
}

impl Watchdog {
    pub fn new(world_size: usize, step_timeout_secs: u32) -> Self {
        Self { silent_ticks: vec![0; world_size], num_steps_in_flight: 0, step_ticks: 0, step_timeout_secs }
    }

    pub fn on_message(&mut self, rank: usize) {
        self.silent_ticks[rank] = 0;
    }

    pub fn on_step_sent(&mut self) {
        self.num_steps_in_flight += 1;
    }

    pub fn on_step_answered(&mut self) {
        self.num_steps_in_flight = self.num_steps_in_flight.saturating_sub(1);
        self.step_ticks = 0;
    }

    /// Advances time by one tick. Returns an error if a timeout has expired, and the server must stop.
    pub fn tick(&mut self) -> Result<ShardState> {
        for ticks in &mut self.silent_ticks {
            *ticks += 1;
        }
        if self.num_steps_in_flight > 0 {
            self.step_ticks += 1;
        }
        // Silence is checked first, since its error names the rank at fault. The others are only waiting for that one.
        if let Some(rank) = self.silent_ticks.iter().position(|&ticks| ticks > LOST_TICKS) {
            bail!("shard {rank} has not answered for {LOST_TICKS} s: it is frozen, or cannot be reached");
        }
        let seconds = self.step_timeout_secs;
        ensure!(
            self.step_ticks <= seconds,
            "a step has not ended in {seconds} s. If the shards are only slow, raise --step-timeout or lower \
             --max-batch-prefill-tokens"
        );
        let is_unresponsive = self.silent_ticks.iter().any(|&ticks| ticks > UNRESPONSIVE_TICKS);
        Ok(if is_unresponsive { ShardState::Unresponsive } else { ShardState::Answering })
    }

    /// The ranks to ping at this tick. While tokens flow, there are none.
    pub fn ranks_to_ping(&self) -> impl Iterator<Item = usize> {
        (0..self.silent_ticks.len()).filter(|&rank| self.silent_ticks[rank] == PING_TICKS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ticks while the `awake` ranks answer their pings. Returns each state up to the first error, and that error.
    fn run(watchdog: &mut Watchdog, ticks: u32, awake: &[usize]) -> (Vec<ShardState>, Option<String>) {
        let mut states = Vec::new();
        for _ in 0..ticks {
            match watchdog.tick() {
                Ok(state) => states.push(state),
                Err(error) => return (states, Some(error.to_string())),
            }
            let pinged: Vec<_> = watchdog.ranks_to_ping().filter(|rank| awake.contains(rank)).collect();
            for rank in pinged {
                watchdog.on_message(rank);
            }
        }
        (states, None)
    }

    #[test]
    fn idle_shards_that_answer_stay_healthy() {
        assert_eq!(run(&mut Watchdog::new(2, 3), 100, &[0, 1]), (vec![ShardState::Answering; 100], None));
    }

    #[test]
    fn a_frozen_rank_is_unresponsive_and_then_named_in_an_error() {
        let (states, error) = run(&mut Watchdog::new(3, 600), 100, &[0, 2]);
        assert_eq!(states, [[ShardState::Answering; 5].as_slice(), &[ShardState::Unresponsive; 10]].concat());
        assert!(error.unwrap().starts_with("shard 1 has not answered for 15 s"));
    }

    #[test]
    fn a_rank_that_wakes_in_time_is_healthy_again() {
        let mut watchdog = Watchdog::new(1, 600);
        run(&mut watchdog, 15, &[]);
        watchdog.on_message(0);
        assert_eq!(run(&mut watchdog, 30, &[0]), (vec![ShardState::Answering; 30], None));
    }

    #[test]
    fn each_step_in_flight_has_the_whole_timeout() {
        let mut watchdog = Watchdog::new(1, 40);
        watchdog.on_step_sent();
        watchdog.on_step_sent();
        let (_, error) = run(&mut watchdog, 40, &[0]);
        assert_eq!(error, None);
        watchdog.on_step_answered();
        let (states, error) = run(&mut watchdog, 100, &[0]);
        assert_eq!(states.len(), 40);
        assert!(error.unwrap().starts_with("a step has not ended in 40 s"));
    }
}
