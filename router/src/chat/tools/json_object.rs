//! Syntaxes in which a call is one JSON object, with the name and the arguments as its members.

use serde_json::Value;

use super::arguments::JsonArguments;
use super::delimited::DelimitedSyntax;
use super::{CallHeader, Cursor, ScanError, ToolSyntax};

/// Also Qwen's.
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

pub static LLAMA: DelimitedSyntax = DelimitedSyntax {
    start_marker: "{",
    before_first_name: &["\"name\"", ": "],
    before_arguments: &[", ", "\"parameters\"", ": "],
    between_calls: "}; {\"name\": ",
    after_last_call: "}",
    end_markers: &[";", ","],
    ..HERMES
};

pub static MISTRAL: DelimitedSyntax = DelimitedSyntax {
    start_marker: "[TOOL_CALLS]",
    before_first_name: &["[{\"name\": "],
    between_calls: "}, {\"name\": ",
    after_last_call: "}]",
    end_markers: &[",", "]"],
    ..HERMES
};

/// Arguments are streamed if they follow the name, and otherwise sent when the object ends.
fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor) -> Result<CallHeader, ScanError> {
    let has_marker = cursor.accept(if syntax.is_plain_json() { "<|python_tag|>" } else { syntax.start_marker })?;
    if has_marker {
        cursor.accept("[")?;
    }
    cursor.expect("{")?;
    let (mut name, mut arguments) = (None, "{}".to_owned());
    loop {
        let key = cursor.json()?;
        cursor.expect(":")?;
        let is_arguments = key == "arguments" || key == "parameters";
        // An answer in JSON is not held back once it has a member that no call has.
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
