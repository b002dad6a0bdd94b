//! The block table: the map from a sequence's positions to KV cache blocks.

use super::BlockId;

/// The block table of one running sequence. Entry `i` of each list holds the positions from `i * block_size`.
///
/// Only the KV cache manager changes it, since each entry stands for a reference in a block pool.
#[derive(Default)]
pub struct BlockTable {
    pub(super) full: Vec<BlockId>,
    /// This list is as long as `full`, or empty if the model has no sliding window.
    pub(super) sliding_window: Vec<BlockId>,
    /// The number of leading `sliding_window` entries that the window has passed. They hold no reference.
    pub(super) num_out_of_window: usize,
    /// The lengths, in blocks, at which a later sequence's prefix hit on this one is likely to end.
    pub(super) likely_hit_lengths: [usize; 5],
}

impl BlockTable {
    pub fn len(&self) -> usize {
        self.full.len()
    }

    pub fn full_blocks(&self) -> &[BlockId] {
        &self.full
    }

    pub fn sliding_window_blocks(&self) -> &[BlockId] {
        &self.sliding_window
    }
}
