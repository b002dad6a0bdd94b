//! Hides from a template each `</think>` that does not end reasoning.
//!
//! The templates of DeepSeek-R1 and V3.1 drop all that comes before that tag in an earlier answer. An answer may also
//! quote the tag, or have it in the arguments of a call that was written as text.

use super::random_sentinel;
use crate::chat::conversation::Message;
use crate::chat::reasoning::{CLOSE, OPEN};
use crate::chat::tools::ToolSyntax;

/// The text that stands for a quoted tag while the template runs.
pub struct QuotedTags {
    sentinel: String,
}

impl QuotedTags {
    pub fn hide(messages: &mut [Message], syntax: &dyn ToolSyntax) -> Self {
        let sentinel = random_sentinel();
        for message in messages.iter_mut().filter(|message| message.role == "assistant") {
            let answer = message.content.split_off(inline_reasoning_length(message, syntax));
            message.content += &answer.replace(CLOSE, &sentinel);
        }
        Self { sentinel }
    }

    pub fn restore(self, prompt: &str) -> String {
        prompt.replace(&self.sentinel, CLOSE)
    }
}

/// The length of the reasoning with which a message's content starts, with its closing tag.
fn inline_reasoning_length(message: &Message, syntax: &dyn ToolSyntax) -> usize {
    let Some((before, _)) = message.content.split_once(CLOSE) else { return 0 };
    // Reasoning lacks its opening tag if the prompt wrote that.
    let may_lack_opening = message.reasoning.as_deref().is_none_or(str::is_empty)
        && (syntax.is_bare() || !before.contains(syntax.start_marker()));
    if before.trim_start().starts_with(OPEN) || may_lack_opening { before.len() + CLOSE.len() } else { 0 }
}
