//! `ToolSyntax`, the interface of a tool-call syntax.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::arguments::ArgumentReader;
use super::cursor::{Cursor, ScanError};
use crate::chat::conversation::{Tool, ToolCall};
use crate::grammar::{Lark, Schema};

/// The way in which one model family writes tool calls.
pub trait ToolSyntax: Sync {
    /// The text with which an answer's calls begin.
    fn start_marker(&self) -> &'static str;

    /// True if calls are JSON with no marker, and so count only at the start of an answer.
    fn is_plain_json(&self) -> bool {
        false
    }

    /// True if the model was trained to write a blank line before the start marker, even with no text before it.
    fn follows_blank_line(&self) -> bool {
        false
    }

    /// Reads a call up to its arguments, starting at the start marker or after the previous call's end markers.
    ///
    /// More text must never change any result but `ScanError::Incomplete`.
    fn read_header(&self, cursor: &mut Cursor) -> Result<CallHeader, ScanError>;

    /// The texts that may follow a call's arguments, which the parser skips.
    fn end_markers(&self) -> &[&'static str];

    /// Writes calls as the model would. Each call is a name and its arguments as JSON text.
    fn write(&self, calls: &[(&str, &str)]) -> String;

    /// Writes two calls that between them contain all of the syntax's markup.
    fn sample(&self) -> String {
        self.write(&[("", r#"{"": ""}"#); 2])
    }

    /// Writes the calls of an earlier message, for the prompt.
    fn write_history(&self, calls: &[ToolCall]) -> String {
        let arguments: Vec<_> = calls.iter().map(ToolCall::arguments_text).collect();
        let calls: Vec<_> =
            calls.iter().zip(&arguments).map(|(call, json)| (call.name.as_str(), json.as_str())).collect();
        self.write(&calls)
    }

    /// Returns the Lark expression for calls to `tools`, from just after the start marker.
    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String;
}

/// The start of a tool call: its name, and the reader for the arguments that follow.
pub struct CallHeader {
    pub name: String,
    /// Whether a marker showed that this is a call. Without one, it is a call only if the name is a tool's.
    pub has_marker: bool,
    pub arguments: Box<dyn ArgumentReader>,
}

/// A tool's name and the schema of its arguments, from which a grammar is built.
pub struct ToolSignature<'a> {
    pub name: &'a str,
    /// The schema of the arguments, whose `type` defaults to `object`.
    pub parameters: Cow<'a, Schema>,
    pub is_strict: bool,
}

impl<'a> ToolSignature<'a> {
    pub fn new(tool: &'a Tool) -> Self {
        let mut parameters = tool.parameters().map(Cow::Borrowed).unwrap_or_default();
        if !parameters.contains_key("type") {
            parameters.to_mut().insert("type".into(), json!("object"));
        }
        if declares_no_parameters(&parameters) {
            parameters.to_mut().insert("additionalProperties".into(), json!(false));
        }
        Self { name: &tool.name, parameters, is_strict: tool.is_strict() }
    }
}

/// True if the schema is one of the usual ways to say that a tool takes no arguments.
fn declares_no_parameters(schema: &Schema) -> bool {
    let is_empty_list = |value: &Value| *value == json!([]);
    schema.iter().all(|(keyword, value)| match keyword.as_str() {
        "type" | "title" | "description" | "$schema" => true,
        "properties" => *value == json!({}) || is_empty_list(value),
        _ => is_empty_list(value),
    })
}
