//! The scheduler's tests. Most run it against `fake_shard` in a `Simulation`, which checks every output and block.

mod connector;
mod drafts;
mod fairness;
mod fake_disk;
mod fake_shard;
mod prefix_cache;
mod random_traffic;
mod simulation;
mod steps;

use super::{Config, Prompt, Request};

const DEFAULT_CONFIG: Config = Config {
    block_size: 4,
    num_blocks: 64,
    window_blocks: 0,
    num_sliding_window_blocks: 0,
    token_budget: 64,
    max_steps_in_flight: 2,
    max_drafts: 0,
    max_running: usize::MAX,
    enable_prefix_caching: true,
};

const SLIDING_WINDOW_CONFIG: Config =
    Config { window_blocks: 2, num_sliding_window_blocks: 64, token_budget: 8, ..DEFAULT_CONFIG };

fn request_for(tokens: Vec<u32>, max_new_tokens: usize) -> Request {
    Request { prompts: vec![Prompt { tokens, max_new_tokens, seeds: vec![0] }], ..Default::default() }
}

/// A request whose prompt is one token repeated.
fn request(token: u32, prompt_length: usize, max_new_tokens: usize) -> Request {
    request_for(vec![token; prompt_length], max_new_tokens)
}

fn with_seed(seed: u64, mut request: Request) -> Request {
    request.prompts[0].seeds = vec![seed];
    request
}
