//! Kimi-K2's syntax, in which a call is headed by its id: `functions.NAME:NUMBER`.

use super::arguments::bare_arguments;
use super::delimited::Layout;
use super::{Cursor, Head, Miss};

const CALL_BEGIN: &str = "<|tool_call_begin|>";
const ARGUMENTS_BEGIN: &str = "<|tool_call_argument_begin|>";
const NAMESPACE: &str = "functions.";

pub static KIMI_K2: Layout = Layout {
    opener: "<|tool_calls_section_begin|>",
    first: &[CALL_BEGIN, NAMESPACE],
    middle: &[ARGUMENTS_BEGIN],
    between: "<|tool_call_end|><|tool_call_begin|>functions.",
    last: "<|tool_call_end|><|tool_calls_section_end|>",
    quote: "",
    is_numbered: true,
    head,
    closers: &["<|tool_call_end|>", "<|tool_calls_section_end|>"],
};

pub fn numbered_id(name: &str, number: usize) -> String {
    format!("{NAMESPACE}{name}:{number}")
}

/// The tool that an id of this form names. Models sometimes leave out either end.
pub fn name_in_id(id: &str) -> &str {
    let id = id.strip_prefix(NAMESPACE).unwrap_or(id);
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok());
    numbered.map_or(id, |(name, _)| name)
}

fn head(layout: &Layout, cursor: &mut Cursor) -> Result<Head, Miss> {
    cursor.accept(layout.opener)?;
    cursor.expect(CALL_BEGIN)?;
    let name = name_in_id(cursor.name()?).into();
    cursor.expect(ARGUMENTS_BEGIN)?;
    Ok(Head { name, is_marked: true, arguments: bare_arguments(cursor)? })
}
