//! TGI's `/tokenize` and `/chat_tokenize`. The second takes the body of an OpenAI chat completion.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::common::error::ApiError;
use super::common::openapi_builder::Document;
use super::common::request::body::Body;
use super::common::server::{AdmittedRequest, Server};
use super::openai::chat::ChatInput;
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

/// `POST /tokenize`, which lists the tokens of a raw prompt.
pub async fn tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let TokenizeRequest { inputs } = body.parse()?;
        server.check_tokenize_length(&inputs)?;
        let tokens = server.generator.tokenizer().encode_prompt_with_offsets(&inputs)?;
        Ok(token_spans(tokens, &inputs))
    };
    server.respond_without_model(request, job).await
}

/// `POST /chat_tokenize`, which returns the prompt of a conversation and its tokens.
pub async fn chat_tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let tokenizer = server.generator.tokenizer();
        let conversation = body.parse::<ChatInput>()?.into_conversation()?;
        let prompt = server.chat.prompt(conversation, tokenizer)?;
        server.check_tokenize_length(&prompt.text)?;
        let tokenize_response = token_spans(prompt.encode_with_offsets(tokenizer)?, &prompt.text);
        Ok(ChatTokens { tokenize_response, templated_text: prompt.text })
    };
    server.respond_without_model(request, job).await
}

fn token_spans(tokens: Vec<LocatedToken>, text: &str) -> Vec<TokenSpan> {
    let token_span = |LocatedToken { id, bytes }| {
        let covered = text.as_bytes().get(bytes.clone()).unwrap_or_default();
        TokenSpan { id, text: String::from_utf8_lossy(covered).into(), start: bytes.start, stop: bytes.end }
    };
    tokens.into_iter().map(token_span).collect()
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
