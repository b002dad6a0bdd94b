//! The rules for the length of a prompt and its answer, and the ways in which a request can break them.

use crate::limits::TokenLimits;

/// An oversized `max_new_tokens` is clamped, not refused, if this many new tokens still fit. TGI's clients rely on it,
/// and so do agents, which send one large limit with every prompt.
const MIN_CLAMPED_NEW_TOKENS: usize = 1024;

/// A request that does not fit in the context. TGI's clients match on these messages, so they keep TGI's wording.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Overflow {
    #[error("`inputs` must have less than {} tokens. Given: {prompt_length}", limits.input)]
    Prompt { limits: TokenLimits, prompt_length: usize },
    /// The prompt was refused before it was fully tokenised, so only a lower bound on its length is certain.
    #[error("`inputs` must have less than {} tokens. Given: {min_tokens} or more", limits.input)]
    UncountedPrompt { limits: TokenLimits, min_tokens: usize, estimate: usize },
    #[error(
        "`inputs` tokens + `max_new_tokens` must be <= {}. \
         Given: {prompt_length} `inputs` tokens and {max_new_tokens} `max_new_tokens`",
        limits.total
    )]
    Total { limits: TokenLimits, prompt_length: usize, max_new_tokens: usize },
}

impl Overflow {
    /// The longest prompt that leaves enough of the context for an answer of up to `max_new_tokens`.
    pub fn max_prompt_length(limits: TokenLimits, max_new_tokens: usize) -> usize {
        limits.total.saturating_sub(max_new_tokens.min(MIN_CLAMPED_NEW_TOKENS))
    }

    /// Blames the prompt alone if no answer, however short, would fit. TGI blames the sum even then.
    pub fn without_answer_if_prompt_is_over(self) -> Self {
        match self {
            Self::Total { limits, prompt_length, .. } if prompt_length > limits.input => {
                Self::Prompt { limits, prompt_length }
            }
            _ => self,
        }
    }
}

/// Checks the length of a prompt that is not empty, and returns the number of tokens that may be generated after it.
pub(super) fn resolve_max_new_tokens(
    limits: TokenLimits,
    prompt_length: usize,
    requested: Option<usize>,
) -> Result<usize, Overflow> {
    if let Some(max_new_tokens) = requested
        && prompt_length > Overflow::max_prompt_length(limits, max_new_tokens)
    {
        return Err(Overflow::Total { limits, prompt_length, max_new_tokens });
    }
    if prompt_length > limits.input {
        return Err(Overflow::Prompt { limits, prompt_length });
    }
    Ok(requested.unwrap_or(usize::MAX).min(limits.total - prompt_length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_new_tokens_is_clamped_or_refused_as_in_tgi() {
        let limits = TokenLimits { input: 1500, total: 2000 };
        let resolve = |prompt_length, requested| resolve_max_new_tokens(limits, prompt_length, requested);
        assert_eq!(resolve(1500, None), Ok(500));
        assert_eq!(resolve(1500, Some(500)), Ok(500));
        assert_eq!(resolve(976, Some(usize::MAX)), Ok(1024));
        assert_eq!(resolve(977, Some(5000)), Err(Overflow::Total { limits, prompt_length: 977, max_new_tokens: 5000 }));
        assert_eq!(resolve(1501, Some(1)), Err(Overflow::Prompt { limits, prompt_length: 1501 }));
        assert_eq!(resolve(9999, None), Err(Overflow::Prompt { limits, prompt_length: 9999 }));
    }
}
