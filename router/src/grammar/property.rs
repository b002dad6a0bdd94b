//! Splits an object's schema into its properties, for a tool-call syntax that writes each argument on its own and
//! strings without quotes.

use std::collections::{HashMap, HashSet};
use std::{ptr, slice};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::constraint::Schema;
use super::{keywords, schema};

/// The most properties that a schema is split into. Each may need a copy of the whole schema.
const MAX_PROPERTIES: usize = 100;

/// One property of an object's schema.
pub struct Property<'a> {
    pub name: &'a str,
    pub is_required: bool,
    schema: &'a Schema,
    /// The object's schema, against which `$ref`s are resolved.
    root: &'a Schema,
}

/// A set of strings that a property accepts.
pub enum StringConstraint<'a> {
    Exactly(&'a str),
    /// Any string with this many characters.
    OfLength {
        min: u64,
        max: Option<u64>,
    },
}

/// A property's values, divided into those that can be written as strings without quotes, and the rest.
pub struct AllowedValues<'a> {
    pub strings: Vec<StringConstraint<'a>>,
    /// Whether the schema may accept any value beside `strings`.
    pub has_others: bool,
}

impl<'a> Property<'a> {
    /// Splits an object's schema. Returns `None` unless it only lists its properties, at most `MAX_PROPERTIES`, and
    /// says which are required.
    pub fn list_in(root: &'a Schema) -> Option<Vec<Self>> {
        let is_closed = match root.get("additionalProperties") {
            Some(additional) => additional == false,
            None => root.contains_key("properties"),
        };
        let is_object = root.get("type").is_some_and(|kind| kind == "object");
        if !is_closed || !is_object || !has_only(root, &["type", "properties", "required", "additionalProperties"]) {
            return None;
        }
        let mut properties = Vec::new();
        if let Some(listed) = root.get("properties") {
            for (name, schema) in listed.as_object().filter(|listed| listed.len() <= MAX_PROPERTIES)? {
                properties.push(Self { name, is_required: false, schema: schema.as_object()?, root });
            }
        }
        if let Some(required) = root.get("required") {
            for name in required.as_array()? {
                properties.iter_mut().find(|property| name == property.name)?.is_required = true;
            }
        }
        Some(properties)
    }

    /// The property's schema as a document of its own: all that it refers to is copied into its `$defs`, under numbers.
    pub fn schema(&self) -> Schema {
        let mut targets = RefTargets::default();
        let mut schema = self.copy_with_numbered_refs(self.schema, &mut targets);
        let mut definitions = Schema::new();
        // Copying one target may find more.
        while let Some(&target) = targets.schemas.get(definitions.len()) {
            let definition = self.copy_with_numbered_refs(target, &mut targets);
            definitions.insert(definitions.len().to_string(), definition.into());
        }
        if !definitions.is_empty() {
            schema.insert("$defs".into(), definitions.into());
        }
        schema
    }

    /// Copies a schema without its own definitions, and points each `$ref` at its target's number in `targets`.
    fn copy_with_numbered_refs(&self, original: &Schema, targets: &mut RefTargets<'a>) -> Schema {
        let kept = original.iter().filter(|(keyword, _)| !matches!(keyword.as_str(), "$defs" | "definitions" | "$id"));
        let mut copy: Schema = kept.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
        schema::visit(&mut copy, &mut |node| {
            if let Some(target) = self.ref_target(node) {
                node["$ref"] = json!(format!("#/$defs/{}", targets.number(target)));
            }
        });
        copy
    }

    /// Finds the strings that certainly fit the property. A listed string that contains `forbidden` counts among the
    /// other values.
    pub fn allowed_values(&self, forbidden: &str) -> AllowedValues<'a> {
        let mut strings = Vec::new();
        let mut has_others = false;
        let mut branches = vec![self.schema];
        // A `$ref` may lead back to a node that has been visited.
        let mut seen = HashSet::new();
        while let Some(node) = branches.pop() {
            if !seen.insert(ptr::from_ref(node)) {
                continue;
            }
            let kind = node.get("type");
            let is_string = kind.is_some_and(|kind| kind == "string");
            let may_be_string = is_string
                || kind.is_none_or(|kinds| kinds.as_array().is_some_and(|kinds| kinds.contains(&json!("string"))));
            if let Some(target) = self.ref_target(node).filter(|_| has_only(node, &["$ref"])) {
                branches.push(target);
            } else if let Some(Value::Array(any)) = node.get("anyOf").filter(|_| has_only(node, &["anyOf"])) {
                branches.extend(any.iter().filter_map(Value::as_object));
                has_others |= !any.iter().all(Value::is_object);
            } else if let Some(values) = listed_values(node).filter(|_| may_be_string) {
                for value in values {
                    match value.as_str().filter(|text| !text.contains(forbidden)) {
                        Some(text) => strings.push(StringConstraint::Exactly(text)),
                        None => has_others = true,
                    }
                }
            } else if may_be_string && has_only(node, &["type", "minLength", "maxLength"]) {
                let bound = |keyword: &str| node.get(keyword).and_then(Value::as_f64).map(|bound| bound as u64);
                let min = bound("minLength").unwrap_or(0);
                strings.push(StringConstraint::OfLength { min, max: bound("maxLength") });
                has_others |= !is_string;
            } else {
                has_others = true;
            }
        }
        AllowedValues { strings, has_others }
    }

    /// The schema that a node's `$ref` points to, if that is in the same document.
    fn ref_target(&self, node: &Schema) -> Option<&'a Schema> {
        let pointer = node.get("$ref")?.as_str()?.strip_prefix('#')?;
        if pointer.is_empty() {
            return Some(self.root);
        }
        let path = percent_decode_str(pointer.strip_prefix('/')?).decode_utf8().ok()?;
        let (keyword, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        self.root.get(keyword)?.pointer(rest)?.as_object()
    }
}

/// The schemas that `$ref`s point to, numbered in the order in which they were found.
#[derive(Default)]
struct RefTargets<'a> {
    schemas: Vec<&'a Schema>,
    numbers: HashMap<*const Schema, usize>,
}

impl<'a> RefTargets<'a> {
    fn number(&mut self, target: &'a Schema) -> usize {
        *self.numbers.entry(ptr::from_ref(target)).or_insert_with(|| {
            self.schemas.push(target);
            self.schemas.len() - 1
        })
    }
}

/// The values of an `enum` or a `const`, if no keyword but `type` narrows them.
fn listed_values(node: &Schema) -> Option<&[Value]> {
    if !has_only(node, &["type", "enum", "const"]) {
        return None;
    }
    match (node.get("enum"), node.get("const")) {
        (Some(Value::Array(values)), None) => Some(values),
        (None, Some(value)) => Some(slice::from_ref(value)),
        _ => None,
    }
}

/// True if no keyword but those in `known` constrains the value.
fn has_only(node: &Schema, known: &[&str]) -> bool {
    node.iter()
        .all(|(keyword, value)| known.contains(&keyword.as_str()) || keywords::is_non_constraining(keyword, value))
}
