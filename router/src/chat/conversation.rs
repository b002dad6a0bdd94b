//! What every chat dialect reduces a request to.

use std::num::NonZeroU32;

use serde_json::{Map, Value};

use super::tojson::dumps;
use crate::grammar::{Schema, StructuredOutput};

/// Templates read the switch for reasoning under one of these names.
pub const THINKING_SWITCHES: [&str; 2] = ["thinking", "enable_thinking"];

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// Not empty.
    pub messages: Vec<Message>,
    pub ending: PromptEnding,
    /// Unset if the model may call none.
    pub tools: Option<Tools>,
    pub format: Option<StructuredOutput>,
    /// Whether the model is to reason first. Unset leaves it to the model.
    pub thinking: Option<bool>,
    /// The most tokens that reasoning may take.
    pub reasoning_budget: Option<NonZeroU32>,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// `thinking`, unless a variable overrules it.
    pub fn reasoning_switch(&self) -> Option<bool> {
        THINKING_SWITCHES.iter().find_map(|&name| self.variables.get(name)?.as_bool()).or(self.thinking)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// For the role `tool`, the call that this answers.
    pub call_id: Option<String>,
    /// Whatever else the client sent, such as `name`: templates see it all.
    pub other: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    pub fn tool_result(call_id: String, content: String) -> Self {
        Self { call_id: Some(call_id), ..Self::new("tool", content) }
    }
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PromptEnding {
    /// At the start of the assistant's answer.
    #[default]
    NewTurn,
    /// After the last message and whatever closes it.
    Closed,
    /// Inside the last message, which the model carries on.
    Continue,
}

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// An object, or its JSON text: whichever the client sent.
    pub arguments: Value,
}

impl ToolCall {
    pub fn arguments_text(&self) -> String {
        match &self.arguments {
            Value::String(text) if text.is_empty() => "{}".into(),
            Value::String(text) => text.clone(),
            object => dumps(object),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tools {
    /// Not empty.
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether one answer may make several calls.
    pub parallel: bool,
    /// The client's own words to introduce them with.
    pub preamble: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToolChoice {
    Auto,
    Required,
    Named(String),
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// OpenAI's `function` object, in the client's order, which the prompt keeps.
    pub function: Map<String, Value>,
}

impl Tool {
    pub fn parameters(&self) -> Option<&Schema> {
        self.function.get("parameters")?.as_object()
    }

    /// Whether the arguments must fit the schema even in a call that the model chose to make.
    pub fn is_strict(&self) -> bool {
        self.function.get("strict").is_some_and(|strict| strict == true)
    }
}
