//! Puts system messages where a prompt format can hold them.

use super::{Origin, Turn, append};
use crate::chat::conversation::Message;

/// Where a prompt format renders a system message in its place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SystemRole {
    /// The system prompt opens the user's first turn.
    Nowhere,
    /// The opening system messages are joined, and a later one goes into the user's turn.
    First,
    Anywhere,
}

pub(super) fn place(messages: Vec<Message>, role: SystemRole) -> Vec<Turn> {
    if role == SystemRole::Anywhere {
        return messages.into_iter().map(Turn::unchanged).collect();
    }
    let mut messages = messages.into_iter().peekable();
    let opening = std::iter::from_fn(|| messages.next_if(|message| message.role == "system"));
    let system_prompt = opening.reduce(|mut joined, next| {
        append(&mut joined.content, "\n\n", &next.content);
        joined
    });
    let first = system_prompt.map(|message| match role {
        SystemRole::Nowhere => Turn::as_user(message.content, Origin::System),
        _ => Turn::unchanged(message),
    });
    let later = messages.filter_map(|message| match message.role.as_str() {
        "system" if message.content.is_empty() => None,
        "system" => Some(Turn::as_user(reminder(&message.content), Origin::System)),
        _ => Some(Turn::unchanged(message)),
    });
    first.into_iter().chain(later).collect()
}

/// These are the tags in which DeepSeek's own API gives its models a late system message.
fn reminder(text: &str) -> String {
    format!("<system-reminder>\n{text}\n</system-reminder>")
}
