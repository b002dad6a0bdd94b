//! The tags around a model's reasoning, and where a prompt stands with respect to them.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Ends reasoning that a prompt has just opened.
pub const SKIP: &str = "\n</think>\n\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningState {
    /// The answer may open it.
    Possible,
    /// The answer starts inside it, and so has only the closing tag.
    Open,
    Closed,
}

impl ReasoningState {
    /// `prefill` is the part of the answer that the prompt ends with. Tags in earlier turns do not count.
    pub fn after(prompt: &str, prefill: &str) -> Self {
        let (prompt, prefill) = (prompt.trim_end(), prefill.trim());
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
