//! Readies a grammar on every rank, beside the steps and without holding them up.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::connection::Client;
use crate::protocol::CompileRequest;

/// Each call holds one of a shard's threads.
const MAX_CALLS: usize = 8;

pub struct Compiler {
    ranks: Vec<Client>,
    calls: Arc<Semaphore>,
}

impl Compiler {
    pub(super) fn new(ranks: Vec<Client>) -> Self {
        Self { ranks, calls: Arc::new(Semaphore::new(MAX_CALLS)) }
    }

    /// Why the grammar is refused, if it is. An error means that a shard could not be asked.
    pub async fn compile(&self, grammar: &str) -> Result<Option<String>> {
        let permit = self.calls.clone().acquire_owned().await?;
        let calls = try_join_all(self.ranks.iter().cloned().map(|mut rank| {
            let request = CompileRequest { grammar: grammar.into() };
            async move { rank.compile(request).await }
        }));
        // Spawned, as the shards' threads stay busy even if the client leaves.
        let replies = tokio::spawn(async move {
            let _permit = permit;
            calls.await
        });
        Ok(replies.await??.into_iter().find_map(|reply| reply.into_inner().error))
    }
}
