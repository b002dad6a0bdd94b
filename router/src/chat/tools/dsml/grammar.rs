//! The grammar of a DSML call, which holds each parameter element to its property's schema.

use super::tags::{AS_JSON, AS_STRING, CLOSING_TAG_START, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::syntax::ToolSignature;
use crate::grammar::{AllowedValues, Lark, Property, StringConstraint, without_annotations};

/// The expression for a call, from the tool's name to the end of its last argument's line.
pub fn call_rule(lark: &mut Lark, tool: &ToolSignature) -> String {
    let name = Lark::text(&format!("{}{TAG_END}\n", tool.name));
    let newline = Lark::text("\n");
    let is_writable = |property: &Property| property.name.len() <= MAX_KEY_BYTES && !property.name.contains('"');
    // Annotations are dropped once here, or each property would copy them.
    let schema = without_annotations(&tool.parameters);
    let Some(properties) = Property::list_in(&schema).filter(|properties| properties.iter().all(is_writable)) else {
        // Separate elements cannot enforce a rule about the whole object, so the arguments are one JSON object.
        return format!("{name} {} {newline}", lark.json(&tool.parameters, tool.is_strict));
    };
    let mut parameters = String::new();
    for property in &properties {
        // Each property gets its own copy of what it refers to, so a short schema can make a long grammar.
        if lark.is_too_long() {
            break;
        }
        parameters += &parameter_rule(lark, property, tool.is_strict);
        parameters += if property.is_required { " " } else { "? " };
    }
    // A call with no arguments has an empty line.
    let has_required = properties.iter().any(|property| property.is_required);
    let empty_line = if has_required { String::new() } else { format!("{newline}?") };
    format!("{name} {parameters}{empty_line}")
}

/// The rule for one parameter element. Its value is a string without quotes or JSON, as the schema allows.
fn parameter_rule(lark: &mut Lark, property: &Property, is_strict: bool) -> String {
    let end = format!("{PARAMETER_END}\n");
    let tag = |kind| Lark::text(&format!("{}{kind}{TAG_END}", property.name));
    let AllowedValues { strings, has_others } = property.allowed_values(CLOSING_TAG_START);
    let text = |allowed: &StringConstraint| match *allowed {
        StringConstraint::Exactly(text) => Lark::text(text),
        StringConstraint::OfLength { min: 0, max: None } => lark.text_without(CLOSING_TAG_START),
        // Every DSML tag contains this character, so text without it holds no tag.
        StringConstraint::OfLength { min, max } => Lark::sized_text_without('｜', min, max),
    };
    let texts: Vec<_> = strings.iter().map(text).collect();
    let mut forms = Vec::new();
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
