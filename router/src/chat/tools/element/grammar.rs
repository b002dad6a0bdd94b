//! The grammar of calls in an `ElementMarkup`.

use super::ElementMarkup;
use crate::chat::tools::syntax::{ToolSignature, ToolSyntax, text_without_any};
use crate::grammar::Lark;

/// The expression for an answer's calls, from the first one's name.
pub fn calls_rule(markup: &ElementMarkup, lark: &mut Lark, tools: &[ToolSignature], allows_parallel: bool) -> String {
    let calls: Vec<_> = tools.iter().map(|tool| call_rule(markup, lark, tool)).collect();
    let call = lark.rule(&calls.join(" | "));
    let before_next = lark.markup(&[markup.line_break, markup.start_marker(), markup.before_name].concat());
    let more_calls = if allows_parallel { format!("({before_next} {call})*") } else { String::new() };
    format!("{call} {more_calls}")
}

/// The expression for any text, and then calls that begin at any of the markers.
pub fn text_or_calls_rule(
    markup: &ElementMarkup,
    lark: &mut Lark,
    tools: &[ToolSignature],
    allows_parallel: bool,
) -> String {
    let calls = calls_rule(markup, lark, tools, allows_parallel);
    let text = text_without_any(markup.markers);
    let mut openings =
        vec![format!("{} {}", lark.text_then(&text, markup.start_marker()), lark.markup(markup.before_name))];
    openings.extend(markup.markers[1..].iter().map(|marker| lark.text_then(&text, marker)));
    format!("{} | ({}) {calls}", lark.text_then(&text, ""), openings.join(" | "))
}

/// The expression for one call, from the tool's name to the end.
fn call_rule(markup: &ElementMarkup, lark: &mut Lark, tool: &ToolSignature) -> String {
    let name = lark.markup(&format!("{}\n", markup.after_name.trim_end()));
    let json = lark.json(&tool.parameters, tool.is_strict);
    format!("{} {name} {json} {}", Lark::text(tool.name), lark.markup(&markup.call_end()))
}
