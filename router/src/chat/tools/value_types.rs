//! `ValueTypes`, the JSON types that a tool's schema allows for one parameter.
//!
//! A syntax that writes strings without quotes needs them to tell the number `1` from the string `"1"`.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::grammar::Schema;

/// The most schema nodes that one parameter's types are gathered from, since `$ref`s may form a cycle.
const MAX_NODES: usize = 256;

/// The keywords that exclude no value of a kind that they allow.
const PLAIN_KEYWORDS: [&str; 7] = ["type", "anyOf", "$ref", "title", "description", "default", "examples"];

/// A set of kinds of value, as bits.
type Kinds = u8;
const NULL: Kinds = 1;
const TRUE: Kinds = 1 << 1;
const FALSE: Kinds = 1 << 2;
const INTEGER: Kinds = 1 << 3;
const FRACTION: Kinds = 1 << 4;
const ARRAY: Kinds = 1 << 5;
const OBJECT: Kinds = 1 << 6;
const STRING: Kinds = 1 << 7;
const ALL: Kinds = Kinds::MAX;

/// The kinds of value that may fit a parameter. Bounds, patterns and the like are not considered.
pub struct ValueTypes {
    kinds: Kinds,
    listed_strings: Vec<String>,
    /// Whether the schema has a keyword that the kinds do not account for.
    is_narrowed: bool,
}

impl ValueTypes {
    /// The types of the parameter `key` of the object schema `root`. One that is not described may have any.
    pub fn of(root: &Schema, key: &str) -> Self {
        let mut walk = Walk { root, nodes_left: MAX_NODES, listed_strings: Vec::new(), is_narrowed: false };
        let kinds = walk.property(root, key).unwrap_or(ALL);
        Self { kinds, listed_strings: walk.listed_strings, is_narrowed: walk.is_narrowed }
    }

    pub fn allows_strings(&self) -> bool {
        self.has(STRING)
    }

    /// True if the value may be a number, an array or an object.
    pub fn allows_numbers_or_containers(&self) -> bool {
        self.has(INTEGER | FRACTION | ARRAY | OBJECT)
    }

    /// True if a string may look like another value, which only a validator could tell from one that fits.
    pub fn is_ambiguous(&self) -> bool {
        self.allows_strings() && self.allows_numbers_or_containers() && self.is_narrowed
    }

    pub fn lists(&self, text: &str) -> bool {
        self.listed_strings.iter().any(|listed| listed == text)
    }

    /// Those of null, true and false that are allowed.
    pub fn constants(&self) -> Vec<Value> {
        [Value::Null, true.into(), false.into()].into_iter().filter(|value| self.allows(value)).collect()
    }

    pub fn allows(&self, value: &Value) -> bool {
        self.has(kind_of(value))
    }

    /// True if a number, an array or an object that is allowed may start with `first`.
    pub fn may_start_with(&self, first: char) -> bool {
        match first {
            '-' | '0'..='9' => self.has(INTEGER | FRACTION),
            '[' => self.has(ARRAY),
            '{' => self.has(OBJECT),
            _ => false,
        }
    }

    fn has(&self, kinds: Kinds) -> bool {
        self.kinds & kinds != 0
    }
}

/// A bounded walk through a schema.
struct Walk<'a> {
    root: &'a Schema,
    nodes_left: usize,
    listed_strings: Vec<String>,
    is_narrowed: bool,
}

impl<'a> Walk<'a> {
    /// The kinds that any part of the object schema `node` allows for `key`. `None` if no part describes it.
    fn property(&mut self, node: &'a Schema, key: &str) -> Option<Kinds> {
        self.nodes_left = self.nodes_left.checked_sub(1)?;
        if let Some(schema) = node.get("properties").and_then(|properties| properties.get(key)?.as_object()) {
            return Some(self.kinds(schema));
        }
        let parts = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|keyword| branches(node, keyword));
        let described = parts.chain(self.ref_target(node)).filter_map(|part| self.property(part, key));
        let described = described.reduce(|one, other| one | other);
        described.or_else(|| Some(self.kinds(node.get("additionalProperties")?.as_object()?)))
    }

    fn kinds(&mut self, node: &'a Schema) -> Kinds {
        let Some(nodes_left) = self.nodes_left.checked_sub(1) else {
            return ALL;
        };
        self.nodes_left = nodes_left;
        self.is_narrowed |= node.keys().any(|keyword| !PLAIN_KEYWORDS.contains(&keyword.as_str()));
        self.is_narrowed |= node.contains_key("$ref") && self.ref_target(node).is_none();
        let mut kinds = match node.get("type") {
            Some(Value::Array(names)) => names.iter().fold(0, |kinds, name| kinds | kinds_named(name)),
            Some(name) => kinds_named(name),
            None => ALL,
        };
        let listed = node.get("enum").and_then(Value::as_array).map(Vec::as_slice);
        if let Some(values) = listed.or(node.get("const").map(std::slice::from_ref)) {
            kinds &= values.iter().fold(0, |kinds, value| kinds | kind_of(value));
            self.listed_strings.extend(values.iter().filter_map(Value::as_str).map(String::from));
        }
        for keyword in ["anyOf", "oneOf"] {
            let union = branches(node, keyword).map(|branch| self.kinds(branch)).reduce(|one, other| one | other);
            kinds &= union.unwrap_or(ALL);
        }
        for part in branches(node, "allOf").chain(self.ref_target(node)) {
            kinds &= self.kinds(part);
        }
        match (node.get("not").and_then(Value::as_object), node.get("nullable")) {
            // zod writes an optional value as a union with this, which nothing fits.
            (Some(excluded), _) if excluded.is_empty() => 0,
            (_, Some(Value::Bool(true))) => kinds | NULL,
            _ => kinds,
        }
    }

    /// The target of a `$ref` that is a JSON pointer from the root. Any other is not followed.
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

fn branches<'a>(node: &'a Schema, keyword: &str) -> impl Iterator<Item = &'a Schema> + use<'a> {
    node.get(keyword).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
}

/// The kinds of a `type`. Schemas that were made from Python's signatures often have its names.
fn kinds_named(name: &Value) -> Kinds {
    match name.as_str().unwrap_or_default().to_ascii_lowercase().as_str() {
        "null" => NULL,
        "boolean" | "bool" => TRUE | FALSE,
        "integer" | "int" => INTEGER,
        "number" | "float" => INTEGER | FRACTION,
        "array" | "list" | "tuple" => ARRAY,
        "object" | "dict" => OBJECT,
        "string" | "str" => STRING,
        _ => ALL,
    }
}

fn kind_of(value: &Value) -> Kinds {
    match value {
        Value::Null => NULL,
        Value::Bool(true) => TRUE,
        Value::Bool(false) => FALSE,
        Value::Number(number) if number.is_f64() => FRACTION,
        Value::Number(_) => INTEGER,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
        Value::String(_) => STRING,
    }
}
