//! The fields of a chat completion request that make the prompt.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, required};
use crate::api::common::request::content::{TextOr, TextPart};
use crate::api::common::request::numbers::Limit;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::{Effort, ReasoningRequest, Thinking};
use crate::api::common::request::tools::{RequestedTools, check_tool_type};
use crate::api::openai::tool_choice::WireToolChoice;
use crate::chat::{Conversation, Message, PromptEnding, ToolCall};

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
    content: Option<TextOr<TextPart>>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    /// DeepSeek's way to ask that the message be continued.
    prefix: Option<bool>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool call object")]
struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct PastFunction {
    name: String,
    /// JSON text, or an object.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool object")]
struct ChatTool {
    #[schema(example = "function")]
    r#type: Option<String>,
    /// A `name`, and perhaps a `description`, `parameters` and `strict`.
    #[schema(example = json!({"name": "dive", "parameters": {"properties": {"metres": {"type": "integer"}}}}))]
    function: Option<Map<String, Value>>,
}

impl ChatInput {
    pub fn into_conversation(self) -> Result<Conversation, ApiError> {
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
        let mut messages = self.messages.into_iter().enumerate().map(convert_message).collect::<Result<Vec<_>, _>>()?;
        // TGI also trims such a message, because the next token carries the space before it.
        if ending == PromptEnding::Continue
            && asked_to_continue.is_none()
            && let Some(last) = messages.last_mut()
        {
            last.content.truncate(last.content.trim_end().len());
        }
        let tools = RequestedTools {
            functions: self.tools.into_iter().flatten().enumerate().map(convert_tool).collect::<Result<_, _>>()?,
            choice: WireToolChoice::resolve(self.tool_choice),
            parallel: self.parallel_tool_calls.unwrap_or(true),
            preamble: self.tool_prompt,
        };
        let reasoning = self.reasoning.unwrap_or_default();
        let effort = self.reasoning_effort.or(reasoning.effort);
        let explicit_switch =
            self.thinking.as_ref().map(Thinking::is_on).or(self.enable_thinking).or(reasoning.enabled);
        let implied_switch = effort.map(Effort::is_on).or(reasoning.max_tokens.map(|_| true));
        let token_budget = self.thinking_token_budget.and_then(Limit::get).and_then(|count| u32::try_from(count).ok());
        let mut variables = Effort::variables(effort);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(Conversation {
            messages,
            ending,
            tools: tools.resolve()?,
            structured_output: OutputFormat::resolve(self.response_format, "response_format")?,
            thinking: if token_budget == Some(0) { Some(false) } else { explicit_switch.or(implied_switch) },
            reasoning_budget: self
                .thinking
                .and_then(|thinking| thinking.budget_tokens)
                .or(reasoning.max_tokens)
                .or(token_budget.and_then(NonZeroU32::new)),
            variables,
        })
    }
}

fn convert_message((index, given): (usize, ChatMessage)) -> Result<Message, ApiError> {
    let parameter = format!("messages[{index}].content");
    let content = match given.content {
        None if given.role == "assistant" => String::new(),
        content => required(&parameter, content)?.into_text(&parameter)?,
    };
    let convert_call = |PastCall { id, function }| ToolCall {
        id,
        name: function.name,
        arguments: function.arguments.unwrap_or_else(|| Map::new().into()),
    };
    let mut other = given.other;
    other.retain(|_, value| !value.is_null());
    other.extend(given.prefix.map(|prefix| ("prefix".into(), prefix.into())));
    let thinking = other.get("thinking").and_then(Value::as_str).map(String::from);
    Ok(Message {
        reasoning: given.reasoning_content.or(given.reasoning).or(thinking),
        calls: given.tool_calls.into_iter().flatten().map(convert_call).collect(),
        call_id: given.tool_call_id,
        other,
        ..Message::new(&given.role, content)
    })
}

fn convert_tool((index, tool): (usize, ChatTool)) -> Result<Map<String, Value>, ApiError> {
    check_tool_type(index, tool.r#type.as_deref(), "function")?;
    let mut function = required(&format!("tools[{index}].function"), tool.function)?;
    // TGI also accepts a function's `parameters` under the name `arguments`.
    if let Some(arguments) = function.shift_remove("arguments")
        && function.get("parameters").is_none_or(Value::is_null)
    {
        function.insert("parameters".into(), arguments);
    }
    Ok(function)
}
