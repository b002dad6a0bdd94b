//! Errors in Anthropic's shape.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::error::ApiError;

// The body of an error on Anthropic's routes, which is also the data of a stream's `error` event.
#[derive(Serialize, ToSchema)]
pub struct AnthropicError {
    r#type: &'static str,
    error: AnthropicErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct AnthropicErrorDetail {
    r#type: &'static str,
    message: String,
}

impl From<ApiError> for AnthropicError {
    fn from(error: ApiError) -> Self {
        let r#type = match error.kind.v1_status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: AnthropicErrorDetail { r#type, message: error.message } }
    }
}
