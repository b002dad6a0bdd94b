//! The request body of `/v1/responses`.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::history::History;
use super::tools;
use crate::api::common::error::ApiError;
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::content::{ObjectReader, TextOr, TypedObject};
use crate::api::common::request::numbers::Limit;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::thinking::Effort;
use crate::api::common::request::tools::{ClientTools, ToolSet};
use crate::api::common::request::unsupported_settings::{is_empty, is_false, is_zero};
use crate::api::openai::tool_choice::WireToolChoice;
use crate::chat::{Conversation, Message, PromptEnding};

const UNSUPPORTED: UnsupportedFields = &[
    ("previous_response_id", is_empty),
    ("conversation", |_| false),
    ("prompt", |_| false),
    ("background", is_false),
    ("top_logprobs", is_zero),
    ("include", |names| names.as_array().is_some_and(|names| !names.contains(&"message.output_text.logprobs".into()))),
];

// The fields of a request that `DecodingParameters` does not have.
#[derive(Deserialize, ToSchema)]
pub struct ResponsesInput {
    /// A user's text, or a list of items: messages, reasoning, tool calls and their outputs.
    input: Option<TextOr<TypedObject>>,
    /// These become the first system message.
    instructions: Option<String>,
    /// -1 means no limit.
    pub max_output_tokens: Option<Limit>,
    /// Tools of the types `function`, `custom`, `namespace` and `tool_search`. Hosted tools are left out.
    tools: Option<Vec<TypedObject>>,
    tool_choice: Option<WireToolChoice>,
    parallel_tool_calls: Option<bool>,
    text: Option<TextSettings>,
    reasoning: Option<ReasoningSettings>,
    pub truncation: Option<Truncation>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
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

/// `auto` drops the oldest turns of a conversation that does not fit the context.
#[derive(Clone, Copy, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Truncation {
    Auto,
    Disabled,
}

impl ResponsesInput {
    pub fn parse(body: &Body) -> Result<Self, ApiError> {
        body.refuse_unsupported(UNSUPPORTED)?;
        body.parse()
    }

    /// Returns the conversation, and the client's tools for the calls in its answer.
    pub fn into_conversation(self) -> Result<(Conversation, ClientTools), ApiError> {
        let declared = ObjectReader::list(self.tools.unwrap_or_default(), "tools");
        let mut history = History::new(ToolSet::for_entries(declared.len())?);
        tools::declare(&mut history.tools, declared)?;
        let instructions = self.instructions.filter(|text| !text.is_empty());
        match self.input {
            Some(TextOr::Text(text)) => history.messages.push(Message::new("user", text)),
            Some(TextOr::List(items)) => history.read_items(items)?,
            None if instructions.is_some() => {}
            None => return Err(ApiError::invalid("input", "is required")),
        }
        let History { messages, tools, reasoning_update, text_update } = history;

        let effort = match reasoning_update {
            Some(mut update) => update.optional("effort")?,
            None => self.reasoning.and_then(|reasoning| reasoning.effort),
        };
        let format = match text_update {
            Some(mut update) => update.optional("format")?,
            None => self.text.and_then(|text| text.format),
        };
        let mut variables = Effort::variables(effort);
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let client_tools = tools.client_tools();
        let choice = WireToolChoice::resolve(self.tool_choice)?;
        let conversation = Conversation {
            messages: instructions.map(|text| Message::new("system", text)).into_iter().chain(messages).collect(),
            ending: PromptEnding::NewTurn,
            tools: tools.resolve(choice, self.parallel_tool_calls.unwrap_or(true), None)?,
            structured_output: OutputFormat::resolve(format, "text.format")?,
            thinking: effort.map(Effort::is_on),
            reasoning_budget: None,
            variables,
        };
        Ok((conversation, client_tools))
    }
}
