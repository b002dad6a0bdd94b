//! The errors that keep a generation from starting or finishing.

use crate::limits::MAX_UNREAD_TOKENS;

/// A generation error. TGI's clients match on these messages, so they keep TGI's wording.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{parameter}` {rule}")]
    Invalid { parameter: &'static str, rule: String },
    #[error("`inputs` must have less than {max_tokens} tokens. Given: {prompt_length}")]
    InputTooLong { max_tokens: usize, prompt_length: usize },
    /// The prompt was refused before it was fully tokenised, so only a lower bound on its length is known.
    #[error("`inputs` must have less than {max_tokens} tokens. Given: {min_tokens} or more")]
    InputFarTooLong { max_tokens: usize, min_tokens: usize },
    #[error(
        "`inputs` tokens + `max_new_tokens` must be <= {max_tokens}. \
         Given: {prompt_length} `inputs` tokens and {max_new_tokens} `max_new_tokens`"
    )]
    TotalTooLong { max_tokens: usize, prompt_length: usize, max_new_tokens: usize },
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
