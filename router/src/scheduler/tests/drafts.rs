//! Tests of scheduling with draft tokens.

use super::fake_shard::{RIGHT_DRAFTS_SEED, WRONG_DRAFTS_SEED};
use super::simulation::Simulation;
use super::{DEFAULT_CONFIG, request, with_seed};
use crate::protocol::{ChunkResult, StepReply, Token};
use crate::scheduler::{Config, Event, Progress, Request, Scheduler};

#[test]
fn accepted_drafts_save_steps() {
    let mut simulation = Simulation::new(Config { max_drafts: 3, ..DEFAULT_CONFIG });
    simulation.submit(with_seed(RIGHT_DRAFTS_SEED, request(1, 3, 42)));
    simulation.finish();
    assert_eq!(simulation.shard.num_steps, 1 + 40 / 4 + 1);
}

#[test]
fn rejected_drafts_leave_two_steps_in_flight() {
    let mut simulation = Simulation::new(Config { max_drafts: 7, ..DEFAULT_CONFIG });
    simulation.submit(with_seed(WRONG_DRAFTS_SEED, request(1, 3, 20)));
    assert!(simulation.plan());
    for _ in 1..20 {
        assert!(simulation.plan() && simulation.commit());
    }
    simulation.finish();
    assert_eq!(simulation.shard.num_steps, 20);
}

#[test]
fn drafts_preempt_nobody_from_a_cache_that_just_holds_the_outputs() {
    for block_size in [1, 2, 4] {
        let config = Config { block_size, num_blocks: 48 / block_size, max_drafts: 7, ..DEFAULT_CONFIG };
        let mut simulation = Simulation::new(config);
        simulation.submit(with_seed(WRONG_DRAFTS_SEED, request(1, 2, 23)));
        simulation.submit(with_seed(RIGHT_DRAFTS_SEED, request(2, 2, 23)));
        simulation.finish();
        assert_eq!(simulation.shard.num_admissions, 2);
    }
}

#[test]
fn a_failure_among_drafts_comes_after_their_tokens_and_never_after_the_end() {
    for (stop_token_ids, fails) in [(vec![], true), (vec![2], false)] {
        let mut scheduler = Scheduler::new(Config { max_drafts: 3, ..DEFAULT_CONFIG }, None);
        scheduler.submit(Request { stop_token_ids, ..request(1, 1, 9) });
        scheduler.plan().unwrap();
        let sampled = vec![Token { id: 2, ..Default::default() }];
        let result = ChunkResult { sampled, error: Some("not finite".into()), ..Default::default() };
        scheduler.commit(StepReply { step_id: 0, results: vec![result], ..Default::default() }).unwrap();
        let events: Vec<_> = scheduler.drain_events().map(|(_, event)| event).collect();
        assert!(matches!(events[1], Event::Progress(Progress { sampled: Some(_), .. })));
        assert_eq!(matches!(events[2..], [Event::Failed(_)]), fails);
    }
}
