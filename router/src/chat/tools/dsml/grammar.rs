//! The grammar of a DSML call, which holds each parameter element to its property's schema.

use super::tags::{AS_JSON, AS_STRING, CLOSING_TAG_START, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::syntax::ToolSignature;
use crate::grammar::{Element, ElementSyntax, Lark, Unquoted};

/// The expression for a call, from the tool's name to the end of its last argument's line.
pub fn call_rule(lark: &mut Lark, tool: &ToolSignature) -> String {
    let name = Lark::text(&format!("{}{TAG_END}\n", tool.name));
    let newline = Lark::text("\n");
    // Every DSML tag contains the reserved character, so text without it holds no tag.
    let unquoted = Unquoted { end: CLOSING_TAG_START, reserved: Some('｜'), has_quoted_form: true };
    let syntax = ElementSyntax { name_end: '"', unquoted: Some(unquoted), separator: "", write: &parameter_rule };
    // A call with no arguments may have an empty line.
    match lark.try_elements(&syntax, &tool.parameters, tool.is_strict, &format!("{newline}?")) {
        Some(parameters) => format!("{name} {parameters}"),
        // The reader also takes the arguments as one JSON object, which can have any name.
        None => format!("{name} {} {newline}", lark.json(&tool.parameters, tool.is_strict)),
    }
}

/// The expression for one parameter element. Its value is a string without quotes or JSON, as the schema allows.
fn parameter_rule(lark: &mut Lark, element: &Element) -> String {
    let end = format!("{PARAMETER_END}\n");
    let mut forms = Vec::new();
    if let Some(text) = &element.text {
        forms.push((AS_STRING, lark.text_then(text, &end)));
    }
    if let Some(json) = &element.json {
        forms.push((AS_JSON, format!("{json} {}", lark.markup(&end))));
    }
    // The name is a terminal with its closing quote, so that it is not taken for the start of a longer name.
    let name = lark.terminal(&format!("{} {}", element.name, Lark::text("\"")));
    let mut form = |(kind, value): (&str, String)| {
        let attribute = Lark::text(&format!("{}{TAG_END}", kind.trim_start_matches('"')));
        lark.rule(&format!("{attribute} {value}"))
    };
    let forms = Vec::from_iter(forms.into_iter().map(&mut form)).join(" | ");
    let opening = lark.markup(PARAMETER);
    format!("{} {name} ({forms})", lark.rule(&opening))
}
