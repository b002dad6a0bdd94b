//! The error for a field of the wrong type, in JSON's terms. serde's own messages name Rust's types.

use std::fmt::Display;

use serde::de::{self, Expected, Unexpected};
use serde_path_to_error::Error as LocatedError;

use crate::api::common::error::ApiError;

/// Why a field could not be read. The text completes a sentence that starts with the field's name.
#[derive(Debug, thiserror::Error)]
pub enum FieldError {
    #[error("{0}")]
    Invalid(String),
    /// A lone value was tried as a list of one, and did not fit.
    #[error("must be a list. Given: {0}")]
    NotAList(String),
    #[error("needs `{0}`")]
    Missing(&'static str),
}

impl FieldError {
    pub fn not_a_list(given: Unexpected) -> Self {
        Self::NotAList(describe_given(given))
    }

    pub fn not_one_of(names: &[&str], given: Unexpected) -> Self {
        Self::must_be(format_args!("one of `{}`", names.join("`, `")), given)
    }

    fn must_be(expected: impl Display, given: Unexpected) -> Self {
        Self::Invalid(format!("must be {expected}. Given: {}", describe_given(given)))
    }
}

impl de::Error for FieldError {
    /// An untagged enum fails with its `expecting` text, or else with a message that has the enum's name.
    fn custom<T: Display>(message: T) -> Self {
        let message = message.to_string();
        Self::Invalid(match message.strip_prefix("expected ") {
            Some(expected) => format!("must be {expected}"),
            None if message.contains("untagged enum") => "has none of the forms that it may take".into(),
            None => format!("is not valid: {message:.200}"),
        })
    }

    fn invalid_type(given: Unexpected, expected: &dyn Expected) -> Self {
        Self::must_be(describe_expected(&expected.to_string()), given)
    }

    fn invalid_value(given: Unexpected, expected: &dyn Expected) -> Self {
        let is_too_large = match given {
            Unexpected::Unsigned(number) => number > 0,
            Unexpected::Float(number) => number > 0.0,
            _ => false,
        };
        if is_too_large {
            return Self::Invalid(format!("is too large. Given: {}", describe_given(given)));
        }
        Self::invalid_type(given, expected)
    }

    fn invalid_length(_: usize, _: &dyn Expected) -> Self {
        Self::Invalid("cannot be a list of that length".into())
    }

    fn unknown_variant(given: &str, names: &'static [&'static str]) -> Self {
        Self::not_one_of(names, Unexpected::Str(given))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Missing(name)
    }

    fn duplicate_field(name: &'static str) -> Self {
        Self::Invalid(format!("has `{name}` under two names"))
    }
}

impl From<LocatedError<FieldError>> for ApiError {
    fn from(error: LocatedError<FieldError>) -> Self {
        let path = error.path().to_string();
        match error.into_inner() {
            FieldError::Missing(name) if path == "." => Self::invalid(name, "is required"),
            error if path == "." => Self::invalid("body", error),
            error @ FieldError::NotAList(_) => Self::invalid(path.strip_suffix("[0]").unwrap_or(&path), error),
            // A path may hold a key of the request's own, which may be as long as the body.
            error => Self::invalid(&format!("{path:.200}"), error),
        }
    }
}

/// Translates the names that serde gives to the standard types and to derived ones.
fn describe_expected(expected: &str) -> &str {
    match expected {
        "u8" | "u16" | "u32" | "u64" | "u128" | "usize" => "an integer, 0 or more",
        "i8" | "i16" | "i32" | "i64" | "i128" | "isize" => "an integer",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "a map" => "an object",
        "a borrowed string" | "string or map" | "variant identifier" => "a string",
        _ if expected.starts_with("a nonzero") => "a positive integer",
        _ if expected.starts_with("struct ") || expected.contains("enum ") => "an object",
        _ => expected,
    }
}

fn describe_given(given: Unexpected) -> String {
    match given {
        Unexpected::Bool(given) => given.to_string(),
        Unexpected::Unsigned(number) => number.to_string(),
        Unexpected::Signed(number) => number.to_string(),
        Unexpected::Float(number) if number.abs() < 1e15 && number.fract() == 0.0 => number.to_string(),
        Unexpected::Float(number) => format!("{number:?}"),
        Unexpected::Str(text) => format!("\"{text:.40}\""),
        Unexpected::Seq => "a list".into(),
        Unexpected::Map => "an object".into(),
        _ => "null".into(),
    }
}
