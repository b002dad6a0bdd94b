//! A request's JSON body, read so that every complaint names its field.

use axum::Json;
use axum::body::{self, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::ApiError;

/// serde's messages quote the offending value, which may be as long as the body.
const MAX_REASON_CHARACTERS: usize = 200;

const LARGE_BYTES: u64 = 64 * 1024;

/// How much more than the limit is read and thrown away, to keep an oversized body's connection usable.
const MAX_DRAINED_BYTES: usize = 64_000_000;

/// Fields that change the answer elsewhere and are not built here, so that ignoring one would
/// mislead. With each goes a test of whether its value asks for nothing.
pub type Unsupported = &'static [(&'static str, fn(&Value) -> bool)];

/// Reads each body to its end before any route can refuse it. A connection with unread bytes is
/// closed unannounced, and its client would see a broken pipe, or lose its next request.
pub async fn read_first(State(limit): State<usize>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let mut chunks = body.into_data_stream();
    let (mut kept, mut seen) = (Vec::new(), 0);
    let (body, has_ended) = loop {
        match chunks.try_next().await {
            Ok(Some(chunk)) if seen <= limit + MAX_DRAINED_BYTES => {
                seen += chunk.len();
                // One byte too many is enough for the route to refuse it.
                kept.extend_from_slice(&chunk[..chunk.len().min(limit + 1 - kept.len())]);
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

impl Body {
    pub async fn read(request: Request, limit: usize) -> Result<Self, ApiError> {
        let is_large = request.body().size_hint().upper().is_none_or(|length| length > LARGE_BYTES);
        Err(match Json::<Value>::from_request(request, &()).await {
            Ok(Json(json)) if json.is_object() => return Ok(Self { json, is_large }),
            Ok(_) => ApiError::invalid("body", "must be a JSON object"),
            Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::http(rejection.status(), format!("The request body is over {limit} bytes"))
            }
            Err(rejection) => ApiError::http(rejection.status(), rejection.body_text()),
        })
    }

    /// A body that came inside this one.
    pub fn part(&self, fields: Map<String, Value>) -> Self {
        Self { json: fields.into(), is_large: self.is_large }
    }

    /// Reads the fields that `T` has, and ignores the rest.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.json).map_err(|error| {
            let path = error.path().to_string();
            let reason: String = error.inner().to_string().chars().take(MAX_REASON_CHARACTERS).collect();
            let parameter = if path == "." { "body" } else { &path };
            ApiError::invalid(parameter, format_args!("is not valid: {reason}"))
        })
    }

    /// The value at a path such as `text.format`, unless it is absent or null.
    pub fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.json, |value, field| value.get(field)).filter(|value| !value.is_null())
    }

    pub fn refuse(&self, unsupported: Unsupported) -> Result<(), ApiError> {
        let asked =
            unsupported.iter().find(|(path, is_neutral)| self.get(path).is_some_and(|value| !is_neutral(value)));
        asked.map_or(Ok(()), |(path, _)| Err(ApiError::invalid(path, "is not supported")))
    }
}
