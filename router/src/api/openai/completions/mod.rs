//! The handler of `/v1/completions`.

mod echo;
mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde_json::json;

use self::echo::Echo;
use self::request::{CompletionInput, Prompt};
use self::response::{CompletionChoice, CompletionChoiceWriter};
use super::error::OpenAiError;
use super::parameters::{ChoiceParameters, DecodingParameters};
use super::responder::{Envelope, Responder};
use crate::api::common::error::ApiError;
use crate::api::common::openapi_builder::Document;
use crate::api::common::request::body::Body;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Prepared, Server};
use crate::generation::Options;
use crate::limits::MAX_ECHOED_TOKENS;
use crate::protocol::Logprobs;

/// `POST /v1/completions`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let (generations, responder) = server.start(request, prepare).await?;
    responder.respond(generations).await
}

fn prepare(server: &Server, body: &Body) -> Result<Prepared<Responder<CompletionChoiceWriter>>, ApiError> {
    let tokenizer = server.generator.tokenizer();
    let decoding = DecodingParameters::parse(body)?;
    let choices: ChoiceParameters = body.parse()?;
    let mut input = CompletionInput::parse(body, &server.request_limits)?;
    let structured_output = OutputFormat::resolve(input.response_format.take(), "response_format")?;
    let prompts = input.prompts();
    let num_choices = choices.num_choices(prompts.len())?;
    let (_, max_tokens) = choices.max_tokens();
    let with_logprobs = input.logprobs.is_some();
    let mut options = Options {
        choices: input.num_candidates(num_choices, decoding.is_streaming(), &server.request_limits)?,
        score_prompt: input.echoes() && with_logprobs,
        grammar: structured_output.map(|output| output.grammar(tokenizer)),
        ..decoding.options(&server.defaults, max_tokens, input.logprobs)?
    };
    // `best_of` ranks the candidates by their log-probabilities.
    if options.choices > num_choices {
        options.sampling.logprobs = Logprobs::Raw;
    }
    let keep_special = options.keep_special;
    let prompt_ids = input.encode(server)?;
    let plan = server.generator.plan(&prompt_ids, options)?;
    if input.echoes() {
        check_echo_size(&prompt_ids, num_choices)?;
    }

    let vocabulary = tokenizer.vocabulary();
    let writers = prompts.iter().zip(&prompt_ids).map(|(prompt, ids)| {
        let echo = input.echoes().then(|| Arc::new(Echo::new(vocabulary, prompt.text(), ids, keep_special)));
        let writer =
            CompletionChoiceWriter { vocabulary: vocabulary.clone(), with_logprobs, echo, echoed_characters: 0 };
        vec![writer; num_choices]
    });
    let num_characters = prompts.iter().filter_map(Prompt::text).map(|text| text.chars().count()).sum();
    let headers = StatsHeaders::new(&server.info, num_characters);
    let responder = Responder::new(server, decoding, &choices, headers, writers.collect())?;
    Ok(Prepared { plan, responder, defaults: server.defaults })
}

/// Every choice repeats its prompt, so a large `n` could turn a small request into a huge response.
fn check_echo_size(prompt_ids: &[Vec<u32>], num_choices: usize) -> Result<(), ApiError> {
    let echoed = prompt_ids.iter().map(Vec::len).sum::<usize>() * num_choices;
    if num_choices > 1 && echoed > MAX_ECHOED_TOKENS {
        let rule = format!("may repeat up to {MAX_ECHOED_TOKENS} tokens: those of the prompts × `n`. Given: {echoed}");
        return Err(ApiError::invalid("echo", rule));
    }
    Ok(())
}

pub fn describe(document: &mut Document) {
    let example = json!({"prompt": "The sea is", "max_tokens": 20});
    document
        .post::<OpenAiError>("/v1/completions", "Continue or score text or token ids", example)
        .request_fields::<CompletionInput>()
        .request_fields::<ChoiceParameters>()
        .request_fields::<DecodingParameters>()
        .request_fields::<CacheSaltField>()
        .response::<Envelope<CompletionChoice>>()
        .event_stream::<Envelope<CompletionChoice>>(Some(sse::DONE));
}
