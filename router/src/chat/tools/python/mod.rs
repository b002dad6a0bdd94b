//! Pythonic tool calls, `[NAME(KEY=VALUE, …), …]`, as Llama 3.2 and ToolACE write them.

mod grammar;
mod literal;
mod reader;
mod string;

use serde_json::Value;

pub use self::literal::{parse_literal, repr};
use self::reader::LiteralReader;
use super::arguments::JsonArguments;
use super::cursor::{Cursor, ScanError};
use super::json_object::{PLAIN_END_MARKERS, read_plain_header};
use super::syntax::{CallContext, CallHeader, MAX_KEY_BYTES, ToolSignature, ToolSyntax, arguments_object};
use crate::chat::conversation::Tool;
use crate::chat::tojson::dumps;
use crate::grammar::Lark;

/// The token with which Llama 3 may open a call, or code.
pub const PYTHON_TAG: &str = "<|python_tag|>";

/// The characters that no key contains, beside white space.
const PUNCTUATION: &str = "()[]{},:='\"*";

pub static PYTHONIC: PythonicSyntax = PythonicSyntax;

pub struct PythonicSyntax;

impl ToolSyntax for PythonicSyntax {
    fn start_marker(&self) -> &'static str {
        "["
    }

    fn gap_after_text(&self) -> &'static str {
        "\n"
    }

    fn markers(&self) -> &[&'static str] {
        &[PYTHON_TAG]
    }

    fn read_header(&self, cursor: &mut Cursor, context: CallContext) -> Result<CallHeader, ScanError> {
        read_plain_header(cursor, context)
    }

    fn end_markers(&self) -> &[&'static str] {
        PLAIN_END_MARKERS
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        let calls: Vec<_> = calls.iter().map(|(name, json)| format!("{name}({})", write_arguments(json))).collect();
        format!("[{}]", calls.join(", "))
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let calls: Vec<_> = tools.iter().map(|tool| grammar::call_rule(lark, tool)).collect();
        let call = lark.rule(&calls.join(" | "));
        let more_calls = if allows_parallel { format!("({} {call})*", Lark::text(", ")) } else { String::new() };
        format!("{call} {more_calls} {}", Lark::text("]"))
    }
}

/// Reads a call of one of `tools`, up to its first argument. Arguments by position have no names, so they make no call.
pub fn read_header(cursor: &mut Cursor, tools: &[Tool]) -> Result<CallHeader, ScanError> {
    let name = read_name(cursor, tools)?.into();
    if cursor.accept("**")? {
        return match cursor.peek()? {
            '{' => Ok(CallHeader { name, has_marker: false, arguments: JsonArguments::at_depth(0) }),
            _ => Err(ScanError::Mismatch),
        };
    }
    if cursor.peek()? != ')' {
        let mut after_key = Cursor { rest: cursor.rest.trim_start_matches(is_key_char) };
        if !is_key(&cursor.rest[..cursor.rest.len() - after_key.rest.len()]) {
            return Err(ScanError::Mismatch);
        }
        after_key.expect("=")?;
    }
    Ok(CallHeader { name, has_marker: false, arguments: Box::new(LiteralReader::in_call()) })
}

/// Reads a tool's name and the opening parenthesis. Llama 3.1 calls its built-in tools as `NAME.call(…)`.
fn read_name<'a>(cursor: &mut Cursor, tools: &'a [Tool]) -> Result<&'a str, ScanError> {
    let mut error = ScanError::Mismatch;
    for tool in tools {
        let mut attempt = Cursor { rest: cursor.rest };
        match attempt.expect(&tool.name).and_then(|()| attempt.accept_any(&["(", ".call("])) {
            Ok(true) => {
                cursor.rest = attempt.rest;
                return Ok(&tool.name);
            }
            Err(ScanError::Incomplete) => error = ScanError::Incomplete,
            _ => {}
        }
    }
    Err(error)
}

/// True if `text` can name an argument. Models write names with `-` or `.` as they are, though Python would not.
fn is_key(text: &str) -> bool {
    (1..=MAX_KEY_BYTES).contains(&text.len()) && text.chars().all(is_key_char)
}

fn is_key_char(character: char) -> bool {
    !character.is_whitespace() && !PUNCTUATION.contains(character)
}

fn write_arguments(json: &str) -> String {
    let arguments = arguments_object(json);
    if !arguments.keys().all(|key| is_key(key)) {
        return format!("**{}", dumps(&arguments.into()));
    }
    let write = |(key, value): (&String, &Value)| match value {
        Value::Bool(_) | Value::Null => format!("{key}={}", repr(value)),
        _ => format!("{key}={}", dumps(value)),
    };
    Vec::from_iter(arguments.iter().map(write)).join(", ")
}
