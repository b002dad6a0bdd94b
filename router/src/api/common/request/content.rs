//! A message's content, which every dialect lets be a string or a list of parts.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::api::common::error::ApiError;

// A string, or a list of `T`.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

// This is not derived, because the error of a derived untagged enum would not say which item is wrong, or why.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
            type Value = TextOr<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::List)
            }
        }

        deserializer.deserialize_any(TextOrVisitor(PhantomData))
    }
}

/// Only parts that hold text are supported.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a content part")]
pub struct TextPart {
    #[schema(example = "text")]
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
}

impl TextOr<TextPart> {
    /// Joins the parts' text. `parameter` names the content in errors.
    pub fn into_text(self, parameter: &str) -> Result<String, ApiError> {
        let text_of = |part: TextPart| match part.r#type.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "refusal" => {
                part.text.ok_or_else(|| ApiError::invalid(parameter, "has a text part with no `text`"))
            }
            other => Err(unsupported_part(parameter, other)),
        };
        match self {
            Self::Text(text) => Ok(text),
            Self::List(parts) => parts.into_iter().map(text_of).collect(),
        }
    }
}

/// The error for a content part that is not text, such as an image.
pub fn unsupported_part(parameter: &str, r#type: &str) -> ApiError {
    ApiError::invalid(parameter, format_args!("has a part of type `{type:.40}`: only text is supported"))
}
