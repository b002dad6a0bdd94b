//! Puts back the text that comes with an assistant's tool calls, for templates that drop it, such as Llama 3's.
//!
//! The text is taken out of the message, and a sentinel is added to the name of its first call. In the prompt, the text
//! then goes before the last start marker that precedes the sentinel, which is where the model wrote it.

use std::mem;

use super::random_sentinel;
use crate::chat::conversation::Message;
use crate::chat::normalize::append;
use crate::chat::tools::ToolSyntax;

/// The texts that were taken out of a conversation's messages, in order.
#[derive(Default)]
pub struct CallTexts {
    sentinel: String,
    texts: Vec<String>,
}

impl CallTexts {
    pub fn take(messages: &mut [Message]) -> Self {
        let sentinel = random_sentinel();
        let mut texts = Vec::new();
        for message in messages.iter_mut().filter(|message| !message.content.is_empty()) {
            if let Some(call) = message.calls.first_mut() {
                call.name += &sentinel;
                texts.push(mem::take(&mut message.content));
            }
        }
        Self { sentinel, texts }
    }

    /// Returns `None` if the prompt does not have each of the calls once, after a start marker.
    pub fn insert(self, prompt: String, syntax: &dyn ToolSyntax) -> Option<String> {
        if self.texts.is_empty() {
            return Some(prompt);
        }
        let mut whole = String::new();
        let mut rest = prompt.as_str();
        for mut text in self.texts {
            let (through_name, after) = rest.split_once(&self.sentinel)?;
            let (before, call) = through_name.split_at(through_name.rfind(syntax.start_marker())?);
            append(&mut text, syntax.gap_after_text(), call);
            whole.extend([before, &text]);
            rest = after;
        }
        (!rest.contains(&self.sentinel)).then(|| whole + rest)
    }
}
