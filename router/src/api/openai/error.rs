//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::api::error::{ApiError, Kind};

#[derive(Serialize)]
pub struct OpenAiError {
    #[serde(skip)]
    status: StatusCode,
    error: Detail,
    /// For Hugging Face's clients.
    error_type: &'static str,
}

#[derive(Serialize)]
struct Detail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: Option<&'static str>,
}

impl From<ApiError> for OpenAiError {
    fn from(error: ApiError) -> Self {
        let bad_request = "invalid_request_error";
        let (status, r#type, code) = match error.kind {
            Kind::Http(status) => (status, bad_request, None),
            Kind::Validation | Kind::Template => (StatusCode::BAD_REQUEST, bad_request, None),
            Kind::TooLong => (StatusCode::BAD_REQUEST, bad_request, Some("context_length_exceeded")),
            Kind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", Some("rate_limit_exceeded")),
            Kind::Generation | Kind::Incomplete => (StatusCode::INTERNAL_SERVER_ERROR, "server_error", None),
        };
        let detail = Detail { message: error.message, r#type, param: error.parameter, code };
        Self { status, error: detail, error_type: error.error_type }
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
