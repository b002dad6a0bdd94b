//! Respells what pydantic and zod write and llguidance refuses, and drops what it does not need.

use serde_json::{Value, json};

use super::Schema;

/// Prose, which is most of a tool's schema and would count against a grammar's size.
const ANNOTATIONS: [&str; 4] = ["title", "description", "examples", "$comment"];
/// The other keywords that rule out no value.
const NON_CONSTRAINING: [&str; 8] =
    ["default", "deprecated", "readOnly", "writeOnly", "$schema", "$id", "$defs", "definitions"];
/// Formats that say how a string is used. Any string has them.
const FREE_FORMATS: [&str; 5] = ["binary", "password", "path", "file-path", "directory-path"];
const LOOKAROUND: [&str; 6] = ["(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"];
/// llguidance writes a range in 64-bit integers, with room to spare for rounding.
const MAX_BOUND: i64 = 9_200_000_000_000_000_000;

/// Whatever fits the result fits the original, unless a pattern is dropped, which `is_strict` forbids.
pub fn rewrite(node: &mut Schema, is_strict: bool) {
    drop_annotations(node);
    require_discriminator(node);
    rewrite_format(node);
    clamp_bounds(node);
    drop_lookaround_branches(node);
    if node.get("propertyNames").is_some_and(|names| *names == json!({"type": "string"})) {
        node.shift_remove("propertyNames");
    }
    if !is_strict && has_lookaround(node.get("pattern")) {
        node.shift_remove("pattern");
    }
}

pub fn drop_annotations(node: &mut Schema) {
    node.retain(|keyword, _| !ANNOTATIONS.contains(&keyword.as_str()));
}

pub fn is_non_constraining(keyword: &str, value: &Value) -> bool {
    let is_free_format = keyword == "format" && FREE_FORMATS.iter().any(|format| value == format);
    is_free_format || ANNOTATIONS.contains(&keyword) || NON_CONSTRAINING.contains(&keyword) || keyword.starts_with("x-")
}

/// A union's members differ only once their tag is there, and a tag with a default is not `required`.
fn require_discriminator(node: &mut Schema) {
    let tag = node.get("discriminator").and_then(|discriminator| discriminator.get("propertyName"));
    if let Some(tag) = tag.filter(|tag| tag.is_string() && node.contains_key("oneOf")).cloned() {
        node.entry("required").or_insert(json!([tag]));
    }
}

fn rewrite_format(node: &mut Schema) {
    let format = node.get("format").and_then(Value::as_str).unwrap_or_default();
    let uuid_version = format.strip_prefix("uuid").and_then(|version| version.parse::<u8>().ok());
    if FREE_FORMATS.contains(&format) {
        node.shift_remove("format");
    } else if let Some(version) = uuid_version.filter(|_| !node.contains_key("pattern")) {
        node["format"] = json!("uuid");
        node.insert("pattern".into(), json!(format!("^.{{14}}{version}.{{4}}[89ab]")));
    }
}

fn clamp_bounds(node: &mut Schema) {
    for (keyword, sign) in [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)] {
        if node.get(keyword).and_then(Value::as_f64).is_some_and(|bound| bound * sign as f64 > MAX_BOUND as f64) {
            node[keyword] = json!(sign * MAX_BOUND);
        }
    }
}

/// A decimal is a number, or a string whose pattern looks ahead. The number will do.
fn drop_lookaround_branches(node: &mut Schema) {
    if let Some(Value::Array(branches)) = node.get_mut("anyOf")
        && branches.iter().any(|branch| branch["type"] == "number" && branch.get("pattern").is_none())
    {
        branches.retain(|branch| !has_lookaround(branch.get("pattern")));
    }
}

fn has_lookaround(pattern: Option<&Value>) -> bool {
    let unescaped = pattern.and_then(Value::as_str).unwrap_or_default().replace(r"\\", "_").replace(r"\(", "_");
    LOOKAROUND.iter().any(|syntax| unescaped.contains(syntax))
}
