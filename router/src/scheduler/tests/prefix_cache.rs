//! Tests of prefix caching, with and without a sliding window.

use super::fake_shard::FAILING_SEED;
use super::simulation::{Simulation, State};
use super::{DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG, request, request_for, with_seed};
use crate::scheduler::{Config, Request};

#[test]
fn a_cached_prefix_is_skipped_unless_its_logits_are_needed() {
    let mut simulation = Simulation::new(DEFAULT_CONFIG);
    let scored = Request { score_prompt: true, ..request(1, 13, 1) };
    for (request, cached) in [(request(1, 13, 1), 0), (request(1, 13, 1), 12), (request(1, 12, 1), 8), (scored, 0)] {
        let before = simulation.shard.num_computed_tokens;
        let length = request.prompts[0].tokens.len();
        let id = simulation.submit(request);
        simulation.finish();
        assert_eq!(simulation.clients[&id].cached_tokens, cached);
        assert_eq!(simulation.shard.num_computed_tokens - before, length - cached);
    }
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    for config in [DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG] {
        let mut simulation = Simulation::new(config);
        let cached = [0, 1, 2, 1, 0].map(|salt| {
            let id = simulation.submit(Request { cache_salt: [salt; 32], ..request(1, 13, 1) });
            simulation.finish();
            simulation.clients[&id].cached_tokens
        });
        assert_eq!(cached, [0, 0, 0, 12, 12]);
    }
}

#[test]
fn computing_a_prefix_again_leaves_it_cached() {
    for config in [DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG] {
        let mut simulation = Simulation::new(Config { num_blocks: 12, token_budget: 3, ..config });
        let cached = [false, true, false].map(|score_prompt| {
            let id = simulation.submit(Request { score_prompt, ..request(1, 41, 1) });
            simulation.finish();
            simulation.clients[&id].cached_tokens
        });
        assert_eq!(cached, [0, 0, 40]);
    }
}

#[test]
fn a_long_sequence_touches_no_more_sliding_window_blocks_than_a_shorter_one() {
    let touched = [200, 400].map(|length| {
        let mut simulation = Simulation::new(Config { num_blocks: 128, ..SLIDING_WINDOW_CONFIG });
        simulation.submit(request(1, length, length / 4));
        simulation.finish();
        simulation.shard.cache.sliding_window.keys().max().unwrap() / DEFAULT_CONFIG.block_size + 1
    });
    // Two steps of two blocks each, a window of two behind them, and a window at each of three likely hit lengths.
    assert_eq!(touched[0], touched[1]);
    assert!(touched[0] <= 12, "{touched:?}");
}

#[test]
fn sliding_window_blocks_stay_cached_where_prompts_and_outputs_end_or_diverge() {
    let mut simulation = Simulation::new(SLIDING_WINDOW_CONFIG);
    let mut run = |prompt: &[u32]| {
        let id = simulation.submit(request_for(prompt.to_vec(), 20));
        simulation.finish();
        let client = &simulation.clients[&id];
        (client.cached_tokens, client.output.iter().map(|token| token.id).collect::<Vec<_>>())
    };
    let [first, second, third] = [0, 1, 2].map(|question| [vec![1; 40], vec![2, question], vec![0; 40]].concat());
    let (_, output) = run(&first);
    let next_turn = [first.clone(), output].concat();
    for (prompt, expected) in [(second, 0), (third, 40), (first, 80), (next_turn, 100)] {
        let (cached_tokens, _) = run(&prompt);
        assert_eq!(cached_tokens, expected);
    }
}

#[test]
fn another_question_on_a_long_document_hits_the_prefix_cache() {
    for (question_length, hit) in [(6, 292), (100, 168)] {
        let mut simulation = Simulation::new(Config { num_blocks: 256, ..SLIDING_WINDOW_CONFIG });
        let cached = [2, 3].map(|token| {
            let prompt = [vec![1; 300 - question_length], vec![token; question_length]].concat();
            let id = simulation.submit(request_for(prompt, 20));
            simulation.finish();
            simulation.clients[&id].cached_tokens
        });
        assert_eq!(cached, [0, hit]);
    }
}

#[test]
fn a_failed_sequence_leaves_nothing_in_the_prefix_cache() {
    let mut simulation = Simulation::new(Config { token_budget: 4, ..DEFAULT_CONFIG });
    let failing = simulation.submit(with_seed(FAILING_SEED, request(1, 13, 5)));
    simulation.finish();
    let next = simulation.submit(request(1, 13, 5));
    simulation.finish();
    assert_eq!(simulation.clients[&failing].state, State::Failed);
    assert_eq!(simulation.clients[&next].cached_tokens, 0);
}
