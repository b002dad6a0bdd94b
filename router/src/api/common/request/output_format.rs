//! Structured output, as TGI, OpenAI and Anthropic each ask for it. Every route accepts all three forms.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::api::common::error::ApiError;
use crate::grammar::{Constraint, StructuredOutput};

/// The request fields of OpenAI's API, in which a schema is not strict unless it says so.
const OPENAI_PARAMETERS: [&str; 2] = ["response_format", "text.format"];

/// A form that the answer must have.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct OutputFormat {
    r#type: FormatType,
    /// TGI's field: the regex, or the schema as an object or a string. For `json_schema`, an object with a `schema`.
    value: Option<Value>,
    /// The schema, as chat completions give it.
    json_schema: Option<NamedSchema>,
    /// The schema, as responses and messages give it.
    schema: Option<Value>,
    /// Whether a schema that cannot be enforced in full is refused.
    strict: Option<bool>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    Json,
    JsonObject,
    JsonSchema,
    Regex,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct NamedSchema {
    /// If it is left out, the answer may be any JSON object.
    schema: Option<Value>,
    strict: Option<bool>,
    /// Read only to refuse a schema that is put here by mistake.
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl OutputFormat {
    /// Converts the request field named `parameter`. Returns `None` if it is absent or asks for plain text.
    pub fn resolve(given: Option<Self>, parameter: &'static str) -> Result<Option<StructuredOutput>, ApiError> {
        let Some(given) = given.filter(|given| given.r#type != FormatType::Text) else {
            return Ok(None);
        };
        let is_strict = given.is_strict(parameter);
        let constraint = given.constraint().map_err(|rule| ApiError::invalid(parameter, rule))?;
        Ok(Some(StructuredOutput { parameter, constraint, is_strict }))
    }

    /// A `strict` beside the schema decides. TGI and Anthropic have no such flag, and promise an answer that fits.
    fn is_strict(&self, parameter: &str) -> bool {
        let named_value = self.value.as_ref().filter(|_| self.r#type == FormatType::JsonSchema);
        let flag = self.json_schema.as_ref().and_then(|named| named.strict).or(self.strict);
        let flag = flag.or_else(|| named_value?.get("strict")?.as_bool());
        flag.unwrap_or(self.value.is_some() || !OPENAI_PARAMETERS.contains(&parameter))
    }

    /// Finds the regex or the schema, wherever the client put it. An error completes a sentence about the parameter.
    fn constraint(self) -> Result<Constraint, String> {
        let looks_like_schema =
            |fields: &Map<_, _>| ["properties", "items", "$ref"].iter().any(|&key| fields.contains_key(key));
        if self.json_schema.as_ref().is_some_and(|named| named.schema.is_none() && looks_like_schema(&named.other)) {
            return Err("needs its schema in `json_schema.schema`, not in `json_schema` itself".into());
        }
        let any_object = || json!({"type": "object"});
        let nested_schema = self.json_schema.map(|named| named.schema.unwrap_or_else(any_object));
        let openai_schema = self.schema.or(nested_schema);
        let schema = match (self.r#type, self.value) {
            (FormatType::Regex, Some(Value::String(regex))) if !regex.is_empty() => {
                return Ok(Constraint::Regex(regex));
            }
            (FormatType::Regex, _) => return Err("needs a regex as its `value`".into()),
            (FormatType::JsonSchema, Some(mut named)) => named.get_mut("schema").map(Value::take),
            // huggingface_hub sends a schema as the `value` of a `json_object`.
            (FormatType::JsonObject, value) => value.or(openai_schema).or_else(|| Some(any_object())),
            (_, value) => value.or(openai_schema),
        };
        let schema = match schema.ok_or("needs a schema")? {
            Value::String(text) => {
                serde_json::from_str(&text).map_err(|error| format!("has a schema that is not JSON: {error}"))?
            }
            Value::Bool(true) => json!({}),
            Value::Bool(false) => json!({"not": {}}),
            schema => schema,
        };
        let Value::Object(schema) = schema else {
            return Err("has a schema that is not a JSON object".into());
        };
        Ok(Constraint::JsonSchema(schema))
    }
}
