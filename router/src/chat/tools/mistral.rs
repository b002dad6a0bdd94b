//! The tool-call syntaxes of Mistral's models, which all begin with `[TOOL_CALLS]`.

use super::arguments::JsonArguments;
use super::call_id::{CALL_ID, CallId};
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::json_object::read_object;
use super::syntax::{CallContext, CallHeader};

const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub const ARGS: &str = "[ARGS]";

/// The syntax of Mistral Nemo: a JSON list of calls.
pub static MISTRAL: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "",
    start_marker: TOOL_CALLS,
    before_first_name: &["[{\"name\": "],
    before_arguments: &[", \"arguments\": "],
    between_calls: "}, {\"name\": ",
    after_last_call: "}]",
    quote: "\"",
    id: CallId::AfterArguments,
    read_header,
    end_markers: &[",", "]"],
};

/// The syntax of Mistral 7B v0.3, which has a space before the list.
pub static MISTRAL_7B: DelimitedSyntax = DelimitedSyntax { before_first_name: &[" [{\"name\": "], ..MISTRAL };

/// The syntax of Devstral, Magistral and later models: `[TOOL_CALLS]NAME[ARGS]{…}` for each call.
pub static MISTRAL_ARGS: DelimitedSyntax = DelimitedSyntax {
    before_first_name: &[],
    before_arguments: &[ARGS],
    between_calls: TOOL_CALLS,
    after_last_call: "",
    quote: "",
    id: CallId::Absent,
    ..MISTRAL
};

/// The syntax of Mistral Small 3.2, which adds an id.
pub static MISTRAL_CALL_ID: DelimitedSyntax = DelimitedSyntax { id: CallId::AfterName, ..MISTRAL_ARGS };

/// Reads any of the syntaxes, since converted checkpoints often carry the template of an earlier model.
fn read_header(_: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    let has_marker = cursor.accept(TOOL_CALLS)?;
    if !has_marker || matches!(cursor.peek()?, '[' | '{') {
        return read_object(cursor, has_marker);
    }
    // Under another syntax's template, `[ARGS]` is dropped as a special token, and the brace follows the name.
    let name = cursor.name_before(&[ARGS, CALL_ID, "{"])?.into();
    if cursor.accept(CALL_ID)? {
        cursor.name_before(&[ARGS])?;
    }
    let has_marker = cursor.accept(ARGS)?;
    match cursor.peek()? {
        '{' => Ok(CallHeader { name, has_marker, arguments: JsonArguments::at_depth(0) }),
        _ => Err(ScanError::Mismatch),
    }
}
