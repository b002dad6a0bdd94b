//! Request validation: it turns prompts and options into a `Plan`, which the scheduler can safely run.

use super::error::Error;
use super::options::{Options, check_token_ids};
use super::overflow::resolve_max_new_tokens;
use crate::limits::{MAX_PROMPT_SCORES, RequestLimits, TokenLimits};
use crate::protocol::SamplingParams;
use crate::scheduler::{Prompt, Request};
use crate::text::Tokenizer;

/// The distance between the seeds of one prompt's choices. It is odd and irregular, which keeps them far apart.
const SEED_STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

/// A validated request, ready for `Generator::start`.
pub struct Plan {
    pub(super) request: Request,
    pub(super) options: Options,
}

impl Plan {
    /// The tokens of the first prompt, which in chat is the only one.
    pub fn first_prompt(&self) -> &[u32] {
        &self.request.prompts[0].tokens
    }

    /// Makes stop strings match anywhere in the text, for a route that returns a chat answer unparsed.
    pub fn with_raw_stop_strings(mut self) -> Self {
        self.options.stop_detector = None;
        self
    }

    /// Makes the request share cached prefixes only with requests that have the same salt. The default is all zeros.
    pub fn with_cache_salt(mut self, salt: [u8; 32]) -> Self {
        self.request.cache_salt = salt;
        self
    }
}

/// The model's properties and the operator's limits, against which a request is validated.
pub(super) struct Validator<'a> {
    pub tokenizer: &'a Tokenizer,
    pub token_limits: TokenLimits,
    pub request_limits: &'a RequestLimits,
    pub vocab_size: u32,
}

impl Validator<'_> {
    pub fn validate(&self, prompts: &[Vec<u32>], options: Options) -> Result<Plan, Error> {
        options.validate(self.vocab_size, self.request_limits)?;
        let stop_token_ids = self.stop_token_ids(&options);
        let num_choices = prompts.len() * options.choices;
        let mut allowed_token_ids = options.filter.allowed_ids(self.vocab_size, num_choices)?;
        let end_token_ids = self.end_token_ids(&options, &stop_token_ids);
        if !allowed_token_ids.is_empty() && options.grammar.is_some() {
            // A complete grammar allows nothing else.
            allowed_token_ids.extend(&end_token_ids);
        }
        let sampling = SamplingParams {
            min_tokens: options.min_tokens,
            end_token_ids,
            allowed_token_ids,
            bad_words: options.filter.encode_bad_words(self.tokenizer, self.vocab_size, num_choices)?,
            ..options.sampling.to_params(self.vocab_size)?
        };
        let prompts: Vec<_> =
            prompts.iter().map(|tokens| self.validate_prompt(tokens, &options)).collect::<Result<_, _>>()?;
        if options.score_prompt {
            check_num_prompt_logprobs(&prompts, &options)?;
        }
        let request = Request {
            prompts,
            stop_token_ids,
            score_prompt: options.score_prompt,
            sampling,
            grammar: options.grammar.as_ref().map(|grammar| grammar.lark.clone()),
            cache_salt: [0; 32],
        };
        Ok(Plan { request, options })
    }

    fn validate_prompt(&self, tokens: &[u32], options: &Options) -> Result<Prompt, Error> {
        if tokens.is_empty() {
            return Err(Error::invalid("prompt", "has no tokens"));
        }
        check_token_ids("prompt", tokens, self.vocab_size)?;
        let max_new_tokens = resolve_max_new_tokens(self.token_limits, tokens.len(), options.max_new_tokens)?;
        if options.min_tokens as usize > max_new_tokens {
            let rule = format!("must be <= {max_new_tokens}, the most that the answer may have");
            return Err(Error::invalid("min_tokens", rule));
        }
        let seed_of_choice = |choice: u64| {
            let seed = options.sampling.seed.unwrap_or_else(|| fastrand::u64(..));
            seed.wrapping_add(choice.wrapping_mul(SEED_STRIDE))
        };
        let seeds = (0..options.choices as u64).map(seed_of_choice).collect();
        Ok(Prompt { tokens: tokens.to_vec(), max_new_tokens, seeds })
    }

    /// The tokens at which the scheduler stops a sequence.
    fn stop_token_ids(&self, options: &Options) -> Vec<u32> {
        let mut ids = Vec::new();
        if !options.ignore_eos {
            ids.extend(self.tokenizer.eos_ids());
        }
        ids.extend(&options.stop_token_ids);
        if !options.keep_special {
            // A special token that is left out of the text could never match as a stop string.
            ids.extend(options.stop.iter().filter_map(|stop| self.tokenizer.special_id(stop)));
        }
        // A chat parser removes its markers, such as `</think>`, from the text in which it looks for stop strings.
        let is_stop_string = |&&id: &&u32| options.stop.iter().any(|stop| self.tokenizer.marker_id(stop) == Some(id));
        ids.extend(options.markers.iter().filter(is_stop_string));
        ids
    }

    /// The tokens that the shards mask until `min_tokens` is reached, or until the grammar is complete.
    fn end_token_ids(&self, options: &Options, stop_token_ids: &[u32]) -> Vec<u32> {
        let ids = if options.min_tokens > 0 {
            stop_token_ids
        } else if options.grammar.is_some() {
            // The request's own stop tokens may be text that the grammar needs.
            self.tokenizer.eos_ids()
        } else {
            &[]
        };
        // The tokenizer may have special tokens that the model lacks, and a shard cannot mask those.
        ids.iter().copied().filter(|&id| id < self.vocab_size).collect()
    }
}

/// Prompt log-probabilities are computed once but written out for each choice, so only this bounds the router's memory.
fn check_num_prompt_logprobs(prompts: &[Prompt], options: &Options) -> Result<(), Error> {
    let num_tokens: usize = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
    let num_logprobs = num_tokens * options.choices * (options.sampling.top_logprobs as usize + 1);
    if num_logprobs > MAX_PROMPT_SCORES {
        let rule = format!(
            "may get up to {MAX_PROMPT_SCORES} log-probabilities: its tokens × the choices × (the alternatives + 1). \
             Given: {num_logprobs}"
        );
        return Err(Error::invalid("prompt", rule));
    }
    Ok(())
}
