//! The response body and the stream events of `/v1/responses`.

use std::collections::BTreeMap;

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::items::ItemWriter;
use crate::api::common::content_blocks::{ContentBlockWriter, FinishedAnswer};
use crate::api::common::error::ApiError;
use crate::api::common::request::body::Body;
use crate::api::common::request::tools::ClientTools;
use crate::api::common::response::sse;
use crate::api::openai::responder::ReasoningDetails;
use crate::chat::{Segment, SegmentKind};
use crate::generation::{FinishReason, SamplingDefaults, Summary};

// OpenAI's `Response` object.
#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    /// `in_progress`, `completed`, `incomplete` or `failed`.
    status: &'static str,
    /// Items of type `reasoning`, `message`, `function_call`, `custom_tool_call` and `tool_search_call`.
    output: Vec<Value>,
    usage: Option<ResponseUsage>,
    incomplete_details: Option<Value>,
    error: Option<Value>,
    store: bool,
    /// The request's settings.
    #[serde(flatten)]
    #[schema(value_type = HashMap<String, Value>)]
    settings: Settings,
}

/// The request's settings that a response repeats. They are kept as JSON text, because a large list of tools would be
/// slow to copy and serialise in the middle of a stream.
type Settings = BTreeMap<&'static str, Box<RawValue>>;

/// One JSON object with the fields of both `fields` and `extra`.
#[derive(Serialize)]
struct Merged<'a, Extra> {
    #[serde(flatten)]
    fields: &'a Value,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Clone, Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens_details: ReasoningDetails,
}

#[derive(Clone, Serialize, ToSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    /// Always 0: caching costs nothing extra here.
    cache_write_tokens: usize,
}

/// A writer of content blocks as the output items of OpenAI's `Response`, and as its stream events.
pub struct ResponseWriter {
    items: ItemWriter,
    /// The response before any output. It lacks the settings, which are added as it is serialised.
    empty: ResponseObject,
    settings: Settings,
    is_streaming: bool,
    num_events_sent: usize,
}

impl ResponseWriter {
    pub fn new(
        id_stem: String,
        model: String,
        is_streaming: bool,
        tools: ClientTools,
        request: &Body,
        sampling: &SamplingDefaults,
    ) -> Result<Self, ApiError> {
        let defaults = [
            ("instructions", Value::Null),
            ("max_output_tokens", Value::Null),
            ("metadata", json!({})),
            ("parallel_tool_calls", json!(true)),
            ("reasoning", Value::Null),
            ("temperature", json!(sampling.temperature.unwrap_or(1.0))),
            ("text", json!({"format": {"type": "text"}})),
            ("tool_choice", json!("auto")),
            ("tools", json!([])),
            ("top_p", json!(sampling.top_p.unwrap_or(1.0))),
            ("truncation", json!("disabled")),
        ];
        let mut settings = Settings::new();
        for (name, default) in defaults {
            let value = request.get(name)?.unwrap_or(&default);
            settings.insert(name, to_raw_value(value).expect("a JSON value always serialises"));
        }
        let empty = ResponseObject {
            id: format!("resp_{id_stem}"),
            object: "response",
            created_at: chrono::Utc::now().timestamp(),
            model,
            status: "in_progress",
            output: Vec::new(),
            usage: None,
            incomplete_details: None,
            error: None,
            store: false,
            settings: Settings::new(),
        };
        Ok(Self { items: ItemWriter::new(id_stem, tools), empty, settings, is_streaming, num_events_sent: 0 })
    }

    fn finished(&self, &FinishedAnswer { blocks, summary, reasoning_tokens }: &FinishedAnswer) -> ResponseObject {
        ResponseObject {
            status: status(Some(summary)),
            incomplete_details: (summary.reason == FinishReason::Length)
                .then(|| json!({"reason": "max_output_tokens"})),
            output: self.output(blocks, status(Some(summary))),
            usage: Some(ResponseUsage {
                input_tokens: summary.prompt_tokens,
                output_tokens: summary.generated_tokens,
                total_tokens: summary.prompt_tokens + summary.generated_tokens,
                input_tokens_details: InputTokensDetails {
                    cached_tokens: summary.cached_tokens,
                    cache_write_tokens: 0,
                },
                output_tokens_details: ReasoningDetails { reasoning_tokens },
            }),
            ..self.empty.clone()
        }
    }

    /// The output items for `blocks`, of which all but the last are complete.
    fn output(&self, blocks: &[Segment], last_status: &str) -> Vec<Value> {
        let status_of = |index| if index + 1 == blocks.len() { last_status } else { "completed" };
        blocks.iter().enumerate().map(|(index, block)| self.items.item(index, block, status_of(index))).collect()
    }
}

/// The `status` of a finished response or item. Only the response and its last item have a `summary`, and only they can
/// be cut off by the token limit.
fn status(summary: Option<&Summary>) -> &'static str {
    if summary.is_some_and(|summary| summary.reason == FinishReason::Length) { "incomplete" } else { "completed" }
}

fn response_event(name: &str, response: &ResponseObject) -> Value {
    json!({"type": format!("response.{name}"), "response": response})
}

impl ContentBlockWriter for ResponseWriter {
    type FullResponse = ResponseObject;

    const STARTS_WITH_USAGE: bool = false;

    fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    fn full_response(&self, answer: &FinishedAnswer) -> ResponseObject {
        ResponseObject { settings: self.settings.clone(), ..self.finished(answer) }
    }

    fn start_events(&self, _: usize) -> Vec<Value> {
        ["created", "in_progress"].map(|name| response_event(name, &self.empty)).into()
    }

    /// The event has the output so far, because a client may replace its own copy of the response with it.
    fn heartbeat_event(&self, blocks: &[Segment]) -> Value {
        let response = ResponseObject { output: self.output(blocks, "in_progress"), ..self.empty.clone() };
        response_event("in_progress", &response)
    }

    fn block_start_events(&mut self, index: usize, kind: &SegmentKind) -> Vec<Value> {
        self.items.start_events(index, kind)
    }

    fn block_delta_event(&mut self, index: usize, delta: &Segment) -> Option<Value> {
        self.items.delta_event(index, delta)
    }

    fn block_stop_events(&mut self, index: usize, block: &Segment, summary: Option<&Summary>) -> Vec<Value> {
        self.items.stop_events(index, block, status(summary))
    }

    fn end_events(&self, answer: &FinishedAnswer) -> Vec<Value> {
        let response = self.finished(answer);
        vec![response_event(response.status, &response)]
    }

    fn error_event(&self, error: ApiError) -> Value {
        let error = Some(json!({"code": "server_error", "message": error.message}));
        response_event("failed", &ResponseObject { status: "failed", error, ..self.empty.clone() })
    }

    fn encode_event(&mut self, mut event: Value) -> Event {
        event["sequence_number"] = json!(self.num_events_sent);
        self.num_events_sent += 1;
        // An event that carries the response gets the settings here, where they need not be copied.
        let response = event.as_object_mut().and_then(|fields| fields.shift_remove("response"));
        let response = response.as_ref().map(|fields| ("response", Merged { fields, extra: &self.settings }));
        let data = Merged { fields: &event, extra: BTreeMap::from_iter(response) };
        sse::named_event(event["type"].as_str().unwrap_or_default(), &data)
    }
}
