//! The handler of `/v1/chat/completions`.

mod request;
mod response;
mod tools;

use std::sync::Arc;

use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

pub use self::request::ChatInput;
use self::response::{ChatChoice, ChatChoiceWriter, ChatChunkChoice, ChoiceExtras};
use super::error::OpenAiError;
use super::parameters::{ChoiceParameters, DecodingParameters};
use super::responder::{Envelope, Responder};
use super::structured_outputs::VllmConstraints;
use super::token_reports::TokenReportRequest;
use crate::api::common::chat_plan::plan_edited_chat;
use crate::api::common::error::{ApiError, check_positive, check_range};
use crate::api::common::openapi_builder::Document;
use crate::api::common::request::body::Body;
use crate::api::common::request::prompt_edits::PromptEdits;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Prepared, Server};
use crate::generation::Options;

// What a response shows beside the answer.
#[derive(Deserialize, ToSchema)]
struct ChatOutputRequest {
    logprobs: Option<bool>,
    /// How many alternatives to list for each token.
    top_logprobs: Option<u32>,
    /// False leaves the reasoning out of the response. The model still reasons.
    include_reasoning: Option<bool>,
    /// Adds the rendered conversation as `prompt_text`.
    return_prompt_text: Option<bool>,
}

impl ChatOutputRequest {
    /// Returns how many alternatives to list for each token, or `None` if log-probabilities are not wanted.
    fn num_top_logprobs(&self, max_top_logprobs: u32) -> Result<Option<u32>, ApiError> {
        check_range("top_logprobs", self.top_logprobs, 0..=max_top_logprobs)?;
        match (self.logprobs.unwrap_or(false), self.top_logprobs.unwrap_or(0)) {
            (true, count) => Ok(Some(count)),
            (false, 0) => Ok(None),
            (false, _) => Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
        }
    }
}

/// `POST /v1/chat/completions`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let (generations, responder) = server.start(request, prepare).await?;
    responder.respond(generations).await
}

/// Validates a chat completion request, and renders and tokenises its prompt.
pub fn prepare(server: &Server, body: &Body) -> Result<Prepared<Responder<ChatChoiceWriter>>, ApiError> {
    let decoding = DecodingParameters::parse(body)?;
    let choices: ChoiceParameters = body.parse()?;
    let shown: ChatOutputRequest = body.parse()?;
    let reports: TokenReportRequest = body.parse()?;
    let top_logprobs = shown.num_top_logprobs(server.request_limits.max_top_n_tokens)?;
    let (max_tokens_field, max_tokens) = choices.max_tokens();
    check_positive(max_tokens_field, max_tokens)?;
    let num_choices = choices.num_choices(1)?;
    let mut options = Options { choices: num_choices, ..decoding.options(&server.defaults, max_tokens, top_logprobs)? };
    reports.apply(server, decoding.is_streaming(), &mut options)?;
    let (mut conversation, tools) = body.parse::<ChatInput>()?.into_conversation()?;
    conversation.structured_output = VllmConstraints::resolve(body, conversation.structured_output)?;
    let (plan, chat, prompt_text) = plan_edited_chat(server, conversation, &body.parse()?, options)?;
    reports.check_size(chat.prompt_tokens, 1)?;

    let reporter = reports.reporter(server, plan.first_prompt());
    let include_reasoning = shown.include_reasoning.unwrap_or(true);
    let extras = ChoiceExtras { include_reasoning, top_logprobs, reporter: reporter.clone() };
    let writers = (0..num_choices)
        .map(|_| ChatChoiceWriter::new(chat.parser.fresh_copy(), tools.clone(), extras.clone()))
        .collect();
    let prompt_text = (shown.return_prompt_text == Some(true)).then_some(prompt_text);
    let responder = Responder::new(server, decoding, &choices, chat.headers, vec![writers])?
        .with_prompt_reporter(reporter.with_prompt_text(prompt_text));
    Ok(Prepared { plan, responder, defaults: server.defaults })
}

pub fn describe(document: &mut Document) {
    let example = json!({"messages": [{"role": "user", "content": "How deep is the sea?"}], "max_tokens": 100});
    document
        .post::<OpenAiError>("/v1/chat/completions", "Answer a conversation", example)
        .request_fields::<ChatInput>()
        .request_fields::<ChoiceParameters>()
        .request_fields::<DecodingParameters>()
        .request_fields::<CacheSaltField>()
        .request_fields::<ChatOutputRequest>()
        .request_fields::<VllmConstraints>()
        .request_fields::<PromptEdits>()
        .request_fields::<TokenReportRequest>()
        .response::<Envelope<ChatChoice>>()
        .event_stream::<Envelope<ChatChunkChoice>>(Some(sse::DONE));
}
