//! The handler of `/v1/responses`, without the state that OpenAI keeps between requests.

mod history;
mod items;
mod request;
mod response;
mod tools;
mod truncation;

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use self::request::{ResponsesInput, Truncation};
use self::response::{ResponseObject, ResponseWriter};
use super::error::OpenAiError;
use super::parameters::DecodingParameters;
use super::structured_outputs::VllmConstraints;
use crate::api::common::chat_plan::plan_chat;
use crate::api::common::content_blocks::{self, PreparedBlocks};
use crate::api::common::error::{ApiError, check_positive};
use crate::api::common::openapi_builder::Document;
use crate::api::common::request::body::Body;
use crate::api::common::request::numbers::Limit;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Prepared, Server};

/// `POST /v1/responses`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    content_blocks::respond(server, request, prepare).await
}

fn prepare(server: &Server, body: &Body) -> Result<PreparedBlocks<ResponseWriter>, ApiError> {
    let decoding = DecodingParameters::parse(body)?;
    let input = ResponsesInput::parse(body)?;
    let max_output_tokens = input.max_output_tokens.and_then(Limit::get);
    check_positive("max_output_tokens", max_output_tokens)?;
    let options = decoding.options(&server.defaults, max_output_tokens, None)?;
    let truncates = input.truncation == Some(Truncation::Auto);
    let (mut conversation, tools) = input.into_conversation()?;
    conversation.structured_output = VllmConstraints::resolve(body, conversation.structured_output)?;
    if truncates {
        truncation::truncate(server, &mut conversation, max_output_tokens)?;
    }
    let (plan, chat) = plan_chat(server, conversation, options)?;
    let is_streaming = decoding.is_streaming();
    let model = server.info.response_model_name(decoding.model)?;
    let writer = ResponseWriter::new(chat.parser.id_stem().into(), model, is_streaming, tools, body, &server.defaults)?;
    Ok(Prepared { plan, responder: (chat, writer), defaults: server.defaults })
}

pub fn describe(document: &mut Document) {
    let example = json!({"input": "How deep is the sea?", "max_output_tokens": 100});
    document
        .post::<OpenAiError>("/v1/responses", "Answer a list of items. Nothing is stored", example)
        .request_fields::<ResponsesInput>()
        .request_fields::<DecodingParameters>()
        .request_fields::<VllmConstraints>()
        .request_fields::<CacheSaltField>()
        .response::<ResponseObject>()
        .event_stream::<Value>(None);
}
