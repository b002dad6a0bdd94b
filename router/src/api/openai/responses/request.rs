//! The request body of `/v1/responses`.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, required};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::content::{TextOr, TextPart};
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::Effort;
use crate::api::common::request::tools::{RequestedTools, check_tool_type};
use crate::api::openai::tool_choice::WireToolChoice;
use crate::chat::{Conversation, Message, PromptEnding, ToolCall};

const UNSUPPORTED: UnsupportedFields = &[
    ("previous_response_id", |_| false),
    ("conversation", |_| false),
    ("prompt", |_| false),
    ("context_management", |entries| entries.as_array().is_some_and(Vec::is_empty)),
    ("background", |background| background == false),
    ("truncation", |truncation| truncation == "disabled"),
    ("top_logprobs", |count| count == 0),
    ("include", |names| names.as_array().is_some_and(|names| !names.contains(&"message.output_text.logprobs".into()))),
    ("text.verbosity", |verbosity| verbosity == "medium"),
];

// The fields of a request that `DecodingParameters` does not have.
#[derive(Deserialize, ToSchema)]
pub struct ResponsesInput {
    input: TextOr<InputItem>,
    /// These become the first system message.
    instructions: Option<String>,
    #[schema(minimum = 1)]
    pub max_output_tokens: Option<usize>,
    /// Each has a `type` of `function`, a `name`, and perhaps a `description`, `parameters` and `strict`.
    tools: Option<Vec<Map<String, Value>>>,
    tool_choice: Option<WireToolChoice>,
    parallel_tool_calls: Option<bool>,
    text: Option<TextSettings>,
    reasoning: Option<ReasoningSettings>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an input item")]
struct InputItem {
    /// `message`, which is the default, `reasoning`, `function_call` or `function_call_output`.
    #[schema(example = "message")]
    r#type: Option<String>,
    #[schema(example = "user")]
    role: Option<String>,
    content: Option<TextOr<TextPart>>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    output: Option<TextOr<TextPart>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct TextSettings {
    format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct ReasoningSettings {
    effort: Option<Effort>,
}

impl ResponsesInput {
    pub fn parse(body: &Body) -> Result<Self, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        body.parse()
    }

    pub fn into_conversation(self) -> Result<Conversation, ApiError> {
        let mut messages = Vec::from_iter(self.instructions.map(|text| Message::new("system", text)));
        match self.input {
            TextOr::Text(text) => messages.push(Message::new("user", text)),
            TextOr::List(items) if items.is_empty() => return Err(ApiError::invalid("input", "cannot be empty")),
            TextOr::List(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    item.append_to(&mut messages, index)?;
                }
            }
        }
        let function = |(index, mut tool): (usize, Map<String, Value>)| {
            let tool_type = tool.shift_remove("type");
            check_tool_type(index, tool_type.as_ref().and_then(Value::as_str), "function")?;
            Ok(tool)
        };
        let tools = RequestedTools {
            functions: self.tools.into_iter().flatten().enumerate().map(function).collect::<Result<_, ApiError>>()?,
            choice: WireToolChoice::resolve(self.tool_choice),
            parallel: self.parallel_tool_calls.unwrap_or(true),
            preamble: None,
        };
        let effort = self.reasoning.and_then(|reasoning| reasoning.effort);
        let mut variables = Effort::variables(effort);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(Conversation {
            messages,
            ending: PromptEnding::NewTurn,
            tools: tools.resolve()?,
            structured_output: OutputFormat::resolve(self.text.and_then(|text| text.format), "text.format")?,
            thinking: effort.map(Effort::is_on),
            reasoning_budget: None,
            variables,
        })
    }
}

impl InputItem {
    /// Adds this item to the conversation. `index` is its place in `input`, for errors.
    fn append_to(self, messages: &mut Vec<Message>, index: usize) -> Result<(), ApiError> {
        let field = |name| format!("input[{index}].{name}");
        let text = |name, content: Option<TextOr<TextPart>>| required(&field(name), content)?.into_text(&field(name));
        match self.r#type.as_deref().unwrap_or("message") {
            "message" => {
                let role = required(&field("role"), self.role)?;
                let content = text("content", self.content)?;
                if role == "assistant" {
                    assistant_turn(messages).content += &content;
                } else {
                    messages.push(Message::new(&role, content));
                }
            }
            // A reasoning item from another server may have only a summary, which is not what the model thought.
            "reasoning" if self.content.is_none() => {}
            "reasoning" => {
                *assistant_turn(messages).reasoning.get_or_insert_default() += &text("content", self.content)?
            }
            "function_call" => assistant_turn(messages).calls.push(ToolCall {
                id: self.call_id,
                name: required(&field("name"), self.name)?,
                arguments: self.arguments.unwrap_or_default().into(),
            }),
            "function_call_output" => {
                let id = required(&field("call_id"), self.call_id)?;
                messages.push(Message::tool_result(id, text("output", self.output)?));
            }
            other => {
                return Err(ApiError::invalid(
                    &field("type"),
                    format_args!("is `{other:.40}`, which is not supported"),
                ));
            }
        }
        Ok(())
    }
}

/// Returns the assistant's message that is being built, since consecutive items from the assistant are one turn.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != "assistant") {
        messages.push(Message::new("assistant", ""));
    }
    messages.last_mut().expect("the list ends with an assistant message")
}
