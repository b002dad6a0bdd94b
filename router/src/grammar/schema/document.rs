//! Reads a schema's keywords into `Node`s. Reading never fails: what is malformed or cannot be enforced is noted on its
//! node, and matters only if a strict schema uses that node.

use std::collections::{HashMap, HashSet};
use std::ops::Index;
use std::{ptr, slice};

use serde_json::{Value, json};

use super::node::{Bound, Node, NodeId, PatternProperty, Types, Union};
use super::references::{References, Target};
use super::{Enforcement, pattern};
use crate::grammar::Schema;

/// The schema `true`.
pub const ANYTHING: NodeId = 0;
/// The schema `false`.
pub const NOTHING: NodeId = 1;
/// The types that the caller allows at the root.
pub const ROOT_TYPES: NodeId = 2;
pub const ROOT: NodeId = 3;

/// The formats that llguidance enforces.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Formats that only say how a string is used, and that every string satisfies.
const FREE_FORMATS: [&str; 5] = ["binary", "password", "path", "file-path", "directory-path"];
/// pydantic's formats for the versions of a UUID, each with the pattern for its version and variant.
const UUID_FORMATS: [(&str, &str); 7] = [
    ("uuid1", "^.{14}1.{4}[89ab]"),
    ("uuid3", "^.{14}3.{4}[89ab]"),
    ("uuid4", "^.{14}4.{4}[89ab]"),
    ("uuid5", "^.{14}5.{4}[89ab]"),
    ("uuid6", "^.{14}6.{4}[89ab]"),
    ("uuid7", "^.{14}7.{4}[89ab]"),
    ("uuid8", "^.{14}8.{4}[89ab]"),
];
/// The keywords that `Enforcement::Structure` leaves out.
const REFINEMENTS: [&str; 13] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
];
/// The largest magnitude of a numeric bound. llguidance uses 64-bit integers, and needs room for rounding.
const MAX_BOUND: f64 = 9.2e18;
/// The largest count. No answer is nearly so long.
const MAX_COUNT: u32 = 1 << 30;
/// The most patterns of `patternProperties` that are compiled for one schema.
const MAX_MATCHERS: usize = 256;

/// All the subschemas that a schema's root can reach.
pub struct Document<'a> {
    nodes: Vec<Node<'a>>,
}

impl<'a> Document<'a> {
    pub fn read(root: &'a Schema, root_types: Types, enforcement: Enforcement) -> Self {
        let of_types = |types| Node { types, has_own_constraints: true, ..Node::default() };
        let mut nodes = vec![Node::default(), of_types(Types::NONE), of_types(root_types)];
        let references = References::index(root);
        let mut reader = Reader { references, enforcement, found: Vec::new(), ids: HashMap::new(), num_matchers: 0 };
        reader.id_of(root);
        // Reading one node may find more.
        while let Some(&schema) = reader.found.get(nodes.len() - ROOT) {
            nodes.push(reader.read(schema));
        }
        Self { nodes }
    }
}

impl<'a> Index<NodeId> for Document<'a> {
    type Output = Node<'a>;

    fn index(&self, id: NodeId) -> &Node<'a> {
        &self.nodes[id]
    }
}

struct Reader<'a> {
    references: References<'a>,
    enforcement: Enforcement,
    /// The subschemas, from `ROOT` on.
    found: Vec<&'a Schema>,
    ids: HashMap<*const Schema, NodeId>,
    num_matchers: usize,
}

impl<'a> Reader<'a> {
    fn id_of(&mut self, schema: &'a Schema) -> NodeId {
        *self.ids.entry(ptr::from_ref(schema)).or_insert_with(|| {
            self.found.push(schema);
            ROOT + self.found.len() - 1
        })
    }

    fn subschema(&mut self, value: &'a Value) -> Option<NodeId> {
        match value {
            Value::Bool(true) => Some(ANYTHING),
            Value::Bool(false) => Some(NOTHING),
            Value::Object(schema) if schema.is_empty() => Some(ANYTHING),
            Value::Object(schema) => Some(self.id_of(schema)),
            _ => None,
        }
    }

    fn subschemas(&mut self, value: &'a Value) -> Option<Vec<NodeId>> {
        value.as_array()?.iter().map(|item| self.subschema(item)).collect()
    }

    fn read(&mut self, schema: &'a Schema) -> Node<'a> {
        let mut node = Node::default();
        for (keyword, value) in schema {
            let is_left_out = self.enforcement == Enforcement::Structure && REFINEMENTS.contains(&keyword.as_str());
            // Clients write null for a keyword that they leave unset.
            if is_left_out || (value.is_null() && keyword != "const") {
                continue;
            }
            if self.read_keyword(&mut node, schema, keyword, value).is_none() {
                node.unsupported.push((Types::ALL, format!("`{keyword}` has an invalid value")));
            }
        }
        node.has_own_constraints |= !node.unsupported.is_empty();
        node
    }

    /// Returns `None` if the keyword's value is malformed.
    fn read_keyword(&mut self, node: &mut Node<'a>, schema: &'a Schema, keyword: &str, value: &'a Value) -> Option<()> {
        match keyword {
            "$ref" => return self.read_reference(node, schema, value.as_str()?),
            // `extends` is draft 3's `allOf`.
            "allOf" | "extends" => {
                node.all_of.extend(self.subschemas(value).or_else(|| Some(vec![self.subschema(value)?]))?);
                return Some(());
            }
            "type" => node.types = node.types & read_types(value)?,
            "enum" => node.enums.push(value.as_array()?),
            "const" => node.enums.push(slice::from_ref(value)),
            "anyOf" | "oneOf" => self.read_union(node, schema, keyword == "anyOf", value)?,
            "not" if is_always_true(value) => node.types = Types::NONE,

            "minimum" | "exclusiveMinimum" => node.lower_bounds.extend(self.read_bound(schema, keyword, "minimum")?),
            "maximum" | "exclusiveMaximum" => node.upper_bounds.extend(self.read_bound(schema, keyword, "maximum")?),
            "multipleOf" => node.multiple_of = Some(value.as_f64().filter(|&factor| factor > 0.0)?),

            "minLength" => node.length.min = read_count(value)?,
            "maxLength" => node.length.max = Some(read_count(value)?),
            "pattern" => read_pattern(node, value.as_str()?),
            "format" => read_format(node, schema, value.as_str()?),

            "prefixItems" => node.prefix_items = self.subschemas(value)?,
            "items" if value.is_array() => node.prefix_items = self.subschemas(value)?,
            "items" => node.items = Some(self.subschema(value)?),
            "additionalItems" if schema.get("items").is_some_and(Value::is_array) => {
                node.items = Some(self.subschema(value)?);
            }
            "minItems" => node.num_items.min = read_count(value)?,
            "maxItems" => node.num_items.max = Some(read_count(value)?),

            // PHP and Lua write an empty object as an empty list.
            "properties" if *value == json!([]) => node.describes_object = true,
            "properties" => self.read_properties(node, value.as_object()?),
            // Draft 3's flag is read with the properties of the object above.
            "required" if value.is_boolean() => return Some(()),
            "required" => {
                node.required.extend(value.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?)
            }
            "patternProperties" => self.read_pattern_properties(node, value.as_object()?),
            "additionalProperties" if node.additional_properties.is_none() => {
                node.additional_properties = Some(self.subschema(value)?);
            }
            "minProperties" => node.num_properties.min = read_count(value)?,
            "maxProperties" => node.num_properties.max = Some(read_count(value)?),
            _ => {
                note_if_unsupported(node, schema, keyword, value);
                return Some(());
            }
        }
        node.has_own_constraints = true;
        Some(())
    }

    fn read_reference(&mut self, node: &mut Node<'a>, schema: &'a Schema, reference: &'a str) -> Option<()> {
        match self.references.resolve(schema, reference) {
            Some(Target::Object(target)) => node.all_of.push(self.id_of(target)),
            Some(Target::Value(target)) => node.all_of.push(self.subschema(target)?),
            None => {
                node.may_name_others = true;
                let reason = format!("the `$ref` {} points to nothing in the schema", quote(reference));
                node.unsupported.push((Types::ALL, reason));
            }
        }
        Some(())
    }

    fn read_union(&mut self, node: &mut Node<'a>, schema: &'a Schema, is_any_of: bool, value: &'a Value) -> Option<()> {
        let listed = value.as_array().filter(|listed| !listed.is_empty())?;
        // pydantic's `Decimal` is a number, or a string whose pattern has a lookahead. The number is enough.
        let has_number = is_any_of && listed.iter().any(|option| option["type"] == "number");
        let is_decimal_text = |option: &Value| {
            let is_unsupported = |text| pattern::terminal(text).is_err();
            has_number && option["type"] == "string" && option["pattern"].as_str().is_some_and(is_unsupported)
        };
        let options = listed.iter().filter(|option| !is_decimal_text(option)).map(|option| self.subschema(option));
        let options = options.collect::<Option<_>>()?;
        let is_exclusive = !is_any_of && self.enforcement == Enforcement::Strict && !are_distinct_constants(listed);
        node.unions.push(Union { options, is_exclusive, is_any_of });
        // A tagged union's options differ only when the tag is present, and a tag with a default is not `required`.
        let tag = schema.get("discriminator").and_then(|discriminator| discriminator["propertyName"].as_str());
        node.required.extend(tag.filter(|_| !is_any_of));
        Some(())
    }

    /// Reads `keyword`, which is `inclusive` or its exclusive twin. The inner `None` is no bound.
    fn read_bound(&self, schema: &Schema, keyword: &str, inclusive: &str) -> Option<Option<Bound>> {
        let value = match &schema[keyword] {
            // In draft 4 the twin is a flag.
            Value::Bool(is_exclusive) if keyword != inclusive => {
                schema.get(inclusive).filter(|_| *is_exclusive).and_then(Value::as_f64)
            }
            value => Some(value.as_f64()?),
        };
        let outwards = if inclusive == "minimum" { -1.0 } else { 1.0 };
        let value = match value {
            Some(value) if value * outwards > MAX_BOUND => {
                (self.enforcement == Enforcement::Strict).then_some(outwards * MAX_BOUND)
            }
            Some(value) if value.abs() > MAX_BOUND => return None,
            value => value,
        };
        Some(value.map(|value| Bound { value, is_exclusive: keyword != inclusive }))
    }

    fn read_properties(&mut self, node: &mut Node<'a>, properties: &'a Schema) {
        node.describes_object = true;
        for (name, value) in properties {
            let id = self.subschema(value).unwrap_or_else(|| {
                node.unsupported.push((Types::OBJECT, format!("the property {} has no valid schema", quote(name))));
                ANYTHING
            });
            node.names.push(name);
            node.properties.insert(name, id);
            if value["required"] == true {
                node.required.push(name);
            }
        }
    }

    fn read_pattern_properties(&mut self, node: &mut Node<'a>, patterns: &'a Schema) {
        for (pattern, value) in patterns {
            match self.read_pattern_property(pattern, value) {
                Ok(property) => node.pattern_properties.push(property),
                Err(reason) => {
                    // Any name may be one that the pattern was meant to allow.
                    node.additional_properties = Some(ANYTHING);
                    node.unsupported
                        .push((Types::OBJECT, format!("{} in `patternProperties`: {reason}", quote(pattern))));
                }
            }
        }
    }

    fn read_pattern_property(&mut self, pattern: &str, value: &'a Value) -> Result<PatternProperty, String> {
        self.num_matchers += 1;
        if self.enforcement == Enforcement::Structure || self.num_matchers > MAX_MATCHERS {
            return Err(format!("a schema may have up to {MAX_MATCHERS} such patterns"));
        }
        let terminal = pattern::terminal(pattern)?;
        let matcher = pattern::matcher(pattern)?;
        Ok(PatternProperty { matcher, terminal, value: self.subschema(value).ok_or("it has no valid schema")? })
    }
}

fn read_types(value: &Value) -> Option<Types> {
    let names = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
    names.iter().try_fold(Types::NONE, |types, name| Some(types | Types::named(name.as_str()?)?))
}

fn read_count(value: &Value) -> Option<u32> {
    value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0).map(|count| (count as u32).min(MAX_COUNT))
}

fn read_pattern<'a>(node: &mut Node<'a>, text: &'a str) {
    match pattern::terminal(text) {
        Ok(_) => node.pattern = Some(text),
        Err(reason) => node.unsupported.push((Types::STRING, format!("the `pattern` {}: {reason}", quote(text)))),
    }
}

fn read_format<'a>(node: &mut Node<'a>, schema: &Schema, format: &'a str) {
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
fn note_if_unsupported(node: &mut Node, schema: &Schema, keyword: &str, value: &Value) {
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

fn is_always_true(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Schema::is_empty)
}

/// True for the usual way to give each value of an enum a title. Such a union may be too long to compare in pairs.
fn are_distinct_constants(options: &[Value]) -> bool {
    let mut seen = HashSet::new();
    options.iter().all(|option| option.get("const").is_some_and(|value| seen.insert(super::scalars::identity(value))))
}

/// Quotes the start of a text from the schema, for an error message.
fn quote(text: &str) -> Value {
    const MAX_CHARS: usize = 100;
    text.chars().take(MAX_CHARS).collect::<String>().into()
}
