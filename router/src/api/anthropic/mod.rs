//! Anthropic's dialect: `/v1/messages` and `/v1/messages/count_tokens`.

mod built_in_tools;
mod context_management;
mod error;
mod history;
mod request;
mod response;
mod tools;

use std::sync::Arc;

use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use self::context_management::ContextManagementField;
pub use self::error::AnthropicError;
use self::request::{MessagesInput, MessagesParameters};
use self::response::{MessageReply, MessageWriter};
use super::common::chat_plan::plan_chat;
use super::common::content_blocks::{self, PreparedBlocks};
use super::common::error::ApiError;
use super::common::openapi_builder::Document;
use super::common::request::body::Body;
use super::common::security::cache_salt::CacheSaltField;
use super::common::server::{AdmittedRequest, Prepared, Server};
use crate::chat::Conversation;

/// `POST /v1/messages`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    content_blocks::respond(server, request, prepare).await
}

fn prepare(server: &Server, body: &Body) -> Result<PreparedBlocks<MessageWriter>, ApiError> {
    let parameters: MessagesParameters = body.parse()?;
    let options = parameters.options(&server.defaults)?;
    let stop_sequences = options.stop.clone();
    let (conversation, applied_edits) = edited_conversation(server, body)?;
    let (plan, chat) = plan_chat(server, conversation, options)?;
    let writer = MessageWriter {
        id_stem: chat.parser.id_stem().into(),
        model: server.info.response_model_name(parameters.model)?,
        is_streaming: parameters.stream.unwrap_or(false),
        prompt_tokens: chat.prompt_tokens,
        stop_sequences,
        applied_edits,
    };
    Ok(Prepared { plan, responder: (chat, writer), defaults: server.defaults })
}

/// Returns the request's conversation, and the edits that its `context_management` made, if it has that field.
fn edited_conversation(server: &Server, body: &Body) -> Result<(Conversation, Option<Vec<Value>>), ApiError> {
    let mut conversation = MessagesInput::conversation(body)?;
    let ContextManagementField { context_management } = body.parse()?;
    let count_tokens = |conversation| estimate_prompt_tokens(server, conversation);
    let applied_edits = context_management.map(|edits| edits.apply(&mut conversation, &count_tokens)).transpose()?;
    Ok((conversation, applied_edits))
}

/// Counts a prompt's tokens. The count is an estimate for one that is far too long, which an edit may yet make fit.
fn estimate_prompt_tokens(server: &Server, conversation: Conversation) -> Result<usize, ApiError> {
    let tokenizer = server.generator.tokenizer();
    let prompt = server.chat.prompt(conversation, tokenizer)?;
    match tokenizer.count_if_over(&prompt.text, server.info.max_input_tokens)? {
        Some((_, estimate)) => Ok(estimate),
        None => Ok(prompt.ids(tokenizer)?.len()),
    }
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// `POST /v1/messages/count_tokens`.
pub async fn count_tokens(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let (conversation, _) = edited_conversation(server, body)?;
        let tokenizer = server.generator.tokenizer();
        let prompt = server.chat.prompt(conversation, tokenizer)?;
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
        .request_fields::<ContextManagementField>()
        .request_fields::<MessagesParameters>()
        .request_fields::<CacheSaltField>()
        .response::<MessageReply>()
        .event_stream::<Value>(None);
    document
        .post::<AnthropicError>("/v1/messages/count_tokens", "Count the tokens of a conversation's prompt", example)
        .request_fields::<MessagesInput>()
        .request_fields::<ContextManagementField>()
        .response::<TokenCount>();
}
