//! Merges what several nodes say of strings, numbers and listed values.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::node::{Bound, Count, Node, Types};

/// The strings that some nodes allow.
#[derive(Default)]
pub struct Strings<'a> {
    pub length: Count,
    pub patterns: Vec<&'a str>,
    pub formats: Vec<&'a str>,
}

impl<'a> Strings<'a> {
    pub fn merge(nodes: &[&Node<'a>]) -> Self {
        Self {
            length: Count::intersection(nodes.iter().map(|node| node.length)),
            patterns: nodes.iter().filter_map(|node| node.pattern).collect(),
            formats: nodes.iter().filter_map(|node| node.format).collect(),
        }
    }

    pub fn needs_regex(&self) -> bool {
        !self.patterns.is_empty() || !self.formats.is_empty()
    }

    /// The same constraints, as a schema for llguidance.
    pub fn schema(&self) -> Value {
        let mut keywords = Vec::new();
        keywords.extend((self.length.min > 0).then(|| ("minLength", json!(self.length.min))));
        keywords.extend(self.length.max.map(|max| ("maxLength", json!(max))));
        keywords.extend(self.patterns.iter().map(|pattern| ("pattern", json!(pattern))));
        keywords.extend(self.formats.iter().map(|format| ("format", json!(format))));
        schema_of("string", keywords)
    }
}

/// The numbers that some nodes allow.
#[derive(Default)]
pub struct Numbers {
    pub only_integers: bool,
    lower: Option<Bound>,
    upper: Option<Bound>,
    factors: Vec<f64>,
}

impl Numbers {
    pub fn merge(nodes: &[&Node], types: Types) -> Self {
        let tightest = |bounds: Vec<&Bound>, inwards: f64| {
            let tightness = |bound: &Bound| (bound.value * inwards, bound.is_exclusive);
            bounds
                .into_iter()
                .copied()
                .reduce(|left, right| if tightness(&left) < tightness(&right) { right } else { left })
        };
        Self {
            only_integers: !types.intersects(Types::FRACTION),
            lower: tightest(nodes.iter().flat_map(|node| &node.lower_bounds).collect(), 1.0),
            upper: tightest(nodes.iter().flat_map(|node| &node.upper_bounds).collect(), -1.0),
            factors: nodes.iter().filter_map(|node| node.multiple_of).collect(),
        }
    }

    fn is_within_bounds(&self, number: f64) -> bool {
        self.lower.is_none_or(|bound| number > bound.value || (number == bound.value && !bound.is_exclusive))
            && self.upper.is_none_or(|bound| number < bound.value || (number == bound.value && !bound.is_exclusive))
    }

    pub fn is_empty(&self) -> bool {
        let (Some(Bound { value: lower, .. }), Some(Bound { value: upper, .. })) = (self.lower, self.upper) else {
            return false;
        };
        let middle = lower.midpoint(upper);
        let candidates = if self.only_integers { [middle.floor(), middle.ceil()] } else { [middle; 2] };
        !candidates.into_iter().any(|number| self.is_within_bounds(number))
    }

    /// The same constraints, as a schema for llguidance.
    pub fn schema(&self) -> Value {
        let bound = |bound: Bound, inclusive, exclusive| {
            (if bound.is_exclusive { exclusive } else { inclusive }, json!(bound.value))
        };
        let mut keywords = Vec::new();
        keywords.extend(self.lower.map(|lower| bound(lower, "minimum", "exclusiveMinimum")));
        keywords.extend(self.upper.map(|upper| bound(upper, "maximum", "exclusiveMaximum")));
        keywords.extend(self.factors.iter().map(|factor| ("multipleOf", json!(factor))));
        schema_of(if self.only_integers { "integer" } else { "number" }, keywords)
    }

    pub fn has_factors(&self) -> bool {
        !self.factors.is_empty()
    }
}

/// Builds a schema from keywords that may repeat.
fn schema_of(kind: &str, keywords: Vec<(&str, Value)>) -> Value {
    let mut schema = json!({"type": kind});
    let mut repeats = Vec::new();
    for (keyword, value) in keywords {
        match schema.get(keyword) {
            Some(_) => repeats.push(json!({"type": kind, keyword: value})),
            None => schema[keyword] = value,
        }
    }
    if !repeats.is_empty() {
        schema["allOf"] = repeats.into();
    }
    schema
}

/// The values that every `enum` and `const` of `nodes` lists, less those of the wrong type, length or size. Returns
/// `None` if no node lists any.
pub fn listed_values<'a>(nodes: &[&Node<'a>], types: Types) -> Option<Vec<&'a Value>> {
    let mut enums = nodes.iter().flat_map(|node| &node.enums);
    let (length, numbers) = (Strings::merge(nodes).length, Numbers::merge(nodes, types));
    let fits = |value: &&Value| {
        types.intersects(Types::of(value))
            && value.as_str().is_none_or(|text| length.contains(text.chars().count()))
            && value.as_f64().is_none_or(|number| numbers.is_within_bounds(number))
    };
    let mut values: Vec<_> = enums.next()?.iter().filter(fits).collect();
    for other in enums {
        let other: HashSet<_> = other.iter().map(identity).collect();
        values.retain(|value| other.contains(&identity(value)));
    }
    Some(values)
}

/// A text that two values share if JSON Schema counts them as equal, as it does 1 and 1.0.
pub fn identity(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(identity)).join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> =
                members.iter().map(|(key, value)| format!("{key:?}:{}", identity(value))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        _ => value.to_string(),
    }
}

/// True for a long list of strings. That is written as a JSON `enum`, which takes six bytes less for each than Lark does.
pub fn are_many_strings(values: &[&Value]) -> bool {
    const MAX_LITERALS: usize = 1000;
    values.len() > MAX_LITERALS && values.iter().all(|value| value.is_string())
}

/// About the length of a value's JSON.
pub fn size(value: &Value) -> usize {
    const PUNCTUATION: usize = 8;
    PUNCTUATION
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(members) => members.iter().map(|(key, value)| key.len() + size(value)).sum(),
            _ => 0,
        }
}
