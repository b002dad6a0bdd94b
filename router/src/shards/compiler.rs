//! Checks a grammar, beside the steps and without holding them up.

use anyhow::{Result, anyhow};

use super::connection::Client;
use crate::protocol::CompileRequest;

/// It calls rank 0, which has a thread for each slot and its own deadlines.
pub struct Compiler(pub(super) Client);

impl Compiler {
    /// Why the grammar is refused, if it is. An error means that the shard could not tell.
    pub async fn compile(&self, grammar: &str) -> Result<Option<String>> {
        let reply = self.0.clone().compile(CompileRequest { grammar: grammar.into() }).await;
        Ok(reply.map_err(|status| anyhow!("{}", status.message()))?.into_inner().error)
    }
}
