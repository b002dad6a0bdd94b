//! The protobuf messages and the gRPC client, generated from `proto/shard.proto`.

tonic::include_proto!("benthic");

impl Chunk {
    /// The number of tokens that the chunk yields if all its draft tokens are proposed and accepted.
    pub fn max_sampled_tokens(&self) -> usize {
        if self.sample { 1 + self.max_drafts as usize } else { 0 }
    }
}
