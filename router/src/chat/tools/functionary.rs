//! The tool-call syntax `<function=NAME>{…}</function>`, of Functionary v3.1 and other fine-tunes of Llama 3.1.

use super::arguments::delimited_arguments;
use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::delimited::DelimitedSyntax;
use super::syntax::{CallContext, CallHeader};

pub static FUNCTIONARY: DelimitedSyntax = DelimitedSyntax {
    gap_after_text: "",
    start_marker: "<function=",
    before_first_name: &[],
    before_arguments: &[">"],
    between_calls: "</function><function=",
    after_last_call: "</function>",
    quote: "",
    id: CallId::Absent,
    read_header,
    end_markers: &["</function>"],
};

fn read_header(syntax: &DelimitedSyntax, cursor: &mut Cursor, _: CallContext) -> Result<CallHeader, ScanError> {
    cursor.expect(syntax.start_marker)?;
    let name = cursor.name_before(&[">"])?.into();
    cursor.expect(">")?;
    Ok(CallHeader { name, has_marker: true, arguments: delimited_arguments(cursor)? })
}
