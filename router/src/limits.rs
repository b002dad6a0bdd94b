//! Limits on a request: the fixed ones, those that an operator sets, and those that follow from the model.

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::protocol::InfoReply;

/// The most bytes in one stop string.
pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_STOP_TOKEN_IDS: usize = 1024;
pub const MAX_LOGIT_BIASES: usize = 10_000;
/// The most bytes in a request's `model` field.
pub const MAX_MODEL_BYTES: usize = 1024;
/// The most choices in a request, which is prompts × `n`. With `n` = 1 there may be more prompts than this.
pub const MAX_CHOICES: usize = 128;
pub const MAX_TOOLS: usize = 1024;
pub const MAX_TOOL_NAME_BYTES: usize = 256;
/// The most bytes in all of a request's schemas together, or in its regex.
pub const MAX_GRAMMAR_BYTES: usize = 500_000;
/// The most tokens for a route that only tokenises, unless the model takes longer prompts. A full-size body of prose
/// has fewer.
pub const MAX_LISTED_TOKENS: usize = 500_000;
/// The most prompt tokens that an answer may echo, over all its choices.
pub const MAX_ECHOED_TOKENS: usize = 1_000_000;
/// The most log-probabilities of prompt tokens in an answer, over all its choices.
pub const MAX_PROMPT_SCORES: usize = 5_000_000;
/// The most tokens by which a generation may run ahead of its reader, beyond what the connection buffers.
pub const MAX_UNREAD_TOKENS: usize = 4096;

/// The defaults of the router's flags, as a JSON object. The launcher reads the same file for its own `--help`.
const FLAG_DEFAULTS: &str = include_str!("../../server/text_generation_server/launcher/args/router_defaults.json");

/// The limits on a request that an operator sets by flags. Each field's doc comment is its text in `--help`.
#[derive(Clone, Copy, clap::Args)]
pub struct RequestLimits {
    /// The most bytes in a request's body.
    #[arg(long, default_value_t = flag_default("payload_limit"), value_parser = at_least(1))]
    pub payload_limit: usize,
    /// The largest best_of.
    #[arg(long, default_value_t = flag_default("max_best_of"), value_parser = at_least(0))]
    pub max_best_of: usize,
    /// The most stop strings.
    #[arg(long, default_value_t = flag_default("max_stop_sequences"), value_parser = at_least(0))]
    pub max_stop_sequences: usize,
    /// The most alternatives to list for a token.
    #[arg(long, default_value_t = flag_default("max_top_n_tokens"))]
    pub max_top_n_tokens: u32,
    /// The most prompts in one request.
    #[arg(long, default_value_t = flag_default("max_client_batch_size"), value_parser = at_least(1))]
    pub max_client_batch_size: usize,
    /// How many requests are rendered and tokenised at once.
    #[arg(long, default_value_t = flag_default("validation_workers"), value_parser = at_least(1))]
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

/// Returns an entry of `router_defaults.json`. Panics if it is missing or has another type.
pub fn flag_default<T: DeserializeOwned>(name: &str) -> T {
    let defaults: Value = serde_json::from_str(FLAG_DEFAULTS).expect("router_defaults.json is JSON");
    T::deserialize(&defaults[name]).unwrap_or_else(|error| panic!("{name} in router_defaults.json: {error}"))
}

/// Returns a parser for a flag that takes an integer from `min` to `u32::MAX`.
pub fn at_least(min: u64) -> RangedU64ValueParser<usize> {
    (min..=u64::from(u32::MAX)).into()
}

/// The maximum lengths of a request, in tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLimits {
    /// The longest prompt.
    pub input: usize,
    /// The longest prompt and output together.
    pub total: usize,
}

impl TokenLimits {
    /// Checks the limits that flags gave against the model and the KV cache, and makes the others as large as possible.
    pub fn resolve(input: Option<usize>, total: Option<usize>, shard: &InfoReply) -> Result<Self> {
        let cache_size = cache_tokens(shard);
        let max_positions = shard.max_positions as usize;
        ensure!(cache_size >= 2, "the cache holds {cache_size} tokens: no memory is left for it");
        let max_servable = cache_size.min(max_positions);
        let total = match total {
            Some(total) => {
                let (reason, remedy) = if cache_size < max_positions {
                    ("the cache holds", ", or give the cache more memory")
                } else {
                    ("the model takes", "")
                };
                ensure!(total >= 2, "--max-total-tokens must be at least 2");
                ensure!(
                    total <= max_servable,
                    "--max-total-tokens is {total}, but {reason} {max_servable} tokens: \
                     set it to {max_servable} or less{remedy}"
                );
                total
            }
            None => max_servable,
        };
        let max_input = total.saturating_sub(1);
        let input = input.unwrap_or(max_input);
        ensure!(
            (1..total).contains(&input),
            "--max-input-tokens is {input}, but a request can have {total} tokens in all: \
             set it between 1 and {max_input}"
        );
        Ok(Self { input, total })
    }
}

/// Returns the capacity of the KV cache's full-attention blocks, in tokens.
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
    fn the_default_is_the_minimum_of_cache_and_model() {
        for (num_blocks, total) in [(10, 160), (99, 1000)] {
            let limits = TokenLimits::resolve(None, None, &shard(num_blocks)).unwrap();
            assert_eq!(limits, TokenLimits { input: total - 1, total });
        }
    }

    #[test]
    fn a_limit_that_cannot_be_served_says_what_would_work() {
        for (input, total, num_blocks, advice) in [
            (None, Some(161), 10, "the cache holds 160 tokens: set it to 160 or less"),
            (None, Some(1001), 99, "the model takes 1000 tokens: set it to 1000 or less"),
            (Some(160), None, 10, "between 1 and 159"),
            (Some(50), Some(50), 10, "between 1 and 49"),
        ] {
            let error = TokenLimits::resolve(input, total, &shard(num_blocks)).unwrap_err();
            assert!(error.to_string().contains(advice), "{error}");
        }
    }
}
