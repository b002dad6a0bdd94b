//! The errors that keep a generation from starting or finishing.

use super::overflow::Overflow;
use crate::limits::MAX_UNREAD_TOKENS;

/// A generation error. TGI's clients match on these messages, so they keep TGI's wording.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{parameter}` {rule}")]
    Invalid { parameter: &'static str, rule: String },
    #[error(transparent)]
    TooLong(#[from] Overflow),
    #[error("Model is overloaded")]
    Overloaded,
    #[error("Request failed during generation: {0}")]
    Failed(String),
    #[error("Incomplete generation: the server has lost a shard, or could wait no longer to stop")]
    Interrupted,
    #[error("Incomplete generation: the client fell {MAX_UNREAD_TOKENS} tokens behind in reading it")]
    ClientTooSlow,
}

impl Error {
    pub fn invalid(parameter: &'static str, rule: impl Into<String>) -> Self {
        Self::Invalid { parameter, rule: rule.into() }
    }
}
