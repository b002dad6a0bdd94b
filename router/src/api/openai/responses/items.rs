//! The output items of a response, and the stream events that build each of them.

use serde_json::{Value, json};

use crate::api::common::request::tools::{ClientTool, ClientTools, ToolKind};
use crate::api::common::response::custom_input::CustomInputDecoder;
use crate::api::common::response::ids::call_id;
use crate::chat::{Segment, SegmentKind};

/// A writer of one answer's content blocks as output items.
pub struct ItemWriter {
    /// The random part of the response's id and of its items' ids.
    id_stem: String,
    tools: ClientTools,
    /// The decoder for the custom tool's call that is being streamed, if there is one.
    custom_input: Option<CustomInputDecoder>,
}

/// The type of an output item.
enum ItemKind {
    Reasoning,
    Message,
    Call { call_id: String, tool: ClientTool },
}

/// An output item's identity.
struct Item {
    id: String,
    /// The item's place in `output`.
    index: usize,
    kind: ItemKind,
}

impl ItemWriter {
    pub fn new(id_stem: String, tools: ClientTools) -> Self {
        Self { id_stem, tools, custom_input: None }
    }

    /// The output item for a content block.
    pub fn item(&self, index: usize, block: &Segment, status: &str) -> Value {
        let item = self.identify(index, &block.kind);
        item.to_json(Some(&item.text(block)), status)
    }

    pub fn start_events(&mut self, index: usize, kind: &SegmentKind) -> Vec<Value> {
        let item = self.identify(index, kind);
        self.custom_input = (item.tool_kind() == Some(ToolKind::Custom)).then(CustomInputDecoder::default);
        let added = item.to_json(None, "in_progress");
        let added = json!({"type": "response.output_item.added", "output_index": index, "item": added});
        [added].into_iter().chain(item.part_event("added", "")).collect()
    }

    pub fn delta_event(&mut self, index: usize, delta: &Segment) -> Option<Value> {
        let decoded = self.custom_input.as_mut().map(|decoder| decoder.push(&delta.text));
        self.identify(index, &delta.kind).delta_event(decoded.as_ref().unwrap_or(&delta.text))
    }

    pub fn stop_events(&mut self, index: usize, block: &Segment, status: &str) -> Vec<Value> {
        let item = self.identify(index, &block.kind);
        let text = item.text(block);
        let held_back = self.custom_input.take().and_then(|decoder| item.delta_event(&decoder.finish()));
        let done = item.to_json(Some(&text), status);
        let done = json!({"type": "response.output_item.done", "output_index": index, "item": done});
        [held_back, item.text_event("done", &text), item.part_event("done", &text), Some(done)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn identify(&self, index: usize, kind: &SegmentKind) -> Item {
        let (prefix, kind) = match kind {
            SegmentKind::Reasoning => ("rs", ItemKind::Reasoning),
            SegmentKind::Text => ("msg", ItemKind::Message),
            SegmentKind::Call { index, name } => {
                let tool = self.tools.called(name);
                let prefix = match tool.kind {
                    ToolKind::Function => "fc",
                    ToolKind::Custom => "ctc",
                    ToolKind::Search => "tsc",
                };
                (prefix, ItemKind::Call { call_id: call_id("call_", &self.id_stem, *index), tool })
            }
        };
        Item { id: format!("{prefix}_{}{index}", self.id_stem), index, kind }
    }
}

impl Item {
    fn tool_kind(&self) -> Option<ToolKind> {
        if let ItemKind::Call { tool, .. } = &self.kind { Some(tool.kind) } else { None }
    }

    /// The text that the client gets for a block.
    fn text(&self, block: &Segment) -> String {
        match self.tool_kind() {
            Some(ToolKind::Custom) => CustomInputDecoder::decode(&block.text),
            _ => block.text.clone(),
        }
    }

    /// `text` is `None` for an item that has only just been added.
    fn to_json(&self, text: Option<&str>, status: &str) -> Value {
        let content = Vec::from_iter(text.and_then(|text| self.content_part(text)));
        let mut item = match &self.kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            ItemKind::Call { call_id, tool } => call_json(call_id, tool, text.unwrap_or_default()),
        };
        item["id"] = json!(self.id);
        item["status"] = json!(status);
        item
    }

    /// The one content part of a reasoning or message item. A call has none.
    fn content_part(&self, text: &str) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            ItemKind::Message => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            ItemKind::Call { .. } => None,
        }
    }

    fn part_event(&self, stage: &str, text: &str) -> Option<Value> {
        self.content_part(text).map(|part| self.event(&format!("content_part.{stage}"), "part", part))
    }

    fn delta_event(&self, text: &str) -> Option<Value> {
        if text.is_empty() { None } else { self.text_event("delta", text) }
    }

    /// Builds the event that adds text to the item, where `stage` is `delta`, or that repeats all of it, where `stage`
    /// is `done`. A tool search has no such events.
    fn text_event(&self, stage: &str, text: &str) -> Option<Value> {
        let (subject, full_text_field) = match &self.kind {
            ItemKind::Reasoning => ("reasoning_text", "text"),
            ItemKind::Message => ("output_text", "text"),
            ItemKind::Call { tool, .. } => match tool.kind {
                ToolKind::Function => ("function_call_arguments", "arguments"),
                ToolKind::Custom => ("custom_tool_call_input", "input"),
                ToolKind::Search => return None,
            },
        };
        let is_done = stage == "done";
        let field = if is_done { full_text_field } else { "delta" };
        let mut event = self.event(&format!("{subject}.{stage}"), field, json!(text));
        match &self.kind {
            ItemKind::Message => event["logprobs"] = json!([]),
            ItemKind::Call { tool, .. } if is_done && tool.kind == ToolKind::Function => {
                event["name"] = json!(tool.name.name);
            }
            _ => {}
        }
        Some(event)
    }

    /// Builds an event about the item's content, with `field` set to `value`.
    fn event(&self, name: &str, field: &str, value: Value) -> Value {
        let mut event = json!({"type": format!("response.{name}"), "item_id": self.id, "output_index": self.index});
        if self.tool_kind().is_none() {
            event["content_index"] = json!(0);
        }
        event[field] = value;
        event
    }
}

fn call_json(call_id: &str, ClientTool { name, kind }: &ClientTool, text: &str) -> Value {
    let mut call = match kind {
        ToolKind::Function => json!({"type": "function_call", "name": name.name, "arguments": text}),
        ToolKind::Custom => json!({"type": "custom_tool_call", "name": name.name, "input": text}),
        ToolKind::Search => {
            let as_text = |_| if text.is_empty() { json!({}) } else { json!(text) };
            let arguments: Value = serde_json::from_str(text).unwrap_or_else(as_text);
            json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
        }
    };
    call["call_id"] = json!(call_id);
    if let Some(namespace) = &name.namespace {
        call["namespace"] = json!(namespace);
    }
    call
}
