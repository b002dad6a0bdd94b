//! Why a generation did not start, or did not finish.

use crate::limits::MAX_UNREAD_TOKENS;

/// Callers of TGI match on these messages, so they are worded as its are.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{parameter}` {rule}")]
    Invalid { parameter: &'static str, rule: String },
    #[error("`inputs` must have less than {cap} tokens. Given: {given}")]
    InputTooLong { cap: usize, given: usize },
    #[error("`inputs` must have less than {cap} tokens. Given: {least} or more")]
    InputFarTooLong { cap: usize, least: usize },
    #[error(
        "`inputs` tokens + `max_new_tokens` must be <= {cap}. \
         Given: {given} `inputs` tokens and {new} `max_new_tokens`"
    )]
    TotalTooLong { cap: usize, given: usize, new: usize },
    #[error("Model is overloaded")]
    Overloaded,
    #[error("Request failed during generation: {0}")]
    Failed(String),
    #[error("Incomplete generation: the server has lost a shard, or could wait no longer to stop")]
    Interrupted,
    #[error("Incomplete generation: the client fell {MAX_UNREAD_TOKENS} tokens behind in reading it")]
    Unread,
}

impl Error {
    pub fn invalid(parameter: &'static str, rule: impl Into<String>) -> Self {
        Self::Invalid { parameter, rule: rule.into() }
    }
}
