//! The grammar of calls in an `ElementMarkup`.

use serde_json::Value;

use super::{CDATA, CDATA_END, ElementMarkup};
use crate::chat::tools::python::repr;
use crate::chat::tools::syntax::{ANY_TEXT, ToolSignature, ToolSyntax, text_without_any};
use crate::chat::tools::value_types::ValueTypes;
use crate::grammar::{Element, ElementSyntax, Lark, Schema, Unquoted};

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
    let name = Lark::text(tool.name);
    let call_end = lark.markup(&markup.call_end());
    let value_end = markup.closers(markup.has_cdata).swap_remove(0);
    let syntax = ElementSyntax {
        name_end: markup.after_key.chars().next().unwrap_or_default(),
        unquoted: Some(Unquoted { end: &value_end, reserved: None, has_quoted_form: false }),
        separator: "",
        write: &|lark, element| parameter_rule(markup, lark, element),
    };
    let is_enforceable = !tool.is_strict || !has_ambiguous_parameter(&tool.parameters);
    match is_enforceable.then(|| lark.try_elements(&syntax, &tool.parameters, tool.is_strict, &call_end)).flatten() {
        Some(parameters) => format!("{name} {} {parameters}", lark.markup(markup.after_name)),
        // The reader also takes the arguments as one JSON object, on a line of its own.
        None => {
            let after_name = lark.markup(&format!("{}\n", markup.after_name.trim_end()));
            let json = lark.json(&tool.parameters, tool.is_strict);
            format!("{name} {after_name} {json} {} {call_end}", Lark::text("\n"))
        }
    }
}

/// True if the reader could take a string that fits some parameter for a value that does not.
fn has_ambiguous_parameter(schema: &Schema) -> bool {
    let mut keys = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Schema::keys);
    // These describe parameters that `properties` does not, or make one parameter's type depend on the others.
    let describes_others = ["anyOf", "oneOf", "allOf", "$ref", "enum", "const", "patternProperties"]
        .iter()
        .any(|&keyword| schema.contains_key(keyword))
        || schema.get("additionalProperties").and_then(Value::as_object).is_some_and(|others| !others.is_empty());
    describes_others || keys.any(|key| ValueTypes::of(schema, key).is_ambiguous())
}

/// The expression for one parameter's element.
fn parameter_rule(markup: &ElementMarkup, lark: &mut Lark, element: &Element) -> String {
    let mut forms = Vec::new();
    match &element.text {
        Some(text) if markup.has_cdata => {
            forms.push(lark.text_then(&format!("{text} & /[^<]*/"), markup.after_value));
            let in_section = lark.text_then(text, &format!("{CDATA_END}{}", markup.after_value));
            forms.push(format!("{} {in_section}", lark.markup(CDATA)));
        }
        Some(text) if markup.value_end() != markup.after_value.trim_end() => {
            // The reader also ends a value at a closing tag in the middle of a line, if another tag follows it.
            let tags = Vec::from_iter(markup.tags_after_value().map(Lark::text)).join(" | ");
            let early_end = format!(r"{ANY_TEXT} {} /\s*/ ({tags}) {ANY_TEXT}", Lark::text(markup.value_end()));
            forms.push(lark.text_then(&format!("{text} & ~({early_end})"), markup.after_value));
        }
        Some(text) => forms.push(lark.text_then(text, markup.after_value)),
        None => {}
    }
    // Any other value is also a string, if every string is allowed.
    if let Some(json) = element.json.as_ref().filter(|_| !element.allows_any_string) {
        let constants = element.constants.iter().map(|constant| Lark::text(&repr(constant)));
        let values = Vec::from_iter(constants.chain([json.clone()])).join(" | ");
        forms.push(format!("({values}) {}", lark.markup(markup.after_value)));
    }
    let key = lark.text_then(&element.name, markup.after_key);
    format!("{} {key} {}", lark.markup(markup.before_key), lark.rule(&forms.join(" | ")))
}
