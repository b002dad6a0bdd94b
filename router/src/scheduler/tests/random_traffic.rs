//! Property tests: random arrivals, cancellations, failures and draft tokens on a small KV cache.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::fake_disk::FakeDisk;
use super::fake_shard::{FAILING_SEED, VOCAB_SIZE};
use super::simulation::Simulation;
use super::{DEFAULT_CONFIG, request};
use crate::scheduler::group::MAX_OVERTAKES;
use crate::scheduler::{Config, Prompt, Request, SequenceId};

#[derive(Clone, Debug)]
enum Action {
    Submit(Box<Request>),
    Cancel(SequenceId),
    Plan,
    Commit,
}

/// What one rank's disk does next. A file is chosen by its place among the rank's files.
#[derive(Clone, Debug)]
enum DiskAction {
    Write,
    Load,
    Report,
    Evict(Index),
    Damage(Index),
}

fn apply(simulation: &mut Simulation, action: Action) {
    match action {
        Action::Submit(request) => _ = simulation.submit(*request),
        Action::Cancel(id) => simulation.cancel(id),
        Action::Plan => _ = simulation.plan(),
        Action::Commit => _ = simulation.commit(),
    }
}

fn apply_to_disk(simulation: &mut Simulation, rank: usize, action: DiskAction) {
    let disk = &mut simulation.disks[rank];
    let keys = Vec::from_iter(disk.files.keys().cloned());
    match action {
        DiskAction::Write => disk.write(&simulation.shard.cache),
        DiskAction::Load => disk.load(&mut simulation.shard.cache),
        DiskAction::Report => while simulation.report(rank) {},
        DiskAction::Evict(_) | DiskAction::Damage(_) if keys.is_empty() => {}
        DiskAction::Evict(file) => disk.remove(file.get(&keys).clone()),
        DiskAction::Damage(file) => _ = disk.files.insert(file.get(&keys).clone(), None),
    }
}

prop_compose! {
    /// The KV cache holds from barely one request to a few, so that evictions and preemptions are frequent.
    fn any_config()(
        block_size in 1..=5_usize,
        num_cache_tokens in 32..80_usize,
        token_budget in 1..24_usize,
        max_steps_in_flight in 1..=2_usize,
        max_drafts in prop_oneof![Just(0), 1..8_usize],
        max_running in 1..12_usize,
        enable_prefix_caching in prop::bool::weighted(0.9),
        (window_blocks, num_spare_blocks) in prop_oneof![Just((0, 0)), (1..=3_usize, 1..16_usize)],
    ) -> Config {
        Config {
            block_size,
            num_blocks: num_cache_tokens.div_ceil(block_size),
            window_blocks,
            num_sliding_window_blocks: window_blocks + num_spare_blocks,
            token_budget,
            max_steps_in_flight,
            max_drafts,
            max_running,
            enable_prefix_caching,
        }
    }
}

prop_compose! {
    /// A prompt that starts with one of a few common prefixes. With its output, it has at most 32 tokens.
    fn any_prompt()(
        prefix_token in 0..VOCAB_SIZE,
        prefix_length in 0..12_usize,
        rest in vec(0..VOCAB_SIZE, 1..6),
        max_new_tokens in 0..=16_usize,
        seeds in prop_oneof![vec(0..=FAILING_SEED, 1), vec(0..=FAILING_SEED, 2..5)],
    ) -> Prompt {
        Prompt { tokens: [vec![prefix_token; prefix_length], rest].concat(), max_new_tokens, seeds }
    }
}

prop_compose! {
    fn any_request()(
        prompts in prop_oneof![3 => vec(any_prompt(), 1), 1 => vec(any_prompt(), 2..4)],
        stop in prop::option::weighted(0.3, 0..VOCAB_SIZE),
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

fn any_disk_action() -> impl Strategy<Value = DiskAction> {
    prop_oneof![
        2 => Just(DiskAction::Write),
        4 => Just(DiskAction::Load),
        4 => Just(DiskAction::Report),
        1 => any::<Index>().prop_map(DiskAction::Evict),
        1 => any::<Index>().prop_map(DiskAction::Damage),
    ]
}

proptest! {
    #![proptest_config(crate::fixed_seed(1200))]

    #[test]
    fn any_traffic_gives_each_request_the_output_it_gets_alone(
        config in any_config(),
        actions in vec(any_action(), 0..150),
    ) {
        let mut simulation = Simulation::new(config);
        for action in actions {
            apply(&mut simulation, action);
        }
        simulation.finish();
    }
}

proptest! {
    #![proptest_config(crate::fixed_seed(500))]

    #[test]
    fn late_and_faulty_disks_change_no_output(
        config in any_config(),
        world_size in 1..=3_usize,
        runs in vec(vec((any_action(), any::<Index>(), any_disk_action()), 0..100), 2),
    ) {
        let config = Config { enable_prefix_caching: true, ..config };
        let mut simulation = Simulation::with_disks(config, (0..world_size).map(|_| FakeDisk::default()).collect());
        for actions in runs {
            for (action, rank, disk_action) in actions {
                apply(&mut simulation, action);
                apply_to_disk(&mut simulation, rank.index(world_size), disk_action);
            }
            simulation.restart();
        }
    }
}

proptest! {
    #![proptest_config(crate::fixed_seed(200))]

    #[test]
    fn a_request_that_waits_only_for_blocks_is_overtaken_at_most_max_overtakes_times(
        arrivals in vec((0..3u32, prop_oneof![9 => 1..6usize, 1 => 30..56usize], 1..8usize, any::<bool>()), 0..120),
    ) {
        // The budget covers the whole cache twice, so no request waits for either half of it.
        let mut simulation = Simulation::new(Config { num_blocks: 16, token_budget: 256, ..DEFAULT_CONFIG });
        for (token, prompt_length, max_new_tokens, runs_a_step) in arrivals {
            simulation.submit(request(token, prompt_length, max_new_tokens));
            if runs_a_step {
                simulation.step();
            }
        }
        simulation.finish();
        prop_assert!(simulation.clients.values().all(|client| client.num_overtakes <= MAX_OVERTAKES));
    }
}
