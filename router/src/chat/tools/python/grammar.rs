//! The grammar of a pythonic call.

use serde_json::Value;

use super::{PUNCTUATION, is_key, repr};
use crate::chat::tools::syntax::ToolSignature;
use crate::grammar::{Element, ElementSyntax, Lark};

/// A Python string in single quotes, on one line.
const SINGLE_QUOTED: &str = r#"/'([^'\\\n]|\\[\\'"nrt])*'/"#;

/// The expression for one call, from the tool's name to the closing parenthesis.
pub fn call_rule(lark: &mut Lark, tool: &ToolSignature) -> String {
    let end = Lark::text(")");
    let syntax = ElementSyntax { name_end: '=', unquoted: None, separator: &Lark::text(", "), write: &argument_rule };
    let properties = tool.parameters.get("properties").and_then(Value::as_object);
    let has_plain_keys = properties.is_none_or(|properties| properties.keys().all(|key| is_key(key)));
    let arguments = has_plain_keys.then(|| lark.try_elements(&syntax, &tool.parameters, tool.is_strict, &end));
    // Arguments that keywords cannot name are unpacked from JSON.
    let unpacked = || format!("{} {} {end}", Lark::text("**"), lark.json(&tool.parameters, tool.is_strict));
    format!("{} {}", Lark::text(&format!("{}(", tool.name)), arguments.flatten().unwrap_or_else(unpacked))
}

/// The expression for `KEY=VALUE`. The value is JSON, or Python's spelling of a constant or of a string.
fn argument_rule(lark: &mut Lark, element: &Element) -> String {
    let mut forms = Vec::from_iter(element.json.clone());
    forms.extend(element.constants.iter().map(|constant| Lark::text(&repr(constant))));
    if element.allows_any_string {
        forms.push(SINGLE_QUOTED.into());
    }
    let excluded = String::from_iter(PUNCTUATION.bytes().map(|byte| format!(r"\x{byte:02X}")));
    let key = lark.text_then(&format!(r"{} & /[^\s{excluded}]+/", element.name), "=");
    format!("{key} {}", lark.rule(&forms.join(" | ")))
}
