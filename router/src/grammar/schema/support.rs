//! Decides which patterns, formats and other keywords can be enforced, and notes the rest on their node.

use serde_json::{Value, json};

use super::node::{Node, Types};
use super::pattern;
use crate::grammar::Schema;

/// The formats that llguidance enforces.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Formats that only say how a string is used, and that every string satisfies.
const FREE_FORMATS: [&str; 5] = ["binary", "password", "path", "file-path", "directory-path"];
/// pydantic's formats for the versions of a UUID, each with the pattern for its version and variant.
const UUID_FORMATS: [(&str, &str); 8] = [
    ("uuid1", "^.{14}1.{4}[89ab]"),
    ("uuid2", "^.{14}2.{4}[89ab]"),
    ("uuid3", "^.{14}3.{4}[89ab]"),
    ("uuid4", "^.{14}4.{4}[89ab]"),
    ("uuid5", "^.{14}5.{4}[89ab]"),
    ("uuid6", "^.{14}6.{4}[89ab]"),
    ("uuid7", "^.{14}7.{4}[89ab]"),
    ("uuid8", "^.{14}8.{4}[89ab]"),
];

pub fn read_pattern<'a>(node: &mut Node<'a>, text: &'a str) {
    match pattern::terminal(text) {
        Ok(_) => node.pattern = Some(text),
        Err(reason) => node.unsupported.push((Types::STRING, format!("the `pattern` {}: {reason}", quote(text)))),
    }
}

pub fn read_format<'a>(node: &mut Node<'a>, schema: &Schema, format: &'a str) {
    let uuid = UUID_FORMATS.iter().find(|(name, _)| *name == format && !schema.contains_key("pattern"));
    if let Some(&(_, pattern)) = uuid {
        (node.format, node.pattern) = (Some("uuid"), Some(pattern));
    } else if FORMATS.contains(&format) {
        node.format = Some(format);
    } else if !FREE_FORMATS.contains(&format) {
        node.unsupported.push((Types::STRING, format!("the `format` {} is unknown", quote(format))));
    }
}

/// Notes a keyword that rules out values and that no grammar here enforces. Any other is an annotation.
pub fn note_if_unsupported(node: &mut Node, schema: &Schema, keyword: &str, value: &Value) {
    let types = match keyword {
        "uniqueItems" if value == true => Types::ARRAY,
        "contains" => Types::ARRAY,
        "unevaluatedItems" if !is_always_true(value) => Types::ARRAY,
        "propertyNames" if *value == json!({"type": "string"}) => return,
        "unevaluatedProperties" if is_always_true(value) => {
            (node.may_name_others, node.has_own_constraints) = (true, true);
            return;
        }
        "propertyNames" | "dependencies" | "dependentRequired" | "dependentSchemas" | "unevaluatedProperties"
            if !is_always_true(value) =>
        {
            node.may_name_others |= value != false;
            Types::OBJECT
        }
        "not" if value != false => Types::ALL,
        "if" if !schema.contains_key("then") && !schema.contains_key("else") => return,
        "if" | "$dynamicRef" | "$recursiveRef" => {
            node.may_name_others = true;
            Types::ALL
        }
        _ => return,
    };
    node.unsupported.push((types, format!("`{keyword}` is not supported")));
}

pub fn is_always_true(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Schema::is_empty)
}

/// Quotes the start of a text from the schema, for an error message.
pub fn quote(text: &str) -> Value {
    const MAX_CHARS: usize = 100;
    text.chars().take(MAX_CHARS).collect::<String>().into()
}
