//! The response body and the stream events of `/v1/messages`.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::error::AnthropicError;
use crate::api::common::content_blocks::{ContentBlockWriter, FinishedAnswer};
use crate::api::common::error::ApiError;
use crate::chat::{Segment, SegmentKind};
use crate::generation::{FinishReason, Summary};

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
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ReplyBlock {
    Thinking { thinking: String, signature: &'static str },
    Text { text: String },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    /// The tokens of the whole prompt, cached or not.
    input_tokens: usize,
    output_tokens: usize,
}

/// A writer of content blocks as Anthropic's `Message` and its stream events.
pub struct MessageWriter {
    /// The random part of the message's id and of its tool calls' ids.
    pub id_stem: String,
    pub model: String,
    pub is_streaming: bool,
    pub input_tokens: usize,
    pub stop_sequences: Arc<[String]>,
}

impl MessageWriter {
    fn empty_message(&self) -> MessageReply {
        MessageReply {
            id: format!("msg_{}", self.id_stem),
            r#type: "message",
            role: "assistant",
            model: self.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: MessageUsage { input_tokens: self.input_tokens, output_tokens: 0 },
        }
    }

    fn block(&self, kind: &SegmentKind, text: &str) -> ReplyBlock {
        match kind {
            SegmentKind::Reasoning => ReplyBlock::Thinking { thinking: text.into(), signature: "" },
            SegmentKind::Text => ReplyBlock::Text { text: text.into() },
            SegmentKind::Call { index, name } => {
                let input = tool_input(text);
                ReplyBlock::ToolUse { id: format!("toolu_{}{index}", self.id_stem), name: name.to_string(), input }
            }
        }
    }
}

/// Parses a call's arguments. The input must be an object, even if the model was cut off or wrote no valid one.
fn tool_input(arguments: &str) -> Map<String, Value> {
    match serde_json::from_str(arguments) {
        Ok(input) => input,
        Err(_) if arguments.is_empty() => Map::new(),
        Err(_) => Map::from_iter([("INVALID_JSON".into(), arguments.into())]),
    }
}

impl ContentBlockWriter for MessageWriter {
    type FullResponse = MessageReply;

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
        MessageReply {
            content: answer.blocks.iter().map(|block| self.block(&block.kind, &block.text)).collect(),
            stop_reason: Some(stop_reason),
            stop_sequence,
            usage: MessageUsage { input_tokens: self.input_tokens, output_tokens: answer.summary.generated_tokens },
            ..self.empty_message()
        }
    }

    fn start_events(&self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.empty_message()})]
    }

    fn block_start_events(&self, index: usize, kind: &SegmentKind) -> Vec<Value> {
        vec![json!({"type": "content_block_start", "index": index, "content_block": self.block(kind, "")})]
    }

    fn block_delta_event(&self, index: usize, delta: &Segment) -> Value {
        let (r#type, field) = match delta.kind {
            SegmentKind::Reasoning => ("thinking_delta", "thinking"),
            SegmentKind::Text => ("text_delta", "text"),
            SegmentKind::Call { .. } => ("input_json_delta", "partial_json"),
        };
        json!({"type": "content_block_delta", "index": index, "delta": {"type": r#type, field: delta.text}})
    }

    fn block_stop_events(&self, index: usize, _: &Segment, _: Option<&Summary>) -> Vec<Value> {
        vec![json!({"type": "content_block_stop", "index": index})]
    }

    fn end_events(&self, answer: &FinishedAnswer) -> Vec<Value> {
        let MessageReply { stop_reason, stop_sequence, usage, .. } = self.full_response(answer);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        vec![json!({"type": "message_delta", "delta": delta, "usage": usage}), json!({"type": "message_stop"})]
    }

    fn error_event(&self, error: ApiError) -> Value {
        json!(AnthropicError::from(error))
    }
}
