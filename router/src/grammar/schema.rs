//! Prepares a JSON schema for llguidance, by narrowing it to what its author meant. Every value that fits the result
//! fits the original.

use serde_json::{Value, json};

use super::constraint::Schema;
use super::keywords;

/// Keywords whose value is a schema or a list of schemas.
const SUBSCHEMA_KEYWORDS: [&str; 6] = ["items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"];
/// Keywords whose value maps names to schemas.
const SUBSCHEMA_MAP_KEYWORDS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// Returns the schema to give llguidance. Where that is safe, an object gets only the properties that it lists.
pub fn prepare(schema: &Schema, is_strict: bool) -> Value {
    let mut schema = schema.clone();
    let mut is_composed = false;
    let mut has_one_of = false;
    visit(&mut schema, &mut |node| {
        is_composed |= composes(node);
        has_one_of |= node.contains_key("oneOf");
    });
    assume_object(&mut schema);
    visit(&mut schema, &mut |node| {
        keywords::rewrite(node, is_strict);
        // Narrowing one branch of a `oneOf` would admit values that fit two of the original branches.
        if !has_one_of {
            assume_object(node);
        }
        if !is_composed && lists_every_property(node) {
            node.entry("additionalProperties").or_insert(json!(false));
        }
    });
    // The JSON is kept on one line, because a weak model that may write any white space can write nothing else.
    let style = json!({
        "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !is_strict,
    });
    schema.entry("x-guidance").or_insert(style);
    schema.into()
}

/// Copies a schema without its titles, descriptions and other prose.
pub fn without_annotations(schema: &Schema) -> Schema {
    let mut schema = schema.clone();
    visit(&mut schema, &mut keywords::drop_annotations);
    schema
}

/// Gives the type `object` to a node that has `properties` and no type.
fn assume_object(node: &mut Schema) {
    if node.contains_key("properties") {
        node.entry("type").or_insert(json!("object"));
    }
}

/// True if the node combines several schemas, so that an object may need properties that one of them does not list.
fn composes(node: &Schema) -> bool {
    let has = |keywords: [&str; 2]| keywords.iter().any(|&keyword| node.contains_key(keyword));
    has(["allOf", "oneOf"]) || (has(["$ref", "anyOf"]) && has(["properties", "required"]))
}

/// True if an object can satisfy the node with only the properties that it lists.
fn lists_every_property(node: &Schema) -> bool {
    let Some(listed) = node.get("properties").and_then(Value::as_object).filter(|listed| !listed.is_empty()) else {
        return false;
    };
    let mut required = node.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    required.all(|name| listed.contains_key(name)) && !node.contains_key("minProperties")
}

/// Calls `action` on a schema and then on every schema nested in it.
pub fn visit(node: &mut Schema, action: &mut impl FnMut(&mut Schema)) {
    action(node);
    for (keyword, value) in node {
        let children: Vec<_> = match (keyword.as_str(), value) {
            (keyword, Value::Object(named)) if SUBSCHEMA_MAP_KEYWORDS.contains(&keyword) => {
                named.values_mut().collect()
            }
            (keyword, Value::Array(listed)) if SUBSCHEMA_KEYWORDS.contains(&keyword) => listed.iter_mut().collect(),
            (keyword, child) if SUBSCHEMA_KEYWORDS.contains(&keyword) => vec![child],
            _ => continue,
        };
        children.into_iter().filter_map(Value::as_object_mut).for_each(|child| visit(child, action));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepared(schema: Value) -> Value {
        prepare(schema.as_object().unwrap(), true)
    }

    #[test]
    fn an_object_gets_only_the_properties_that_it_lists() {
        let object = json!({"properties": {"a": {"const": {"properties": {"b": 1}}}}});
        let schema = prepared(json!({"items": {"anyOf": [object]}}));
        let expected = json!({"properties": object["properties"], "type": "object", "additionalProperties": false});
        assert_eq!(schema["items"]["anyOf"][0], expected);
    }

    #[test]
    fn an_object_stays_open_if_it_may_need_others() {
        for reason in [
            json!({"required": ["b"]}),
            json!({"minProperties": 2}),
            json!({"allOf": [{"required": ["b"]}]}),
            json!({"$ref": "#/$defs/base"}),
            json!({"properties": {}}),
        ] {
            let mut schema = json!({"properties": {"a": {}}});
            schema.as_object_mut().unwrap().extend(reason.as_object().unwrap().clone());
            assert_eq!(prepared(schema).get("additionalProperties"), None, "{reason}");
        }
    }
}
