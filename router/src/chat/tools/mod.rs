//! The ways in which models write tool calls. Each is read, written and enforced from one definition.

mod arguments;
mod cursor;
mod deepseek;
mod delimited;
mod dsml;
mod json_object;
mod kimi;

use std::borrow::Cow;

use serde_json::json;

pub use self::arguments::ArgumentReader;
pub use self::cursor::{Cursor, ScanError, find_marker_or_prefix};
pub use self::deepseek::{DEEPSEEK_V3, DEEPSEEK_V3_1};
pub use self::dsml::{DSML_V3_2, DSML_V4};
pub use self::json_object::{HERMES, LLAMA, MISTRAL};
pub use self::kimi::{KIMI_K2, name_in_id, numbered_id};
use super::conversation::{Tool, ToolCall};
use crate::grammar::{Lark, Schema};

/// Those that a template is tested for. A model with none of them is taught `HERMES`.
pub static SYNTAXES: [&dyn ToolSyntax; 8] =
    [&DEEPSEEK_V3, &DEEPSEEK_V3_1, &DSML_V3_2, &DSML_V4, &KIMI_K2, &HERMES, &MISTRAL, &LLAMA];

pub trait ToolSyntax: Sync {
    /// The text with which a run of calls begins.
    fn start_marker(&self) -> &'static str;

    /// Whether calls are plain JSON, which counts only at the start of an answer.
    fn is_plain_json(&self) -> bool {
        false
    }

    /// Whether the model was trained to write a blank line before the opener, even with no text before it.
    fn follows_blank_line(&self) -> bool {
        false
    }

    /// Reads up to a call's arguments: from the opener, or from after the last call's closers.
    /// More text must never change a result other than `ScanError::Incomplete`.
    fn read_header(&self, cursor: &mut Cursor) -> Result<CallHeader, ScanError>;

    /// What may follow a call's arguments, and means nothing.
    fn end_markers(&self) -> &[&'static str];

    /// Each call is a name, and its arguments in JSON.
    fn write(&self, calls: &[(&str, &str)]) -> String;

    /// Calls that have all of the syntax's markup in them.
    fn sample(&self) -> String {
        self.write(&[("", r#"{"": ""}"#); 2])
    }

    fn write_history(&self, calls: &[ToolCall]) -> String {
        let arguments: Vec<_> = calls.iter().map(ToolCall::arguments_text).collect();
        self.write(&Vec::from_iter(calls.iter().zip(&arguments).map(|(call, json)| (&*call.name, &**json))))
    }

    /// A Lark expression for all that follows the opener.
    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String;
}

pub struct CallHeader {
    pub name: String,
    /// Whether a marker says that this is a call, whatever its name.
    pub has_marker: bool,
    pub arguments: Box<dyn ArgumentReader>,
}

/// A tool as a grammar sees it.
pub struct ToolSignature<'a> {
    pub name: &'a str,
    /// Always that of an object.
    pub parameters: Cow<'a, Schema>,
    pub is_strict: bool,
}

impl<'a> ToolSignature<'a> {
    pub fn new(tool: &'a Tool) -> Self {
        let mut parameters = tool.parameters().map(Cow::Borrowed).unwrap_or_default();
        if !parameters.contains_key("type") {
            parameters.to_mut().insert("type".into(), json!("object"));
        }
        // The usual ways to say that a tool takes nothing.
        let says_nothing = |(keyword, value): (&String, _)| match keyword.as_str() {
            "type" | "title" | "description" | "$schema" => true,
            _ => value == &json!({}) && keyword == "properties" || value == &json!([]),
        };
        if parameters.iter().all(says_nothing) {
            parameters.to_mut().insert("additionalProperties".into(), json!(false));
        }
        Self { name: &tool.name, parameters, is_strict: tool.is_strict() }
    }
}
