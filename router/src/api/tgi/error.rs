//! Errors in TGI's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::api::error::{ApiError, Kind};

#[derive(Serialize)]
pub struct TgiError {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    error_type: &'static str,
}

impl From<ApiError> for TgiError {
    fn from(error: ApiError) -> Self {
        let status = match error.kind {
            Kind::Http(status) => status,
            Kind::Validation | Kind::TooLong | Kind::Template => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Kind::Generation => StatusCode::FAILED_DEPENDENCY,
            Kind::Incomplete => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error: error.message, error_type: error.error_type }
    }
}

impl IntoResponse for TgiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
