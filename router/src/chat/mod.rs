//! From a conversation to a prompt, and from the model's text to reasoning, text and tool calls.
//!
//! Nothing here knows a dialect. A model family brings an `ChatRenderer` and a `ToolSyntax`.

mod control;
mod conversation;
mod deepseek;
mod output_limit;
mod parser;
mod prompt;
mod reasoning;
mod renderer;
mod template;
mod tojson;
mod tools;

pub use self::conversation::{Conversation, Message, PromptEnding, Tool, ToolCall, ToolChoice, Tools};
pub use self::parser::{OutputParser, Segment, SegmentKind};
pub use self::renderer::{Chat, SpelledTokens, TemplateError};
