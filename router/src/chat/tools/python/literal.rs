//! Converts whole values between JSON and Python's literals.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::reader::LiteralReader;
use crate::chat::tojson::dumps;
use crate::chat::tools::arguments::ArgumentReader;

/// Returns the JSON text of a value that is written in JSON or as a Python literal. `None` if `text` is neither.
pub fn parse_literal(text: &str) -> Option<String> {
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    if is_json(text) {
        return Some(text.trim().into());
    }
    // As the one argument of a call, any value has an end that the reader can see.
    let call = format!("_={text})");
    let (mut reader, mut rest, mut json) = (LiteralReader::in_call(), call.as_str(), String::new());
    let is_literal = reader.read(&mut rest, &mut json) && rest.is_empty() && !reader.has_unquoted_text();
    let value = json.strip_prefix(r#"{"_": "#)?.strip_suffix('}')?;
    (is_literal && is_json(value) && !text.trim_end().ends_with(',')).then(|| value.into())
}

/// Python's `repr`, but that it escapes no character beyond the first 256.
pub fn repr(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(_) => dumps(value),
        Value::String(text) => quote(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(repr)).join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{}: {}", quote(key), repr(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
    }
}

fn quote(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' | '\\' => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            _ if character.is_control() => quoted += &format!("\\x{:02x}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted.push(quote);
    quoted
}
