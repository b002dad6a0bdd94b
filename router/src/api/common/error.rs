//! `ApiError`, the error of a failed request in any dialect, and the checks of parameters that return it.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use tokio::task::JoinError;

use crate::chat::TemplateError;
use crate::generation::{self, Overflow};
use crate::http::UploadError;
use crate::limits::RequestLimits;
use crate::monitoring::Failure;
use crate::text::EncodeError;

/// What the request log reports about an error. It travels as an extension of the error's response.
#[derive(Clone)]
pub struct Refusal {
    /// The status that the error stands for. It is not the response's own if the error is sent in a stream.
    pub status: StatusCode,
    pub error_type: &'static str,
    pub parameter: Option<String>,
}

impl From<&ApiError> for Refusal {
    fn from(error: &ApiError) -> Self {
        Self { status: error.kind.v1_status(), error_type: error.error_type, parameter: error.parameter.clone() }
    }
}

/// The class of an error, which decides its HTTP status, its `error_type` and the metric that counts it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// The request could not be read or routed. Every dialect gives this status.
    Http(StatusCode),
    /// A parameter is invalid.
    Validation,
    /// The prompt, or the prompt and `max_new_tokens` together, are over the token limit.
    TooLong,
    /// The conversation could not be rendered as a prompt.
    Template,
    /// The server has no room for another request.
    Overloaded,
    /// A shard reported an error for this request.
    Generation,
    /// Generation was interrupted before the answer ended.
    Incomplete,
}

impl ErrorKind {
    /// The HTTP status on TGI's routes.
    pub fn tgi_status(self) -> StatusCode {
        match self {
            Self::Validation | Self::TooLong | Self::Template => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Generation => StatusCode::FAILED_DEPENDENCY,
            _ => self.v1_status(),
        }
    }

    /// The HTTP status on OpenAI's and Anthropic's routes.
    pub fn v1_status(self) -> StatusCode {
        match self {
            Self::Http(status) => status,
            Self::Validation | Self::TooLong | Self::Template => StatusCode::BAD_REQUEST,
            Self::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Self::Generation | Self::Incomplete => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The label under which the failure metric counts this error.
    pub fn failure(self) -> Failure {
        match self {
            Self::Http(_) | Self::Validation | Self::TooLong => Failure::Validation,
            Self::Template => Failure::Template,
            Self::Overloaded => Failure::Overloaded,
            Self::Generation => Failure::Generation,
            Self::Incomplete => Failure::Incomplete,
        }
    }

    fn error_type(self) -> &'static str {
        match self {
            Self::Http(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) => "not_found",
            Self::Http(StatusCode::UNAUTHORIZED) => "unauthorized",
            Self::Http(StatusCode::FORBIDDEN) => "forbidden",
            Self::Http(_) | Self::Validation | Self::TooLong => "validation",
            Self::Template => "template_error",
            Self::Overloaded => "overloaded",
            Self::Generation => "generation",
            Self::Incomplete => "incomplete_generation",
        }
    }
}

/// The error of a failed request. Each dialect converts it to its own error body.
#[derive(Debug)]
pub struct ApiError {
    pub kind: ErrorKind,
    /// TGI's name for the error, from which Hugging Face's clients choose an exception.
    pub error_type: &'static str,
    pub message: String,
    /// The request field that caused the error, if there is one.
    pub parameter: Option<String>,
    /// The token counts of a `TooLong` error, which each dialect words in its own way.
    pub overflow: Option<Overflow>,
}

impl ApiError {
    fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = match kind {
            ErrorKind::Validation | ErrorKind::TooLong => format!("Input validation error: {message}"),
            ErrorKind::Template => format!("Template error: {message}"),
            _ => message.to_string(),
        };
        Self { kind, error_type: kind.error_type(), message, parameter: None, overflow: None }
    }

    pub fn http(status: StatusCode, message: impl Display) -> Self {
        Self::new(ErrorKind::Http(status), message)
    }

    /// `rule` completes a sentence that starts with the parameter's name.
    pub fn invalid(parameter: &str, rule: impl Display) -> Self {
        let error = Self::new(ErrorKind::Validation, format_args!("`{parameter}` {rule}"));
        Self { parameter: Some(parameter.to_owned()), ..error }
    }

    /// Overrides `error_type`, for the few errors to which TGI gives a type of their own.
    pub fn with_type(self, error_type: &'static str) -> Self {
        Self { error_type, ..self }
    }
}

/// Unwraps a parameter that the request must give.
pub fn required<T>(parameter: &str, given: Option<T>) -> Result<T, ApiError> {
    given.ok_or_else(|| ApiError::invalid(parameter, "is required"))
}

/// Checks that a parameter is above zero, if it was given.
pub fn check_positive<T: Default + PartialOrd>(parameter: &str, given: Option<T>) -> Result<(), ApiError> {
    if given.is_some_and(|given| given <= T::default()) {
        return Err(ApiError::invalid(parameter, "must be strictly positive"));
    }
    Ok(())
}

/// Checks that a parameter is within `range`, if it was given.
pub fn check_range<T: Display + PartialOrd>(
    parameter: &str,
    given: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), ApiError> {
    let Some(given) = given.filter(|given| !range.contains(given)) else {
        return Ok(());
    };
    let (min, max) = range.into_inner();
    Err(ApiError::invalid(parameter, format_args!("must be >= {min} and <= {max}. Given: {given}")))
}

impl RequestLimits {
    pub fn check_batch_size(&self, parameter: &str, count: usize) -> Result<(), ApiError> {
        if count > self.max_client_batch_size {
            let rule = format!("may list up to {} prompts. Given: {count}", self.max_client_batch_size);
            return Err(ApiError::invalid(parameter, rule).with_type("batch size exceeded"));
        }
        Ok(())
    }
}

impl From<generation::Error> for ApiError {
    fn from(error: generation::Error) -> Self {
        use generation::Error::*;
        let kind = match &error {
            Invalid { parameter, rule } => return Self::invalid(parameter, rule),
            TooLong(overflow) => return Self { overflow: Some(*overflow), ..Self::new(ErrorKind::TooLong, overflow) },
            Overloaded => ErrorKind::Overloaded,
            Failed(_) => ErrorKind::Generation,
            Interrupted | ClientTooSlow => ErrorKind::Incomplete,
        };
        Self::new(kind, error)
    }
}

impl From<UploadError> for ApiError {
    fn from(error: UploadError) -> Self {
        let kind = match error {
            UploadError::TooLarge(_) => ErrorKind::Http(StatusCode::PAYLOAD_TOO_LARGE),
            UploadError::TooSlow(_) => ErrorKind::Http(StatusCode::REQUEST_TIMEOUT),
            UploadError::Evicted => ErrorKind::Overloaded,
            UploadError::Broken(_) => ErrorKind::Http(StatusCode::BAD_REQUEST),
        };
        Self::new(kind, error)
    }
}

impl From<EncodeError> for ApiError {
    fn from(error: EncodeError) -> Self {
        Self::new(ErrorKind::Validation, error)
    }
}

impl From<TemplateError> for ApiError {
    fn from(error: TemplateError) -> Self {
        Self::new(ErrorKind::Template, error)
    }
}

/// A panic on a worker thread, which fails only its own request.
impl From<JoinError> for ApiError {
    fn from(error: JoinError) -> Self {
        Self::new(ErrorKind::Incomplete, format_args!("Internal error: {error}"))
    }
}
