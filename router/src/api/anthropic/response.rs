//! Answers in Anthropic's shapes.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::error::AnthropicError;
use crate::api::common::content_blocks::{BlockWriter, Finished};
use crate::api::common::error::ApiError;
use crate::chat::{Kind, Part};
use crate::generation::{FinishReason, Summary};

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
    /// The whole prompt, cached or not.
    input_tokens: usize,
    output_tokens: usize,
}

pub struct Writer {
    /// What all the ids in the reply share.
    pub stem: String,
    pub model: String,
    pub streams: bool,
    pub input_tokens: usize,
    pub stops: Arc<[String]>,
}

impl Writer {
    fn empty_message(&self) -> MessageReply {
        MessageReply {
            id: format!("msg_{}", self.stem),
            r#type: "message",
            role: "assistant",
            model: self.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: MessageUsage { input_tokens: self.input_tokens, output_tokens: 0 },
        }
    }

    fn block(&self, kind: &Kind, text: &str) -> ReplyBlock {
        match kind {
            Kind::Reasoning => ReplyBlock::Thinking { thinking: text.into(), signature: "" },
            Kind::Text => ReplyBlock::Text { text: text.into() },
            Kind::Call { index, name } => {
                // The input must be an object, even if the model was cut off or wrote no valid one.
                let wrapped = |_| Map::from_iter((!text.is_empty()).then(|| ("INVALID_JSON".into(), text.into())));
                let input = serde_json::from_str(text).unwrap_or_else(wrapped);
                ReplyBlock::ToolUse { id: format!("toolu_{}{index}", self.stem), name: name.to_string(), input }
            }
        }
    }
}

impl BlockWriter for Writer {
    type Whole = MessageReply;

    fn streams(&self) -> bool {
        self.streams
    }

    fn whole(&self, answer: &Finished) -> MessageReply {
        let has_calls = answer.blocks.iter().any(|block| matches!(block.kind, Kind::Call { .. }));
        let (stop_reason, stop_sequence) = match answer.summary.reason {
            FinishReason::Length => ("max_tokens", None),
            FinishReason::Stop(Some(index)) => ("stop_sequence", Some(self.stops[index].clone())),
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

    fn begin(&self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.empty_message()})]
    }

    fn open(&self, index: usize, kind: &Kind) -> Vec<Value> {
        vec![json!({"type": "content_block_start", "index": index, "content_block": self.block(kind, "")})]
    }

    fn grow(&self, index: usize, piece: &Part) -> Value {
        let (r#type, field) = match piece.kind {
            Kind::Reasoning => ("thinking_delta", "thinking"),
            Kind::Text => ("text_delta", "text"),
            Kind::Call { .. } => ("input_json_delta", "partial_json"),
        };
        json!({"type": "content_block_delta", "index": index, "delta": {"type": r#type, field: piece.text}})
    }

    fn close(&self, index: usize, _: &Part, _: Option<&Summary>) -> Vec<Value> {
        vec![json!({"type": "content_block_stop", "index": index})]
    }

    fn end(&self, answer: &Finished) -> Vec<Value> {
        let MessageReply { stop_reason, stop_sequence, usage, .. } = self.whole(answer);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        vec![json!({"type": "message_delta", "delta": delta, "usage": usage}), json!({"type": "message_stop"})]
    }

    fn fail(&self, error: ApiError) -> Value {
        json!(AnthropicError::from(error))
    }
}
