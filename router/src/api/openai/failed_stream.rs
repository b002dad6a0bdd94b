//! A context overflow on the Responses route, for a client that accepts only server-sent events.
//!
//! Codex looks for the code `context_length_exceeded` in a `response.failed` event. Its older versions do not look for
//! it in an HTTP error.

use std::convert::Infallible;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream;
use serde_json::json;

use super::error::CONTEXT_LENGTH_EXCEEDED;
use crate::api::common::error::ApiError;
use crate::api::common::response::ids::unique_id;
use crate::api::common::response::sse;

/// True if the client asks for a stream in its headers. Unlike the body, those are read even over the payload limit.
pub fn accepts_only_events(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|accepted| accepted == "text/event-stream")
}

/// A stream in which a response is created and fails.
pub fn failed_stream(model: &str, overflow: ApiError) -> Response {
    let created = json!({
        "id": unique_id("resp_"), "object": "response", "created_at": chrono::Utc::now().timestamp(), "model": model,
        "status": "in_progress", "output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
    });
    let mut failed = created.clone();
    failed["status"] = json!("failed");
    failed["error"] = json!({"code": CONTEXT_LENGTH_EXCEEDED, "message": overflow.worded_for_openai().message});
    let events = [(0, "response.created", created), (1, "response.failed", failed)].map(|(index, name, response)| {
        let data = json!({"type": name, "sequence_number": index, "response": response});
        Ok::<_, Infallible>(sse::named_event(name, &data))
    });
    Sse::new(stream::iter(events)).into_response()
}
