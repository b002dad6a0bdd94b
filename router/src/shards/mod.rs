//! The gRPC client of the shard processes, one for each rank. `proto/shard.proto` defines the calls.

mod client;
mod compiler;
mod connection;
mod expert_cache;
mod watchdog;

pub use self::client::{CheckpointChanged, Shards};
pub use self::compiler::{CompileResult, GrammarCompiler};
