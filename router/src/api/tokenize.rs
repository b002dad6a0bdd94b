//! `/tokenize` and `/chat_tokenize`.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::common::error::ApiError;
use super::common::request::body::Body;
use super::common::server::{AdmittedRequest, Server};
use super::openai::chat::ChatInput;
use super::openapi::Document;
use super::tgi::TgiError;
use crate::text::LocatedToken;

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    inputs: String,
}

/// `start` and `stop` count bytes of UTF-8. Each token of a split character covers all of it.
#[derive(Serialize, ToSchema)]
struct TokenSpan {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
struct ChatTokens {
    tokenize_response: Vec<TokenSpan>,
    templated_text: String,
}

pub async fn tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let TokenizeRequest { inputs } = body.parse()?;
        server.check_tokenize_length(&inputs)?;
        Ok(with_text(server.generator.tokenizer().encode_with_offsets(&inputs, true)?, &inputs))
    };
    server.respond_without_model(request, job).await
}

pub async fn chat_tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let tokenizer = server.generator.tokenizer();
        let prompt = server.chat.prompt(body.parse::<ChatInput>()?.into_conversation()?, tokenizer)?;
        server.check_tokenize_length(&prompt.text)?;
        let tokenize_response = with_text(prompt.encode_with_offsets(tokenizer)?, &prompt.text);
        Ok(ChatTokens { tokenize_response, templated_text: prompt.text })
    };
    server.respond_without_model(request, job).await
}

fn with_text(spans: Vec<LocatedToken>, text: &str) -> Vec<TokenSpan> {
    let spans = spans.into_iter().map(|(id, span)| {
        let bytes = text.as_bytes().get(span.clone()).unwrap_or_default();
        TokenSpan { id, text: String::from_utf8_lossy(bytes).into(), start: span.start, stop: span.end }
    });
    spans.collect()
}

pub fn describe(document: &mut Document) {
    document
        .post::<TgiError>("/tokenize", "List the tokens of a prompt", json!({"inputs": "The sea is"}))
        .request_fields::<TokenizeRequest>()
        .list_response::<TokenSpan>();
    let example = json!({"messages": [{"role": "user", "content": "How deep is the sea?"}]});
    document
        .post::<TgiError>("/chat_tokenize", "Show the prompt that a conversation makes", example)
        .request_fields::<ChatInput>()
        .response::<ChatTokens>();
}
