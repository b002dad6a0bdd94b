//! The paged KV cache's bookkeeping. The shards hold the tensors; the router decides which block holds what.
//!
//! - `manager`: the KV cache manager, through which the scheduler takes and frees a sequence's blocks.
//! - `block_table`: the blocks of one sequence.
//! - `block_pool`: allocation and reference counts. `BlockPool::evict` is where a cached block is evicted.
//! - `prefix_cache`: block hashes, and the index from a hash to its block.
//! - `eviction`: the order in which cached blocks are evicted.
//! - `external`: prefix hits whose blocks must first be loaded through a KV connector.
//!
//! When nothing is left to evict, `scheduler::preemption` takes blocks from running sequences.
//!
//! Every `block_size` positions of a sequence have a *full-attention* block, which all later positions may read. A
//! model with sliding-window layers also gives them a *sliding-window* block from a second pool. Only the positions of
//! that block and of the next `window_blocks` blocks read it, so it is freed once the window has passed.

mod block_pool;
mod block_table;
mod eviction;
mod external;
mod manager;
mod prefix_cache;

pub use self::block_pool::BlockUsage;
pub use self::block_table::BlockTable;
pub use self::external::{ExternalHit, Pool, TableEntry};
pub use self::manager::{KvCacheManager, PrefixHit};
pub use self::prefix_cache::BlockHash;

/// A block's index in the shards' KV cache tensors.
pub type BlockId = u32;
