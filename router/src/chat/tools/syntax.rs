//! `ToolSyntax`, the interface of a tool-call syntax.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::arguments::ArgumentReader;
use super::cursor::{Cursor, ScanError};
use crate::chat::conversation::{Tool, ToolCall};
use crate::grammar::{Lark, Schema};

/// The longest name of a parameter. Longer text is not read as one.
pub const MAX_KEY_BYTES: usize = 1024;

pub const ANY_TEXT: &str = "/(?s:.*)/";

/// The way in which one model family writes tool calls.
pub trait ToolSyntax: Sync {
    /// The text with which an answer's calls begin.
    fn start_marker(&self) -> &'static str;

    /// True if the start marker is an ordinary bracket. A call then counts only at the start of an answer or after one
    /// of `markers`, and only for a tool on offer.
    fn is_bare(&self) -> bool {
        matches!(self.start_marker(), "{" | "[")
    }

    /// The texts at which a call may begin, anywhere in an answer.
    fn markers(&self) -> &[&'static str];

    /// True if the model was trained to write a blank line before the start marker, even with no text before it.
    fn follows_blank_line(&self) -> bool {
        false
    }

    /// Markup that tells this syntax from others with the same start marker.
    fn distinctive_marker(&self) -> &'static str {
        self.start_marker()
    }

    /// What the model's template writes between a message's text and its calls.
    fn gap_after_text(&self) -> &'static str;

    /// Reads a call up to its arguments, starting at a marker or after the previous call's end markers.
    ///
    /// More text must never change any result but `ScanError::Incomplete`.
    fn read_header(&self, cursor: &mut Cursor, context: CallContext) -> Result<CallHeader, ScanError>;

    /// The texts that may follow a call's arguments, in order. The parser skips each at most once.
    fn end_markers(&self) -> &[&'static str];

    /// Writes calls as the model would. Each call is a name and its arguments as JSON text.
    fn write(&self, calls: &[(&str, &str)]) -> String;

    /// Returns text that contains all of the syntax's markup.
    fn sample(&self) -> String {
        self.markers().concat() + &self.write(&[("", r#"{"": "<"}"#); 2])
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

    /// Returns the Lark expression for any text, then calls to `tools` if the model makes any. The text holds nothing
    /// that the parser would read as a call.
    fn text_or_calls_rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let start_marker = self.start_marker();
        let calls = self.rule(lark, tools, allows_parallel);
        if !self.is_bare() {
            return format!("{} | {} {calls}", lark.text_without(start_marker), lark.text_through(start_marker));
        }
        let text = lark.text_then(&format!(r"/\s*[^\s{{\[](?s:.*)/ & {}", text_without_any(self.markers())), "");
        format!("{text} | {} {calls}", Lark::text(start_marker))
    }
}

/// The expression of terminals for any text that contains none of `markers`.
pub fn text_without_any(markers: &[&str]) -> String {
    let exclusions = markers.iter().map(|marker| format!(" & ~({ANY_TEXT} {} {ANY_TEXT})", Lark::text(marker)));
    format!("{ANY_TEXT}{}", String::from_iter(exclusions))
}

/// Parses a call's arguments, for a syntax that writes each on its own. Any that are not a JSON object become one
/// string parameter, as in DeepSeek-V4's encoder.
pub fn arguments_object(json: &str) -> Map<String, Value> {
    serde_json::from_str(json).unwrap_or_else(|_| Map::from_iter([("arguments".into(), json.into())]))
}

/// What the reader of a call's header knows besides the text.
#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub tools: &'a Arc<[Tool]>,
    /// Whether only end markers lie between the previous call and the cursor.
    pub follows_call: bool,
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
