mod fairness;
mod fake_shard;
mod simulation;

use proptest::collection::vec;
use proptest::prelude::*;

use self::fake_shard::{FAULTY_SEED, LUCKY_SEED, UNLUCKY_SEED, VOCABULARY};
use self::simulation::{Simulation, State};
use super::admission::MAX_OVERTAKES;
use super::*;

const ROOMY: Config = Config {
    block_size: 4,
    num_blocks: 64,
    window_blocks: 0,
    num_sliding_window_blocks: 0,
    step_budget: 64,
    steps_in_flight: 2,
    max_drafts: 0,
    max_running: usize::MAX,
    caches_prefixes: true,
};

const WITH_RECENT: Config = Config { window_blocks: 2, num_sliding_window_blocks: 64, step_budget: 8, ..ROOMY };

fn request_for(tokens: Vec<u32>, max_new_tokens: usize) -> Request {
    Request { prompts: vec![Prompt { tokens, max_new_tokens, seeds: vec![0] }], ..Default::default() }
}

/// A request whose prompt is one token repeated.
fn request(token: u32, prompt_length: usize, max_new_tokens: usize) -> Request {
    request_for(vec![token; prompt_length], max_new_tokens)
}

fn seeded(seed: u64, mut request: Request) -> Request {
    request.prompts[0].seeds = vec![seed];
    request
}

#[derive(Clone, Debug)]
enum Action {
    Submit(Box<Request>),
    Cancel(SequenceId),
    Plan,
    Commit,
}

/// Caches from barely one request's worth to a few, so that eviction and preemption are constant.
fn any_config() -> impl Strategy<Value = Config> {
    let options = (prop_oneof![Just(0), 1..8_usize], 1..12_usize, prop::bool::weighted(0.9));
    let recent = prop_oneof![Just((0, 0)), (1..=3_usize, 1..16_usize)];
    (1..=5_usize, 32..80_usize, 1..24_usize, 1..=2_usize, options, recent).prop_map(
        |(block_size, tokens, step_budget, steps_in_flight, options, (window_blocks, more))| {
            let (max_drafts, max_running, caches_prefixes) = options;
            Config {
                block_size,
                num_blocks: tokens.div_ceil(block_size),
                window_blocks,
                num_sliding_window_blocks: window_blocks + more,
                step_budget,
                steps_in_flight,
                max_drafts,
                max_running,
                caches_prefixes,
            }
        },
    )
}

prop_compose! {
    /// At most 32 tokens, after one of a few common openings.
    fn any_prompt()(
        opening in 0..VOCABULARY,
        opening_length in 0..12_usize,
        rest in vec(0..VOCABULARY, 1..6),
        max_new_tokens in 0..=16_usize,
        seeds in prop_oneof![vec(0..=FAULTY_SEED, 1), vec(0..=FAULTY_SEED, 2..5)],
    ) -> Prompt {
        Prompt { tokens: [vec![opening; opening_length], rest].concat(), max_new_tokens, seeds }
    }
}

prop_compose! {
    fn any_request()(
        prompts in prop_oneof![3 => vec(any_prompt(), 1), 1 => vec(any_prompt(), 2..4)],
        stop in prop::option::weighted(0.3, 0..VOCABULARY),
        score_prompt in prop::bool::weighted(0.3),
        grammar in prop::option::of(Just(String::from("start: /.*/"))),
    ) -> Request {
        Request { prompts, stop_token_ids: Vec::from_iter(stop), score_prompt, grammar, ..Default::default() }
    }
}

fn any_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        3 => any_request().prop_map(Box::new).prop_map(Action::Submit),
        1 => (0..60_u64).prop_map(Action::Cancel),
        6 => Just(Action::Plan),
        5 => Just(Action::Commit),
    ]
}

proptest! {
    #![proptest_config(crate::fixed_seed(1200))]

    #[test]
    fn any_traffic_gives_each_request_its_solo_answer(
        config in any_config(),
        actions in vec(any_action(), 0..150),
    ) {
        let mut simulation = Simulation::new(config);
        for action in actions {
            match action {
                Action::Submit(request) => _ = simulation.submit(*request),
                Action::Cancel(id) => simulation.cancel(id),
                Action::Plan => _ = simulation.plan(),
                Action::Commit => _ = simulation.commit(),
            }
        }
        simulation.finish();
    }
}

proptest! {
    #![proptest_config(crate::fixed_seed(200))]

    #[test]
    fn a_request_that_waits_only_for_blocks_is_passed_only_so_often(
        arrivals in vec((0..3u32, prop_oneof![9 => 1..6usize, 1 => 30..56usize], 1..8usize, any::<bool>()), 0..120),
    ) {
        // The budget covers the whole cache twice, so no request waits for either half of it.
        let mut simulation = Simulation::new(Config { num_blocks: 16, step_budget: 256, ..ROOMY });
        for (token, prompt_length, max_new_tokens, takes_a_turn) in arrivals {
            simulation.submit(request(token, prompt_length, max_new_tokens));
            if takes_a_turn {
                simulation.turn();
            }
        }
        simulation.finish();
        prop_assert!(simulation.clients.values().all(|client| client.overtaken <= MAX_OVERTAKES));
    }
}

#[test]
fn small_requests_pass_a_large_one_only_so_often() {
    let mut simulation = Simulation::new(Config { num_blocks: 16, ..ROOMY });
    let small = || request(1, 2, 4);
    simulation.submit(small());
    simulation.turn();
    // It needs the whole cache, which a steady flow of small requests would never leave empty.
    let large = simulation.submit(request(2, 62, 2));
    for _ in 0..3 * MAX_OVERTAKES {
        simulation.submit(small());
        simulation.turn();
    }
    assert_eq!(simulation.clients[&large].state, State::Finished);
    assert_eq!(simulation.clients[&large].overtaken, MAX_OVERTAKES);
    simulation.finish();
}

#[test]
fn a_long_prompt_never_costs_a_running_answer_its_turn() {
    let mut simulation = Simulation::new(Config { step_budget: 8, ..ROOMY });
    let decoding = simulation.submit(request(1, 2, 50));
    simulation.turn();
    let long = simulation.submit(request(2, 100, 1));
    for tokens in 2..15 {
        simulation.turn();
        assert_eq!(simulation.clients[&decoding].answer.len(), tokens);
    }
    assert_eq!(simulation.clients[&long].state, State::Started);
    simulation.finish();
}

#[test]
fn a_lone_sequence_has_two_steps_in_flight() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.submit(request(1, 3, 10));
    assert_eq!([(); 3].map(|()| simulation.plan()), [true, true, false]);
    simulation.finish();
    assert_eq!(simulation.shard.positions_computed, 3 + 9);
}

#[test]
fn a_cached_prefix_is_skipped_unless_its_logits_are_needed() {
    let mut simulation = Simulation::new(ROOMY);
    let scored = Request { score_prompt: true, ..request(1, 13, 1) };
    for (request, cached) in [(request(1, 13, 1), 0), (request(1, 13, 1), 12), (request(1, 12, 1), 8), (scored, 0)] {
        let (before, length) = (simulation.shard.positions_computed, request.prompts[0].tokens.len());
        let id = simulation.submit(request);
        simulation.finish();
        assert_eq!(simulation.clients[&id].cached_tokens, cached);
        assert_eq!(simulation.shard.positions_computed - before, length - cached);
    }
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    for config in [ROOMY, WITH_RECENT] {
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
    for config in [ROOMY, WITH_RECENT] {
        let mut simulation = Simulation::new(Config { num_blocks: 12, step_budget: 3, ..config });
        let cached = [false, true, false].map(|score_prompt| {
            let id = simulation.submit(Request { score_prompt, ..request(1, 41, 1) });
            simulation.finish();
            simulation.clients[&id].cached_tokens
        });
        assert_eq!(cached, [0, 0, 40]);
    }
}

#[test]
fn a_long_sequence_touches_no_more_recent_blocks_than_a_shorter_one() {
    let touched = [200, 400].map(|length| {
        let mut simulation = Simulation::new(Config { num_blocks: 128, ..WITH_RECENT });
        simulation.submit(request(1, length, length / 4));
        simulation.finish();
        simulation.shard.recent.keys().max().unwrap() / ROOMY.block_size + 1
    });
    // Two steps of two blocks, two blocks behind them, and two at each of three places to go on from.
    assert_eq!(touched[0], touched[1]);
    assert!(touched[0] <= 12, "{touched:?}");
}

#[test]
fn recent_blocks_are_kept_where_prompts_and_answers_end_and_where_they_have_parted() {
    let mut simulation = Simulation::new(WITH_RECENT);
    let mut run = |prompt: &[u32]| {
        let id = simulation.submit(request_for(prompt.to_vec(), 20));
        simulation.finish();
        let client = &simulation.clients[&id];
        (client.cached_tokens, client.answer.iter().map(|token| token.id).collect::<Vec<_>>())
    };
    let [first, second, third] = [0, 1, 2].map(|question| [vec![1; 40], vec![2, question], vec![0; 40]].concat());
    let (_, answer) = run(&first);
    assert_eq!(run(&second).0, 0);
    assert_eq!(run(&third).0, 40);
    assert_eq!(run(&first).0, 80);
    assert_eq!(run(&[first, answer].concat()).0, 100);
}

#[test]
fn another_question_on_a_long_document_hits() {
    for (question, hit) in [(6, 292), (100, 168)] {
        let mut simulation = Simulation::new(Config { num_blocks: 256, ..WITH_RECENT });
        let cached = [2, 3].map(|token| {
            let prompt = [vec![1; 300 - question], vec![token; question]].concat();
            let id = simulation.submit(request_for(prompt, 20));
            simulation.finish();
            simulation.clients[&id].cached_tokens
        });
        assert_eq!(cached, [0, hit]);
    }
}

#[test]
fn a_failed_sequence_leaves_nothing_in_the_prefix_cache() {
    let mut simulation = Simulation::new(Config { step_budget: 4, ..ROOMY });
    let faulty = simulation.submit(seeded(FAULTY_SEED, request(1, 13, 5)));
    simulation.finish();
    let next = simulation.submit(request(1, 13, 5));
    simulation.finish();
    assert_eq!(simulation.clients[&faulty].state, State::Failed);
    assert_eq!(simulation.clients[&next].cached_tokens, 0);
}

#[test]
fn a_prompt_preempted_while_being_scored_loses_and_repeats_no_score() {
    for steps_in_flight in [1, 2] {
        let config = Config { block_size: 2, num_blocks: 12, step_budget: 2, steps_in_flight, ..ROOMY };
        let mut simulation = Simulation::new(config);
        simulation.submit(request(1, 1, 22));
        simulation.submit(Request { score_prompt: true, ..request(2, 18, 2) });
        simulation.finish();
        assert!(simulation.shard.admissions > 2, "nothing was preempted");
    }
}

#[test]
fn accepted_drafts_save_steps() {
    let mut simulation = Simulation::new(Config { max_drafts: 3, ..ROOMY });
    simulation.submit(seeded(LUCKY_SEED, request(1, 3, 42)));
    simulation.finish();
    assert_eq!(simulation.shard.steps, 1 + 40 / 4 + 1);
}

#[test]
fn rejected_drafts_leave_two_steps_in_flight() {
    let mut simulation = Simulation::new(Config { max_drafts: 7, ..ROOMY });
    simulation.submit(seeded(UNLUCKY_SEED, request(1, 3, 20)));
    assert!(simulation.plan());
    for _ in 1..20 {
        assert!(simulation.plan() && simulation.commit());
    }
    simulation.finish();
    assert_eq!(simulation.shard.steps, 20);
}

#[test]
fn drafts_preempt_nobody_from_a_cache_that_just_holds_the_answers() {
    for block_size in [1, 2, 4] {
        let config = Config { block_size, num_blocks: 48 / block_size, max_drafts: 7, ..ROOMY };
        let mut simulation = Simulation::new(config);
        simulation.submit(seeded(UNLUCKY_SEED, request(1, 2, 23)));
        simulation.submit(seeded(LUCKY_SEED, request(2, 2, 23)));
        simulation.finish();
        assert_eq!(simulation.shard.admissions, 2);
    }
}

#[test]
fn a_failure_among_drafts_comes_after_their_tokens_and_never_after_the_end() {
    for (stop_token_ids, fails) in [(vec![], true), (vec![2], false)] {
        let mut scheduler = Scheduler::new(Config { max_drafts: 3, ..ROOMY });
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

#[test]
fn a_reply_that_does_not_match_its_step_is_an_error() {
    let mut scheduler = Scheduler::new(ROOMY);
    assert!(scheduler.commit(StepReply::default()).is_err());
    scheduler.submit(request(1, 3, 1));
    scheduler.plan().unwrap();
    let without_a_token = StepReply { step_id: 0, results: vec![ChunkResult::default()], ..Default::default() };
    assert!(scheduler.commit(without_a_token).is_err());
}
