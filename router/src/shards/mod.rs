//! The gRPC client of the shard processes.

mod client;
mod compiler;
mod connection;
mod watchdog;

pub use client::Shards;
pub use compiler::Compiler;
