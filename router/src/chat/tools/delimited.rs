//! `DelimitedSyntax`, which describes any tool-call syntax that puts fixed text around a name and JSON arguments.

use std::slice;

use super::call_id::CallId;
use super::cursor::{Cursor, ScanError};
use super::mistral::ARGS;
use super::python::PYTHON_TAG;
use super::syntax::{CallContext, CallHeader, ToolSignature, ToolSyntax};
use crate::chat::conversation::ToolCall;
use crate::grammar::Lark;

type HeaderReader = fn(&DelimitedSyntax, &mut Cursor, CallContext) -> Result<CallHeader, ScanError>;

/// A tool-call syntax of this form:
///
/// ```text
/// start_marker before_first_name NAME before_arguments JSON
/// (between_calls NAME before_arguments JSON)*
/// after_last_call
/// ```
///
/// Two fields are lists of pieces, each of which is a terminal of the grammar. Calls in plain JSON must be cut where
/// JSON's own terminals are: llguidance takes the longest terminal that fits, and would otherwise commit an answer in
/// JSON to being a call.
pub struct DelimitedSyntax {
    pub gap_after_text: &'static str,
    pub start_marker: &'static str,
    pub before_first_name: &'static [&'static str],
    pub before_arguments: &'static [&'static str],
    pub between_calls: &'static str,
    pub after_last_call: &'static str,
    /// The text on each side of a name.
    pub quote: &'static str,
    pub id: CallId,
    /// The parser of a call's header, which accepts more variations than `write` produces.
    pub read_header: HeaderReader,
    pub end_markers: &'static [&'static str],
}

impl DelimitedSyntax {
    fn quoted(&self, name: &str) -> String {
        format!("{0}{name}{0}", self.quote)
    }

    /// Writes the answer's call number `index`, from its name to the end of its arguments and id.
    fn write_call(&self, index: usize, id: Option<&str>, name: &str, json: &str) -> String {
        let [after_name, after_arguments] = self.id.write(index, id, name);
        format!("{}{after_name}{}{json}{after_arguments}", self.quoted(name), self.before_arguments.concat())
    }

    fn enclose(&self, calls: impl Iterator<Item = String>) -> String {
        let calls = Vec::from_iter(calls).join(self.between_calls);
        format!("{}{}{calls}{}", self.start_marker, self.before_first_name.concat(), self.after_last_call)
    }
}

impl ToolSyntax for DelimitedSyntax {
    fn start_marker(&self) -> &'static str {
        self.start_marker
    }

    fn gap_after_text(&self) -> &'static str {
        self.gap_after_text
    }

    fn distinctive_marker(&self) -> &'static str {
        if self.before_arguments == [ARGS] { ARGS } else { self.start_marker }
    }

    fn markers(&self) -> &[&'static str] {
        if self.is_bare() { &[PYTHON_TAG] } else { slice::from_ref(&self.start_marker) }
    }

    fn read_header(&self, cursor: &mut Cursor, context: CallContext) -> Result<CallHeader, ScanError> {
        (self.read_header)(self, cursor, context)
    }

    fn end_markers(&self) -> &[&'static str] {
        self.end_markers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        self.enclose(calls.iter().enumerate().map(|(index, (name, json))| self.write_call(index, None, name, json)))
    }

    fn write_history(&self, calls: &[ToolCall]) -> String {
        let write = |(index, call): (usize, &ToolCall)| {
            self.write_call(index, call.id.as_deref(), &call.name, &call.arguments_text())
        };
        self.enclose(calls.iter().enumerate().map(write))
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let join = |pieces: &[&str]| Vec::from_iter(pieces.iter().map(|piece| lark.markup(piece))).join(" ");
        let before_first_name = join(self.before_first_name);
        let before_arguments = join(self.before_arguments);
        let between_calls = lark.markup(self.between_calls);
        let after_last_call = lark.markup(self.after_last_call);
        let [after_name, after_arguments] = self.id.rule(lark);
        let calls = tools.iter().map(|tool| {
            let arguments = lark.json(&tool.parameters, tool.is_strict);
            let name = Lark::text(&self.quoted(tool.name));
            format!("{name} {after_name} {before_arguments} {arguments} {after_arguments}")
        });
        let any_call = Vec::from_iter(calls).join(" | ");
        let call = lark.rule(&any_call);
        let more_calls = if allows_parallel { format!("({between_calls} {call})*") } else { String::new() };
        format!("{before_first_name} {call} {more_calls} {after_last_call}")
    }
}
