//! Errors in OpenAI's shape.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, ErrorKind};

pub const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";

// The body of an error on OpenAI's routes.
#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    error: OpenAiErrorDetail,
    /// TGI's name for the error, for Hugging Face's clients.
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
struct OpenAiErrorDetail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: Option<&'static str>,
}

impl From<ApiError> for OpenAiError {
    fn from(error: ApiError) -> Self {
        let bad_request = "invalid_request_error";
        let (r#type, code) = match error.kind {
            ErrorKind::Http(StatusCode::UNAUTHORIZED) => (bad_request, Some("invalid_api_key")),
            ErrorKind::TooLong | ErrorKind::Http(StatusCode::PAYLOAD_TOO_LARGE) => {
                (bad_request, Some(CONTEXT_LENGTH_EXCEEDED))
            }
            ErrorKind::Http(_) | ErrorKind::Validation | ErrorKind::Template => (bad_request, None),
            ErrorKind::Overloaded => ("rate_limit_error", Some("rate_limit_exceeded")),
            ErrorKind::Generation | ErrorKind::Incomplete => ("server_error", None),
        };
        let detail = OpenAiErrorDetail { message: error.message, r#type, param: error.parameter, code };
        Self { error: detail, error_type: error.error_type }
    }
}
