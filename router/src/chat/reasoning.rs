//! The tags around a model's reasoning, and whether a prompt ends before, inside or after it.

use crate::text::Tokenizer;

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

/// The tags of DeepSeek, Qwen and most others.
pub const THINK: ReasoningTags = ReasoningTags { open: OPEN, close: CLOSE };
/// The tags of Magistral, and of Mistral's later models.
const MISTRAL: ReasoningTags = ReasoningTags { open: "[THINK]", close: "[/THINK]" };
pub const ALL_TAGS: [ReasoningTags; 2] = [THINK, MISTRAL];

/// The tags that open and close a model's reasoning.
#[derive(Clone, Copy)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

impl ReasoningTags {
    /// The tags that the model has tokens for, or else `THINK`.
    pub fn of(tokenizer: &Tokenizer) -> Self {
        ALL_TAGS.into_iter().find(|tags| tokenizer.marker_id(tags.open).is_some()).unwrap_or(THINK)
    }

    pub fn pair(self) -> [&'static str; 2] {
        [self.open, self.close]
    }
}

/// The state of reasoning at the point where the model starts to generate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningState {
    /// The model may open reasoning.
    Possible,
    /// The prompt has opened reasoning, so the model writes only the closing tag.
    Open,
    /// Reasoning is over, or was ruled out.
    Closed,
}

impl ReasoningState {
    /// The state at the end of `prompt`. `prefill` is the part of the answer that the prompt ends with, if any. Tags in
    /// earlier turns do not count.
    pub fn after(prompt: &str, prefill: &str) -> Self {
        let prompt = prompt.trim_end();
        let prefill = prefill.trim();
        let before_prefill = prompt.strip_suffix(prefill).unwrap_or(prompt).trim_end();
        if prefill.contains(CLOSE) || before_prefill.ends_with(CLOSE) {
            Self::Closed
        } else if prefill.starts_with(OPEN) || before_prefill.ends_with(OPEN) {
            Self::Open
        } else if prefill.is_empty() {
            Self::Possible
        } else {
            Self::Closed
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_open_turn_counts() {
        for (before_prefill, prefill, expected) in [
            ("User: what is <think>? Assistant:", "", ReasoningState::Possible),
            ("Assistant:<think>\n", "", ReasoningState::Open),
            ("Assistant:<think>\n\n</think>\n\n", "", ReasoningState::Closed),
            ("Assistant:<think>", "So far", ReasoningState::Open),
            ("Assistant:", "<think>So far ", ReasoningState::Open),
            ("Assistant:", "<think>So</think>Far", ReasoningState::Closed),
            ("Assistant:", "So far", ReasoningState::Closed),
        ] {
            assert_eq!(
                ReasoningState::after(&format!("{before_prefill}{prefill}"), prefill),
                expected,
                "{before_prefill}{prefill}"
            );
        }
    }
}
