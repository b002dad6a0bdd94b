//! Converts the items of a Responses request's `input` to messages.
//!
//! A client sends back every item that it ever got, from any provider, so an item that means nothing here is skipped.

use serde_json::{Map, Value};

use super::tools::{self, TOOL_SEARCH};
use crate::api::common::error::ApiError;
use crate::api::common::request::content::{BLANK_LINE, NonText, ObjectReader, TypedObject, append_paragraph};
use crate::api::common::request::tools::{ToolName, ToolSet, custom_arguments};
use crate::chat::{Message, ToolCall};

/// What the items so far have made of a conversation.
pub struct History {
    pub messages: Vec<Message>,
    pub tools: ToolSet,
    /// The last `configuration_update` item that changed the reasoning effort.
    pub reasoning_update: Option<ObjectReader>,
    /// The last one that changed the answer's format.
    pub text_update: Option<ObjectReader>,
}

impl History {
    pub fn new(tools: ToolSet) -> Self {
        Self { messages: Vec::new(), tools, reasoning_update: None, text_update: None }
    }

    /// Adds all the items of `input`. Fails if they make no message.
    pub fn read_items(&mut self, items: Vec<TypedObject>) -> Result<(), ApiError> {
        let items = ObjectReader::list(items, "input");
        let Some(first_type) = items.first().map(|first| first.r#type.clone()) else {
            return Err(ApiError::invalid("input", "cannot be empty"));
        };
        let roles = items.iter().map(|item| item.peek("role").and_then(Value::as_str).unwrap_or(&item.r#type));
        let has_tools = !self.tools.is_empty() || items.iter().any(|item| item.r#type == "additional_tools");
        let rules = NonText::for_roles(roles, has_tools);
        for (item, non_text) in items.into_iter().zip(rules) {
            self.read_item(item, non_text)?;
        }
        if self.messages.is_empty() {
            let rule = format!("is `{first_type:.40}`, and no item has anything for the model to read");
            return Err(ApiError::invalid("input[0].type", rule));
        }
        Ok(())
    }

    fn read_item(&mut self, mut item: ObjectReader, non_text: NonText) -> Result<(), ApiError> {
        // A hosted tool search is skipped like any hosted tool's call.
        let is_hosted = item.peek("execution").is_some_and(|execution| execution == "server");
        match item.r#type.as_str() {
            // An `item_reference` may leave out its type, as a message may.
            "" if item.peek("id").is_some() && item.peek("role").is_none() && item.peek("content").is_none() => {}
            "" | "message" => self.read_message(item, non_text)?,
            "agent_message" => self.messages.push(Message::new("user", agent_message_text(item)?)),
            "reasoning" => self.read_reasoning(item)?,
            "function_call" => {
                let arguments = item.optional("arguments")?.unwrap_or_else(|| Value::from(""));
                self.add_call(ToolName::read(&mut item)?, arguments, item)?;
            }
            "custom_tool_call" => {
                let arguments = custom_arguments(item.optional("input")?.unwrap_or_default());
                self.add_call(ToolName::read(&mut item)?, arguments, item)?;
            }
            "tool_search_call" if !is_hosted => {
                let arguments = item.optional("arguments")?.unwrap_or_else(|| Map::new().into());
                self.add_call(ToolName::plain(TOOL_SEARCH), arguments, item)?;
            }
            "function_call_output" | "custom_tool_call_output" => self.add_result(item.result_text("output")?, item)?,
            "tool_search_output" => {
                let found = tools::declare(&mut self.tools, item.objects("tools")?)?;
                if !is_hosted {
                    self.add_result(found.join(BLANK_LINE), item)?;
                }
            }
            "additional_tools" => drop(tools::declare(&mut self.tools, item.objects("tools")?)?),
            "configuration_update" => self.read_update(item)?,
            // This asks for a `compaction` item in place of an answer.
            "compaction_trigger" => {
                let rule = "is `compaction_trigger`, but this server leaves compaction to the client";
                return Err(ApiError::invalid(&item.path_of("type"), rule));
            }
            _ => {}
        }
        Ok(())
    }

    fn read_message(&mut self, mut item: ObjectReader, non_text: NonText) -> Result<(), ApiError> {
        let role: String = item.required("role")?;
        if role == "assistant" {
            append_paragraph(&mut self.assistant_turn().content, &item.text("content")?);
        } else {
            let parameter = item.path_of("content");
            let content = non_text.content(item.optional("content")?, &parameter)?;
            self.messages.push(Message::new(&role, content.into_text(non_text, &parameter)?));
        }
        Ok(())
    }

    /// Reads a reasoning item's `content`. Its summary, which another server wrote, is not what a model thought.
    fn read_reasoning(&mut self, mut item: ObjectReader) -> Result<(), ApiError> {
        let parts = item.objects("content")?.into_iter().map(|mut part| part.optional::<String>("text"));
        let text = parts.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?.join("\n");
        if text.is_empty() {
            return Ok(());
        }
        // Reasoning opens an answer, so after a finished answer it starts another.
        if self.messages.last().is_some_and(|last| !last.content.is_empty() && last.calls.is_empty()) {
            self.messages.push(Message::new("assistant", ""));
        }
        match &mut self.assistant_turn().reasoning {
            Some(reasoning) => reasoning.extend(["\n", &text]),
            none => *none = Some(text),
        }
        Ok(())
    }

    fn read_update(&mut self, mut item: ObjectReader) -> Result<(), ApiError> {
        if let Some(reasoning) = item.object("reasoning")?.filter(|reasoning| reasoning.peek("effort").is_some()) {
            self.reasoning_update = Some(reasoning);
        }
        if let Some(text) = item.object("text")? {
            self.text_update = Some(text);
        }
        item.object("tools")?.map_or(Ok(()), |update| tools::update(&mut self.tools, update))
    }

    fn add_call(&mut self, name: ToolName, arguments: Value, mut item: ObjectReader) -> Result<(), ApiError> {
        let call = ToolCall { id: item.optional("call_id")?, name: self.tools.function_name(&name), arguments };
        self.assistant_turn().calls.push(call);
        Ok(())
    }

    fn add_result(&mut self, text: String, mut item: ObjectReader) -> Result<(), ApiError> {
        // A tool may report in the middle of a conversation without having been called.
        let call_id =
            if self.messages.is_empty() { Some(item.required("call_id")?) } else { item.optional("call_id")? };
        self.messages.push(Message { call_id, ..Message::new("tool", text) });
        Ok(())
    }

    /// Returns the assistant's message that is being built, since consecutive items from the assistant are one turn.
    fn assistant_turn(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != "assistant") {
            self.messages.push(Message::new("assistant", ""));
        }
        self.messages.last_mut().expect("the list ends with an assistant message")
    }
}

/// The text of a message from one of Codex's agents to another.
fn agent_message_text(mut item: ObjectReader) -> Result<String, ApiError> {
    let parameter = item.path_of("content");
    let text_of = |mut part: ObjectReader| match part.r#type.as_str() {
        // Codex takes this from a call's arguments, which OpenAI encrypts and this server does not.
        "encrypted_content" => part.required("encrypted_content"),
        _ => NonText::Note.read(part, &parameter),
    };
    Ok(item.objects("content")?.into_iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join(BLANK_LINE))
}
