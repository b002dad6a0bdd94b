//! The grammar of a call.

use super::{AS_JSON, AS_STRING, CLOSING, MAX_KEY_BYTES, PARAMETER, PARAMETER_END, TAG_END};
use crate::chat::tools::Signature;
use crate::grammar::{Lark, Member, Strings, without_annotations};

/// From the tool's name to the end of its last argument's line.
pub fn call(lark: &mut Lark, tool: &Signature) -> String {
    let (name, newline) = (Lark::text(&format!("{}{TAG_END}\n", tool.name)), Lark::text("\n"));
    let is_writable = |member: &Member| member.name.len() <= MAX_KEY_BYTES && !member.name.contains('"');
    // Dropped once here, or each member would copy them.
    let schema = without_annotations(&tool.parameters);
    let Some(members) = Member::all_of(&schema).filter(|members| members.iter().all(is_writable)) else {
        // Elements cannot be held to a rule for the object as a whole.
        return format!("{name} {} {newline}", lark.json(&tool.parameters, tool.is_strict));
    };
    let mut parameters = String::new();
    for member in &members {
        // Each member gets its own copy of what it refers to, so a short schema can make a long grammar.
        if lark.is_too_long() {
            break;
        }
        parameters += &parameter(lark, member, tool.is_strict);
        parameters += if member.is_required { " " } else { "? " };
    }
    // A call with no arguments has an empty line.
    let empty = if members.iter().any(|member| member.is_required) { String::new() } else { format!("{newline}?") };
    format!("{name} {parameters}{empty}")
}

fn parameter(lark: &mut Lark, member: &Member, is_strict: bool) -> String {
    let end = format!("{PARAMETER_END}\n");
    let tag = |kind| Lark::text(&format!("{}{kind}{TAG_END}", member.name));
    let (strings, has_others) = member.strings(CLOSING);
    let text = |strings: &Strings| match *strings {
        Strings::Exactly(text) => Lark::text(text),
        Strings::OfLength(0, None) => lark.text_without(CLOSING),
        Strings::OfLength(least, most) => Lark::sized_text_without('｜', least, most),
    };
    let (texts, mut forms) = (Vec::from_iter(strings.iter().map(text)), Vec::new());
    if !texts.is_empty() {
        forms.push(format!("{} {}", tag(AS_STRING), lark.text_then(&texts.join(" | "), &end)));
    }
    if has_others || texts.is_empty() {
        let json = lark.json(&member.schema(), is_strict);
        forms.push(format!("{} {json} {}", tag(AS_JSON), lark.markup(&end)));
    }
    let body = format!("{} ({})", lark.markup(PARAMETER), forms.join(" | "));
    lark.rule(&body)
}
