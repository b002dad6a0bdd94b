//! Reads a schema's keywords into `Node`s. Reading never fails: what is malformed or cannot be enforced is noted on its
//! node, and matters only if a strict schema uses that node.

use std::collections::{HashMap, HashSet};
use std::ops::Index;
use std::{ptr, slice};

use serde_json::{Value, json};

use super::node::{Bound, Count, Node, NodeId, PatternProperty, Types, Union};
use super::references::{References, Target};
use super::support::{is_always_true, note_if_unsupported, quote, read_format, read_pattern};
use super::{Enforcement, pattern, scalars};
use crate::grammar::Schema;

/// The schema `true`.
pub const ANYTHING: NodeId = 0;
/// The schema `false`.
pub const NOTHING: NodeId = 1;
/// The types that the caller allows at the root.
pub const ROOT_TYPES: NodeId = 2;
/// Stands for every subschema beyond `MAX_NODES`.
const UNREAD: NodeId = 3;
pub const ROOT: NodeId = 4;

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
/// The most subschemas that are read. A node takes far more memory than its text, and no grammar has room for so many.
const MAX_NODES: usize = 65_536;
/// The most patterns of `patternProperties` that are compiled for one schema.
const MAX_MATCHERS: usize = 256;

/// All the subschemas that a schema's root can reach.
pub struct Document<'a> {
    nodes: Vec<Node<'a>>,
}

impl<'a> Document<'a> {
    pub fn read(root: &'a Schema, root_types: Types, enforcement: Enforcement) -> Self {
        let of_types = |types| Node { types, has_own_constraints: true, ..Node::default() };
        let too_many = (Types::ALL, format!("the schema has over {MAX_NODES} subschemas"));
        let unread = Node { unsupported: vec![too_many], may_name_others: true, ..of_types(Types::ALL) };
        let mut nodes = vec![Node::default(), of_types(Types::NONE), of_types(root_types), unread];
        let references = References::index(root);
        let mut reader = Reader { references, enforcement, found: Vec::new(), ids: HashMap::new(), num_matchers: 0 };
        reader.id_of(root);
        // Reading one node may find more.
        while let Some(&source) = reader.found.get(nodes.len() - ROOT) {
            nodes.push(match source {
                Source::Schema(schema) => reader.read(schema),
                Source::Constant(value) => reader.read_constant(value),
            });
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

/// What a node is read from.
#[derive(Clone, Copy)]
enum Source<'a> {
    Schema(&'a Schema),
    /// A value of an `enum`, or a part of one. Only that value fits its node.
    Constant(&'a Value),
}

struct Reader<'a> {
    references: References<'a>,
    enforcement: Enforcement,
    /// The source of each node, from `ROOT` on.
    found: Vec<Source<'a>>,
    ids: HashMap<*const Schema, NodeId>,
    num_matchers: usize,
}

impl<'a> Reader<'a> {
    fn id_of(&mut self, schema: &'a Schema) -> NodeId {
        if let Some(&id) = self.ids.get(&ptr::from_ref(schema)) {
            return id;
        }
        let id = self.add(Source::Schema(schema));
        self.ids.insert(schema, id);
        id
    }

    fn add(&mut self, source: Source<'a>) -> NodeId {
        if self.found.len() == MAX_NODES {
            return UNREAD;
        }
        self.found.push(source);
        ROOT + self.found.len() - 1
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
            // `extends` is draft 3's `allOf`. In later drafts it is free to name a class.
            "extends" if value.is_string() => return Some(()),
            "allOf" | "extends" => {
                node.all_of.extend(self.subschemas(value).or_else(|| Some(vec![self.subschema(value)?]))?);
                return Some(());
            }
            "type" => node.types = node.types & read_types(value)?,
            "enum" => self.read_enum(node, value.as_array()?),
            "const" => self.read_enum(node, slice::from_ref(value)),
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

    /// Objects and arrays become subschemas, so that the rules for their contents apply to them as to any others.
    fn read_enum(&mut self, node: &mut Node<'a>, values: &'a [Value]) {
        if values.iter().any(|value| value.is_object() || value.is_array()) {
            let options = values.iter().map(|value| self.add(Source::Constant(value))).collect();
            node.unions.push(Union { options, is_exclusive: false, is_any_of: false });
        } else {
            node.enums.push(values);
        }
    }

    fn read_constant(&mut self, value: &'a Value) -> Node<'a> {
        let mut node = Node { types: Types::of(value), has_own_constraints: true, ..Node::default() };
        match value {
            Value::Array(items) => {
                node.prefix_items = items.iter().map(|item| self.add(Source::Constant(item))).collect();
                node.num_items = Count { min: items.len() as u32, max: Some(items.len() as u32) };
            }
            Value::Object(members) => {
                node.names = members.keys().map(String::as_str).collect();
                node.required.clone_from(&node.names);
                node.properties =
                    members.iter().map(|(name, value)| (name.as_str(), self.add(Source::Constant(value)))).collect();
                node.additional_properties = Some(NOTHING);
            }
            _ => node.enums.push(slice::from_ref(value)),
        }
        node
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
        node.num_inherited = node.all_of.len();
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
                    node.unsupported.push((Types::OBJECT, pattern_property_fault(pattern, &reason)));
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
        // A strict schema is refused only once a listed name has to be matched.
        let matcher = match pattern::matcher(pattern) {
            Err(reason) if self.enforcement != Enforcement::Strict => return Err(reason),
            matcher => matcher.map_err(|reason| pattern_property_fault(pattern, &reason)),
        };
        Ok(PatternProperty { matcher, terminal, value: self.subschema(value).ok_or("it has no valid schema")? })
    }
}

fn pattern_property_fault(pattern: &str, reason: &str) -> String {
    format!("{} in `patternProperties`: {reason}", quote(pattern))
}

fn read_types(value: &Value) -> Option<Types> {
    let names = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
    names.iter().try_fold(Types::NONE, |types, name| Some(types | Types::named(name.as_str()?)?))
}

fn read_count(value: &Value) -> Option<u32> {
    value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0).map(|count| (count as u32).min(MAX_COUNT))
}

/// True for the usual way to give each value of an enum a title. Such a union may be too long to compare in pairs.
fn are_distinct_constants(options: &[Value]) -> bool {
    let mut seen = HashSet::new();
    options.iter().all(|option| {
        let values = option.get("const").map(slice::from_ref).or_else(|| option["enum"].as_array().map(Vec::as_slice));
        values.is_some_and(|values| values.iter().all(|value| seen.insert(scalars::identity(value))))
    })
}
