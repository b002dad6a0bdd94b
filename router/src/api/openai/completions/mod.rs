//! `/v1/completions`.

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
use crate::api::common::request::body::Body;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Server};
use crate::api::openapi::Document;
use crate::generation::{Options, Plan};
use crate::limits::MAX_ECHOED_TOKENS;
use crate::protocol::Logprobs;

pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let (generations, responder) = server.start(request, prepare).await?;
    responder.respond(generations).await
}

fn prepare(server: &Server, body: &Body) -> Result<(Plan, Responder<CompletionChoiceWriter>), ApiError> {
    let (decoding, choices) = (DecodingParameters::parse(body)?, body.parse::<ChoiceParameters>()?);
    let mut input = CompletionInput::parse(body, &server.caps)?;
    let format = OutputFormat::resolve(input.response_format.take(), "response_format")?;
    let (tokenizer, prompts) = (server.generator.tokenizer(), input.prompts());
    let count = choices.num_choices(prompts.len())?;
    let with_logprobs = input.logprobs.is_some();
    let mut options = Options {
        choices: input.num_candidates(count, decoding.is_streaming(), &server.caps)?,
        score_prompt: input.echoes() && with_logprobs,
        grammar: format.map(|format| format.grammar(tokenizer)),
        ..decoding.options(&server.defaults, choices.max_tokens().1, input.logprobs)?
    };
    if options.choices > count {
        options.sampling.logprobs = Logprobs::Raw;
    }
    let keep_special = options.keep_special;
    let ids = input.encode(server)?;
    let plan = server.generator.plan(&ids, options)?;
    let echoed = ids.iter().map(Vec::len).sum::<usize>() * count;
    if input.echoes() && count > 1 && echoed > MAX_ECHOED_TOKENS {
        let rule = format!("may repeat up to {MAX_ECHOED_TOKENS} tokens: those of the prompts × `n`. Given: {echoed}");
        return Err(ApiError::invalid("echo", rule));
    }

    let vocabulary = tokenizer.vocabulary();
    let writers = prompts.iter().zip(&ids).map(|(prompt, ids)| {
        let echo = input.echoes().then(|| Arc::new(Echo::new(vocabulary, prompt.text(), ids, keep_special)));
        vec![
            CompletionChoiceWriter { vocabulary: vocabulary.clone(), with_logprobs, echo, echoed_characters: 0 };
            count
        ]
    });
    let characters = prompts.iter().filter_map(Prompt::text).map(|text| text.chars().count()).sum();
    Ok((
        plan,
        Responder::new(server, decoding, &choices, StatsHeaders::new(&server.info, characters), writers.collect())?,
    ))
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
