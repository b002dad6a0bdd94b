//! Lends what a step leaves over, of its budget and of the cache, to drafts.
//!
//! The shards make the drafts, since they know a sequence's last tokens before we do. So the
//! scheduler only sets aside room, and takes back what was not filled.

use super::kv_cache::manager::Cache;
use super::running::Running;
use crate::protocol::Chunk;

/// Lets each decoding chunk have up to `max_drafts`. They are in the order of `running`.
pub fn allow(max_drafts: usize, mut budget: usize, chunks: &mut [Chunk], running: &mut [Running], cache: &mut Cache) {
    let decoding: Vec<_> = chunks.iter_mut().filter(|chunk| chunk.sample && chunk.length == 1).collect();
    let share = max_drafts.min(budget.div_ceil(decoding.len().max(1)));
    // As on admission, a block is left for each sequence to grow into.
    let reserved = running.len();
    let mut running = running.iter_mut();
    for chunk in decoding {
        let owner = running.find(|owner| owner.sequence.id == chunk.sequence_id).expect("it was just planned");
        let count = share.min(budget).min(owner.room_for_drafts(cache.room().saturating_sub(reserved)));
        owner.plan_drafts(chunk, count, cache);
        budget -= count;
    }
}
