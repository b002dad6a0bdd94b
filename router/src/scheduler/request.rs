//! The scheduler's input: a validated, tokenised request.

use crate::protocol::SamplingParams;

/// The id of a sequence. Ids rise in order of arrival, and a request's are consecutive.
pub type SequenceId = u64;

/// A request with one or more prompts. Each choice of each prompt becomes a sequence.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompts: Vec<Prompt>,
    pub stop_token_ids: Vec<u32>,
    /// True to report the log-probability of every prompt token but the first.
    pub score_prompt: bool,
    /// The sampling parameters of all choices. Each choice replaces the seed with its own.
    pub sampling: SamplingParams,
    /// The grammar is kept out of `sampling`, because it may be large and is sent once for all choices.
    pub grammar: Option<String>,
    /// The root of the prefix cache's hash chain. Requests with different salts share no block.
    pub cache_salt: [u8; 32],
}

/// One prompt of a request, and the choices to generate for it.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// There must be at least one token, and `tokens.len() + max_new_tokens` must fit in the KV cache.
    pub tokens: Vec<u32>,
    pub max_new_tokens: usize,
    /// One seed for each choice.
    pub seeds: Vec<u64>,
}

impl Request {
    /// Each choice's prompt and seed, in the order of their sequence ids.
    pub fn choices(&self) -> impl Iterator<Item = (&Prompt, u64)> {
        self.prompts.iter().flat_map(|prompt| prompt.seeds.iter().map(move |&seed| (prompt, seed)))
    }
}
