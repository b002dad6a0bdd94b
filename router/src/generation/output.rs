//! What a generation yields.

use std::time::Instant;

use crate::protocol::Token;

/// A stretch of an answer. A whole answer is its stretches appended to each other.
#[derive(Debug, Default)]
pub struct Output {
    /// Every prompt token but the first, in the first stretch, if the prompt is scored.
    pub prompt_scores: Vec<Token>,
    pub tokens: Vec<GeneratedToken>,
    /// Set in the last stretch.
    pub summary: Option<Summary>,
}

impl Output {
    pub fn append(&mut self, later: Self) {
        self.prompt_scores.extend(later.prompt_scores);
        self.tokens.extend(later.tokens);
        self.summary = later.summary;
    }

    pub fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }
}

/// By the mean log-probability of their tokens.
pub fn sort_likeliest_first(answers: &mut [(Output, Summary)]) {
    let mean = |output: &Output| {
        let total: f64 = output.tokens.iter().map(|generated| f64::from(generated.token.logprob)).sum();
        total / output.tokens.len().max(1) as f64
    };
    answers.sort_by(|(one, _), (other, _)| mean(other).total_cmp(&mean(one)));
}

#[derive(Debug)]
pub struct GeneratedToken {
    pub token: Token,
    /// The text that became final with this token: none while a character or a possible stop
    /// string is incomplete, and then all that was held back.
    pub text: String,
    /// How many characters the tokens before it decode to.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    EndOfSequence,
    /// One of the request's own stop tokens, or its stop string of this index.
    Stop(Option<usize>),
}

impl FinishReason {
    /// In OpenAI's words.
    pub fn name(self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::EndOfSequence | Self::Stop(_) => "stop",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// How many of the generated tokens had been drafted.
    pub accepted_drafts: usize,
    pub max_new_tokens: usize,
    /// Unset if decoding was greedy.
    pub seed: Option<u64>,
    pub arrived: Instant,
    pub queued: Instant,
    pub started: Instant,
    pub finished: Instant,
}
