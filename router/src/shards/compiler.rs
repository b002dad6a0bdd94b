//! The client of the `Compile` call, which validates a structured-output grammar without delaying the steps.

use anyhow::{Result, anyhow};

use super::connection::Client;
use crate::protocol::CompileRequest;

/// A handle that compiles grammars on rank 0.
///
/// It needs no limit or timeout of its own: the shard has a thread for each concurrent request, and its own deadlines.
pub struct GrammarCompiler(pub(super) Client);

/// The shard's verdict on a grammar.
pub enum CompileResult {
    Accepted,
    /// The grammar is at fault, for this reason.
    Refused(String),
}

impl GrammarCompiler {
    /// An error means that the shard reached no verdict.
    pub async fn compile(&self, grammar: &str) -> Result<CompileResult> {
        let mut client = self.0.clone();
        let request = CompileRequest { grammar: grammar.into() };
        let reply = client.compile(request).await.map_err(|status| anyhow!("{}", status.message()))?;
        Ok(reply.into_inner().error.map_or(CompileResult::Accepted, CompileResult::Refused))
    }
}
