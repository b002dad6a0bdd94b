//! Anthropic's dialect: `/v1/messages` and `/v1/messages/count_tokens`.

mod error;
mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

pub use self::error::AnthropicError;
use self::request::{MessagesInput, MessagesParameters};
use self::response::{MessageReply, MessageWriter};
use super::common::chat_plan::plan_chat;
use super::common::content_blocks::{self, PreparedBlocks};
use super::common::error::ApiError;
use super::common::openapi_builder::Document;
use super::common::request::body::Body;
use super::common::response::ids::unique_id;
use super::common::security::cache_salt::CacheSaltField;
use super::common::server::{AdmittedRequest, Prepared, Server};

/// `POST /v1/messages`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    content_blocks::respond(server, request, prepare).await
}

fn prepare(server: &Server, body: &Body) -> Result<PreparedBlocks<MessageWriter>, ApiError> {
    let parameters: MessagesParameters = body.parse()?;
    let options = parameters.options(&server.defaults)?;
    let stop_sequences = options.stop.clone();
    let (plan, chat) = plan_chat(server, MessagesInput::conversation(body)?, options)?;
    let writer = MessageWriter {
        id_stem: unique_id(""),
        model: server.info.response_model_name(parameters.model)?,
        is_streaming: parameters.stream.unwrap_or(false),
        input_tokens: chat.prompt_tokens,
        stop_sequences,
    };
    Ok(Prepared { plan, responder: (chat, writer), defaults: server.defaults })
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// `POST /v1/messages/count_tokens`.
pub async fn count_tokens(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let tokenizer = server.generator.tokenizer();
        let prompt = server.chat.prompt(MessagesInput::conversation(body)?, tokenizer)?;
        server.check_tokenize_length(&prompt.text)?;
        Ok(TokenCount { input_tokens: prompt.ids(tokenizer)?.len() })
    };
    server.respond_without_model(request, job).await
}

pub fn describe(document: &mut Document) {
    let example = json!({"messages": [{"role": "user", "content": "How deep is the sea?"}], "max_tokens": 100});
    document
        .post::<AnthropicError>("/v1/messages", "Answer a conversation", example.clone())
        .request_fields::<MessagesInput>()
        .request_fields::<MessagesParameters>()
        .request_fields::<CacheSaltField>()
        .response::<MessageReply>()
        .event_stream::<Value>(None);
    document
        .post::<AnthropicError>("/v1/messages/count_tokens", "Count the tokens of a conversation's prompt", example)
        .request_fields::<MessagesInput>()
        .response::<TokenCount>();
}
