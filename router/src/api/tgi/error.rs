//! Errors in TGI's shape.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::error::ApiError;

// The body of an error on TGI's routes.
#[derive(Serialize, ToSchema)]
pub struct TgiError {
    error: String,
    error_type: &'static str,
}

impl From<ApiError> for TgiError {
    fn from(error: ApiError) -> Self {
        Self { error: error.message, error_type: error.error_type }
    }
}
