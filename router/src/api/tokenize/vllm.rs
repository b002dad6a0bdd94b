//! vLLM's form of `/tokenize`, and its `/detokenize`.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::common::error::{ApiError, required};
use crate::api::common::request::body::{Body, UnsupportedFields};
use crate::api::common::request::prompt_edits::PromptEdits;
use crate::api::common::server::{AdmittedRequest, Server};
use crate::api::openai::chat::ChatInput;
use crate::text::Detokenizer;

const UNSUPPORTED: UnsupportedFields = &[("chat_template", |_| false)];

/// A bound on the text of `/detokenize`, since a few bytes of JSON can name a token of hundreds of bytes.
const MAX_DECODED_BYTES: usize = 16_000_000;

// The fields of `/tokenize` in vLLM's form, beside those of a chat request.
#[derive(Deserialize, ToSchema)]
pub struct PromptRequest {
    /// A raw prompt. A body may have `messages` instead, with the other fields of a chat request.
    prompt: Option<String>,
    return_token_strs: Option<bool>,
}

// The answer to `/tokenize` in vLLM's form.
#[derive(Serialize, ToSchema)]
pub struct TokenIds {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    /// Each token as the tokenizer's vocabulary spells it.
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct DetokenizeRequest {
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct DetokenizeResponse {
    prompt: String,
}

/// Lists the ids that the model would get for the body's `prompt` or `messages`.
pub fn token_ids(server: &Server, body: &Body) -> Result<TokenIds, ApiError> {
    body.refuse_unsupported(UNSUPPORTED)?;
    let tokenizer = server.generator.tokenizer();
    let request: PromptRequest = body.parse()?;
    let edits: PromptEdits = body.parse()?;
    let mut tokens = if request.prompt.is_none() && body.raw("messages").is_some() {
        let (conversation, _) = body.parse::<ChatInput>()?.into_conversation()?;
        let prompt = server.chat.prompt(conversation, tokenizer)?;
        server.check_tokenize_length(&prompt.text)?;
        edits.add_chat_bos(server, prompt.ids(tokenizer)?)?
    } else {
        let text = required("prompt", request.prompt)?;
        server.check_tokenize_length(&text)?;
        edits.encode_raw(server, &text)?
    };
    edits.truncate(server, &mut tokens, None)?;
    let spellings = || tokens.iter().map(|&id| tokenizer.token_str(id).unwrap_or_default()).collect();
    let token_strs = (request.return_token_strs == Some(true)).then(spellings);
    Ok(TokenIds { count: tokens.len(), max_model_len: server.info.max_total_tokens, tokens, token_strs })
}

/// `POST /detokenize`, which returns the text of token ids, special tokens included.
pub async fn detokenize(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let job = |server: &Server, body: &Body| {
        let DetokenizeRequest { tokens } = body.parse()?;
        let vocabulary = server.generator.tokenizer().vocabulary();
        if let Some(id) = tokens.iter().find(|&&id| vocabulary.bytes(id).is_empty()) {
            return Err(ApiError::invalid(
                "tokens",
                format_args!("has the id {id}, which the tokenizer does not have"),
            ));
        }
        if tokens.iter().map(|&id| vocabulary.bytes(id).len()).sum::<usize>() > MAX_DECODED_BYTES {
            return Err(ApiError::invalid(
                "tokens",
                format_args!("may make a text of up to {MAX_DECODED_BYTES} bytes"),
            ));
        }
        let mut detokenizer = Detokenizer::new(vocabulary.clone(), &[], true);
        let text: String = tokens.iter().map(|&id| detokenizer.push(id)).collect();
        Ok(DetokenizeResponse { prompt: text + &detokenizer.finish() })
    };
    server.respond_without_model(request, job).await
}
