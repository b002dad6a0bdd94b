//! Syntaxes in which a call is one JSON object, with the name and the arguments as its members.

use serde_json::Value;

use super::arguments::JsonArguments;
use super::delimited::Layout;
use super::{Cursor, Head, Miss, ToolSyntax};

/// Also Qwen's.
pub static HERMES: Layout = Layout {
    opener: "<tool_call>",
    first: &["\n{\"name\": "],
    middle: &[", \"arguments\": "],
    between: "}\n</tool_call>\n<tool_call>\n{\"name\": ",
    last: "}\n</tool_call>",
    quote: "\"",
    is_numbered: false,
    head,
    closers: &["</tool_call>"],
};

pub static LLAMA: Layout = Layout {
    opener: "{",
    first: &["\"name\"", ": "],
    middle: &[", ", "\"parameters\"", ": "],
    between: "}; {\"name\": ",
    last: "}",
    closers: &[";", ","],
    ..HERMES
};

pub static MISTRAL: Layout = Layout {
    opener: "[TOOL_CALLS]",
    first: &["[{\"name\": "],
    between: "}, {\"name\": ",
    last: "}]",
    closers: &[",", "]"],
    ..HERMES
};

/// Arguments are streamed if they follow the name, and otherwise sent when the object ends.
fn head(layout: &Layout, cursor: &mut Cursor) -> Result<Head, Miss> {
    let is_marked = cursor.accept(if layout.is_bare() { "<|python_tag|>" } else { layout.opener })?;
    if is_marked {
        cursor.accept("[")?;
    }
    cursor.expect("{")?;
    let (mut name, mut arguments) = (None, "{}".to_owned());
    loop {
        let key = cursor.json()?;
        cursor.expect(":")?;
        let is_arguments = key == "arguments" || key == "parameters";
        // An answer in JSON is not held back once it has a member that no call has.
        if !is_marked && !is_arguments && !matches!(key.as_str(), Some("name" | "type" | "id")) {
            return Err(Miss::Mismatch);
        }
        if is_arguments
            && cursor.peek()? == '{'
            && let Some(name) = name
        {
            return Ok(Head { name, is_marked, arguments: JsonArguments::within(1) });
        }
        match cursor.json()? {
            Value::String(text) if key == "name" => name = Some(text),
            Value::String(text) if is_arguments && !text.is_empty() => arguments = text,
            object @ Value::Object(_) if is_arguments => arguments = object.to_string(),
            _ => {}
        }
        if !cursor.accept(",")? {
            cursor.expect("}")?;
            return Ok(Head { name: name.ok_or(Miss::Mismatch)?, is_marked, arguments: Box::new(arguments) });
        }
    }
}
