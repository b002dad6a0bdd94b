//! From a conversation to a prompt, and from the model's text to reasoning, text and tool calls.
//!
//! Nothing here knows a dialect. A model family brings an `Encoding` and a `ToolSyntax`.

mod bounded;
mod control;
mod conversation;
mod deepseek;
mod encoding;
mod parser;
mod prompt;
mod reasoning;
mod template;
mod tojson;
mod tools;

pub use conversation::{Conversation, Ending, Message, Tool, ToolCall, ToolChoice, Tools};
pub use encoding::{Chat, SpelledTokens, TemplateError};
pub use parser::{Kind, Parser, Part};
