//! The tool-call syntaxes in which a call is one JSON object that holds the name and the arguments.

use serde_json::Value;

use super::arguments::JsonArguments;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::syntax::{CallHeader, ToolSyntax};

/// The syntax of Hermes and Qwen: each call is an object between `<tool_call>` tags.
pub static HERMES: DelimitedSyntax = DelimitedSyntax {
    start_marker: "<tool_call>",
    before_first_name: &["\n{\"name\": "],
    before_arguments: &[", \"arguments\": "],
    between_calls: "}\n</tool_call>\n<tool_call>\n{\"name\": ",
    after_last_call: "}\n</tool_call>",
    quote: "\"",
    is_numbered: false,
    read_header,
    end_markers: &["</tool_call>"],
};

/// The syntax of Llama 3: plain JSON objects, which may follow `<|python_tag|>`.
pub static LLAMA: DelimitedSyntax = DelimitedSyntax {
    start_marker: "{",
    before_first_name: &["\"name\"", ": "],
    before_arguments: &[", ", "\"parameters\"", ": "],
    between_calls: "}; {\"name\": ",
    after_last_call: "}",
    end_markers: &[";", ","],
    ..HERMES
};

/// The syntax of Mistral: a JSON list of calls after `[TOOL_CALLS]`.
pub static MISTRAL: DelimitedSyntax = DelimitedSyntax {
    start_marker: "[TOOL_CALLS]",
    before_first_name: &["[{\"name\": "],
    between_calls: "}, {\"name\": ",
    after_last_call: "}]",
    end_markers: &[",", "]"],
    ..HERMES
};

/// Reads a call's object until its name is known. The arguments are streamed if they follow the name, and are otherwise
/// sent when the object ends.
fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor) -> Result<CallHeader, ScanError> {
    let has_marker = cursor.accept(if syntax.is_plain_json() { "<|python_tag|>" } else { syntax.start_marker })?;
    if has_marker {
        cursor.accept("[")?;
    }
    cursor.expect("{")?;
    let mut name = None;
    let mut arguments = "{}".to_owned();
    loop {
        let key = cursor.json()?;
        cursor.expect(":")?;
        let is_arguments = key == "arguments" || key == "parameters";
        // A key that no call has shows that this is an answer in JSON, which then need not be held back.
        if !has_marker && !is_arguments && !matches!(key.as_str(), Some("name" | "type" | "id")) {
            return Err(ScanError::Mismatch);
        }
        if is_arguments
            && cursor.peek()? == '{'
            && let Some(name) = name
        {
            return Ok(CallHeader { name, has_marker, arguments: JsonArguments::at_depth(1) });
        }
        match cursor.json()? {
            Value::String(text) if key == "name" => name = Some(text),
            Value::String(text) if is_arguments && !text.is_empty() => arguments = text,
            object @ Value::Object(_) if is_arguments => arguments = object.to_string(),
            _ => {}
        }
        if !cursor.accept(",")? {
            cursor.expect("}")?;
            return Ok(CallHeader {
                name: name.ok_or(ScanError::Mismatch)?,
                has_marker,
                arguments: Box::new(arguments),
            });
        }
    }
}
