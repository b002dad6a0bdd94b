//! The request body of `/v1/messages`.

use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::history::{History, InputMessage, system_message};
use super::tools::{self, InputToolChoice};
use crate::api::common::error::{ApiError, check_positive};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::content::{ObjectReader, TextOr, TypedObject};
use crate::api::common::request::numbers::Limit;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::{Effort, Thinking};
use crate::api::common::request::tools::ToolSet;
use crate::chat::{Conversation, PromptEnding};
use crate::generation::{Options, SamplingDefaults};

const UNSUPPORTED: UnsupportedFields = &[("container", |_| false), ("mcp_servers", |servers| *servers == json!([]))];

// The fields of a request that control generation.
#[derive(Deserialize, ToSchema)]
pub struct MessagesParameters {
    /// Any name is accepted.
    pub model: Option<String>,
    pub stream: Option<bool>,
    /// -1 means no limit.
    max_tokens: Limit,
    stop_sequences: Option<Vec<String>>,
    temperature: Option<f64>,
    top_k: Option<Limit>,
    top_p: Option<f64>,
}

impl MessagesParameters {
    pub fn options(&self, defaults: &SamplingDefaults) -> Result<Options, ApiError> {
        check_positive("max_tokens", self.max_tokens.get())?;
        let top_k = self.top_k.map(Limit::as_top_k);
        let given = SamplingDefaults { temperature: self.temperature, top_k, top_p: self.top_p, ..Default::default() };
        Ok(Options {
            max_new_tokens: self.max_tokens.get(),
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
    system: Option<TextOr<TypedObject>>,
    /// The tools that the client runs. Server tools are left out.
    tools: Option<Vec<TypedObject>>,
    tool_choice: Option<InputToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    format: Option<OutputFormat>,
    /// Turns reasoning on unless `thinking` says otherwise, and is given to the chat template as `reasoning_effort`.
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
        let declared = ObjectReader::list(input.tools.unwrap_or_default(), "tools");
        let mut tools = ToolSet::for_entries(declared.len())?;
        for tool in declared {
            tools::declare(&mut tools, tool)?;
        }
        let system = input.system.map(system_message).transpose()?.flatten();
        let mut history = History { messages: Vec::from_iter(system), tools };
        history.read_messages(input.messages)?;
        let History { messages, tools } = history;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "has nothing for the model to read"));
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
            tools: input.tool_choice.unwrap_or_default().resolve(tools)?,
            structured_output: structured_output.or(OutputFormat::resolve(input.output_format, "output_format")?),
            thinking: input.thinking.as_ref().map(Thinking::is_on).or(config.effort.map(Effort::is_on)),
            reasoning_budget: input.thinking.as_ref().map_or(Ok(None), Thinking::budget)?,
            variables: Effort::variables(config.effort),
        })
    }
}
