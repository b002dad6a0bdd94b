//! The wording of a full context on OpenAI's and Anthropic's routes.
//!
//! Agents match these phrases, and read their numbers, to decide that they must compact a conversation. Any other
//! error ends it.

use axum::http::StatusCode;

use super::error::{ApiError, ErrorKind};
use crate::generation::Overflow;
use crate::limits::TokenLimits;

impl ApiError {
    /// True if the request would be served if its conversation were shorter. A history of images or files can reach the
    /// payload limit before the token limit.
    pub fn is_overflow(&self) -> bool {
        matches!(self.kind, ErrorKind::TooLong | ErrorKind::Http(StatusCode::PAYLOAD_TOO_LARGE))
    }

    /// Gives an overflow OpenAI's wording, and leaves any other error as it is.
    pub fn worded_for_openai(self) -> Self {
        let message = match self.overflow.map(Overflow::without_answer_if_prompt_is_over) {
            Some(Overflow::Prompt { limits, prompt_length }) => openai_prompt_message(limits, prompt_length, ""),
            Some(Overflow::UncountedPrompt { limits, estimate, .. }) => {
                openai_prompt_message(limits, estimate, &estimate_note(limits))
            }
            Some(Overflow::Total { limits, prompt_length, max_new_tokens }) => format!(
                "This model's maximum context length is {} tokens. However, you requested {} tokens ({prompt_length} \
                 in the messages, {max_new_tokens} in the completion). Please reduce the length of the messages or \
                 completion.",
                limits.total,
                prompt_length.saturating_add(max_new_tokens)
            ),
            None if self.is_overflow() => format!(
                "{}, which exceeds this server's maximum context length. Please reduce the length of the messages.",
                self.message
            ),
            None => return self,
        };
        Self { message, ..self }
    }

    /// Gives an overflow Anthropic's wording, and leaves any other error as it is.
    pub fn worded_for_anthropic(self) -> Self {
        let too_long =
            |length: usize, max_length| format!("prompt is too long: {length} tokens > {max_length} maximum");
        let message = match self.overflow.map(Overflow::without_answer_if_prompt_is_over) {
            Some(Overflow::Prompt { limits, prompt_length }) => too_long(prompt_length, limits.input),
            Some(Overflow::UncountedPrompt { limits, estimate, .. }) => {
                too_long(estimate, limits.input) + &estimate_note(limits)
            }
            Some(Overflow::Total { limits, prompt_length, max_new_tokens }) => {
                let sum = format!(
                    "input length and `max_tokens` exceed context limit: {prompt_length} + {max_new_tokens} > {}, \
                     decrease input length or `max_tokens` and try again",
                    limits.total
                );
                match Overflow::max_prompt_length(limits, max_new_tokens) {
                    // Compacting cannot help if no prompt is short enough.
                    0 => sum,
                    // So little room is left that asking only for a lower limit would be a dead end.
                    max_length => format!("{}; {sum}", too_long(prompt_length, max_length)),
                }
            }
            None if self.is_overflow() => format!("prompt is too long. {}", self.message),
            None => return self,
        };
        Self { message, ..self }
    }
}

/// The note on a count that was extrapolated from a part of the prompt.
fn estimate_note(limits: TokenLimits) -> String {
    format!(" (an estimate, since counting stopped past {} tokens)", limits.input)
}

fn openai_prompt_message(limits: TokenLimits, prompt_length: usize, note: &str) -> String {
    // By default a prompt may fill all of the context but the place of one new token.
    let context_length = if limits.input + 1 == limits.total { limits.total } else { limits.input };
    format!(
        "This model's maximum context length is {context_length} tokens. However, your messages resulted in \
         {prompt_length} tokens{note}. Please reduce the length of the messages to {} tokens or fewer.",
        limits.input
    )
}
