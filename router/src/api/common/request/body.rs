//! A request's JSON body, parsed so that every error names its field.
//!
//! A field is parsed only when a route asks for it, and then within a memory budget. An ignored field costs no memory.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt;

use axum::http::StatusCode;
use serde::de::value::{Error as ValueError, MapDeserializer};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::json_size::JsonSize;
use super::lenient::Lenient;
use crate::api::common::error::ApiError;

const MAX_FIELDS: usize = 1024;

// The budget of a body, with bytes = max(payload limit, MIN_BUDGETED_BYTES):
//   values <= bytes / BYTES_PER_VALUE
//   lists and objects <= bytes / BYTES_PER_CONTAINER
// Real requests fit: a token id takes about six bytes, and the shortest messages and schemas take more than twenty.
const MIN_BUDGETED_BYTES: usize = 2_000_000;
const BYTES_PER_VALUE: usize = 4;
const BYTES_PER_CONTAINER: usize = 20;

/// Fields of a dialect that this server does not implement, and that would mislead if they were ignored. Each entry is
/// a field's path, and a test of whether a value is neutral: one that asks for nothing, and so is accepted.
pub type UnsupportedFields = &'static [(&'static str, fn(&Value) -> bool)];

/// A request's top-level JSON object, parsed lazily. Several wire types can each read their own fields from it.
pub struct Body<'a> {
    fields: BTreeMap<String, Field<'a>>,
    /// How much JSON may be parsed into `Value`s, over all fields.
    budget: JsonSize,
    spent: Cell<JsonSize>,
    /// The paths of the fields that the route reads, whether or not the body has them.
    read_paths: RefCell<Vec<String>>,
}

/// A top-level field: its JSON text, and its value once a route has asked for it.
struct Field<'a> {
    raw: &'a RawValue,
    value: OnceCell<Value>,
}

impl<'a> Body<'a> {
    /// Checks that `json` is a valid JSON object, and splits it into its fields without parsing them.
    pub fn new(json: &'a [u8], payload_limit: usize) -> Result<Self, ApiError> {
        // Editors on Windows start a file with a byte order mark, which `curl -d @file` then sends.
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        serde_json::from_slice::<JsonSize>(json).map_err(malformed)?;
        let fields = serde_json::Deserializer::from_slice(json).deserialize_map(TopLevelVisitor);
        let not_an_object =
            |_| ApiError::invalid("body", format_args!("must be a JSON object of up to {MAX_FIELDS} fields"));
        let bytes = payload_limit.max(MIN_BUDGETED_BYTES);
        Ok(Self {
            fields: fields.map_err(not_an_object)?,
            budget: JsonSize { values: bytes / BYTES_PER_VALUE, containers: bytes / BYTES_PER_CONTAINER },
            spent: Cell::default(),
            read_paths: RefCell::default(),
        })
    }

    /// Reads the fields that the struct `T` has, and ignores the rest. A null field counts as absent.
    pub fn parse<'b, T: Deserialize<'b>>(&'b self) -> Result<T, ApiError> {
        let mut fields = Vec::new();
        for &name in field_names::<T>() {
            self.read_paths.borrow_mut().push(name.into());
            if let Some(value) = self.get(name)? {
                fields.push((name, Lenient(value)));
            }
        }
        Ok(serde_path_to_error::deserialize(MapDeserializer::new(fields.into_iter()))?)
    }

    /// The value at a path such as `text.format`, unless it is absent or null.
    pub fn get(&self, path: &str) -> Result<Option<&Value>, ApiError> {
        let mut names = path.split('.');
        let outermost = self.field(names.next().unwrap_or(path))?;
        let value = outermost.and_then(|outermost| names.try_fold(outermost, |value, name| value.get(name)));
        Ok(value.filter(|value| !value.is_null()))
    }

    /// A field's JSON text, unless it is absent or null.
    pub fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.fields.get(name).map(|field| field.raw).filter(|raw| raw.get() != "null")
    }

    /// Records that the route reads the fields of `T` inside the object named `parent`.
    pub fn mark_nested_as_read<'b, T: Deserialize<'b>>(&self, parent: &str) {
        self.read_paths.borrow_mut().extend(field_names::<T>().iter().map(|name| format!("{parent}.{name}")));
    }

    /// The paths that `parse` and `mark_nested_as_read` have recorded so far.
    pub fn read_paths(&self) -> Vec<String> {
        self.read_paths.borrow().clone()
    }

    /// Fails if the body gives one of the `unsupported` fields a value that is not neutral.
    pub fn refuse_unsupported(&self, unsupported: UnsupportedFields) -> Result<(), ApiError> {
        for (path, is_neutral) in unsupported {
            if self.get(path)?.is_some_and(|value| !is_neutral(value)) {
                return Err(ApiError::invalid(path, "is not supported"));
            }
        }
        Ok(())
    }

    fn field(&self, name: &str) -> Result<Option<&Value>, ApiError> {
        let Some(Field { raw, value }) = self.fields.get(name) else {
            return Ok(None);
        };
        if value.get().is_none() {
            let size: JsonSize = serde_json::from_str(raw.get()).map_err(malformed)?;
            self.spend(name, size)?;
            let _ = value.set(serde_json::from_str(raw.get()).map_err(malformed)?);
        }
        Ok(value.get())
    }

    fn spend(&self, name: &str, size: JsonSize) -> Result<(), ApiError> {
        let JsonSize { values, containers } = self.budget;
        let spent = self.spent.get() + size;
        self.spent.set(spent);
        if spent.values > values || spent.containers > containers {
            let rule = format!("takes the request past {values} JSON values, or past {containers} lists and objects");
            return Err(ApiError::invalid(name, rule));
        }
        Ok(())
    }
}

fn malformed(error: serde_json::Error) -> ApiError {
    ApiError::http(StatusCode::BAD_REQUEST, format_args!("Failed to parse the request body as JSON: {error}"))
}

/// Splits a JSON object into its fields' names and raw text.
struct TopLevelVisitor;

impl<'de> Visitor<'de> for TopLevelVisitor {
    type Value = BTreeMap<String, Field<'de>>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((name, raw)) = entries.next_entry()? {
            fields.insert(name, Field { raw, value: OnceCell::new() });
            if fields.len() > MAX_FIELDS {
                return Err(de::Error::custom("too many fields"));
            }
        }
        Ok(fields)
    }
}

/// The field names of the struct `T`, with their aliases.
///
/// serde has no reflection, but a derived `Deserialize` passes the names to `deserialize_struct`. So this runs it on a
/// deserialiser that records them and then fails.
fn field_names<'de, T: Deserialize<'de>>() -> &'static [&'static str] {
    struct FieldNameRecorder<'a>(&'a mut Option<&'static [&'static str]>);

    impl<'de> Deserializer<'de> for FieldNameRecorder<'_> {
        type Error = ValueError;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ValueError> {
            Err(de::Error::custom("there is no data"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            names: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, ValueError> {
            *self.0 = Some(names);
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
            newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut names = None;
    let _ = T::deserialize(FieldNameRecorder(&mut names));
    names.expect("the type is a struct with no flattened field")
}
