//! A request that has passed every check that the router can make alone.

use super::options::check_ids;
use super::{Error, Generator, Options};
use crate::limits::{MAX_PROMPT_SCORES, TokenLimits};
use crate::protocol::SamplingParams;
use crate::scheduler::{Prompt, Request};

/// TGI lets an oversized `max_new_tokens` pass while this many still fit, and callers rely on it.
const CLAMPABLE_NEW_TOKENS: usize = 1024;

/// Odd and irregular, so that the seeds of one request's choices are far apart.
const SEED_STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

pub struct Plan {
    pub(super) request: Request,
    pub(super) options: Options,
}

impl Plan {
    /// The request then shares cached prefixes only with requests that have the same salt. The default is all zeros.
    pub fn with_cache_salt(mut self, salt: [u8; 32]) -> Self {
        self.request.cache_salt = salt;
        self
    }
}

impl Generator {
    pub fn plan(&self, prompts: &[Vec<u32>], options: Options) -> Result<Plan, Error> {
        options.check(self.vocab_size, &self.caps)?;
        let stop_token_ids = self.stop_token_ids(&options);
        let mut sampling = SamplingParams {
            min_tokens: options.min_tokens,
            end_token_ids: match (options.min_tokens, &options.grammar) {
                (0, None) => Vec::new(),
                // The request's own stop tokens may be text that the grammar needs.
                (0, Some(_)) => self.tokenizer.eos_ids().to_vec(),
                _ => stop_token_ids.clone(),
            },
            ..options.sampling.resolve(self.vocab_size)?
        };
        // The tokenizer may have special tokens that the model lacks, and a shard cannot mask those.
        sampling.end_token_ids.retain(|&id| id < self.vocab_size);
        let prompts: Vec<_> = prompts.iter().map(|tokens| self.prompt(tokens, &options)).collect::<Result<_, _>>()?;
        check_scores(&prompts, &options)?;
        let (score_prompt, grammar) = (options.score_prompt, options.grammar.as_ref().map(|given| given.lark.clone()));
        let request = Request { prompts, stop_token_ids, score_prompt, sampling, grammar, cache_salt: [0; 32] };
        Ok(Plan { request, options })
    }

    fn prompt(&self, tokens: &[u32], options: &Options) -> Result<Prompt, Error> {
        if tokens.is_empty() {
            return Err(Error::invalid("prompt", "has no tokens"));
        }
        check_ids("prompt", tokens, self.vocab_size)?;
        let max_new_tokens = fit_new_tokens(self.limits, tokens.len(), options.max_new_tokens)?;
        if options.min_tokens as usize > max_new_tokens {
            let rule = format!("must be <= {max_new_tokens}, the most that the answer may have");
            return Err(Error::invalid("min_tokens", rule));
        }
        let seed = |choice: u64| {
            let seed = options.sampling.seed.unwrap_or_else(|| fastrand::u64(..));
            seed.wrapping_add(choice.wrapping_mul(SEED_STRIDE))
        };
        Ok(Prompt { tokens: tokens.to_vec(), max_new_tokens, seeds: (0..options.choices as u64).map(seed).collect() })
    }

    fn stop_token_ids(&self, options: &Options) -> Vec<u32> {
        let eos = if options.ignore_eos { &[] } else { self.tokenizer.eos_ids() };
        // A special token that is left out of the text could never match as a string.
        let special =
            options.stop.iter().filter_map(|stop| self.tokenizer.special_id(stop)).filter(|_| !options.keep_special);
        eos.iter().chain(&options.stop_token_ids).copied().chain(special).collect()
    }
}

/// A scored prompt is written out for each choice, which takes the router's memory and none of the model's time.
fn check_scores(prompts: &[Prompt], options: &Options) -> Result<(), Error> {
    let tokens: usize = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
    let scores = tokens * options.choices * (options.sampling.top_logprobs as usize + 1);
    if options.score_prompt && scores > MAX_PROMPT_SCORES {
        let rule = format!(
            "may get up to {MAX_PROMPT_SCORES} log-probabilities: its tokens × the choices × (the alternatives + 1). \
             Given: {scores}"
        );
        return Err(Error::invalid("prompt", rule));
    }
    Ok(())
}

/// How many tokens may be generated after a prompt.
fn fit_new_tokens(limits: TokenLimits, given: usize, asked: Option<usize>) -> Result<usize, Error> {
    if let Some(new) = asked
        && given + new.min(CLAMPABLE_NEW_TOKENS) > limits.total
    {
        return Err(Error::TotalTooLong { cap: limits.total, given, new });
    }
    if given > limits.input {
        return Err(Error::InputTooLong { cap: limits.input, given });
    }
    Ok(asked.unwrap_or(usize::MAX).min(limits.total - given))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_tokens_are_fitted_as_tgi_fits_them() {
        let fit = |given, asked| fit_new_tokens(TokenLimits { input: 1500, total: 2000 }, given, asked);
        assert_eq!(fit(1500, None), Ok(500));
        assert_eq!(fit(1500, Some(500)), Ok(500));
        assert_eq!(fit(976, Some(usize::MAX)), Ok(1024));
        assert_eq!(fit(977, Some(5000)), Err(Error::TotalTooLong { cap: 2000, given: 977, new: 5000 }));
        assert_eq!(fit(1501, Some(1)), Err(Error::InputTooLong { cap: 1500, given: 1501 }));
        assert_eq!(fit(9999, None), Err(Error::InputTooLong { cap: 1500, given: 9999 }));
    }
}
