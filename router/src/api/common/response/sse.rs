//! Server-sent events (SSE), in which streamed responses are sent.

use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

use super::headers::StatsHeaders;

/// The data of the last event in chat and completions.
pub const DONE: &str = "[DONE]";

/// An event with `data` as JSON.
pub fn event(data: &impl Serialize) -> Event {
    with_data(Event::default(), data)
}

/// An event with `data` as JSON, and an `event:` line that names it.
pub fn named_event(name: &str, data: &impl Serialize) -> Event {
    with_data(Event::default().event(name), data)
}

fn with_data(event: Event, data: &impl Serialize) -> Event {
    // The JSON is passed in one piece, because `Event::json_data` would scan each of the serialiser's many small
    // writes.
    event.data(escape_line_breaks(serde_json::to_string(data).expect("wire types always serialise")))
}

/// Escapes Unicode's line breaks. JSON allows them in a string, but httpx, and so Hugging Face's client, would end the
/// event at them.
fn escape_line_breaks(mut json: String) -> String {
    for (line_break, escape) in [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")] {
        if json.contains(line_break) {
            json = json.replace(line_break, escape);
        }
    }
    json
}

/// Builds a streamed response from `events`, with keep-alive comments while none comes.
pub fn respond(headers: StatsHeaders, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new());
    (headers.for_stream(), events).into_response()
}
