//! What the scheduler is asked to do.

use crate::protocol::SamplingParams;

/// All that one caller asked for at once. Each choice of each prompt becomes a sequence.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompts: Vec<Prompt>,
    pub stop_token_ids: Vec<u32>,
    /// Report the log-probability of every prompt token but the first.
    pub score_prompt: bool,
    /// Shared by all the choices, each of which replaces the seed with its own.
    pub sampling: SamplingParams,
    /// Apart from `sampling`, since it may be large and is sent once for all the choices.
    pub grammar: Option<String>,
    /// The root of the prefix cache's hash chain. Requests with different salts share no block.
    pub cache_salt: [u8; 32],
}

#[derive(Clone, Debug)]
pub struct Prompt {
    /// Not empty. With `max_new_tokens`, they must fit in the cache.
    pub tokens: Vec<u32>,
    pub max_new_tokens: usize,
    /// One for each choice.
    pub seeds: Vec<u64>,
}

impl Request {
    /// Each choice's prompt and seed, in the order of their sequence ids.
    pub fn choices(&self) -> impl Iterator<Item = (&Prompt, u64)> {
        self.prompts.iter().flat_map(|prompt| prompt.seeds.iter().map(move |&seed| (prompt, seed)))
    }
}
