//! `Content`, which is the list of parts in a message or a tool's result, however the client wrote it.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{BLANK_LINE, NonText, ObjectReader, TextOr, TypedObject};
use crate::api::common::error::ApiError;

// The parts of a message. A string is one text part, whether it stands alone or in the list.
#[derive(Default, ToSchema)]
#[schema(value_type = TextOr<TypedObject>)]
pub struct Content(Vec<GivenPart>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an object")]
enum GivenPart {
    Text(String),
    Object(Box<TypedObject>),
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match TextOr::deserialize(deserializer)? {
            TextOr::Text(text) => vec![GivenPart::Text(text)],
            TextOr::List(parts) => parts,
        }))
    }
}

impl From<Vec<TypedObject>> for Content {
    fn from(parts: Vec<TypedObject>) -> Self {
        Self(parts.into_iter().map(|part| GivenPart::Object(part.into())).collect())
    }
}

impl GivenPart {
    fn is_any_of(&self, types: &[&str]) -> bool {
        matches!(self, Self::Object(part) if types.contains(&part.r#type.as_deref().unwrap_or_default()))
    }

    fn into_object(self) -> TypedObject {
        match self {
            Self::Text(text) => {
                TypedObject { r#type: Some("text".into()), fields: Map::from_iter([("text".into(), text.into())]) }
            }
            Self::Object(object) => *object,
        }
    }
}

impl Content {
    /// True if a part has one of these types.
    pub fn has_any_of(&self, types: &[&str]) -> bool {
        self.0.iter().any(|part| part.is_any_of(types))
    }

    /// Takes out the parts that hold reasoning, which clients that also speak other dialects leave in an answer.
    pub fn take_reasoning(&mut self) -> Option<String> {
        let parts = self.0.extract_if(.., |part| part.is_any_of(&["thinking", "redacted_thinking", "reasoning"]));
        let text_of = |part: TypedObject| {
            ["thinking", "text"].iter().find_map(|&name| part.fields.get(name)?.as_str().map(String::from))
        };
        let thoughts = Vec::from_iter(parts.map(GivenPart::into_object).filter_map(text_of));
        (!thoughts.is_empty()).then(|| thoughts.join(BLANK_LINE))
    }

    /// Yields a reader for each part. They are made one at a time, since a reader is far larger than a short string.
    pub fn into_parts(self, parameter: &str) -> impl Iterator<Item = ObjectReader> {
        let locate = move |(index, part)| ObjectReader::new(part, format!("{parameter}[{index}]"));
        self.0.into_iter().map(GivenPart::into_object).enumerate().map(locate)
    }

    /// Joins the parts' text. `parameter` names the content in errors.
    pub fn into_text(self, non_text: NonText, parameter: &str) -> Result<String, ApiError> {
        let texts = self.into_parts(parameter).map(|part| non_text.read(part, parameter));
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join(BLANK_LINE))
    }
}

/// Returns the JSON text of a tool's result that is data, which the client did not serialise, rather than content.
pub fn data_as_text(result: &Value) -> Option<String> {
    let has_only_text = |item: &Value| item.as_object().is_some_and(|fields| fields.keys().eq(["text"]));
    let is_content = match result {
        Value::Null | Value::String(_) => true,
        Value::Array(items) => {
            items.iter().all(|item| item.is_string() || item["type"].is_string() || has_only_text(item))
        }
        // Data often has a `type` of its own, so few lone objects count as a part.
        _ => matches!(result["type"].as_str(), Some("text" | "image" | "image_url" | "input_text" | "input_image")),
    };
    (!is_content).then(|| result.to_string())
}
