//! Tests of what the KV connector saves. `random_traffic` tests that it never changes an output.

use super::fake_disk::FakeDisk;
use super::fake_shard::FAILING_SEED;
use super::simulation::{Simulation, State};
use super::{DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG, request, request_for, with_seed};
use crate::scheduler::kv_cache::{BlockHash, Pool};
use crate::scheduler::{Config, Request};

/// This has ten full blocks, and one more token.
fn document() -> Request {
    request(1, 41, 1)
}

/// The key of the document's full-attention block `index`.
fn key(index: usize) -> Vec<u8> {
    let hash = (0..=index).fold(BlockHash::root(&[0; 32]), |hash, _| hash.child(&[1; 4]));
    hash.key(Pool::Full).to_vec()
}

/// A server of two ranks that served the document before a restart.
fn restarted(config: Config) -> Simulation {
    let mut simulation = Simulation::with_disks(config, vec![FakeDisk::default(), FakeDisk::default()]);
    simulation.submit(document());
    simulation.restart();
    simulation
}

fn cached_tokens(simulation: &mut Simulation, request: Request) -> usize {
    let id = simulation.submit(request);
    simulation.finish();
    simulation.clients[&id].cached_tokens
}

#[test]
fn a_prefix_survives_a_restart_and_an_eviction() {
    for config in [DEFAULT_CONFIG, SLIDING_WINDOW_CONFIG] {
        let mut simulation = restarted(Config { num_blocks: 11, ..config });
        assert_eq!(cached_tokens(&mut simulation, document()), 40);
        assert_eq!(simulation.shard.num_computed_tokens, 1);
        assert_eq!(cached_tokens(&mut simulation, request(2, 43, 1)), 0);
        assert_eq!(cached_tokens(&mut simulation, document()), 40);
        assert_eq!(simulation.scheduler.stats().num_loaded_tokens, 80);
    }
}

#[test]
fn another_salt_misses_and_a_scored_prompt_loads_nothing() {
    for request in [Request { cache_salt: [1; 32], ..document() }, Request { score_prompt: true, ..document() }] {
        let mut simulation = restarted(DEFAULT_CONFIG);
        assert_eq!(cached_tokens(&mut simulation, request), 0);
        assert_eq!(simulation.disks[0].num_loaded_blocks, 0);
    }
}

#[test]
fn a_hit_ends_at_the_first_block_that_any_rank_lacks() {
    let mut simulation = restarted(DEFAULT_CONFIG);
    simulation.disks[1].remove(key(6));
    simulation.restart();
    assert_eq!(cached_tokens(&mut simulation, document()), 24);
    assert_eq!(simulation.disks[0].num_loaded_blocks, 6);
}

#[test]
fn damaged_blocks_shorten_the_hit_once() {
    let mut simulation = restarted(DEFAULT_CONFIG);
    simulation.disks[1].files.extend([(key(3), None), (key(7), None)]);
    assert_eq!(cached_tokens(&mut simulation, document()), 12);
    simulation.restart();
    assert_eq!(cached_tokens(&mut simulation, document()), 40);
}

#[test]
fn a_hit_in_memory_restores_what_the_disk_has_lost() {
    let mut simulation = restarted(DEFAULT_CONFIG);
    cached_tokens(&mut simulation, document());
    simulation.disks[0].remove(key(0));
    cached_tokens(&mut simulation, document());
    simulation.restart();
    assert_eq!(cached_tokens(&mut simulation, document()), 40);
}

#[test]
fn sequences_that_share_a_prefix_load_it_once() {
    let mut simulation = restarted(DEFAULT_CONFIG);
    let mut choices = document();
    choices.prompts[0].seeds = vec![0, 1, 2];
    for request in [choices, document(), document()] {
        simulation.submit(request);
    }
    simulation.finish();
    assert!(simulation.clients.values().all(|client| client.cached_tokens == 40));
    assert_eq!(simulation.disks[0].num_loaded_blocks, 10);
}

#[test]
fn other_requests_run_while_a_load_waits_for_the_disk() {
    let mut simulation = restarted(DEFAULT_CONFIG);
    let loading = simulation.submit(document());
    let other = simulation.submit(request(2, 30, 8));
    while simulation.plan() | simulation.commit() {}
    assert_eq!(
        (simulation.clients[&loading].state, simulation.clients[&other].state),
        (State::Waiting, State::Finished)
    );

    simulation.cancel(loading);
    while simulation.plan() | simulation.commit() {}
    assert!(simulation.disks[0].loads.is_empty());
    assert_eq!(simulation.scheduler.stats().blocks.held, 0);
}

#[test]
fn a_prompt_on_disk_does_not_wait_for_a_shorter_one_that_is_not() {
    let mut simulation = restarted(Config { token_budget: 2, ..DEFAULT_CONFIG });
    let cold = simulation.submit(request(2, 30, 1));
    let on_disk = simulation.submit(document());
    simulation.steps_to_finish(on_disk);
    assert_eq!(simulation.clients[&cold].state, State::Started);
}

#[test]
fn a_failed_sequences_blocks_leave_the_disk() {
    let mut simulation = restarted(SLIDING_WINDOW_CONFIG);
    cached_tokens(&mut simulation, with_seed(FAILING_SEED, document()));
    assert!(simulation.disks.iter().all(|disk| disk.files.is_empty()));
}

#[test]
fn only_likely_windows_are_stored_and_the_next_turn_hits() {
    let mut simulation = Simulation::with_disks(SLIDING_WINDOW_CONFIG, vec![FakeDisk::default()]);
    let id = simulation.submit(request(1, 81, 40));
    simulation.finish();
    let answer = simulation.clients[&id].output.iter().map(|token| token.id);
    let next_turn = [1; 81].into_iter().chain(answer).chain([2; 5]).collect();
    simulation.restart();
    // The windows are those at the prompt's end, one window before it, and at the answer's end.
    assert_eq!(simulation.disks[0].files.len(), 30 + 3 * 2);
    assert_eq!(cached_tokens(&mut simulation, request_for(next_turn, 1)), 120);
}

#[test]
fn the_window_where_a_prompt_diverged_from_the_disk_is_stored() {
    let mut simulation = restarted(SLIDING_WINDOW_CONFIG);
    let diverging = |token| request_for([vec![1; 16], vec![token; 40]].concat(), 1);
    assert_eq!(cached_tokens(&mut simulation, diverging(0)), 0);
    simulation.restart();
    assert_eq!(cached_tokens(&mut simulation, diverging(2)), 16);
}
