//! The fields of a chat completion request that make the prompt.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::tools::{self, ChatTool, PastCall};
use crate::api::common::error::{ApiError, required};
use crate::api::common::request::content::{NonText, TextOr, TypedObject};
use crate::api::common::request::numbers::Limit;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::{Effort, ReasoningRequest, Thinking};
use crate::api::common::request::tools::ClientTools;
use crate::api::openai::tool_choice::WireToolChoice;
use crate::chat::{Conversation, Message, PromptEnding};

// The messages, the tools, and the settings for reasoning and structured output.
#[derive(Deserialize, ToSchema)]
pub struct ChatInput {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<WireToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// Text with which to introduce the tools.
    tool_prompt: Option<String>,
    response_format: Option<OutputFormat>,
    thinking: Option<Thinking>,
    reasoning_effort: Option<Effort>,
    reasoning: Option<ReasoningRequest>,
    /// Qwen's switch for reasoning.
    enable_thinking: Option<bool>,
    /// vLLM's limit on the tokens of reasoning. 0 turns reasoning off.
    thinking_token_budget: Option<Limit>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
struct ChatMessage {
    #[schema(example = "user")]
    role: String,
    content: Option<TextOr<TypedObject>>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    /// DeepSeek's way to ask that the message be continued.
    prefix: Option<bool>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl ChatInput {
    /// Returns the conversation, and the client's tools for the calls in its answer.
    pub fn into_conversation(self) -> Result<(Conversation, ClientTools), ApiError> {
        let last = self.messages.last().ok_or_else(|| ApiError::invalid("messages", "cannot be empty"))?;
        let asked_to_continue = self.continue_final_message.or(last.prefix);
        let has_calls = last.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty());
        let ending = match (asked_to_continue, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                let rule = "cannot be set when the last message is continued";
                return Err(ApiError::invalid("add_generation_prompt", rule));
            }
            (Some(true), _) => PromptEnding::Continue,
            // As in TGI, a last message from the assistant is continued without being asked.
            (None, None) if last.role == "assistant" && !has_calls => PromptEnding::Continue,
            (_, Some(false)) => PromptEnding::Closed,
            _ => PromptEnding::NewTurn,
        };
        let rules = NonText::for_roles(self.messages.iter().map(|message| message.role.as_str()));
        let messages = self.messages.into_iter().zip(rules).enumerate();
        let mut messages = messages.map(convert_message).collect::<Result<Vec<_>, _>>()?;
        // TGI also trims such a message, because the next token carries the space before it.
        if ending == PromptEnding::Continue
            && asked_to_continue.is_none()
            && let Some(last) = messages.last_mut()
        {
            last.content.truncate(last.content.trim_end().len());
        }
        let tools = tools::declare(self.tools.unwrap_or_default())?;
        let client_tools = tools.client_tools();
        let choice = WireToolChoice::resolve(self.tool_choice)?;
        let reasoning = self.reasoning.unwrap_or_default();
        let effort = self.reasoning_effort.or(reasoning.effort);
        let explicit_switch =
            self.thinking.as_ref().map(Thinking::is_on).or(self.enable_thinking).or(reasoning.enabled);
        let implied_switch = effort.map(Effort::is_on).or(reasoning.max_tokens.map(|_| true));
        let token_budget = self.thinking_token_budget.and_then(Limit::get).and_then(|count| u32::try_from(count).ok());
        let mut variables = Effort::variables(effort);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let budget = self.thinking.as_ref().and_then(Thinking::budget);
        let conversation = Conversation {
            messages,
            ending,
            tools: tools.resolve(choice, self.parallel_tool_calls.unwrap_or(true), self.tool_prompt)?,
            structured_output: OutputFormat::resolve(self.response_format, "response_format")?,
            thinking: if token_budget == Some(0) { Some(false) } else { explicit_switch.or(implied_switch) },
            reasoning_budget: budget
                .or(reasoning.max_tokens.and_then(|budget| budget.0))
                .or(token_budget.and_then(NonZeroU32::new)),
            variables,
        };
        Ok((conversation, client_tools))
    }
}

fn convert_message((index, (mut given, non_text)): (usize, (ChatMessage, NonText))) -> Result<Message, ApiError> {
    let parameter = format!("messages[{index}].content");
    let is_answer = given.role == "assistant";
    let reasoning_in_parts = given.content.as_mut().filter(|_| is_answer).and_then(TextOr::take_reasoning);
    let content = match given.content {
        None if is_answer || given.role == "tool" => String::new(),
        content => required(&parameter, content)?.into_text_with(non_text, &parameter)?,
    };
    let convert_call =
        |(number, call): (usize, PastCall)| call.convert(&format!("messages[{index}].tool_calls[{number}]"));
    let mut other = given.other;
    other.retain(|_, value| !value.is_null());
    other.extend(given.prefix.map(|prefix| ("prefix".into(), prefix.into())));
    let thinking = other.get("thinking").and_then(Value::as_str).map(String::from);
    Ok(Message {
        reasoning: given.reasoning_content.or(given.reasoning).or(thinking).or(reasoning_in_parts),
        calls: given.tool_calls.into_iter().flatten().enumerate().map(convert_call).collect::<Result<_, _>>()?,
        call_id: given.tool_call_id,
        other,
        ..Message::new(&given.role, content)
    })
}
