//! `/v1/chat/completions`.

mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

pub use self::request::ChatInput;
use self::response::{ChatChoice, ChatChoiceWriter, ChatChunkChoice};
use super::error::OpenAiError;
use super::parameters::{ChoiceParameters, DecodingParameters};
use super::responder::{Envelope, Responder};
use crate::api::common::error::{ApiError, check_positive, check_range};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Server};
use crate::api::openapi::Document;
use crate::generation::{Options, Plan};

const UNSUPPORTED: UnsupportedFields = &[("add_special_tokens", |adds| adds == false)];

#[derive(Deserialize, ToSchema)]
struct ChatLogprobsRequest {
    logprobs: Option<bool>,
    /// How many alternatives to list for each token.
    top_logprobs: Option<u32>,
}

impl ChatLogprobsRequest {
    /// How many alternatives to list, if log-probabilities are wanted at all.
    fn alternatives(&self, most: u32) -> Result<Option<u32>, ApiError> {
        check_range("top_logprobs", self.top_logprobs, 0..=most)?;
        match (self.logprobs.unwrap_or(false), self.top_logprobs.unwrap_or(0)) {
            (true, count) => Ok(Some(count)),
            (false, 0) => Ok(None),
            (false, _) => Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
        }
    }
}

pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let (generations, responder) = server.start(request, prepare).await?;
    responder.respond(generations).await
}

pub fn prepare(server: &Server, body: &Body) -> Result<(Plan, Responder<ChatChoiceWriter>), ApiError> {
    body.refuse_unsupported(UNSUPPORTED)?;
    let (decoding, choices) = (DecodingParameters::parse(body)?, body.parse::<ChoiceParameters>()?);
    let alternatives = body.parse::<ChatLogprobsRequest>()?.alternatives(server.caps.max_top_n_tokens)?;
    let (parameter, max_tokens) = choices.max_tokens();
    check_positive(parameter, max_tokens)?;
    let count = choices.num_choices(1)?;
    let options = Options { choices: count, ..decoding.options(&server.defaults, max_tokens, alternatives)? };
    let (plan, turn) = server.plan_chat(body.parse::<ChatInput>()?.into_conversation()?, options)?;

    let vocabulary = alternatives.map(|_| server.generator.tokenizer().vocabulary());
    let writers = (0..count).map(|_| ChatChoiceWriter::new(turn.parser.fresh_copy(), vocabulary.cloned())).collect();
    Ok((plan, Responder::new(server, decoding, &choices, turn.headers, vec![writers])?))
}

pub fn describe(document: &mut Document) {
    let example = json!({"messages": [{"role": "user", "content": "How deep is the sea?"}], "max_tokens": 100});
    document
        .post::<OpenAiError>("/v1/chat/completions", "Answer a conversation", example)
        .request_fields::<ChatInput>()
        .request_fields::<ChoiceParameters>()
        .request_fields::<DecodingParameters>()
        .request_fields::<CacheSaltField>()
        .request_fields::<ChatLogprobsRequest>()
        .response::<Envelope<ChatChoice>>()
        .event_stream::<Envelope<ChatChunkChoice>>(Some(sse::DONE));
}
