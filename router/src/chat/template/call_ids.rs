//! Gives past calls, and their results, ids of the form that a template needs.

use std::collections::{HashMap, VecDeque};

use crate::chat::conversation::Message;
use crate::chat::tools::{name_in_id, numbered_id};

const SHORT_LENGTH: usize = 9;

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
    /// `number` counts the conversation's earlier calls. An id that has the form is kept.
    pub fn adapt(self, id: Option<&str>, name: &str, number: usize) -> Option<String> {
        match (self, id) {
            (Self::Numbered, _) if id.is_none_or(|id| name_in_id(id) != name) => Some(numbered_id(name, number)),
            (Self::Short, Some(id)) => {
                let letters: String = id.chars().filter(char::is_ascii_alphanumeric).collect();
                Some(format!("{:0>SHORT_LENGTH$}", &letters[letters.len().saturating_sub(SHORT_LENGTH)..]))
            }
            _ => id.map(String::from),
        }
    }

    pub fn apply(self, messages: &mut [Message]) {
        // Some clients give every call the same id, and send the results in order.
        let (mut unanswered, mut count) = (HashMap::<_, VecDeque<_>>::new(), 0);
        for message in messages {
            if !message.calls.is_empty() {
                unanswered.clear();
            }
            for call in &mut message.calls {
                let given = call.id.take();
                call.id = self.adapt(given.as_deref(), &call.name, count);
                unanswered.entry(given).or_default().extend(call.id.clone());
                count += 1;
            }
            if message.role == "tool" {
                let given = message.call_id.take();
                let answered = unanswered.get_mut(&given).and_then(VecDeque::pop_front);
                message.call_id = answered.or_else(|| match self {
                    Self::Short => self.adapt(given.as_deref(), "", count),
                    Self::Any | Self::Numbered => given,
                });
            }
        }
    }
}
