//! The tags around a model's reasoning, and where a prompt stands with respect to them.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Ends reasoning that a prompt has just opened.
pub const SKIP: &str = "\n</think>\n\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    /// The answer may open it.
    Possible,
    /// The answer starts inside it, and so has only the closing tag.
    Open,
    Over,
}

impl Reasoning {
    /// `written` is the part of the answer that the prompt ends with. Tags in earlier turns do not count.
    pub fn after(prompt: &str, written: &str) -> Self {
        let (prompt, written) = (prompt.trim_end(), written.trim());
        let lead = prompt.strip_suffix(written).unwrap_or(prompt).trim_end();
        if written.contains(CLOSE) || lead.ends_with(CLOSE) {
            Self::Over
        } else if written.starts_with(OPEN) || lead.ends_with(OPEN) {
            Self::Open
        } else if written.is_empty() {
            Self::Possible
        } else {
            Self::Over
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_open_turn_counts() {
        for (lead, written, expected) in [
            ("User: what is <think>? Assistant:", "", Reasoning::Possible),
            ("Assistant:<think>\n", "", Reasoning::Open),
            ("Assistant:<think>\n\n</think>\n\n", "", Reasoning::Over),
            ("Assistant:<think>", "So far", Reasoning::Open),
            ("Assistant:", "<think>So far ", Reasoning::Open),
            ("Assistant:", "<think>So</think>Far", Reasoning::Over),
            ("Assistant:", "So far", Reasoning::Over),
        ] {
            assert_eq!(Reasoning::after(&format!("{lead}{written}"), written), expected, "{lead}{written}");
        }
    }
}
