//! Tests of fairness: how many steps one request may cost the others, and what its choices share.

use super::fake_shard::LATE_MASK_SEED;
use super::simulation::{Simulation, State};
use super::{DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG, request, with_seed};
use crate::scheduler::group::MAX_OVERTAKES;
use crate::scheduler::{Config, Request};

/// Gives a request `count` choices, with seeds that the fake shard does not treat specially.
fn with_choices(count: u64, mut request: Request) -> Request {
    request.prompts[0].seeds = (100..100 + count).collect();
    request
}

fn running_per_request(simulation: &Simulation) -> Vec<usize> {
    simulation.scheduler.groups.values().map(|group| group.num_running).collect()
}

#[test]
fn small_requests_cannot_starve_a_large_one() {
    let mut simulation = Simulation::new(Config { num_blocks: 16, ..DEFAULT_CONFIG });
    let small = || request(1, 2, 4);
    simulation.submit(small());
    simulation.step();
    // It needs the whole cache, which a steady flow of small requests would never leave empty.
    let large = simulation.submit(request(2, 62, 2));
    for _ in 0..3 * MAX_OVERTAKES {
        simulation.submit(small());
        simulation.step();
    }
    assert_eq!(simulation.clients[&large].state, State::Finished);
    assert_eq!(simulation.clients[&large].num_overtakes, MAX_OVERTAKES);
    simulation.finish();
}

#[test]
fn a_long_prompt_never_stalls_a_decoding_sequence() {
    let mut simulation = Simulation::new(Config { token_budget: 8, ..DEFAULT_CONFIG });
    let decoding = simulation.submit(request(1, 2, 50));
    simulation.step();
    let long = simulation.submit(request(2, 100, 1));
    for tokens in 2..15 {
        simulation.step();
        assert_eq!(simulation.clients[&decoding].output.len(), tokens);
    }
    assert_eq!(simulation.clients[&long].state, State::Started);
    simulation.finish();
}

#[test]
fn a_small_request_runs_at_once_beside_requests_with_many_choices() {
    let large_cache = Config { num_blocks: 2048, ..DEFAULT_CONFIG };
    for config in [
        large_cache,
        Config { max_running: 8, ..large_cache },
        Config { num_blocks: 48, ..large_cache },
        Config { window_blocks: 2, num_sliding_window_blocks: 36, ..large_cache },
    ] {
        let mut simulation = Simulation::new(config);
        for token in 0..3 {
            simulation.submit(with_choices(40, request(token, 3, 30)));
        }
        simulation.run_steps(10);
        let small = simulation.submit(request(2, 10, 5));
        // One step is in flight already, and with few sliding-window blocks the prompt may need more than one.
        let num_steps = simulation.steps_to_finish(small);
        assert!(num_steps <= 5 + 3, "{num_steps} steps with {config:?}");
        simulation.finish();
    }
}

#[test]
fn requests_with_many_choices_get_equal_shares_and_leave_half_the_budget() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, ..DEFAULT_CONFIG });
    simulation.submit(with_choices(60, request(0, 3, 40)));
    simulation.run_steps(8);
    assert_eq!(running_per_request(&simulation), [1 + 32]);
    simulation.submit(with_choices(60, request(1, 3, 40)));
    simulation.run_steps(8);
    let preemptions = simulation.scheduler.num_preemptions;
    simulation.run_steps(8);
    assert_eq!(running_per_request(&simulation), [17, 17]);
    assert_eq!(simulation.scheduler.num_preemptions, preemptions);
    simulation.finish();
}

#[test]
fn a_full_cache_preempts_the_request_with_the_most_sequences() {
    let mut simulation = Simulation::new(Config { num_blocks: 40, ..DEFAULT_CONFIG });
    simulation.submit(with_choices(8, request(0, 3, 60)));
    simulation.run_steps(2);
    let youngest = simulation.submit(request(1, 3, 40));
    assert!(simulation.steps_to_finish(youngest) <= 41);
    assert!(simulation.scheduler.num_preemptions > 0);
    simulation.finish();
}

#[test]
fn a_short_prompt_does_not_wait_for_long_ones() {
    for config in [DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG] {
        let mut simulation = Simulation::new(Config { num_blocks: 2048, token_budget: 16, ..config });
        for token in 0..2 {
            simulation.submit(request(token, 600, 1));
        }
        simulation.run_steps(3);
        let short = simulation.submit(request(2, 8, 1));
        assert_eq!(simulation.steps_to_finish(short), 2);
        simulation.finish();
    }
}

#[test]
fn a_long_prompt_that_is_cached_counts_as_short() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, token_budget: 16, ..DEFAULT_CONFIG });
    simulation.submit(request(0, 800, 1));
    simulation.finish();
    simulation.submit(request(1, 600, 1));
    simulation.run_steps(3);
    let follow_up = simulation.submit(request(0, 804, 1));
    assert_eq!(simulation.steps_to_finish(follow_up), 2);
}

#[test]
fn a_flood_of_short_prompts_leaves_a_long_one_half_the_budget() {
    let mut simulation =
        Simulation::new(Config { num_blocks: 2048, token_budget: 16, enable_prefix_caching: false, ..DEFAULT_CONFIG });
    let long = simulation.submit(request(0, 160, 1));
    for _ in 0..160 / 8 + 1 {
        for _ in 0..4 {
            simulation.submit(request(1, 8, 1));
        }
        simulation.step();
    }
    assert_eq!(simulation.clients[&long].state, State::Finished);
    simulation.finish();
}

#[test]
fn equal_prompts_are_prefilled_one_after_another() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, token_budget: 16, ..DEFAULT_CONFIG });
    let ids = [0, 1, 2].map(|token| simulation.submit(request(token, 64, 1)));
    assert_eq!(ids.map(|id| simulation.steps_to_finish(id)), [4; 3]);
}

#[test]
fn a_prompt_is_computed_once_for_all_its_choices() {
    for config in [DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG] {
        for (enable_prefix_caching, score_prompt, new_tokens) in
            [(true, false, 1), (true, true, 1), (true, true, 0), (false, false, 3), (false, true, 1)]
        {
            let mut simulation = Simulation::new(Config { enable_prefix_caching, ..config });
            simulation.submit(Request { score_prompt, ..with_choices(20, request(1, 101, new_tokens)) });
            simulation.finish();
            // Each choice computes the prompt's last block, which here has one token.
            assert_eq!(simulation.shard.num_computed_tokens, 100 + 20 * new_tokens.max(1));
        }
    }
}

#[test]
fn another_choice_takes_over_the_prompt_from_one_that_is_cancelled() {
    let mut simulation = Simulation::new(Config { token_budget: 8, max_steps_in_flight: 1, ..DEFAULT_CONFIG });
    let leader = simulation.submit(Request { score_prompt: true, ..with_choices(3, request(1, 41, 1)) });
    simulation.run_steps(3);
    simulation.cancel(leader);
    simulation.finish();
    assert_eq!(simulation.shard.num_computed_tokens, 40 + 2);
}

#[test]
fn with_prefix_caching_off_no_other_request_shares_a_prompt() {
    let mut simulation = Simulation::new(Config { enable_prefix_caching: false, ..DEFAULT_CONFIG });
    simulation.submit(with_choices(2, request(1, 13, 20)));
    simulation.run_steps(5);
    let other = simulation.submit(with_choices(2, request(1, 13, 1)));
    simulation.finish();
    assert_eq!([other, other + 1].map(|id| simulation.clients[&id].cached_tokens), [0, 12]);
}

#[test]
fn a_grammar_is_sent_once_for_the_choices_that_run_together() {
    let mut simulation = Simulation::new(DEFAULT_CONFIG);
    simulation.submit(Request { grammar: Some("start: /a*/".into()), ..with_choices(8, request(1, 9, 9)) });
    simulation.finish();
    assert_eq!((simulation.shard.num_admissions, simulation.shard.num_grammars), (8, 1));
}

#[test]
fn late_masks_delay_only_their_own_sequence() {
    let mut simulation = Simulation::new(Config { max_drafts: 2, ..DEFAULT_CONFIG });
    let slow = simulation.submit(with_seed(LATE_MASK_SEED, request(1, 5, 30)));
    let other = simulation.submit(request(2, 5, 30));
    assert!(simulation.steps_to_finish(other) <= 30);
    assert_eq!(simulation.clients[&slow].state, State::Started);
    simulation.finish();
}
