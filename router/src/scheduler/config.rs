//! The scheduler's configuration.

/// The KV cache's size, as the shards report it, and the operator's limits on a step.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The number of tokens in a KV cache block.
    pub block_size: usize,
    /// The number of full-attention blocks.
    pub num_blocks: usize,
    /// How many sliding-window blocks before its own a position may read, or 0 if the model has no sliding window.
    pub window_blocks: usize,
    /// The number of sliding-window blocks. If the model uses them, it must exceed `window_blocks`.
    pub num_sliding_window_blocks: usize,
    /// The maximum number of tokens that one step computes, draft tokens included.
    pub token_budget: usize,
    /// The maximum number of steps that are planned and not yet committed.
    pub max_steps_in_flight: usize,
    /// The maximum number of draft tokens that a sequence verifies in one step.
    pub max_drafts: usize,
    /// The maximum number of sequences that run at once.
    pub max_running: usize,
    pub enable_prefix_caching: bool,
}
