//! Converts the `system` and `messages` of a Messages request to a conversation's messages.
//!
//! A client sends back every block that it ever got, from any provider, so a block that means nothing here is skipped.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::response::INVALID_JSON;
use super::tools;
use crate::api::common::error::ApiError;
use crate::api::common::request::content::{
    BLANK_LINE, Content, NonText, ObjectReader, TextOr, TypedObject, append_paragraph,
};
use crate::api::common::request::tools::ToolSet;
use crate::chat::{Message, ToolCall};

/// Claude Code opens its system prompt with a block for Anthropic's billing. It changes, which would spoil the prefix
/// cache for everything after it.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
pub struct InputMessage {
    #[schema(example = "user")]
    role: String,
    /// Blocks such as `text`, `thinking`, `tool_use`, `tool_result` and `document`.
    content: Option<Content>,
}

/// Converts the `system` field. Returns `None` if it has no text.
pub fn system_message(system: TextOr<TypedObject>) -> Result<Option<Message>, ApiError> {
    let text = match system {
        TextOr::Text(text) => text,
        TextOr::List(mut blocks) => {
            if blocks.first().is_some_and(is_billing_header) {
                blocks.remove(0);
            }
            Content::from(blocks).into_text(NonText::Note, "system")?
        }
    };
    Ok((!text.is_empty()).then(|| Message::new("system", text)))
}

fn is_billing_header(block: &TypedObject) -> bool {
    let text = block.fields.get("text").and_then(Value::as_str).unwrap_or_default();
    text.get(..BILLING_HEADER.len()).is_some_and(|start| start.eq_ignore_ascii_case(BILLING_HEADER))
}

/// What the messages so far have made of a conversation.
pub struct History {
    pub messages: Vec<Message>,
    pub tools: ToolSet,
}

impl History {
    pub fn read_messages(&mut self, messages: Vec<InputMessage>) -> Result<(), ApiError> {
        let rules = NonText::for_roles(messages.iter().map(|message| message.role.as_str()), !self.tools.is_empty());
        for (index, (InputMessage { role, content }, non_text)) in messages.into_iter().zip(rules).enumerate() {
            let parameter = format!("messages[{index}].content");
            let blocks = non_text.content(content, &parameter)?;
            self.read_blocks(&role, blocks, non_text, &parameter)?;
        }
        Ok(())
    }

    /// Converts one message. Each `tool_result` block becomes a `tool` message of its own, before the rest.
    fn read_blocks(&mut self, role: &str, blocks: Content, non_text: NonText, parameter: &str) -> Result<(), ApiError> {
        let mut message = Message::new(role, "");
        let mut thoughts: Vec<String> = Vec::new();
        // A message that only carries results or changes the tools is no turn of its own.
        let mut needs_content = false;
        for mut block in blocks.into_parts(parameter) {
            match block.r#type.as_str() {
                "thinking" => thoughts.extend(block.optional("thinking")?),
                "tool_use" => message.calls.push(read_call(block)?),
                "tool_result" => {
                    let result = Message::new("tool", block.result_text("content")?);
                    self.messages.push(Message { call_id: block.optional("tool_use_id")?, ..result });
                    needs_content = true;
                }
                "tool_addition" | "tool_removal" => {
                    tools::update(&mut self.tools, block)?;
                    needs_content = true;
                }
                // Another server summarised the turns that the client has since dropped.
                "compaction" => append_paragraph(&mut message.content, &block.text("content")?),
                // What is left of an answer is redacted reasoning, and the calls and results of server tools.
                other if role == "assistant" && !matches!(other, "" | "text" | "image" | "document") => {}
                _ => append_paragraph(&mut message.content, &non_text.read(block, parameter)?),
            }
        }
        message.reasoning = (!thoughts.is_empty()).then(|| thoughts.join(BLANK_LINE));
        if !needs_content || !message.content.is_empty() || !message.calls.is_empty() {
            self.messages.push(message);
        }
        Ok(())
    }
}

fn read_call(mut block: ObjectReader) -> Result<ToolCall, ApiError> {
    let arguments = match block.optional("input")? {
        // This server wrapped the model's malformed arguments, and the model should see what it wrote.
        Some(Value::Object(mut input)) if input.len() == 1 && input.get(INVALID_JSON).is_some_and(Value::is_string) => {
            input[INVALID_JSON].take()
        }
        input => input.unwrap_or_else(|| Value::Object(Default::default())),
    };
    Ok(ToolCall { id: block.optional("id")?, name: block.required("name")?, arguments })
}
