//! A syntax in which fixed text surrounds each call's name and JSON arguments.

use super::{CallHeader, Cursor, ScanError, ToolSignature, ToolSyntax};
use crate::grammar::Lark;

/// Calls run `start_marker before_first_name NAME before_arguments JSON`, then any `between_calls NAME before_arguments JSON`, then `after_last_call`.
///
/// Text is listed in pieces where it must be cut as JSON's own is: llguidance takes the longest
/// piece that fits, and would commit an answer in JSON to being a call.
pub struct DelimitedSyntax {
    pub start_marker: &'static str,
    pub before_first_name: &'static [&'static str],
    pub before_arguments: &'static [&'static str],
    pub between_calls: &'static str,
    pub after_last_call: &'static str,
    /// What stands on each side of a name.
    pub quote: &'static str,
    /// Whether a colon and the call's number follow its name.
    pub is_numbered: bool,
    /// Reading is more lenient than writing.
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
        let [before_first_name, before_arguments, between_calls, after_last_call] =
            [self.before_first_name, self.before_arguments, &[self.between_calls], &[self.after_last_call]].map(join);
        let number = if self.is_numbered { "/:[0-9]{1,5}/" } else { "" };
        let calls = tools.iter().map(|tool| {
            let arguments = lark.json(&tool.parameters, tool.is_strict);
            format!("{} {number} {before_arguments} {arguments}", Lark::text(&self.quoted(tool.name)))
        });
        let any_call = Vec::from_iter(calls).join(" | ");
        let call = lark.rule(&any_call);
        let more = if allows_parallel { format!("({between_calls} {call})*") } else { String::new() };
        format!("{before_first_name} {call} {more} {after_last_call}")
    }
}
