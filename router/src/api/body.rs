//! A request's JSON body, read so that every complaint names its field.

use std::marker::PhantomData;

use axum::Json;
use axum::body::{self, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use serde_json::Value;

use super::error::ApiError;
use crate::limits::MAX_BODY_BYTES;

/// serde's messages quote the offending value, which may be as long as the body.
const MAX_REASON_CHARACTERS: usize = 200;

const LARGE_BYTES: u64 = 64 * 1024;

/// How much of an oversized body is read and thrown away, to keep its connection usable.
const MAX_DRAINED_BYTES: usize = 32 * MAX_BODY_BYTES;

/// Reads each body to its end before any route can refuse it. A connection with unread bytes is
/// closed unannounced, and its client would see a broken pipe, or lose its next request.
pub async fn read_first(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let mut chunks = body.into_data_stream();
    let (mut kept, mut seen) = (Vec::new(), 0);
    let (body, has_ended) = loop {
        match chunks.try_next().await {
            Ok(Some(chunk)) if seen <= MAX_DRAINED_BYTES => {
                seen += chunk.len();
                // One byte too many is enough for the route to refuse it.
                kept.extend_from_slice(&chunk[..chunk.len().min(MAX_BODY_BYTES + 1 - kept.len())]);
            }
            Ok(rest) => break (kept.into(), rest.is_none()),
            Err(error) => break (body::Body::from_stream(stream::iter([Err::<Vec<u8>, _>(error)])), false),
        }
    };
    let mut response = next.run(Request::from_parts(parts, body)).await;
    if !has_ended {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// A JSON object. Several types can each read their own fields from it.
pub struct Body {
    json: Value,
    /// Whether it may take long to tokenise.
    pub is_large: bool,
}

/// Extracts a body, or rejects the request with a dialect's error `E`.
pub struct ReadBody<E>(pub Body, pub PhantomData<E>);

impl<S: Send + Sync, E: From<ApiError> + IntoResponse> FromRequest<S> for ReadBody<E> {
    type Rejection = E;

    async fn from_request(request: Request, state: &S) -> Result<Self, E> {
        let length = request.body().size_hint().upper();
        let is_large = length.is_none_or(|length| length > LARGE_BYTES);
        let error = match Json::<Value>::from_request(request, state).await {
            Ok(Json(json)) if json.is_object() => {
                return Ok(Self(Body { json, is_large }, PhantomData));
            }
            Ok(_) => ApiError::invalid("body", "must be a JSON object"),
            Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                let message = format!("The request body is over {MAX_BODY_BYTES} bytes");
                ApiError::http(rejection.status(), message)
            }
            Err(rejection) => ApiError::http(rejection.status(), rejection.body_text()),
        };
        Err(error.into())
    }
}

impl Body {
    /// Reads the fields that `T` has, and ignores the rest.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.json).map_err(|error| {
            let path = error.path().to_string();
            let reason: String = error.inner().to_string().chars().take(MAX_REASON_CHARACTERS).collect();
            let parameter = if path == "." { "body" } else { &path };
            ApiError::invalid(parameter, format_args!("is not valid: {reason}"))
        })
    }

    /// A field's value, unless it is absent or null.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.json.get(field).filter(|value| !value.is_null())
    }
}
