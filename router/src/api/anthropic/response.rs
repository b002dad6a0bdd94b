//! The response body and the stream events of `/v1/messages`.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::error::AnthropicError;
use crate::api::common::content_blocks::{ContentBlockWriter, FinishedAnswer};
use crate::api::common::error::ApiError;
use crate::api::common::response::ids::call_id;
use crate::chat::{Segment, SegmentKind};
use crate::generation::{FinishReason, Summary};

/// The one key of a call's `input` if the model's arguments were not a JSON object.
pub const INVALID_JSON: &str = "INVALID_JSON";

// Anthropic's `Message` object.
#[derive(Serialize, ToSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<ReplyBlock>,
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
    /// The `applied_edits`, if the request has `context_management`.
    #[serde(skip_serializing_if = "Option::is_none")]
    context_management: Option<Value>,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ReplyBlock {
    Thinking { thinking: String, signature: String },
    Text { text: String },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    /// The prompt's tokens that did not come from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0: caching costs nothing extra here.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
}

#[derive(Serialize, ToSchema)]
struct OutputTokensDetails {
    thinking_tokens: usize,
}

/// A writer of content blocks as Anthropic's `Message` and its stream events.
pub struct MessageWriter {
    /// The random part of the message's id and of its tool calls' ids.
    pub id_stem: String,
    pub model: String,
    pub is_streaming: bool,
    pub prompt_tokens: usize,
    pub stop_sequences: Arc<[String]>,
    /// `None` if the request has no `context_management`.
    pub applied_edits: Option<Vec<Value>>,
}

impl MessageWriter {
    fn empty_message(&self, cached_tokens: usize) -> MessageReply {
        MessageReply {
            id: format!("msg_{}", self.id_stem),
            r#type: "message",
            role: "assistant",
            model: self.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: self.usage(cached_tokens, 0, 0),
            context_management: None,
        }
    }

    fn usage(&self, cached_tokens: usize, output_tokens: usize, thinking_tokens: usize) -> MessageUsage {
        MessageUsage {
            input_tokens: self.prompt_tokens.saturating_sub(cached_tokens),
            cache_read_input_tokens: cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens,
            output_tokens_details: OutputTokensDetails { thinking_tokens },
        }
    }

    /// Some clients send reasoning back only if it has a signature. It is never checked.
    fn signature(&self) -> String {
        self.id_stem.clone()
    }

    fn block(&self, kind: &SegmentKind, text: &str) -> ReplyBlock {
        match kind {
            SegmentKind::Reasoning => {
                // A block that has only just started gets its signature in a later event.
                let signature = if text.is_empty() { String::new() } else { self.signature() };
                ReplyBlock::Thinking { thinking: text.into(), signature }
            }
            SegmentKind::Text => ReplyBlock::Text { text: text.into() },
            SegmentKind::Call { index, name } => {
                let input = tool_input(text);
                ReplyBlock::ToolUse { id: call_id("toolu_", &self.id_stem, *index), name: name.to_string(), input }
            }
        }
    }
}

/// Parses a call's arguments. The input must be an object, even if the model was cut off or wrote no valid one.
fn tool_input(arguments: &str) -> Map<String, Value> {
    match serde_json::from_str(arguments) {
        Ok(input) => input,
        Err(_) if arguments.is_empty() => Map::new(),
        Err(_) => Map::from_iter([(INVALID_JSON.into(), arguments.into())]),
    }
}

impl ContentBlockWriter for MessageWriter {
    type FullResponse = MessageReply;

    const STARTS_WITH_USAGE: bool = true;

    fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    fn full_response(&self, answer: &FinishedAnswer) -> MessageReply {
        let has_calls = answer.blocks.iter().any(|block| matches!(block.kind, SegmentKind::Call { .. }));
        let (stop_reason, stop_sequence) = match answer.summary.reason {
            FinishReason::Length => ("max_tokens", None),
            FinishReason::Stop(Some(index)) => ("stop_sequence", Some(self.stop_sequences[index].clone())),
            _ if has_calls => ("tool_use", None),
            _ => ("end_turn", None),
        };
        let Summary { cached_tokens, generated_tokens, .. } = *answer.summary;
        MessageReply {
            content: answer.blocks.iter().map(|block| self.block(&block.kind, &block.text)).collect(),
            stop_reason: Some(stop_reason),
            stop_sequence,
            usage: self.usage(cached_tokens, generated_tokens, answer.reasoning_tokens),
            context_management: self.applied_edits.as_ref().map(|edits| json!({"applied_edits": edits})),
            ..self.empty_message(cached_tokens)
        }
    }

    fn start_events(&self, cached_tokens: usize) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.empty_message(cached_tokens)})]
    }

    fn heartbeat_event(&self, _: &[Segment]) -> Value {
        json!({"type": "ping"})
    }

    fn block_start_events(&mut self, index: usize, kind: &SegmentKind) -> Vec<Value> {
        vec![json!({"type": "content_block_start", "index": index, "content_block": self.block(kind, "")})]
    }

    fn block_delta_event(&mut self, index: usize, delta: &Segment) -> Option<Value> {
        let (r#type, field) = match delta.kind {
            SegmentKind::Reasoning => ("thinking_delta", "thinking"),
            SegmentKind::Text => ("text_delta", "text"),
            SegmentKind::Call { .. } => ("input_json_delta", "partial_json"),
        };
        Some(json!({"type": "content_block_delta", "index": index, "delta": {"type": r#type, field: delta.text}}))
    }

    fn block_stop_events(&mut self, index: usize, block: &Segment, _: Option<&Summary>) -> Vec<Value> {
        let signature = (block.kind == SegmentKind::Reasoning).then(|| {
            let delta = json!({"type": "signature_delta", "signature": self.signature()});
            json!({"type": "content_block_delta", "index": index, "delta": delta})
        });
        signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
    }

    fn end_events(&self, answer: &FinishedAnswer) -> Vec<Value> {
        let MessageReply { stop_reason, stop_sequence, usage, context_management, .. } = self.full_response(answer);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        let mut delta = json!({"type": "message_delta", "delta": delta, "usage": usage});
        if let Some(context_management) = context_management {
            delta["context_management"] = context_management;
        }
        vec![delta, json!({"type": "message_stop"})]
    }

    fn error_event(&self, error: ApiError) -> Value {
        json!(AnthropicError::from(error))
    }
}
