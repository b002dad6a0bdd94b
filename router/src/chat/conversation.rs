//! `Conversation`, the form to which every chat dialect converts its requests.

use std::num::NonZeroU32;

use serde_json::{Map, Value};

use super::tojson::dumps;
use crate::grammar::{Schema, StructuredOutput};

/// The template variables that turn reasoning on or off. Each template reads one of them, or none.
pub const THINKING_SWITCHES: [&str; 2] = ["thinking", "enable_thinking"];

/// A chat request's messages, tools and settings, in no dialect's terms.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// There is at least one message.
    pub messages: Vec<Message>,
    pub ending: PromptEnding,
    /// `None` if the model may call no tool.
    pub tools: Option<Tools>,
    pub structured_output: Option<StructuredOutput>,
    /// Whether the model is to reason before it answers. `None` leaves that to the model.
    pub thinking: Option<bool>,
    /// The maximum number of reasoning tokens.
    pub reasoning_budget: Option<NonZeroU32>,
    /// Extra variables for the chat template, such as those of `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Whether reasoning is on. A template variable overrules the `thinking` field.
    pub fn reasoning_switch(&self) -> Option<bool> {
        THINKING_SWITCHES.iter().find_map(|&name| self.variables.get(name)?.as_bool()).or(self.thinking)
    }
}

/// One message of a conversation.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// The model's own text of `calls`, which `CallCache` fills in if it remembers it.
    pub calls_text: Option<String>,
    /// In a `tool` message, the id of the call whose result it holds.
    pub call_id: Option<String>,
    /// Any other fields that the client sent, such as `name`. Templates see them all.
    pub other: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

/// Where a prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PromptEnding {
    /// The prompt ends at the start of the assistant's turn, as under `add_generation_prompt`.
    #[default]
    NewTurn,
    /// The prompt ends after the last message and whatever closes it.
    Closed,
    /// The prompt ends inside the last message, which the model continues.
    Continue,
}

/// A tool call that the assistant made earlier in the conversation.
#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// The arguments as the client sent them: an object, or its JSON text.
    pub arguments: Value,
}

impl ToolCall {
    /// The arguments as JSON text.
    pub fn arguments_text(&self) -> String {
        match &self.arguments {
            Value::String(text) if text.is_empty() => "{}".into(),
            Value::String(text) => text.clone(),
            object => dumps(object),
        }
    }

    /// The arguments as an object, or `None` if they are not one.
    pub fn arguments_object(&self) -> Option<Map<String, Value>> {
        match &self.arguments {
            Value::Object(object) => Some(object.clone()),
            _ => serde_json::from_str(&self.arguments_text()).ok(),
        }
    }
}

/// The tools that the model may call, and the rules for calling them.
#[derive(Clone, Debug)]
pub struct Tools {
    /// There is at least one tool.
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether one answer may make several calls.
    pub parallel: bool,
    /// The client's own text with which to introduce the tools.
    pub preamble: Option<String>,
}

/// Whether the model may call a tool, must call one, or must call the named one.
#[derive(Clone, Debug, PartialEq)]
pub enum ToolChoice {
    Auto,
    Required,
    Named(String),
}

/// The definition of one function that the model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// OpenAI's `function` object. Its keys stay in the client's order, which the prompt keeps.
    pub function: Map<String, Value>,
}

impl Tool {
    pub fn parameters(&self) -> Option<&Schema> {
        self.function.get("parameters")?.as_object()
    }

    /// True if the arguments must fit the schema even in a call that the model chose to make.
    pub fn is_strict(&self) -> bool {
        self.function.get("strict").is_some_and(|strict| strict == true)
    }
}
