//! A failed request, before a dialect gives it a status and a shape.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use tokio::task::JoinError;

use crate::chat::TemplateError;
use crate::generation;
use crate::text::EncodeError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The request could not be read or routed. Every dialect gives this status.
    Http(StatusCode),
    Validation,
    TooLong,
    Template,
    Overloaded,
    Generation,
    Incomplete,
}

impl Kind {
    fn error_type(self) -> &'static str {
        match self {
            Self::Http(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) => "not_found",
            Self::Http(_) | Self::Validation | Self::TooLong => "validation",
            Self::Template => "template_error",
            Self::Overloaded => "overloaded",
            Self::Generation => "generation",
            Self::Incomplete => "incomplete_generation",
        }
    }
}

#[derive(Debug)]
pub struct ApiError {
    pub kind: Kind,
    /// TGI's name for it, by which Hugging Face's clients choose an exception.
    pub error_type: &'static str,
    pub message: String,
    /// The field at fault, if one is.
    pub parameter: Option<String>,
}

impl ApiError {
    fn new(kind: Kind, message: impl Display) -> Self {
        let message = match kind {
            Kind::Validation | Kind::TooLong => format!("Input validation error: {message}"),
            Kind::Template => format!("Template error: {message}"),
            _ => message.to_string(),
        };
        Self { kind, error_type: kind.error_type(), message, parameter: None }
    }

    pub fn http(status: StatusCode, message: impl Display) -> Self {
        Self::new(Kind::Http(status), message)
    }

    /// `rule` completes a sentence that starts with the parameter's name.
    pub fn invalid(parameter: &str, rule: impl Display) -> Self {
        let error = Self::new(Kind::Validation, format_args!("`{parameter}` {rule}"));
        Self { parameter: Some(parameter.to_owned()), ..error }
    }

    /// For the few errors to which TGI gives a type of their own.
    pub fn with_type(self, error_type: &'static str) -> Self {
        Self { error_type, ..self }
    }

    pub fn unsupported(parameter: &str) -> Self {
        Self::invalid(parameter, "is not supported")
    }
}

/// Checks a count, if it was given.
pub fn check_range<T: Display + PartialOrd>(
    parameter: &str,
    given: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), ApiError> {
    let Some(given) = given.filter(|given| !range.contains(given)) else {
        return Ok(());
    };
    let (least, most) = range.into_inner();
    Err(ApiError::invalid(parameter, format_args!("must be >= {least} and <= {most}. Given: {given}")))
}

impl From<generation::Error> for ApiError {
    fn from(error: generation::Error) -> Self {
        use generation::Error::*;
        let kind = match &error {
            Invalid { parameter, rule } => return Self::invalid(parameter, rule),
            InputTooLong { .. } | TotalTooLong { .. } => Kind::TooLong,
            Overloaded => Kind::Overloaded,
            Failed(_) => Kind::Generation,
            Interrupted => Kind::Incomplete,
        };
        Self::new(kind, error)
    }
}

impl From<EncodeError> for ApiError {
    fn from(error: EncodeError) -> Self {
        Self::new(Kind::Validation, error)
    }
}

impl From<TemplateError> for ApiError {
    fn from(error: TemplateError) -> Self {
        Self::new(Kind::Template, error)
    }
}

/// A panic on a worker thread, which fails only its own request.
impl From<JoinError> for ApiError {
    fn from(error: JoinError) -> Self {
        Self::new(Kind::Incomplete, format_args!("Internal error: {error}"))
    }
}
