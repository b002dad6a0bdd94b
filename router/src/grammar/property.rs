//! Takes an object's schema apart, for a syntax that writes each member on its own and strings without quotes.

use std::collections::{HashMap, HashSet};
use std::{ptr, slice};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{Schema, keywords, schema};

/// Each member may need a copy of the whole schema.
const MAX_PROPERTIES: usize = 100;

pub struct Property<'a> {
    pub name: &'a str,
    pub is_required: bool,
    schema: &'a Schema,
    root: &'a Schema,
}

pub enum StringConstraint<'a> {
    Exactly(&'a str),
    /// The fewest characters, and the most.
    OfLength(u64, Option<u64>),
}

impl<'a> Property<'a> {
    /// `None` unless the schema only lists the members, not too many, and says which are required.
    pub fn list_in(root: &'a Schema) -> Option<Vec<Self>> {
        let (properties, required) = (root.get("properties"), root.get("required"));
        let required = required.map_or(Some(&[][..]), |names| names.as_array().map(Vec::as_slice))?;
        let is_closed = root.get("additionalProperties").map_or(properties.is_some(), |others| others == false);
        let is_plain = is_closed
            && root.get("type").is_some_and(|kind| kind == "object")
            && has_only(root, &["type", "properties", "required", "additionalProperties"]);
        let Some(properties) = properties else {
            return (is_plain && required.is_empty()).then(Vec::new);
        };
        let mut members = Vec::new();
        for (name, schema) in properties.as_object().filter(|listed| is_plain && listed.len() <= MAX_PROPERTIES)? {
            members.push(Self { name, is_required: false, schema: schema.as_object()?, root });
        }
        for name in required {
            members.iter_mut().find(|member| name == member.name)?.is_required = true;
        }
        Some(members)
    }

    /// The member's schema, with a copy of all that it refers to.
    pub fn schema(&self) -> Schema {
        let (mut numbers, mut targets) = (HashMap::new(), Vec::new());
        let mut relocate = |original: &Schema, targets: &mut Vec<&'a Schema>| {
            let own =
                original.iter().filter(|(keyword, _)| !matches!(keyword.as_str(), "$defs" | "definitions" | "$id"));
            let mut copy: Schema = own.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
            schema::visit(&mut copy, &mut |node| {
                if let Some(target) = self.target(node) {
                    let number = *numbers.entry(ptr::from_ref(target)).or_insert_with(|| {
                        targets.push(target);
                        targets.len() - 1
                    });
                    node["$ref"] = json!(format!("#/$defs/{number}"));
                }
            });
            copy
        };
        let (mut own, mut definitions) = (relocate(self.schema, &mut targets), Schema::new());
        while let Some(&target) = targets.get(definitions.len()) {
            definitions.insert(definitions.len().to_string(), relocate(target, &mut targets).into());
        }
        if !definitions.is_empty() {
            own.insert("$defs".into(), definitions.into());
        }
        own
    }

    /// Strings that surely fit, but for listed ones that hold `forbidden`. Then whether any other value may.
    pub fn string_constraints(&self, forbidden: &str) -> (Vec<StringConstraint<'a>>, bool) {
        let (mut strings, mut has_others, mut branches) = (Vec::new(), false, vec![self.schema]);
        let mut seen = HashSet::new();
        while let Some(node) = branches.pop() {
            if !seen.insert(ptr::from_ref(node)) {
                continue;
            }
            let kind = node.get("type");
            let is_string = kind.is_some_and(|kind| kind == "string");
            let may_be_string = is_string
                || kind.is_none_or(|kinds| kinds.as_array().is_some_and(|kinds| kinds.contains(&json!("string"))));
            if let Some(target) = self.target(node).filter(|_| has_only(node, &["$ref"])) {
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
                strings.push(StringConstraint::OfLength(bound("minLength").unwrap_or(0), bound("maxLength")));
                has_others |= !is_string;
            } else {
                has_others = true;
            }
        }
        (strings, has_others)
    }

    /// What a node's `$ref` points to, if that is in the same document.
    fn target(&self, node: &Schema) -> Option<&'a Schema> {
        let pointer = node.get("$ref")?.as_str()?.strip_prefix('#')?;
        if pointer.is_empty() {
            return Some(self.root);
        }
        let path = percent_decode_str(pointer.strip_prefix('/')?).decode_utf8().ok()?;
        let (keyword, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        self.root.get(keyword)?.pointer(rest)?.as_object()
    }
}

/// The values of an `enum` or a `const` that nothing but a type narrows.
fn listed_values(node: &Schema) -> Option<&[Value]> {
    match (node.get("enum"), node.get("const")) {
        (Some(Value::Array(values)), None) => Some(values.as_slice()),
        (None, Some(value)) => Some(slice::from_ref(value)),
        _ => None,
    }
    .filter(|_| has_only(node, &["type", "enum", "const"]))
}

/// Whether no other keyword constrains the value.
fn has_only(node: &Schema, known: &[&str]) -> bool {
    node.iter()
        .all(|(keyword, value)| known.contains(&keyword.as_str()) || keywords::is_non_constraining(keyword, value))
}
