//! The request body of `/v1/messages`.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, check_positive, required};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::content::{TextOr, TextPart, unsupported_part};
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::{Effort, Thinking};
use crate::api::common::request::tools::{RequestedTools, check_tool_type};
use crate::chat::{Conversation, Message, PromptEnding, ToolCall, ToolChoice};
use crate::generation::{Options, SamplingDefaults};

const UNSUPPORTED: UnsupportedFields = &[
    ("container", |_| false),
    ("mcp_servers", |servers| *servers == json!([])),
    ("context_management.edits", |edits| {
        edits.as_array().is_some_and(|edits| edits.iter().all(|edit| edit["keep"] == "all"))
    }),
];

// The fields of a request that control generation.
#[derive(Deserialize, ToSchema)]
pub struct MessagesParameters {
    /// Any name is accepted.
    pub model: Option<String>,
    pub stream: Option<bool>,
    #[schema(minimum = 1)]
    max_tokens: usize,
    stop_sequences: Option<Vec<String>>,
    temperature: Option<f64>,
    top_k: Option<u64>,
    top_p: Option<f64>,
}

impl MessagesParameters {
    pub fn options(&self, defaults: &SamplingDefaults) -> Result<Options, ApiError> {
        check_positive("max_tokens", Some(self.max_tokens))?;
        let top_k = self.top_k.map(|k| k.try_into().unwrap_or(i64::MAX));
        let given = SamplingDefaults { temperature: self.temperature, top_k, top_p: self.top_p, ..Default::default() };
        Ok(Options {
            max_new_tokens: Some(self.max_tokens),
            stop: self.stop_sequences.as_deref().unwrap_or_default().into(),
            sampling: defaults.fill(given),
            ..Default::default()
        })
    }
}

// The fields of a request that make the prompt.
#[derive(Deserialize, ToSchema)]
pub struct MessagesInput {
    /// If the last message is the assistant's, the model continues it.
    messages: Vec<InputMessage>,
    system: Option<TextOr<TextPart>>,
    tools: Option<Vec<InputTool>>,
    tool_choice: Option<InputToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
struct InputMessage {
    #[schema(example = "user")]
    role: String,
    content: TextOr<InputBlock>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a content block")]
struct InputBlock {
    /// `text`, `thinking`, `tool_use` or `tool_result`, each with its own fields.
    #[schema(example = "text")]
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Map<String, Value>>,
    tool_use_id: Option<String>,
    content: Option<TextOr<TextPart>>,
    is_error: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool object")]
struct InputTool {
    #[schema(example = "custom")]
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct InputToolChoice {
    r#type: InputToolMode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum InputToolMode {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    format: Option<OutputFormat>,
    /// Given to the chat template as `reasoning_effort`.
    effort: Option<Effort>,
}

impl MessagesInput {
    /// Parses the body's messages, tools and settings into a `Conversation`.
    pub fn conversation(body: &Body) -> Result<Conversation, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        let input: Self = body.parse()?;
        if input.messages.is_empty() {
            return Err(ApiError::invalid("messages", "cannot be empty"));
        }
        let system = input.system.map(|system| system.into_text("system")).transpose()?;
        let mut messages = Vec::from_iter(system.map(|system| Message::new("system", system)));
        for (index, message) in input.messages.into_iter().enumerate() {
            message.append_to(&mut messages, &format!("messages[{index}].content"))?;
        }
        let ending = match messages.last().filter(|last| last.role == "assistant") {
            None => PromptEnding::NewTurn,
            Some(last) if last.calls.is_empty() => PromptEnding::Continue,
            Some(_) => return Err(ApiError::invalid("messages", "cannot end with a `tool_use` that has no result")),
        };
        let config = input.output_config.unwrap_or_default();
        let structured_output = OutputFormat::resolve(config.format, "output_config.format")?;
        Ok(Conversation {
            messages,
            ending,
            tools: requested_tools(input.tools.unwrap_or_default(), input.tool_choice.unwrap_or_default())?
                .resolve()?,
            structured_output: structured_output.or(OutputFormat::resolve(input.output_format, "output_format")?),
            thinking: input.thinking.as_ref().map(Thinking::is_on),
            reasoning_budget: input.thinking.and_then(|thinking| thinking.budget_tokens),
            variables: Effort::variables(config.effort),
        })
    }
}

impl InputMessage {
    /// Converts this message. Each `tool_result` block becomes a `tool` message of its own, before the rest.
    fn append_to(self, messages: &mut Vec<Message>, parameter: &str) -> Result<(), ApiError> {
        let mut message = Message::new(&self.role, "");
        let mut has_tool_results = false;
        let blocks = match self.content {
            TextOr::Text(text) => {
                message.content = text;
                Vec::new()
            }
            TextOr::List(blocks) => blocks,
        };
        for (index, block) in blocks.into_iter().enumerate() {
            let field = |name| format!("{parameter}[{index}].{name}");
            match block.r#type.as_str() {
                "text" => message.content += &required(&field("text"), block.text)?,
                "thinking" => {
                    *message.reasoning.get_or_insert_default() += &required(&field("thinking"), block.thinking)?
                }
                "tool_use" => message.calls.push(ToolCall {
                    id: block.id,
                    name: required(&field("name"), block.name)?,
                    arguments: block.input.unwrap_or_default().into(),
                }),
                "tool_result" => {
                    let text = block.content.map(|content| content.into_text(&field("content"))).transpose()?;
                    let prefix = if block.is_error == Some(true) { "Error: " } else { "" };
                    let id = required(&field("tool_use_id"), block.tool_use_id)?;
                    messages.push(Message::tool_result(id, format!("{prefix}{}", text.unwrap_or_default())));
                    has_tool_results = true;
                }
                other => return Err(unsupported_part(parameter, other)),
            }
        }
        if !has_tool_results || !message.content.is_empty() {
            messages.push(message);
        }
        Ok(())
    }
}

/// Converts Anthropic's tools to OpenAI's form.
fn requested_tools(tools: Vec<InputTool>, choice: InputToolChoice) -> Result<RequestedTools, ApiError> {
    let function = |(index, tool): (usize, InputTool)| {
        check_tool_type(index, tool.r#type.as_deref(), "custom")?;
        Ok(Map::from_iter([
            ("name".into(), json!(tool.name)),
            ("description".into(), json!(tool.description)),
            ("parameters".into(), json!(tool.input_schema)),
            ("strict".into(), json!(tool.strict)),
        ]))
    };
    Ok(RequestedTools {
        functions: tools.into_iter().enumerate().map(function).collect::<Result<_, ApiError>>()?,
        choice: match choice.r#type {
            InputToolMode::Auto => Some(ToolChoice::Auto),
            InputToolMode::Any => Some(ToolChoice::Required),
            InputToolMode::Tool => Some(ToolChoice::Named(required("tool_choice.name", choice.name)?)),
            InputToolMode::None => None,
        },
        parallel: choice.disable_parallel_tool_use != Some(true),
        preamble: None,
    })
}
