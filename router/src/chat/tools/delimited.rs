//! A syntax in which fixed text surrounds each call's name and JSON arguments.

use super::{Cursor, Head, Miss, Signature, ToolSyntax};
use crate::grammar::Lark;

/// Calls run `opener first NAME middle JSON`, then any `between NAME middle JSON`, then `last`.
///
/// Text is listed in pieces where it must be cut as JSON's own is: llguidance takes the longest
/// piece that fits, and would commit an answer in JSON to being a call.
pub struct Layout {
    pub opener: &'static str,
    pub first: &'static [&'static str],
    pub middle: &'static [&'static str],
    pub between: &'static str,
    pub last: &'static str,
    /// What stands on each side of a name.
    pub quote: &'static str,
    /// Whether a colon and the call's number follow its name.
    pub is_numbered: bool,
    /// Reading is more lenient than writing.
    pub head: fn(&Self, &mut Cursor) -> Result<Head, Miss>,
    pub closers: &'static [&'static str],
}

impl Layout {
    fn quoted(&self, name: &str) -> String {
        format!("{0}{name}{0}", self.quote)
    }
}

impl ToolSyntax for Layout {
    fn opener(&self) -> &'static str {
        self.opener
    }

    fn is_bare(&self) -> bool {
        self.opener == "{"
    }

    fn head(&self, cursor: &mut Cursor) -> Result<Head, Miss> {
        (self.head)(self, cursor)
    }

    fn closers(&self) -> &[&'static str] {
        self.closers
    }

    fn write(&self, calls: &[(&str, &str)]) -> String {
        let call = |(index, (name, json)): (usize, &(&str, &str))| {
            let number = if self.is_numbered { format!(":{index}") } else { String::new() };
            self.quoted(name) + &number + &self.middle.concat() + json
        };
        let calls: Vec<_> = calls.iter().enumerate().map(call).collect();
        format!("{}{}{}{}", self.opener, self.first.concat(), calls.join(self.between), self.last)
    }

    fn rule(&self, lark: &mut Lark, tools: &[Signature], allows_several: bool) -> String {
        let join = |pieces: &[&str]| Vec::from_iter(pieces.iter().map(|piece| lark.markup(piece))).join(" ");
        let [first, middle, between, last] = [self.first, self.middle, &[self.between], &[self.last]].map(join);
        let number = if self.is_numbered { "/:[0-9]{1,5}/" } else { "" };
        let calls = tools.iter().map(|tool| {
            let arguments = lark.json(&tool.parameters, tool.is_strict);
            format!("{} {number} {middle} {arguments}", Lark::text(&self.quoted(tool.name)))
        });
        let any_call = Vec::from_iter(calls).join(" | ");
        let call = lark.rule(&any_call);
        let more = if allows_several { format!("({between} {call})*") } else { String::new() };
        format!("{first} {call} {more} {last}")
    }
}
