//! The scheduler's part in speculative decoding: it gives a step's spare budget and blocks to draft tokens.
//!
//! The shards propose the drafts, because they know a sequence's last tokens before the router does. The scheduler only
//! reserves slots for them, and takes back the slots of those that were rejected or never proposed.

use super::Scheduler;
use crate::protocol::Chunk;

impl Scheduler {
    /// Shares `budget` evenly among the decode chunks, which must be in the order of `self.running`.
    pub(super) fn plan_drafts(&mut self, chunks: &mut [Chunk], mut budget: usize) {
        let decode_chunks: Vec<_> = chunks.iter_mut().filter(|chunk| chunk.sample && chunk.length == 1).collect();
        if decode_chunks.is_empty() {
            return;
        }
        let drafts_per_chunk = self.config.max_drafts.min(budget.div_ceil(decode_chunks.len()));
        // As on admission, each running sequence keeps a block to grow into.
        let num_reserved_blocks = self.running.len();
        let mut sequences = self.running.iter_mut();
        for chunk in decode_chunks {
            let running =
                sequences.find(|running| running.sequence.id == chunk.sequence_id).expect("it was just planned");
            let num_spare_blocks = self.kv_cache.num_available_blocks().saturating_sub(num_reserved_blocks);
            let num_drafts = drafts_per_chunk.min(budget).min(running.max_drafts(num_spare_blocks));
            running.plan_drafts(chunk, num_drafts, &mut self.kv_cache);
            budget -= num_drafts;
        }
    }
}
