//! A generation's output: its tokens and text, and a summary at the end.

use std::time::Instant;

use crate::protocol::Token;

/// One item of a generation's token stream. Appending all the items gives the whole output.
#[derive(Debug, Default)]
pub struct Output {
    /// The log-probability of every prompt token but the first, if the request asked. Only the first item has them.
    pub prompt_logprobs: Vec<Token>,
    pub tokens: Vec<GeneratedToken>,
    /// The number of prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Only the last item has a summary.
    pub summary: Option<Summary>,
}

impl Output {
    pub fn append(&mut self, later: Self) {
        self.prompt_logprobs.extend(later.prompt_logprobs);
        self.tokens.extend(later.tokens);
        self.cached_tokens = later.cached_tokens;
        self.summary = later.summary;
    }

    pub fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }

    fn mean_logprob(&self) -> f64 {
        let total: f64 = self.tokens.iter().map(|generated| f64::from(generated.token.logprob)).sum();
        total / self.tokens.len().max(1) as f64
    }
}

/// Sorts whole outputs by the mean log-probability of their tokens, highest first, as `best_of` needs.
pub fn sort_likeliest_first(outputs: &mut [(Output, Summary)]) {
    outputs.sort_by(|(left, _), (right, _)| right.mean_logprob().total_cmp(&left.mean_logprob()));
}

/// A generated token, with its part of the text.
#[derive(Debug)]
pub struct GeneratedToken {
    pub token: Token,
    /// The text that became final with this token. It is empty while a character or a possible stop string is
    /// incomplete, and a later token then carries all that was held back.
    pub text: String,
    /// The number of characters that the earlier generated tokens decode to.
    pub offset: usize,
}

/// The reason why a generation finished.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    EndOfSequence,
    /// The generation met one of the request's stop strings, whose index this holds, or one of its stop tokens.
    Stop(Option<usize>),
}

impl FinishReason {
    /// The reason as OpenAI's `finish_reason` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::EndOfSequence | Self::Stop(_) => "stop",
        }
    }
}

/// The summary of a finished generation: its finish reason, token usage and timings.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    /// The number of prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// The number of generated tokens that were accepted draft tokens.
    pub accepted_drafts: usize,
    pub max_new_tokens: usize,
    /// The sampling seed, or `None` if decoding was greedy.
    pub seed: Option<u64>,
    pub arrived: Instant,
    pub queued: Instant,
    pub started: Instant,
    pub finished: Instant,
}
