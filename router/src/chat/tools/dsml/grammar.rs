//! The grammar of a call.

use super::{AS_JSON, AS_STRING, CLOSING_TAG_START, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::ToolSignature;
use crate::grammar::{Lark, Property, StringConstraint, without_annotations};

/// From the tool's name to the end of its last argument's line.
pub fn call(lark: &mut Lark, tool: &ToolSignature) -> String {
    let (name, newline) = (Lark::text(&format!("{}{TAG_END}\n", tool.name)), Lark::text("\n"));
    let is_writable = |property: &Property| property.name.len() <= MAX_KEY_BYTES && !property.name.contains('"');
    // Dropped once here, or each member would copy them.
    let schema = without_annotations(&tool.parameters);
    let Some(properties) = Property::list_in(&schema).filter(|properties| properties.iter().all(is_writable)) else {
        // Elements cannot be held to a rule for the object as a whole.
        return format!("{name} {} {newline}", lark.json(&tool.parameters, tool.is_strict));
    };
    let mut parameters = String::new();
    for property in &properties {
        // Each member gets its own copy of what it refers to, so a short schema can make a long grammar.
        if lark.is_too_long() {
            break;
        }
        parameters += &parameter(lark, property, tool.is_strict);
        parameters += if property.is_required { " " } else { "? " };
    }
    // A call with no arguments has an empty line.
    let empty =
        if properties.iter().any(|property| property.is_required) { String::new() } else { format!("{newline}?") };
    format!("{name} {parameters}{empty}")
}

fn parameter(lark: &mut Lark, property: &Property, is_strict: bool) -> String {
    let end = format!("{PARAMETER_END}\n");
    let tag = |kind| Lark::text(&format!("{}{kind}{TAG_END}", property.name));
    let (strings, has_others) = property.string_constraints(CLOSING_TAG_START);
    let text = |strings: &StringConstraint| match *strings {
        StringConstraint::Exactly(text) => Lark::text(text),
        StringConstraint::OfLength(0, None) => lark.text_without(CLOSING_TAG_START),
        StringConstraint::OfLength(min, max) => Lark::sized_text_without('｜', min, max),
    };
    let (texts, mut forms) = (Vec::from_iter(strings.iter().map(text)), Vec::new());
    if !texts.is_empty() {
        forms.push(format!("{} {}", tag(AS_STRING), lark.text_then(&texts.join(" | "), &end)));
    }
    if has_others || texts.is_empty() {
        let json = lark.json(&property.schema(), is_strict);
        forms.push(format!("{} {json} {}", tag(AS_JSON), lark.markup(&end)));
    }
    let body = format!("{} ({})", lark.markup(PARAMETER), forms.join(" | "));
    lark.rule(&body)
}
