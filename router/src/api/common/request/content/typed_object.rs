//! A JSON object whose `type` says which fields it has, such as a content part, an input item or a tool.
//!
//! Clients keep adding types, and give one field name different shapes in different types. So a field is parsed only
//! when the code for a known type asks for it, and an object of an unknown type is never an error.

use std::collections::BTreeMap;
use std::iter;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{Content, NonText, data_as_text};
use crate::api::common::error::{ApiError, required};
use crate::api::common::request::lenient::Lenient;

// An object whose `type` says which other fields it has.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct TypedObject {
    #[schema(example = "text")]
    pub r#type: Option<String>,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

/// A `TypedObject` that knows its place in the request, so that its errors can name a field.
pub struct ObjectReader {
    /// Empty if the object has no `type`.
    pub r#type: String,
    pub path: String,
    fields: Map<String, Value>,
}

impl ObjectReader {
    pub fn new(object: TypedObject, path: String) -> Self {
        Self { r#type: object.r#type.unwrap_or_default(), path, fields: object.fields }
    }

    /// Returns a reader for each object of the list at `path`.
    pub fn list(objects: Vec<TypedObject>, path: &str) -> Vec<Self> {
        let locate = |(index, object)| Self::new(object, format!("{path}[{index}]"));
        objects.into_iter().enumerate().map(locate).collect()
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}.{name}", self.path)
    }

    /// Looks at a field without taking it. Returns `None` if it is absent or null.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).filter(|value| !value.is_null())
    }

    /// True if the field is present, and null.
    pub fn is_null(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(Value::is_null)
    }

    /// Takes a field out of the object and parses it. Returns `None` if it is absent or null.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(value) = self.fields.get_mut(name).map(Value::take).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        // The value is parsed under its whole path as a key, with which the path in an error then starts.
        let located = MapDeserializer::new(iter::once((self.path_of(name), Lenient(&value))));
        let parsed: BTreeMap<String, T> = serde_path_to_error::deserialize(located)?;
        Ok(parsed.into_values().next())
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        required(&self.path_of(name), self.optional(name)?)
    }

    /// Takes a field that is an object.
    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        Ok(self.optional(name)?.map(|object| Self::new(object, self.path_of(name))))
    }

    /// Takes a field that is a list of objects. An absent list is empty.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, ApiError> {
        Ok(Self::list(self.optional(name)?.unwrap_or_default(), &self.path_of(name)))
    }

    /// Takes a field that is a string or a list of content parts, as text. Absent content is empty.
    pub fn text(&mut self, name: &str) -> Result<String, ApiError> {
        let content: Content = self.optional(name)?.unwrap_or_default();
        content.into_text(NonText::Note, &self.path_of(name))
    }

    /// Takes a field that is a tool's result, as text.
    pub fn result_text(&mut self, name: &str) -> Result<String, ApiError> {
        self.peek(name).and_then(data_as_text).map_or_else(|| self.text(name), Ok)
    }
}
