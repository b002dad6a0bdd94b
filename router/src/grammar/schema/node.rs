//! `Node`, the keywords of one subschema, in one form whichever draft they were written in.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr};

use serde_json::Value;

/// A node's index in its `Document`.
pub type NodeId = usize;

/// A set of JSON types.
#[derive(Clone, Copy, PartialEq)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(1 << 1);
    pub const INTEGER: Self = Self(1 << 2);
    /// The numbers that are not integers.
    pub const FRACTION: Self = Self(1 << 3);
    pub const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub const STRING: Self = Self(1 << 4);
    pub const ARRAY: Self = Self(1 << 5);
    pub const OBJECT: Self = Self(1 << 6);
    pub const ALL: Self = Self((1 << 7) - 1);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            "any" => Self::ALL,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn intersects(self, other: Self) -> bool {
        self & other != Self::NONE
    }
}

impl Default for Types {
    fn default() -> Self {
        Self::ALL
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The bounds on a number of characters, items or properties.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Count {
    pub min: u32,
    pub max: Option<u32>,
}

impl Count {
    pub fn intersection(counts: impl Iterator<Item = Self>) -> Self {
        counts.fold(Self::default(), |left, right| Self {
            min: left.min.max(right.min),
            max: left.max.into_iter().chain(right.max).min(),
        })
    }

    pub fn contains(self, count: usize) -> bool {
        self.min as usize <= count && self.max.is_none_or(|max| count <= max as usize)
    }

    pub fn is_empty(self) -> bool {
        !self.contains(self.min as usize)
    }
}

/// A lower or upper bound on a number.
#[derive(Clone, Copy)]
pub struct Bound {
    pub value: f64,
    pub is_exclusive: bool,
}

/// An `anyOf` or a `oneOf`.
pub struct Union {
    pub options: Vec<NodeId>,
    /// Whether a value must be shown to fit only one option.
    pub is_exclusive: bool,
    /// Whether a value is meant to fit several options at once.
    pub is_any_of: bool,
}

/// One entry of `patternProperties`.
pub struct PatternProperty {
    /// Tests the names that the schema lists. It is an error if the pattern is beyond `pattern::matcher`.
    pub matcher: Result<regex_lite::Regex, String>,
    /// The Lark terminal for a whole name that has a match.
    pub terminal: String,
    pub value: NodeId,
}

#[derive(Default)]
pub struct Node<'a> {
    /// Whether the node has a keyword that rules something out, other than those in `all_of`.
    pub has_own_constraints: bool,
    pub types: Types,
    /// The lists of `enum` and `const`. One that has an object or an array is among `unions` instead.
    pub enums: Vec<&'a [Value]>,
    /// The members of `allOf`, and the target of `$ref`.
    pub all_of: Vec<NodeId>,
    /// How many of `all_of` come before `properties` in the schema, as their keys then do in an answer.
    pub num_inherited: usize,
    pub unions: Vec<Union>,

    pub lower_bounds: Vec<Bound>,
    pub upper_bounds: Vec<Bound>,
    pub multiple_of: Option<f64>,

    pub length: Count,
    pub pattern: Option<&'a str>,
    pub format: Option<&'a str>,

    pub prefix_items: Vec<NodeId>,
    pub items: Option<NodeId>,
    pub num_items: Count,

    /// The keys of `properties`, in the schema's order.
    pub names: Vec<&'a str>,
    pub properties: HashMap<&'a str, NodeId>,
    pub required: Vec<&'a str>,
    pub pattern_properties: Vec<PatternProperty>,
    pub additional_properties: Option<NodeId>,
    pub num_properties: Count,
    /// Whether the node has `properties`, even an empty one.
    pub describes_object: bool,
    /// Whether a keyword that is not enforced may name properties that `properties` does not.
    pub may_name_others: bool,

    /// What cannot be enforced, with the types of value to which it applies.
    pub unsupported: Vec<(Types, String)>,
}
