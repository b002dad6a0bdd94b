//! Rewrites the JSON schema keywords that pydantic and zod emit and llguidance refuses, and drops those that it does
//! not need.

use serde_json::{Value, json};

use super::constraint::Schema;

/// Keywords that hold prose, which is most of a tool's schema and would count against a grammar's size.
const ANNOTATIONS: [&str; 4] = ["title", "description", "examples", "$comment"];
/// The other keywords that rule out no value.
const NON_CONSTRAINING: [&str; 8] =
    ["default", "deprecated", "readOnly", "writeOnly", "$schema", "$id", "$defs", "definitions"];
/// Values of `format` that only say how a string is used, and that every string satisfies.
const FREE_FORMATS: [&str; 5] = ["binary", "password", "path", "file-path", "directory-path"];
/// The regex syntax for lookahead, lookbehind and word boundaries, which llguidance does not support.
const LOOKAROUND: [&str; 6] = ["(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"];
/// The largest magnitude of a numeric bound. llguidance uses 64-bit integers, and needs room for rounding.
const MAX_BOUND: i64 = 9_200_000_000_000_000_000;

/// Rewrites one node of a schema. Every value that fits the result fits the original, except where a `pattern` with
/// lookaround is dropped, which `is_strict` forbids.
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

/// True if the keyword, with this value, rules out nothing.
pub fn is_non_constraining(keyword: &str, value: &Value) -> bool {
    let is_free_format = keyword == "format" && FREE_FORMATS.iter().any(|format| value == format);
    is_free_format || ANNOTATIONS.contains(&keyword) || NON_CONSTRAINING.contains(&keyword) || keyword.starts_with("x-")
}

/// Makes a tagged union's discriminator required. Its branches differ only when the tag is present, and a tag with a
/// default is not listed in `required`.
fn require_discriminator(node: &mut Schema) {
    let tag = node.get("discriminator").and_then(|discriminator| discriminator.get("propertyName"));
    if let Some(tag) = tag.filter(|tag| tag.is_string() && node.contains_key("oneOf")).cloned() {
        node.entry("required").or_insert(json!([tag]));
    }
}

/// Drops a format that constrains nothing, and turns one such as `uuid4` into `uuid` with a pattern for the version.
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

/// Clamps a lower bound to `-MAX_BOUND`, and an upper bound to `MAX_BOUND`.
fn clamp_bounds(node: &mut Schema) {
    for (keyword, sign) in [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)] {
        if node.get(keyword).and_then(Value::as_f64).is_some_and(|bound| bound * sign as f64 > MAX_BOUND as f64) {
            node[keyword] = json!(sign * MAX_BOUND);
        }
    }
}

/// Drops the string branch of pydantic's `Decimal`, whose pattern has a lookahead. The number branch is enough.
fn drop_lookaround_branches(node: &mut Schema) {
    if let Some(Value::Array(branches)) = node.get_mut("anyOf")
        && branches.iter().any(|branch| branch["type"] == "number" && branch.get("pattern").is_none())
    {
        branches.retain(|branch| !has_lookaround(branch.get("pattern")));
    }
}

fn has_lookaround(pattern: Option<&Value>) -> bool {
    // Escaped backslashes and brackets are masked, so that they are not mistaken for lookaround.
    let unescaped = pattern.and_then(Value::as_str).unwrap_or_default().replace(r"\\", "_").replace(r"\(", "_");
    LOOKAROUND.iter().any(|syntax| unescaped.contains(syntax))
}
