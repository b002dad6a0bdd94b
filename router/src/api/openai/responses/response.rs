//! A response, and the events that build it.

use std::collections::BTreeMap;

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::common::chat_plan::unique_id;
use crate::api::common::content_blocks::{BlockWriter, Finished};
use crate::api::common::error::ApiError;
use crate::api::common::request::body::Body;
use crate::api::common::response::sse;
use crate::api::openai::responder::ReasoningDetails;
use crate::chat::{Kind, Part};
use crate::generation::{FinishReason, SamplingDefaults, Summary};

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

/// Kept as text, since a large list of tools would be slow to copy and write in the midst of a stream.
type Settings = BTreeMap<&'static str, Box<RawValue>>;

/// An event's or a response's fields, and then more.
#[derive(Serialize)]
struct Extended<'a, More> {
    #[serde(flatten)]
    fields: &'a Value,
    #[serde(flatten)]
    more: More,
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

pub struct Writer {
    /// What all the ids in the response share.
    stem: String,
    /// With no settings: they are added as the response is written out.
    empty: ResponseObject,
    settings: Settings,
    streams: bool,
    events_sent: usize,
}

impl Writer {
    pub fn new(model: String, streams: bool, request: &Body, sampling: &SamplingDefaults) -> Result<Self, ApiError> {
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
            settings.insert(name, to_raw_value(request.get(name)?.unwrap_or(&default)).expect("it is JSON already"));
        }
        let stem = unique_id("");
        let empty = ResponseObject {
            id: format!("resp_{stem}"),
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
        Ok(Self { stem, empty, settings, streams, events_sent: 0 })
    }

    fn finished(&self, &Finished { blocks, summary, reasoning_tokens }: &Finished) -> ResponseObject {
        let items = blocks.iter().enumerate().map(|(index, block)| {
            self.item(index, &block.kind, Some(&block.text), status((index + 1 == blocks.len()).then_some(summary)))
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

    fn item_id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.stem)
    }

    /// `text` is unset for an item that has only just been added.
    fn item(&self, index: usize, kind: &Kind, text: Option<&str>, status: &str) -> Value {
        let (id, content) = (self.item_id(index, kind), Vec::from_iter(text.and_then(|text| content_part(kind, text))));
        match kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            Kind::Text => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
            Kind::Call { index, name } => json!({
                "type": "function_call", "id": id, "status": status, "call_id": format!("call_{}{index}", self.stem),
                "name": &**name, "arguments": text.unwrap_or_default(),
            }),
        }
    }

    /// An event about the inside of an item.
    fn item_event(&self, name: &str, index: usize, kind: &Kind, field: &str, value: Value) -> Value {
        let mut event =
            json!({"type": format!("response.{name}"), "item_id": self.item_id(index, kind), "output_index": index});
        if !matches!(kind, Kind::Call { .. }) {
            event["content_index"] = json!(0);
        }
        event[field] = value;
        event
    }

    /// `stage` is `delta` or `done`.
    fn text_event(&self, stage: &str, index: usize, part: &Part) -> Value {
        let (subject, whole) = match part.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let field = if stage == "done" { whole } else { stage };
        let mut event = self.item_event(&format!("{subject}.{stage}"), index, &part.kind, field, json!(part.text));
        match &part.kind {
            Kind::Text => event["logprobs"] = json!([]),
            Kind::Call { name, .. } if stage == "done" => event["name"] = json!(&**name),
            _ => {}
        }
        event
    }

    fn part_event(&self, name: &str, index: usize, kind: &Kind, text: &str) -> Option<Value> {
        content_part(kind, text).map(|part| self.item_event(name, index, kind, "part", part))
    }
}

fn content_part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call { .. } => None,
    }
}

/// Of the response and its last item, or with no summary, of an earlier item.
fn status(summary: Option<&Summary>) -> &'static str {
    if summary.is_some_and(|summary| summary.reason == FinishReason::Length) { "incomplete" } else { "completed" }
}

fn response_event(name: &str, response: &ResponseObject) -> Value {
    json!({"type": format!("response.{name}"), "response": response})
}

impl BlockWriter for Writer {
    type Whole = ResponseObject;

    fn streams(&self) -> bool {
        self.streams
    }

    fn whole(&self, answer: &Finished) -> ResponseObject {
        ResponseObject { settings: self.settings.clone(), ..self.finished(answer) }
    }

    fn begin(&self) -> Vec<Value> {
        ["created", "in_progress"].map(|name| response_event(name, &self.empty)).into()
    }

    fn open(&self, index: usize, kind: &Kind) -> Vec<Value> {
        let item = self.item(index, kind, None, "in_progress");
        let added = json!({"type": "response.output_item.added", "output_index": index, "item": item});
        [added].into_iter().chain(self.part_event("content_part.added", index, kind, "")).collect()
    }

    fn grow(&self, index: usize, piece: &Part) -> Value {
        self.text_event("delta", index, piece)
    }

    fn close(&self, index: usize, block: &Part, summary: Option<&Summary>) -> Vec<Value> {
        let item = self.item(index, &block.kind, Some(&block.text), status(summary));
        let mut events = vec![self.text_event("done", index, block)];
        events.extend(self.part_event("content_part.done", index, &block.kind, &block.text));
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        events
    }

    fn end(&self, answer: &Finished) -> Vec<Value> {
        let response = self.finished(answer);
        vec![response_event(response.status, &response)]
    }

    fn fail(&self, error: ApiError) -> Value {
        let error = Some(json!({"code": "server_error", "message": error.message}));
        response_event("failed", &ResponseObject { status: "failed", error, ..self.empty.clone() })
    }

    fn send(&mut self, mut event: Value) -> Event {
        event["sequence_number"] = json!(self.events_sent);
        self.events_sent += 1;
        let response = event.as_object_mut().and_then(|fields| fields.shift_remove("response"));
        let response = response.as_ref().map(|fields| ("response", Extended { fields, more: &self.settings }));
        let data = Extended { fields: &event, more: BTreeMap::from_iter(response) };
        sse::named_event(event["type"].as_str().unwrap_or_default(), &data)
    }
}
