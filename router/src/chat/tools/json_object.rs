//! The tool-call syntaxes in which a call is one JSON object that holds the name and the arguments.

use serde_json::Value;

use super::arguments::JsonArguments;
use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::python::{self, PYTHON_TAG};
use super::syntax::{CallContext, CallHeader};

/// What may follow the arguments of a call that `read_plain_header` has read.
pub const PLAIN_END_MARKERS: &[&str] = &[")", ";", ",", "]"];

/// The syntax of Hermes and Qwen: each call is an object between `<tool_call>` tags.
pub static HERMES: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "\n",
    start_marker: "<tool_call>",
    before_first_name: &["\n{\"name\": "],
    before_arguments: &[", \"arguments\": "],
    between_calls: "}\n</tool_call>\n<tool_call>\n{\"name\": ",
    after_last_call: "}\n</tool_call>",
    quote: "\"",
    id: CallId::Absent,
    read_header,
    // Some models, such as SmolLM2, put a list of calls between the tags.
    end_markers: &[",", "]", "</tool_call>"],
};

/// The syntax of Llama 3: plain JSON objects, which may follow `<|python_tag|>`.
pub static LLAMA: DelimitedSyntax = DelimitedSyntax {
    start_marker: "{",
    before_first_name: &["\"name\"", ": "],
    before_arguments: &[", ", "\"parameters\"", ": "],
    between_calls: "}; {\"name\": ",
    after_last_call: "}",
    read_header: |_, cursor, context| read_plain_header(cursor, context),
    end_markers: PLAIN_END_MARKERS,
    ..HERMES
};

/// The syntax of xLAM: a plain JSON list of calls.
pub static XLAM: DelimitedSyntax = DelimitedSyntax {
    start_marker: "[",
    before_first_name: &["{", "\"name\"", ": "],
    before_arguments: &[", ", "\"arguments\"", ": "],
    between_calls: "}, {\"name\": ",
    after_last_call: "}]",
    ..LLAMA
};

/// The syntax of Llama-Nemotron: a JSON list of calls between `<TOOLCALL>` tags.
pub static NEMOTRON: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "",
    start_marker: "<TOOLCALL>",
    before_first_name: &["[{\"name\": "],
    between_calls: "}, {\"name\": ",
    after_last_call: "}]</TOOLCALL>",
    end_markers: &[",", "]", "</TOOLCALL>"],
    ..HERMES
};

fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    let has_marker = cursor.accept(syntax.start_marker)?;
    read_object(cursor, has_marker)
}

/// Reads a call with no marker, in JSON or in Python. Llama 3.2 writes either, whichever its template asks for.
pub fn read_plain_header(cursor: &mut Cursor, context: CallContext) -> Result<CallHeader, ScanError> {
    let has_tag = cursor.accept(PYTHON_TAG)?;
    let opens_list = cursor.accept("[")?;
    match cursor.peek()? {
        '{' => read_object(cursor, false),
        _ if has_tag || opens_list || context.follows_call => python::read_header(cursor, context.tools),
        _ => Err(ScanError::Mismatch),
    }
}

/// Reads a call's object until its name is known. The arguments are streamed if they follow the name, and are otherwise
/// sent when the object ends. After a marker, the object may open a list.
pub fn read_object(cursor: &mut Cursor, has_marker: bool) -> Result<CallHeader, ScanError> {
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
