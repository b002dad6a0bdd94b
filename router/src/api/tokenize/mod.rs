//! The routes that only tokenise: TGI's `/tokenize` and `/chat_tokenize`, and in `vllm` those of vLLM.

mod vllm;

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

pub use self::vllm::detokenize;
use self::vllm::{DetokenizeRequest, DetokenizeResponse, PromptRequest, TokenIds};
use super::common::error::ApiError;
use super::common::openapi_builder::Document;
use super::common::request::body::Body;
use super::common::request::prompt_edits::PromptEdits;
use super::common::server::{AdmittedRequest, Server};
use super::openai::chat::ChatInput;
use super::tgi::TgiError;
use crate::text::LocatedToken;

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    /// A raw prompt, in TGI's form of the request. vLLM's form has `prompt` or `messages`.
    inputs: Option<String>,
}

/// `start` and `stop` count bytes of UTF-8. Each token of a split character covers all of it.
#[derive(Serialize, ToSchema)]
struct TokenSpan {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

/// A list of spans for TGI's form of the request, and an object for vLLM's.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum TokenizeResponse {
    Tgi(Vec<TokenSpan>),
    Vllm(TokenIds),
}

#[derive(Serialize, ToSchema)]
struct ChatTokens {
    tokenize_response: Vec<TokenSpan>,
    templated_text: String,
}

/// `POST /tokenize`, which lists the tokens of a prompt.
pub async fn tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let TokenizeRequest { inputs } = body.parse()?;
        let Some(inputs) = inputs else {
            if body.raw("prompt").or(body.raw("messages")).is_none() {
                return Err(ApiError::invalid("body", "must have `inputs`, `prompt` or `messages`"));
            }
            return vllm::token_ids(server, body).map(TokenizeResponse::Vllm);
        };
        server.check_tokenize_length(&inputs)?;
        let tokens = server.generator.tokenizer().encode_prompt_with_offsets(&inputs)?;
        Ok(TokenizeResponse::Tgi(token_spans(tokens, &inputs)))
    };
    server.respond_without_model(request, job).await
}

/// `POST /chat_tokenize`, which returns the prompt of a conversation and its tokens.
pub async fn chat_tokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let tokenizer = server.generator.tokenizer();
        let (conversation, _) = body.parse::<ChatInput>()?.into_conversation()?;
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
        .request_fields::<PromptRequest>()
        .request_fields::<PromptEdits>()
        .response::<TokenizeResponse>();
    document
        .post::<TgiError>("/detokenize", "Turn token ids into text", json!({"tokens": [40, 41]}))
        .request_fields::<DetokenizeRequest>()
        .response::<DetokenizeResponse>();
    let example = json!({"messages": [{"role": "user", "content": "How deep is the sea?"}]});
    document
        .post::<TgiError>("/chat_tokenize", "Show the prompt that a conversation makes", example)
        .request_fields::<ChatInput>()
        .response::<ChatTokens>();
}
