//! What one request may cost the others, counted in steps.

use super::fake_shard::SLOW_SEED;
use super::simulation::{Simulation, State};
use super::{ROOMY, WITH_RECENT, request, seeded};
use crate::scheduler::{Config, Request, SequenceId};

/// Their seeds are not among those that the simulated shard treats specially.
fn with_choices(count: u64, mut request: Request) -> Request {
    request.prompts[0].seeds = (100..100 + count).collect();
    request
}

fn run(simulation: &mut Simulation, turns: usize) {
    (0..turns).for_each(|_| _ = simulation.turn());
}

fn turns_to_finish(simulation: &mut Simulation, id: SequenceId) -> usize {
    (1..10_000).find(|_| !simulation.turn() || simulation.clients[&id].state == State::Finished).unwrap()
}

fn running(simulation: &Simulation) -> Vec<usize> {
    simulation.scheduler.groups.values().map(|group| group.running).collect()
}

#[test]
fn a_small_request_runs_at_once_beside_requests_with_many_choices() {
    let plenty = Config { num_blocks: 2048, ..ROOMY };
    for config in [
        plenty,
        Config { max_running: 8, ..plenty },
        Config { num_blocks: 48, ..plenty },
        Config { window_blocks: 2, num_sliding_window_blocks: 36, ..plenty },
    ] {
        let mut simulation = Simulation::new(config);
        (0..3).for_each(|token| _ = simulation.submit(with_choices(40, request(token, 3, 30))));
        run(&mut simulation, 10);
        let small = simulation.submit(request(2, 10, 5));
        // One step is in flight already, and with few recent blocks the prompt may need more than one.
        let turns = turns_to_finish(&mut simulation, small);
        assert!(turns <= 5 + 3, "{turns} turns with {config:?}");
        simulation.finish();
    }
}

#[test]
fn requests_with_many_choices_get_equal_shares_and_leave_half_the_budget() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, ..ROOMY });
    simulation.submit(with_choices(60, request(0, 3, 40)));
    run(&mut simulation, 8);
    assert_eq!(running(&simulation), [1 + 32]);
    simulation.submit(with_choices(60, request(1, 3, 40)));
    run(&mut simulation, 8);
    let preemptions = simulation.scheduler.preemptions;
    run(&mut simulation, 8);
    assert_eq!((running(&simulation), simulation.scheduler.preemptions), (vec![17, 17], preemptions));
    simulation.finish();
}

#[test]
fn a_full_cache_preempts_the_request_with_the_most_sequences() {
    let mut simulation = Simulation::new(Config { num_blocks: 40, ..ROOMY });
    simulation.submit(with_choices(8, request(0, 3, 60)));
    run(&mut simulation, 2);
    let youngest = simulation.submit(request(1, 3, 40));
    assert!(turns_to_finish(&mut simulation, youngest) <= 41);
    assert!(simulation.scheduler.preemptions > 0);
    simulation.finish();
}

#[test]
fn a_short_prompt_does_not_wait_for_long_ones() {
    for config in [ROOMY, WITH_RECENT] {
        let mut simulation = Simulation::new(Config { num_blocks: 2048, step_budget: 16, ..config });
        (0..2).for_each(|token| _ = simulation.submit(request(token, 600, 1)));
        run(&mut simulation, 3);
        let short = simulation.submit(request(2, 8, 1));
        assert_eq!(turns_to_finish(&mut simulation, short), 2);
        simulation.finish();
    }
}

#[test]
fn a_long_prompt_that_is_cached_counts_as_short() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, step_budget: 16, ..ROOMY });
    simulation.submit(request(0, 800, 1));
    simulation.finish();
    simulation.submit(request(1, 600, 1));
    run(&mut simulation, 3);
    let next_turn = simulation.submit(request(0, 804, 1));
    assert_eq!(turns_to_finish(&mut simulation, next_turn), 2);
}

#[test]
fn a_flood_of_short_prompts_leaves_a_long_one_half_the_budget() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, step_budget: 16, caches_prefixes: false, ..ROOMY });
    let long = simulation.submit(request(0, 160, 1));
    for _ in 0..160 / 8 + 1 {
        (0..4).for_each(|_| _ = simulation.submit(request(1, 8, 1)));
        simulation.turn();
    }
    assert_eq!(simulation.clients[&long].state, State::Finished);
    simulation.finish();
}

#[test]
fn equal_prompts_are_prefilled_one_after_another() {
    let mut simulation = Simulation::new(Config { num_blocks: 2048, step_budget: 16, ..ROOMY });
    let ids = [0, 1, 2].map(|token| simulation.submit(request(token, 64, 1)));
    assert_eq!(ids.map(|id| turns_to_finish(&mut simulation, id)), [4; 3]);
}

#[test]
fn a_prompt_is_computed_once_for_all_its_choices() {
    for config in [ROOMY, WITH_RECENT] {
        for (caches_prefixes, score_prompt, new_tokens) in
            [(true, false, 1), (true, true, 1), (true, true, 0), (false, false, 3), (false, true, 1)]
        {
            let mut simulation = Simulation::new(Config { caches_prefixes, ..config });
            simulation.submit(Request { score_prompt, ..with_choices(20, request(1, 101, new_tokens)) });
            simulation.finish();
            // Each choice computes the prompt's last block, which here has one token.
            assert_eq!(simulation.shard.positions_computed, 100 + 20 * new_tokens.max(1));
        }
    }
}

#[test]
fn another_choice_takes_over_the_prompt_from_one_that_is_cancelled() {
    let mut simulation = Simulation::new(Config { step_budget: 8, steps_in_flight: 1, ..ROOMY });
    let leader = simulation.submit(Request { score_prompt: true, ..with_choices(3, request(1, 41, 1)) });
    run(&mut simulation, 3);
    simulation.cancel(leader);
    simulation.finish();
    assert_eq!(simulation.shard.positions_computed, 40 + 2);
}

#[test]
fn with_prefix_caching_off_no_other_request_shares_a_prompt() {
    let mut simulation = Simulation::new(Config { caches_prefixes: false, ..ROOMY });
    simulation.submit(with_choices(2, request(1, 13, 20)));
    run(&mut simulation, 5);
    let other = simulation.submit(with_choices(2, request(1, 13, 1)));
    simulation.finish();
    assert_eq!([other, other + 1].map(|id| simulation.clients[&id].cached_tokens), [0, 12]);
}

#[test]
fn a_grammar_is_sent_once_for_the_choices_that_run_together() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.submit(Request { grammar: Some("start: /a*/".into()), ..with_choices(8, request(1, 9, 9)) });
    simulation.finish();
    assert_eq!((simulation.shard.admissions, simulation.shard.grammars_sent), (8, 1));
}

#[test]
fn late_masks_delay_only_their_own_sequence() {
    let mut simulation = Simulation::new(Config { max_drafts: 2, ..ROOMY });
    let slow = simulation.submit(seeded(SLOW_SEED, request(1, 5, 30)));
    let other = simulation.submit(request(2, 5, 30));
    assert!(turns_to_finish(&mut simulation, other) <= 30);
    assert_eq!(simulation.clients[&slow].state, State::Started);
    simulation.finish();
}
