//! The tool-call syntax of Kimi-K2, in which a call starts with its id: `functions.NAME:NUMBER`.

use super::arguments::delimited_arguments;
use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::syntax::{CallContext, CallHeader};

const CALL_BEGIN: &str = "<|tool_call_begin|>";
const ARGUMENTS_BEGIN: &str = "<|tool_call_argument_begin|>";
const NAMESPACE: &str = "functions.";

/// The syntax of Kimi-K2.
pub static KIMI_K2: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "",
    start_marker: "<|tool_calls_section_begin|>",
    before_first_name: &[CALL_BEGIN, NAMESPACE],
    before_arguments: &[ARGUMENTS_BEGIN],
    between_calls: "<|tool_call_end|><|tool_call_begin|>functions.",
    after_last_call: "<|tool_call_end|><|tool_calls_section_end|>",
    quote: "",
    id: CallId::Numbered,
    read_header,
    end_markers: &["<|tool_call_end|>", "<|tool_calls_section_end|>"],
};

/// The id of the conversation's call number `number`, counting from 0.
pub fn numbered_id(name: &str, number: usize) -> String {
    format!("{NAMESPACE}{name}:{number}")
}

/// The tool's name within an id. Models sometimes leave out the prefix or the number.
pub fn name_in_id(id: &str) -> &str {
    let id = id.strip_prefix(NAMESPACE).unwrap_or(id);
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok());
    numbered.map_or(id, |(name, _)| name)
}

fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    cursor.accept(syntax.start_marker)?;
    cursor.expect(CALL_BEGIN)?;
    let name = name_in_id(cursor.name()?).into();
    cursor.expect(ARGUMENTS_BEGIN)?;
    Ok(CallHeader { name, has_marker: true, arguments: delimited_arguments(cursor)? })
}
