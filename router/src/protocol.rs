//! The messages and the client generated from `proto/shard.proto`.

tonic::include_proto!("benthic");

impl Chunk {
    /// How many tokens it yields if every draft is made and accepted.
    pub fn most_sampled(&self) -> usize {
        usize::from(self.sample) + self.max_drafts as usize
    }
}
