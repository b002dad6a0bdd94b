//! The response body and the stream events of `/v1/responses`.

use std::collections::BTreeMap;

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::common::content_blocks::{ContentBlockWriter, FinishedAnswer};
use crate::api::common::error::ApiError;
use crate::api::common::request::body::Body;
use crate::api::common::response::ids::unique_id;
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
    /// Items of type `reasoning`, `message` and `function_call`.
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
    /// The random part of the response's id and of its items' ids.
    id_stem: String,
    /// The response before any output. It lacks the settings, which are added as it is serialised.
    empty: ResponseObject,
    settings: Settings,
    is_streaming: bool,
    num_events_sent: usize,
}

impl ResponseWriter {
    pub fn new(
        model: String,
        is_streaming: bool,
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
        ];
        let mut settings = Settings::new();
        for (name, default) in defaults {
            let value = request.get(name)?.unwrap_or(&default);
            settings.insert(name, to_raw_value(value).expect("a JSON value always serialises"));
        }
        let id_stem = unique_id("");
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
        Ok(Self { id_stem, empty, settings, is_streaming, num_events_sent: 0 })
    }

    fn finished(&self, &FinishedAnswer { blocks, summary, reasoning_tokens }: &FinishedAnswer) -> ResponseObject {
        let items = blocks.iter().enumerate().map(|(index, block)| {
            let is_last = index + 1 == blocks.len();
            self.item(index, &block.kind, Some(&block.text), status(is_last.then_some(summary)))
        });
        ResponseObject {
            status: status(Some(summary)),
            incomplete_details: (summary.reason == FinishReason::Length)
                .then(|| json!({"reason": "max_output_tokens"})),
            output: items.collect(),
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

    fn item_id(&self, index: usize, kind: &SegmentKind) -> String {
        let prefix = match kind {
            SegmentKind::Reasoning => "rs",
            SegmentKind::Text => "msg",
            SegmentKind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.id_stem)
    }

    /// Builds an output item. `text` is `None` for an item that has only just been added.
    fn item(&self, index: usize, kind: &SegmentKind, text: Option<&str>, status: &str) -> Value {
        let id = self.item_id(index, kind);
        let content = Vec::from_iter(text.and_then(|text| content_part(kind, text)));
        match kind {
            SegmentKind::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            SegmentKind::Text => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
            SegmentKind::Call { index, name } => json!({
                "type": "function_call", "id": id, "status": status, "call_id": format!("call_{}{index}", self.id_stem),
                "name": &**name, "arguments": text.unwrap_or_default(),
            }),
        }
    }

    /// Builds an event about an item's content, with `field` set to `value`.
    fn item_event(&self, name: &str, index: usize, kind: &SegmentKind, field: &str, value: Value) -> Value {
        let mut event =
            json!({"type": format!("response.{name}"), "item_id": self.item_id(index, kind), "output_index": index});
        if !matches!(kind, SegmentKind::Call { .. }) {
            event["content_index"] = json!(0);
        }
        event[field] = value;
        event
    }

    /// Builds the event that adds text to an item, where `stage` is `delta`, or that repeats all of it, where `stage`
    /// is `done`.
    fn text_event(&self, stage: &str, index: usize, segment: &Segment) -> Value {
        let (subject, full_text_field) = match segment.kind {
            SegmentKind::Reasoning => ("reasoning_text", "text"),
            SegmentKind::Text => ("output_text", "text"),
            SegmentKind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let is_done = stage == "done";
        let field = if is_done { full_text_field } else { "delta" };
        let mut event =
            self.item_event(&format!("{subject}.{stage}"), index, &segment.kind, field, json!(segment.text));
        match &segment.kind {
            SegmentKind::Text => event["logprobs"] = json!([]),
            SegmentKind::Call { name, .. } if is_done => event["name"] = json!(&**name),
            _ => {}
        }
        event
    }

    fn part_event(&self, name: &str, index: usize, kind: &SegmentKind, text: &str) -> Option<Value> {
        content_part(kind, text).map(|part| self.item_event(name, index, kind, "part", part))
    }
}

/// The one content part of a reasoning or message item. A function call has none.
fn content_part(kind: &SegmentKind, text: &str) -> Option<Value> {
    match kind {
        SegmentKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        SegmentKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        SegmentKind::Call { .. } => None,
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

    fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    fn full_response(&self, answer: &FinishedAnswer) -> ResponseObject {
        ResponseObject { settings: self.settings.clone(), ..self.finished(answer) }
    }

    fn start_events(&self) -> Vec<Value> {
        ["created", "in_progress"].map(|name| response_event(name, &self.empty)).into()
    }

    fn block_start_events(&self, index: usize, kind: &SegmentKind) -> Vec<Value> {
        let item = self.item(index, kind, None, "in_progress");
        let added = json!({"type": "response.output_item.added", "output_index": index, "item": item});
        [added].into_iter().chain(self.part_event("content_part.added", index, kind, "")).collect()
    }

    fn block_delta_event(&self, index: usize, delta: &Segment) -> Value {
        self.text_event("delta", index, delta)
    }

    fn block_stop_events(&self, index: usize, block: &Segment, summary: Option<&Summary>) -> Vec<Value> {
        let item = self.item(index, &block.kind, Some(&block.text), status(summary));
        let mut events = vec![self.text_event("done", index, block)];
        events.extend(self.part_event("content_part.done", index, &block.kind, &block.text));
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        events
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
