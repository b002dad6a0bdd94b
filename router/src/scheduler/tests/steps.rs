//! Tests of planning and committing steps: overlap, preemption and invalid replies.

use super::simulation::Simulation;
use super::{DEFAULT_CONFIG, request};
use crate::protocol::{ChunkResult, StepReply};
use crate::scheduler::{Config, Request, Scheduler};

#[test]
fn a_lone_sequence_has_two_steps_in_flight() {
    let mut simulation = Simulation::new(DEFAULT_CONFIG);
    simulation.submit(request(1, 3, 10));
    assert!(simulation.plan());
    assert!(simulation.plan());
    assert!(!simulation.plan());
    simulation.finish();
    assert_eq!(simulation.shard.num_computed_tokens, 3 + 9);
}

#[test]
fn preemption_neither_loses_nor_repeats_a_prompt_logprob() {
    for max_steps_in_flight in [1, 2] {
        let config = Config { block_size: 2, num_blocks: 12, token_budget: 2, max_steps_in_flight, ..DEFAULT_CONFIG };
        let mut simulation = Simulation::new(config);
        simulation.submit(request(1, 1, 22));
        simulation.submit(Request { score_prompt: true, ..request(2, 18, 2) });
        simulation.finish();
        assert!(simulation.shard.num_admissions > 2, "nothing was preempted");
    }
}

#[test]
fn a_reply_that_does_not_match_its_step_is_an_error() {
    let mut scheduler = Scheduler::new(DEFAULT_CONFIG, None);
    assert!(scheduler.commit(StepReply::default()).is_err());
    scheduler.submit(request(1, 3, 1));
    scheduler.plan().unwrap();
    let without_a_token = StepReply { step_id: 0, results: vec![ChunkResult::default()], ..Default::default() };
    assert!(scheduler.commit(without_a_token).is_err());
}
