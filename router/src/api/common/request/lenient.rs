//! A deserialiser of JSON values that takes any spelling with one plain meaning.
//!
//! Clients in loosely typed languages send `1.0` for 1, `"0.7"` from a form or a variable, and a lone string for a
//! list. Only a field with a declared type is converted: a schema or a tool's arguments stay as they were sent.

use std::iter;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Number, Value};

use super::field_error::FieldError;

/// A JSON value, to be read as the type of the field that holds it.
#[derive(Clone, Copy)]
pub struct Lenient<'de>(pub &'de Value);

impl Lenient<'_> {
    /// The value as a number, if it is one or is a string that spells one.
    pub fn number(self) -> Option<Number> {
        match self.0 {
            Value::Number(number) => Some(number.clone()),
            Value::String(text) => text.trim().parse().ok(),
            _ => None,
        }
    }

    pub fn boolean(self) -> Option<bool> {
        match self.0 {
            Value::Bool(given) => Some(*given),
            Value::String(text) if text.eq_ignore_ascii_case("true") => Some(true),
            Value::String(text) if text.eq_ignore_ascii_case("false") => Some(false),
            _ => self.number()?.as_f64().filter(|&number| number == 0.0 || number == 1.0).map(|number| number == 1.0),
        }
    }

    fn unexpected(&self) -> Unexpected<'_> {
        match self.0 {
            Value::Null => Unexpected::Unit,
            Value::Bool(given) => Unexpected::Bool(*given),
            Value::Number(number) => Unexpected::Float(number.as_f64().unwrap_or_default()),
            Value::String(text) => Unexpected::Str(text),
            Value::Array(_) => Unexpected::Seq,
            Value::Object(_) => Unexpected::Map,
        }
    }
}

/// Gives `visitor` a number as an integer if it is whole, however it was written.
fn visit_whole_number<'de, V: Visitor<'de>>(number: &Number, visitor: V) -> Result<V::Value, FieldError> {
    let float = number.as_f64().unwrap_or_default();
    let whole = number.as_i128().or((float.fract() == 0.0).then_some(float as i128));
    match whole.map(|whole| (u64::try_from(whole), i64::try_from(whole))) {
        Some((Ok(unsigned), _)) => visitor.visit_u64(unsigned),
        Some((_, Ok(signed))) => visitor.visit_i64(signed),
        Some(_) => Err(FieldError::invalid_value(Unexpected::Float(float), &visitor)),
        None => visitor.visit_f64(float),
    }
}

macro_rules! deserialize_numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
            match self.number() {
                Some(number) => visit_whole_number(&number, visitor),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = FieldError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(given) => visitor.visit_bool(*given),
            Value::Number(number) if number.is_f64() => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            Value::Number(number) => visit_whole_number(number, visitor),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Lenient))),
            Value::Object(fields) => {
                visitor.visit_map(MapDeserializer::new(fields.iter().map(|(name, value)| (&**name, Lenient(value)))))
            }
        }
    }

    deserialize_numbers! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        match self.number().and_then(|number| number.as_f64()) {
            Some(number) => visitor.visit_f64(number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        match self.boolean() {
            Some(given) => visitor.visit_bool(given),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        match self.0 {
            Value::String(_) | Value::Number(_) => visitor
                .visit_seq(SeqDeserializer::new(iter::once(self)))
                .map_err(|_| FieldError::not_a_list(self.unexpected())),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        // serde would fill a struct from a list, by the order of its fields.
        if self.0.is_array() {
            return Err(FieldError::invalid_type(Unexpected::Seq, &visitor));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, FieldError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        let Value::String(given) = self.0 else {
            return Err(FieldError::not_one_of(names, self.unexpected()));
        };
        let name = names.iter().copied().find(|name| name.eq_ignore_ascii_case(given));
        visitor.visit_enum(name.unwrap_or(given).into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any!(char str string bytes byte_buf unit unit_struct tuple tuple_struct map identifier);
}

impl<'de> IntoDeserializer<'de, FieldError> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
