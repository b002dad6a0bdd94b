//! The fields of a chat completion request that make the prompt.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::tools::{self, ChatTool, PastCall, PastFunction};
use crate::api::common::error::ApiError;
use crate::api::common::request::content::{Content, NonText, ObjectReader, TypedObject, append_paragraph};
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
    /// A tool's result may also be any other JSON.
    #[schema(value_type = Option<Content>)]
    content: Option<Value>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    /// The older form of one call, whose result has the role `function` and the function's `name`.
    function_call: Option<PastFunction>,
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
        let has_calls = last.function_call.is_some() || last.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty());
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
        let tools = tools::declare(self.tools.unwrap_or_default())?;
        let rules = NonText::for_roles(self.messages.iter().map(|message| message.role.as_str()), !tools.is_empty());
        let messages = self.messages.into_iter().zip(rules).enumerate();
        let mut messages = messages.map(convert_message).collect::<Result<Vec<_>, _>>()?;
        // TGI also trims such a message, because the next token carries the space before it.
        if ending == PromptEnding::Continue
            && asked_to_continue.is_none()
            && let Some(last) = messages.last_mut()
        {
            last.content.truncate(last.content.trim_end().len());
        }
        let client_tools = tools.client_tools();
        let choice = WireToolChoice::resolve(self.tool_choice)?;
        let reasoning = self.reasoning.unwrap_or_default();
        let effort = self.reasoning_effort.or(reasoning.effort);
        let explicit_switch =
            self.thinking.as_ref().map(Thinking::is_on).or(self.enable_thinking).or(reasoning.enabled);
        let implied_switch = effort.map(Effort::is_on).or(reasoning.max_tokens.map(|_| true));
        let token_budget = reasoning.max_tokens.or(self.thinking_token_budget);
        let has_no_budget = token_budget.and_then(Limit::get) == Some(0);
        let mut variables = Effort::variables(effort);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let budget = self.thinking.as_ref().map_or(Ok(None), Thinking::budget)?;
        let conversation = Conversation {
            messages,
            ending,
            tools: tools.resolve(choice, self.parallel_tool_calls.unwrap_or(true), self.tool_prompt)?,
            structured_output: OutputFormat::resolve(self.response_format, "response_format")?,
            thinking: if has_no_budget { Some(false) } else { explicit_switch.or(implied_switch) },
            reasoning_budget: budget.or(token_budget.and_then(Limit::as_budget)),
            variables,
        };
        Ok((conversation, client_tools))
    }
}

fn convert_message((index, (given, non_text)): (usize, (ChatMessage, NonText))) -> Result<Message, ApiError> {
    let is_function_result = given.role == "function" && given.other.contains_key("name");
    let role = if is_function_result { "tool" } else { &given.role };
    // Only the role says which forms the content may take, so it is parsed here.
    let fields = Map::from_iter(given.content.map(|content| ("content".into(), content)));
    let mut reader = ObjectReader::new(TypedObject { r#type: None, fields }, format!("messages[{index}]"));
    let (mut content, reasoning_in_parts) = if role == "tool" {
        (reader.result_text("content")?, None)
    } else {
        let parameter = reader.path_of("content");
        let mut parts = non_text.content(reader.optional("content")?, &parameter)?;
        let reasoning = if role == "assistant" { parts.take_reasoning() } else { None };
        (parts.into_text(non_text, &parameter)?, reasoning)
    };
    append_paragraph(&mut content, &given.refusal.unwrap_or_default());
    let convert_call =
        |(number, call): (usize, PastCall)| call.convert(&format!("messages[{index}].tool_calls[{number}]"));
    let mut calls: Vec<_> =
        given.tool_calls.into_iter().flatten().enumerate().map(convert_call).collect::<Result<_, _>>()?;
    // Some clients repeat their first call in the older field.
    if calls.is_empty() {
        calls.extend(given.function_call.map(|function| function.into_call(None)));
    }
    let mut other = given.other;
    other.retain(|_, value| !value.is_null());
    other.extend(given.prefix.map(|prefix| ("prefix".into(), prefix.into())));
    let thinking = other.get("thinking").and_then(Value::as_str).map(String::from);
    Ok(Message {
        reasoning: given.reasoning_content.or(given.reasoning).or(thinking).or(reasoning_in_parts),
        calls,
        call_id: given.tool_call_id,
        other,
        ..Message::new(role, content)
    })
}
