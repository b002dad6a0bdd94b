//! The link to the shard processes, and the loop that keeps them busy.

mod client;
mod compiler;
mod connection;
mod record;
mod step_loop;
mod watchdog;

pub use client::Shards;
pub use compiler::Compiler;
pub use step_loop::{Queue, step_loop};
