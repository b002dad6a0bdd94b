//! The tool-call syntaxes of DeepSeek-V2.5 to V3.1.

use super::arguments::delimited_arguments;
use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::syntax::{CallContext, CallHeader};

const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const FENCE: &str = "```";

/// The syntax of V2.5, V3 and R1, which puts the arguments in a Markdown code block.
pub static DEEPSEEK_V3: DelimitedSyntax = DelimitedSyntax {
    before_first_name: &[CALL_BEGIN, "function<｜tool▁sep｜>"],
    before_arguments: &["\n```json\n"],
    between_calls: "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_last_call: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..DEEPSEEK_V3_1
};

/// The syntax of V3.1, in which the arguments follow the name's separator directly.
pub static DEEPSEEK_V3_1: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "",
    start_marker: "<｜tool▁calls▁begin｜>",
    before_first_name: &[CALL_BEGIN],
    before_arguments: &["<｜tool▁sep｜>"],
    between_calls: "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    after_last_call: "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    quote: "",
    id: CallId::Absent,
    read_header,
    end_markers: &[FENCE, CALL_END, "<｜tool▁calls▁end｜>"],
};

/// Reads either syntax, since V3.1 sometimes falls back to the older one.
fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    cursor.accept(syntax.start_marker)?;
    cursor.expect(CALL_BEGIN)?;
    let mut name = cursor.name()?;
    cursor.expect("<｜tool▁sep｜>")?;
    // In the older syntax, the word `function` comes first and the name follows the separator.
    if name == "function" && !matches!(cursor.peek()?, '{' | '<') {
        name = cursor.name()?;
    }
    if cursor.accept(FENCE)? {
        cursor.accept("json")?;
    }
    Ok(CallHeader { name: name.into(), has_marker: true, arguments: delimited_arguments(cursor)? })
}
