//! What one request may ask for. `RequestLimits` has the limits that an operator can change.

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;

use crate::protocol::InfoReply;

pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_STOP_TOKEN_IDS: usize = 1024;
pub const MAX_LOGIT_BIASES: usize = 10_000;
pub const MAX_MODEL_BYTES: usize = 1024;
/// Prompts times `n`, unless the prompts alone are more.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOOLS: usize = 1024;
pub const MAX_TOOL_NAME_BYTES: usize = 256;
/// All of a request's schemas together, or its regex.
pub const MAX_GRAMMAR_BYTES: usize = 500_000;
/// The text of a route that only tokenises, unless the model takes more. A full body of prose has fewer.
pub const MAX_LISTED_TOKENS: usize = 500_000;
/// The prompts' tokens that an answer may repeat, over all its choices.
pub const MAX_ECHOED_TOKENS: usize = 1_000_000;
/// The log-probabilities that a request's scored prompts may put in its answer, over all its choices.
pub const MAX_PROMPT_SCORES: usize = 5_000_000;
/// How far a generation may run ahead of its reader, beyond what the connection holds.
pub const MAX_UNREAD_TOKENS: usize = 4096;

// What the operator lets one request ask for.
#[derive(Clone, Copy, clap::Args)]
pub struct RequestLimits {
    /// The most bytes in a request's body.
    #[arg(long, default_value_t = 2_000_000, value_parser = at_least(1))]
    pub payload_limit: usize,
    /// The largest best_of.
    #[arg(long, default_value_t = 2, value_parser = at_least(0))]
    pub max_best_of: usize,
    /// The most stop strings.
    #[arg(long, default_value_t = 32, value_parser = at_least(0))]
    pub max_stop_sequences: usize,
    /// The most alternatives to list for a token.
    #[arg(long, default_value_t = 20)]
    pub max_top_n_tokens: u32,
    /// The most prompts in one request.
    #[arg(long, default_value_t = 64, value_parser = at_least(1))]
    pub max_client_batch_size: usize,
    /// How many requests are rendered and tokenised at once.
    #[arg(long, default_value_t = 2, value_parser = at_least(1))]
    pub validation_workers: usize,
    /// Fill details.prefill when decoder_input_details asks for it.
    #[arg(long)]
    pub enable_prefill_logprobs: bool,
    /// Refuse every request that needs a grammar.
    #[arg(long)]
    pub disable_grammar_support: bool,
    /// Let a chat request's text spell out control tokens, and so forge turns. For trusted callers only.
    #[arg(long)]
    pub allow_control_tokens: bool,
}

pub fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    (least..=u64::from(u32::MAX)).into()
}

/// Lengths that the model and the cache can serve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLimits {
    pub input: usize,
    pub total: usize,
}

impl TokenLimits {
    /// Checks the limits that were given, and makes the others as large as they can be.
    pub fn resolve(
        input: Option<usize>,
        total: Option<usize>,
        shard: &InfoReply,
        model_max_length: Option<usize>,
    ) -> Result<Self> {
        let (cache, positions) = (cache_tokens(shard), shard.max_positions as usize);
        ensure!(cache >= 2, "the cache holds {cache} tokens: no memory is left for it");
        let servable = cache.min(positions);
        let (reason, remedy) = if cache < positions {
            ("the cache holds", ", or give the cache more memory")
        } else {
            ("the model takes", "")
        };
        if let Some(total) = total {
            ensure!(total >= 2, "--max-total-tokens must be at least 2");
            ensure!(
                total <= servable,
                "--max-total-tokens is {total}, but {reason} {servable} tokens: \
                 set it to {servable} or less{remedy}"
            );
        }
        // The tokenizer's length is only advice, which a limit that was asked for overrides.
        let advised = model_max_length.filter(|&length| length > input.unwrap_or(0));
        let total = total.unwrap_or(servable.min(advised.unwrap_or(usize::MAX)));
        let longest_input = total.saturating_sub(1);
        let input = input.unwrap_or(longest_input);
        ensure!(
            (1..total).contains(&input),
            "--max-input-tokens is {input}, but a request can have {total} tokens in all: \
             set it between 1 and {longest_input}"
        );
        Ok(Self { input, total })
    }
}

pub fn cache_tokens(shard: &InfoReply) -> usize {
    shard.num_blocks as usize * shard.block_size as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shard(num_blocks: u32) -> InfoReply {
        InfoReply { num_blocks, block_size: 16, max_positions: 1000, ..Default::default() }
    }

    #[test]
    fn the_default_is_the_least_of_cache_model_and_tokenizer() {
        for (blocks, advised, total) in [(10, None, 160), (99, None, 1000), (99, Some(500), 500)] {
            let limits = TokenLimits::resolve(None, None, &shard(blocks), advised).unwrap();
            assert_eq!(limits, TokenLimits { input: total - 1, total });
        }
    }

    #[test]
    fn a_given_limit_overrides_the_tokenizer() {
        let limits = TokenLimits::resolve(Some(700), None, &shard(99), Some(500)).unwrap();
        assert_eq!(limits, TokenLimits { input: 700, total: 1000 });
    }

    #[test]
    fn a_limit_that_cannot_be_served_says_what_would_work() {
        for (input, total, blocks, advice) in [
            (None, Some(161), 10, "the cache holds 160 tokens: set it to 160 or less"),
            (None, Some(1001), 99, "the model takes 1000 tokens: set it to 1000 or less"),
            (Some(160), None, 10, "between 1 and 159"),
            (Some(50), Some(50), 10, "between 1 and 49"),
        ] {
            let error = TokenLimits::resolve(input, total, &shard(blocks), None).unwrap_err();
            assert!(error.to_string().contains(advice), "{error}");
        }
    }
}
