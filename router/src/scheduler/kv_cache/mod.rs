//! The KV cache's bookkeeping.

pub mod block_pool;
pub mod manager;
