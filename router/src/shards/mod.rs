//! The gRPC client of the shard processes, one for each rank. `proto/shard.proto` defines the calls.

mod client;
mod compiler;
mod connection;
mod rank_metrics;
mod watchdog;

pub use self::client::{CheckpointChanged, ShardMessage, Shards};
pub use self::compiler::{CompileResult, GrammarCompiler};
