//! Turns a conversation into a prompt, as transformers' `apply_chat_template` does.

mod jinja;
mod template;
mod tojson;

pub use template::{ChatTemplate, Conversation, Ending, Message, TemplateError};
