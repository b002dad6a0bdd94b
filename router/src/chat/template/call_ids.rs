//! Rewrites the ids of earlier tool calls, and of their results, in the style that a template requires.

use std::collections::{HashMap, VecDeque};

use crate::chat::conversation::Message;
use crate::chat::tools::{name_in_id, numbered_id};

const SHORT_LENGTH: usize = 9;

/// The form of tool-call id that a template requires.
#[derive(Clone, Copy, Default)]
pub enum CallIdStyle {
    #[default]
    Any,
    /// Nine letters or digits, as Mistral's templates demand.
    Short,
    /// Kimi-K2's templates write a call's id and not its name, so the id must hold the name.
    Numbered,
}

impl CallIdStyle {
    /// Returns a call's id in this style, unchanged if it already is. `number` is the number of earlier calls in the
    /// conversation.
    pub fn adapt(self, id: Option<&str>, name: &str, number: usize) -> Option<String> {
        match (self, id) {
            (Self::Numbered, _) if id.is_none_or(|id| name_in_id(id) != name) => Some(numbered_id(name, number)),
            (Self::Short, None) => Some(format!("{number:0>SHORT_LENGTH$}")),
            (Self::Short, Some(id)) => {
                let letters: String = id.chars().filter(char::is_ascii_alphanumeric).collect();
                let tail = &letters[letters.len().saturating_sub(SHORT_LENGTH)..];
                Some(format!("{tail:0>SHORT_LENGTH$}"))
            }
            _ => id.map(String::from),
        }
    }

    /// Rewrites the id of every call, and gives each result the new id of the call that it answers.
    pub fn apply(self, messages: &mut [Message]) {
        // The new ids of the calls that have no result yet, by their old id. Each is a queue, because some clients give
        // every call the same id and send the results in order.
        let mut unanswered: HashMap<Option<String>, VecDeque<String>> = HashMap::new();
        let mut num_calls = 0;
        for message in messages {
            if !message.calls.is_empty() {
                unanswered.clear();
            }
            for call in &mut message.calls {
                let given = call.id.take();
                call.id = self.adapt(given.as_deref(), &call.name, num_calls);
                unanswered.entry(given).or_default().extend(call.id.clone());
                num_calls += 1;
            }
            if message.role == "tool" {
                let given = message.call_id.take();
                let answered = unanswered.get_mut(&given).and_then(VecDeque::pop_front);
                message.call_id = answered.or_else(|| match self {
                    Self::Short => self.adapt(given.as_deref(), "", num_calls),
                    Self::Any | Self::Numbered => given,
                });
            }
        }
    }
}
