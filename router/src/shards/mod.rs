//! The link to the shard processes, and the loop that keeps them busy.

mod client;
mod compiler;
mod step_loop;

pub use client::Shards;
pub use compiler::Compiler;
pub use step_loop::{Queue, step_loop};
