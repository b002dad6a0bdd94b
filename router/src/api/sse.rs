//! Server-sent events.

use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde_json::Value;

use super::headers::Headers;

/// The data of the last event in chat and completions.
pub const DONE: &str = "[DONE]";

pub fn event(data: &impl Serialize) -> Event {
    // In one piece: `Event::json_data` would scan each of the serialiser's many small writes.
    Event::default().data(serde_json::to_string(data).expect("wire types always serialise"))
}

/// An event that is named by its data's `type`.
pub fn named_event(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

pub fn respond(headers: Headers, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new());
    (headers.for_stream(), events).into_response()
}
