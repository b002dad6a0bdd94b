//! The one path from a prompt to a stream of tokens and text, which every route shares.

mod error;
mod options;
mod output;
mod stream;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::error::Error;
pub use self::options::{Options, SamplingOptions};
pub use self::output::{FinishReason, GeneratedToken, Output, Summary};
pub use self::stream::Generation;
use crate::limits::TokenLimits;
use crate::scheduler::Request;
use crate::shards::Queue;
use crate::text::Tokenizer;

/// TGI lets an oversized `max_new_tokens` pass while this many still fit, and callers rely on it.
const CLAMPABLE_NEW_TOKENS: usize = 1024;

/// Odd and irregular, so that the seeds of one request's choices are far apart.
const SEED_STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

/// A request's place among the concurrent ones, held until its last generation ends.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    arrived: Instant,
}

pub struct Generator {
    tokenizer: Tokenizer,
    limits: TokenLimits,
    /// The model's, which may differ from the tokenizer's.
    vocab_size: u32,
    slots: Arc<Semaphore>,
    slot_count: u32,
    queue: Queue,
}

impl Generator {
    pub fn new(
        tokenizer: Tokenizer,
        limits: TokenLimits,
        vocab_size: u32,
        max_concurrent_requests: usize,
        queue: Queue,
    ) -> Self {
        let slots = Arc::new(Semaphore::new(max_concurrent_requests));
        Self { tokenizer, limits, vocab_size, slots, slot_count: max_concurrent_requests as u32, queue }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn is_healthy(&self) -> bool {
        self.queue.is_served()
    }

    /// A future that, once polled, lets no more requests in and ends when those running have.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        let all = self.slots.clone().acquire_many_owned(self.slot_count);
        async {
            if let Ok(all) = all.await {
                all.forget();
            }
        }
    }

    pub fn reserve(&self) -> Result<Slot, Error> {
        let permit = self.slots.clone().try_acquire_owned().map_err(|_| Error::Overloaded)?;
        Ok(Slot { _permit: permit, arrived: Instant::now() })
    }

    /// Starts `options.choices` generations for each prompt, in order, or none if any is invalid.
    pub fn start(&self, slot: Slot, prompts: &[Vec<u32>], options: &Options) -> Result<Vec<Generation>, Error> {
        options.check(self.vocab_size)?;
        let sampling = options.sampling.resolve(self.vocab_size)?;
        let stop_token_ids = self.stop_token_ids(options);
        let mut requests = Vec::new();
        for prompt in prompts {
            self.check_ids(prompt)?;
            let max_new_tokens = fit_new_tokens(self.limits, prompt.len(), options.max_new_tokens)?;
            for choice in 0..options.choices as u64 {
                let mut sampling = sampling.clone();
                let seed = options.sampling.seed.unwrap_or_else(|| fastrand::u64(..));
                sampling.seed = seed.wrapping_add(choice.wrapping_mul(SEED_STRIDE));
                requests.push(Request {
                    prompt: prompt.clone(),
                    max_new_tokens,
                    stop_token_ids: stop_token_ids.clone(),
                    score_prompt: options.score_prompt,
                    sampling,
                });
            }
        }
        let slot = Arc::new(slot);
        let start = |request| Generation::start(self, slot.clone(), request, options);
        Ok(requests.into_iter().map(start).collect())
    }

    fn stop_token_ids(&self, options: &Options) -> Vec<u32> {
        let eos = if options.ignore_eos { &[] } else { self.tokenizer.eos_ids() };
        // A special token that is left out of the text could never match as a string.
        let special =
            options.stop.iter().filter_map(|stop| self.tokenizer.special_id(stop)).filter(|_| !options.keep_special);
        eos.iter().chain(&options.stop_token_ids).copied().chain(special).collect()
    }

    fn check_ids(&self, prompt: &[u32]) -> Result<(), Error> {
        if prompt.is_empty() {
            return Err(Error::invalid("prompt", "has no tokens"));
        }
        options::check_ids("prompt", prompt, self.vocab_size)
    }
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
