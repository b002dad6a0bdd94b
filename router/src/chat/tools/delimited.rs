//! `DelimitedSyntax`, which describes any tool-call syntax that puts fixed text around a name and JSON arguments.

use super::cursor::{Cursor, ScanError};
use super::syntax::{CallHeader, ToolSignature, ToolSyntax};
use crate::grammar::Lark;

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
    pub start_marker: &'static str,
    pub before_first_name: &'static [&'static str],
    pub before_arguments: &'static [&'static str],
    pub between_calls: &'static str,
    pub after_last_call: &'static str,
    /// The text on each side of a name.
    pub quote: &'static str,
    /// Whether a colon and the call's number follow its name.
    pub is_numbered: bool,
    /// The parser of a call's header, which accepts more variations than `write` produces.
    pub read_header: fn(&Self, &mut Cursor) -> Result<CallHeader, ScanError>,
    pub end_markers: &'static [&'static str],
}

impl DelimitedSyntax {
    fn quoted(&self, name: &str) -> String {
        format!("{0}{name}{0}", self.quote)
    }
}

impl ToolSyntax for DelimitedSyntax {
    fn start_marker(&self) -> &'static str {
        self.start_marker
    }

    fn is_plain_json(&self) -> bool {
        self.start_marker == "{"
    }

    fn read_header(&self, cursor: &mut Cursor) -> Result<CallHeader, ScanError> {
        (self.read_header)(self, cursor)
    }

    fn end_markers(&self) -> &[&'static str] {
        self.end_markers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        let call = |(index, (name, json)): (usize, &(&str, &str))| {
            let number = if self.is_numbered { format!(":{index}") } else { String::new() };
            self.quoted(name) + &number + &self.before_arguments.concat() + json
        };
        let calls: Vec<_> = calls.iter().enumerate().map(call).collect();
        format!(
            "{}{}{}{}",
            self.start_marker,
            self.before_first_name.concat(),
            calls.join(self.between_calls),
            self.after_last_call
        )
    }

    fn rule(&self, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
        let join = |pieces: &[&str]| Vec::from_iter(pieces.iter().map(|piece| lark.markup(piece))).join(" ");
        let before_first_name = join(self.before_first_name);
        let before_arguments = join(self.before_arguments);
        let between_calls = lark.markup(self.between_calls);
        let after_last_call = lark.markup(self.after_last_call);
        let number = if self.is_numbered { "/:[0-9]{1,5}/" } else { "" };
        let calls = tools.iter().map(|tool| {
            let arguments = lark.json(&tool.parameters, tool.is_strict);
            format!("{} {number} {before_arguments} {arguments}", Lark::text(&self.quoted(tool.name)))
        });
        let any_call = Vec::from_iter(calls).join(" | ");
        let call = lark.rule(&any_call);
        let more_calls = if allows_parallel { format!("({between_calls} {call})*") } else { String::new() };
        format!("{before_first_name} {call} {more_calls} {after_last_call}")
    }
}
